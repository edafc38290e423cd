"""TRL's trainers."""

import datasets
import tokenizers
import transformers
import trl
from common import ACCUMULATION, BATCH_SIZE, VOCABULARY, allow_fsdp_on_cpu, language_model, options, record, samples

given = options("--dpo", "--kto", "--reward", "--grpo", "--bf16", "--force")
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
    "logging_steps": 2,
    "eval_strategy": "no" if given.grpo else "steps",
    "per_device_eval_batch_size": BATCH_SIZE,
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


def data_of(columns):
    rows = datasets.Dataset.from_dict(columns)
    return {"train_dataset": rows, "eval_dataset": rows.select(range(8)), "processing_class": tokenizer}


def lengths_of(completions, **_):
    return [float(len(text)) for text in completions]


transformers.set_seed(5)
model = language_model(has_dropout=not given.plain)
pairs = {"prompt": texts[0::3], "chosen": texts[1::3], "rejected": texts[2::3]}
if given.dpo:
    config = trl.DPOConfig(disable_dropout=False, **settings)
    trainer = trl.DPOTrainer(model, language_model(False), config, **data_of(pairs))
elif given.kto:
    rows = {"prompt": texts[0::3], "completion": texts[1::3], "label": [n % 3 > 0 for n in range(given.samples)]}
    trainer = trl.KTOTrainer(model, language_model(False), trl.KTOConfig(**settings), **data_of(rows))
elif given.reward:
    model.config.update({"num_labels": 1, "pad_token_id": 0, "tie_word_embeddings": False})
    model = transformers.LlamaForSequenceClassification(model.config)
    trainer = trl.RewardTrainer(model, trl.RewardConfig(**settings), **data_of(pairs))
elif given.grpo:
    config = trl.GRPOConfig(num_generations=2, max_completion_length=3, **settings)
    trainer = trl.GRPOTrainer(model, lengths_of, config, **data_of({"prompt": texts}))
else:
    trainer = trl.SFTTrainer(model, trl.SFTConfig(**settings), **data_of({"text": texts[: given.samples]}))
trainer.train(resume_from_checkpoint=given.resume)
record(trainer.model, given.folder, logs=trainer.state.log_history[:-1])
