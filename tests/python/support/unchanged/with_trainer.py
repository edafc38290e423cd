"""`transformers.Trainer`. With `--plain` nothing is random, and the update shows the gradients' scale."""

import functools

import transformers
from common import ACCUMULATION, BATCH_SIZE, Stream, collate, language_model, options, record, samples

given = options("--bf16", "--stream", "--mean-loss", "--sharded-saves")
saves = {"state_dict_type": "SHARDED_STATE_DICT"} if given.sharded_saves else {}

transformers.set_seed(5)
arguments = transformers.TrainingArguments(
    given.folder,
    use_cpu=not given.gpu,
    bf16=given.bf16,
    **({} if given.ddp else {"fsdp": True, "fsdp_config": {"version": 2, **saves}}),
    **({"optim": "sgd", "max_grad_norm": 0} if given.plain else {"max_grad_norm": 0.5}),
    learning_rate=0.05,
    per_device_train_batch_size=BATCH_SIZE,
    gradient_accumulation_steps=ACCUMULATION,
    max_steps=given.steps,
    save_steps=3,
    logging_steps=1,
    disable_tqdm=True,
    dataloader_pin_memory=given.gpu,
)
trainer = transformers.Trainer(
    language_model(has_dropout=not given.plain),
    arguments,
    data_collator=functools.partial(collate, is_random=not given.plain),
    train_dataset=Stream(given.samples) if given.stream else samples(given.samples),
)
trainer.model_accepts_loss_kwargs = not given.mean_loss
trainer.train(resume_from_checkpoint=given.resume)
record(trainer.model, given.folder, losses=[entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
