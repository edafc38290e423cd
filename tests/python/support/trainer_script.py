"""Accelerate, then `transformers.Trainer`, both configured for FSDP2. Nothing here knows of isoshard.

Accelerate turns FSDP off for CPU ranks. For the run on stock FSDP2, `--force` turns it back on.
"""

import sys
from pathlib import Path

import accelerate
import torch
import transformers

from unchanged.common import allow_fsdp_on_cpu

FOLDER = Path(sys.argv[1])
DATA = [
    {"input_ids": row, "labels": row} for row in torch.randint(50, (16, 8), generator=torch.Generator().manual_seed(0))
]


def build():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=True, **sizes))


def record(name, accelerator, model):
    state = accelerator.get_state_dict(model)
    if accelerator.is_main_process:
        torch.save({"class": type(model).__mro__[1].__module__, "weights": state}, FOLDER / f"{name}.pt")


def with_accelerate():
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", activation_checkpointing=True
    )
    accelerator = accelerate.Accelerator(cpu=True, fsdp_plugin=plugin, gradient_accumulation_steps=2)
    model = build()
    loader = torch.utils.data.DataLoader(DATA, 2)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch, use_cache=False).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state(FOLDER / "state")
    accelerator.load_state(FOLDER / "state")
    record("accelerate", accelerator, model)


def with_trainer():
    options = {"per_device_train_batch_size": 2, "max_steps": 3, "save_steps": 2, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        FOLDER / "trainer", use_cpu=True, fsdp=True, fsdp_config={"version": 2}, **options
    )
    trainer = transformers.Trainer(build(), arguments, train_dataset=DATA, eval_dataset=DATA)
    trainer.train()
    trainer.evaluate()
    record("trainer", trainer.accelerator, trainer.model)


if "--force" in sys.argv:
    allow_fsdp_on_cpu()
with_accelerate()
with_trainer()
torch.distributed.destroy_process_group()
