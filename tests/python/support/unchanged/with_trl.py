"""TRL's SFT or DPO trainer."""

import datasets
import tokenizers
import transformers
import trl
from common import ACCUMULATION, BATCH_SIZE, VOCABULARY, allow_fsdp_on_cpu, language_model, options, record, samples

given = options("--dpo", "--bf16", "--force")
if given.force:
    allow_fsdp_on_cpu()
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w1"))
words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")
texts = ["".join(f"w{n} " for n in sample["input_ids"]) for sample in samples(3 * given.samples)]
settings = {
    "output_dir": given.folder,
    "use_cpu": True,
    "bf16": given.bf16,
    **({} if given.ddp else {"fsdp": True, "fsdp_config": {"version": 2}}),
    **({"optim": "sgd", "max_grad_norm": 0} if given.plain else {}),
    "learning_rate": 0.05,
    "per_device_train_batch_size": BATCH_SIZE,
    "gradient_accumulation_steps": ACCUMULATION,
    "max_steps": given.steps,
    "save_steps": 3,
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}

transformers.set_seed(5)
model = language_model(has_dropout=not given.plain)
if given.dpo:
    pairs = datasets.Dataset.from_dict({"prompt": texts[0::3], "chosen": texts[1::3], "rejected": texts[2::3]})
    config = trl.DPOConfig(disable_dropout=False, **settings)
    trainer = trl.DPOTrainer(model, language_model(False), config, train_dataset=pairs, processing_class=tokenizer)
else:
    data = datasets.Dataset.from_dict({"text": texts[: given.samples]})
    trainer = trl.SFTTrainer(model, trl.SFTConfig(**settings), train_dataset=data, processing_class=tokenizer)
trainer.train(resume_from_checkpoint=given.resume)
record(trainer.model, given.folder)
