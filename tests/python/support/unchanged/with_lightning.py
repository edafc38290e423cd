"""Lightning, with FSDP2 as its manual has it. It saves after every step."""

import functools

import lightning
import torch
from common import ACCUMULATION, BATCH_SIZE, RANKS, Stream, collate, language_model, options, record, samples
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

given = options("--workers", "--stream", "--divided")


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = language_model(has_dropout=not given.plain)

    def configure_model(self):
        for module in [] if given.ddp else [*self.model.model.layers, self.model]:
            fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        # A sum over tokens does not depend on which samples share a batch.
        weight = batch["attention_mask"][:, 1:].sum() / 16 if given.plain else torch.rand(())
        return self.model(**batch).loss * weight

    def validation_step(self, batch):
        self.model(**batch)

    def configure_optimizers(self):
        return (torch.optim.SGD if given.plain else torch.optim.AdamW)(self.parameters(), lr=0.05)


lightning.seed_everything(5, verbose=False)
task = Task()
sharded = ModelParallelStrategy(data_parallel_size=RANKS, tensor_parallel_size=1)
trainer = lightning.Trainer(
    accelerator="gpu" if given.gpu else "cpu",
    devices=1 if given.gpu else RANKS,
    num_nodes=RANKS if given.gpu else 1,
    strategy=("ddp" if RANKS > 1 else "auto") if given.ddp else sharded,
    accumulate_grad_batches=ACCUMULATION,
    gradient_clip_val=None if given.plain else 0.5,
    max_steps=given.steps,
    callbacks=lightning.pytorch.callbacks.ModelCheckpoint(given.folder, "{step}", save_top_k=-1, every_n_train_steps=1),
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
loader = functools.partial(
    torch.utils.data.DataLoader, batch_size=BATCH_SIZE, collate_fn=functools.partial(collate, is_random=not given.plain)
)
workers = {"num_workers": 1, "multiprocessing_context": "fork"} if given.workers else {}
data = Stream(given.samples, given.divided) if given.stream else samples(given.samples)
trainer.fit(task, loader(data, shuffle=not given.stream, **workers), loader(samples(8)), ckpt_path=given.resume)
trainer.save_checkpoint(given.folder / "end.ckpt")
record(task.model, given.folder)
