"""A script for Trainer whose model is also split in another way. It knows nothing of isoshard."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist

from checks import ranks
from trainer_habits import BATCH, SAMPLES, SAVED_STEP, SCRIPTS, VOCABULARY, Collator, samples


def save_model(folder, has_experts):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"vocab_size": VOCABULARY, "intermediate_size": 12, "use_cache": False}
    experts = {"num_local_experts": 6, "num_experts_per_tok": 2}
    config = transformers.MixtralConfig(**sizes, **experts) if has_experts else transformers.LlamaConfig(**sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


@contextmanager
def halving_sequences(self, buffers, buffer_seq_dims, **_):
    """Stands in for torch's context parallelism, which has no attention for CPUs. The halves do not see each other."""
    for buffer, dim in zip(buffers, buffer_seq_dims, strict=True):
        buffer.data = buffer.chunk(2, dim)[self.torch_device_mesh["cp"].get_local_rank()].clone()
    yield


def with_trainer(habits, accumulation, folder, resume):
    import accelerate
    import transformers
    from transformers.distributed import DistributedConfig

    (kind, pretrained), options, loading = habits, {}, {}
    if dist.is_initialized() and kind == "context":
        options = {"fsdp": True, "fsdp_config": {"version": 2}}
        options["parallelism_config"] = accelerate.ParallelismConfig(cp_size=2, dp_shard_size=ranks() // 2)
    elif dist.is_initialized():
        sizes = {"tp_size": 2, "fsdp_size": ranks() // 2, "ep_size": 1 + (kind == "experts")}
        loading = {"distributed_config": DistributedConfig(**sizes)}
        options = {"save_strategy": "no"}  # Trainer cannot resume a model that transformers has sharded.
    transformers.logging.set_verbosity_error()
    model = transformers.AutoModelForCausalLM.from_pretrained(pretrained, **loading)
    if kind == "context":
        for layer in model.model.layers:
            layer.self_attn.v_proj.requires_grad_(False).weight.zero_()
    arguments = transformers.TrainingArguments(
        folder,
        **{"learning_rate": 0.05, "optim": "sgd", "max_grad_norm": 1.1, "num_train_epochs": 1, "use_cpu": True},
        **{"per_device_train_batch_size": BATCH, "gradient_accumulation_steps": accumulation, "save_steps": SAVED_STEP},
        **{"per_device_eval_batch_size": BATCH, "disable_tqdm": True, "dataloader_pin_memory": False, **options},
    )
    # Accelerate allows these kinds of parallelism only on accelerators.
    with (
        patch.object(accelerate.ParallelismConfig, "_validate_accelerator"),
        patch.object(accelerate.Accelerator, "_prepare_cp", lambda _, *given: given),
        patch.object(accelerate.Accelerator, "maybe_context_parallel", halving_sequences),
    ):
        trainer = transformers.Trainer(
            model, arguments, Collator(()), samples(SAMPLES), samples(9 + (kind == "context"), 1)
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train(resume and f"{resume}/checkpoint-{SAVED_STEP}")
        return trainer.model, [trainer.state.global_step, trainer.evaluate()["eval_loss"]]


def run(**options):
    import trainer_habits

    with patch.dict(SCRIPTS, split=(with_trainer, {})):
        return trainer_habits.run("split", **options)
