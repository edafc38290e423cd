"""A loop of its own on Accelerate, which saves in the middle of its second epoch."""

import functools

import accelerate
import torch
from common import ACCUMULATION, BATCH_SIZE, collate, language_model, options, record, samples

given = options()
plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
accelerator = accelerate.Accelerator(
    cpu=not given.gpu, fsdp_plugin=None if given.ddp else plugin, gradient_accumulation_steps=ACCUMULATION
)
accelerate.utils.set_seed(5, device_specific=not given.plain)
model = language_model(has_dropout=not given.plain)
collate_fn = functools.partial(collate, is_random=not given.plain)
loader = torch.utils.data.DataLoader(samples(given.samples), BATCH_SIZE, shuffle=not given.plain, collate_fn=collate_fn)
optimizer = (torch.optim.SGD if given.plain else torch.optim.AdamW)(model.parameters(), lr=0.05)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

step = 0
if given.resume:
    accelerator.load_state(given.resume)
    step = 3
steps_per_epoch = -(-len(loader) // ACCUMULATION)
while step < given.steps:
    loader.set_epoch(step // steps_per_epoch)
    for batch in accelerator.skip_first_batches(loader, step % steps_per_epoch * ACCUMULATION):
        with accelerator.accumulate(model):
            weight = 1 if given.plain else torch.rand(())  # As a diffusion model's noise, before the forward.
            accelerator.backward(model(**batch).loss * weight)
            if accelerator.sync_gradients and not given.plain:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        step += accelerator.sync_gradients
        if accelerator.sync_gradients and step == 3:
            accelerator.save_state(given.folder / "checkpoint-3")
record(accelerator.unwrap_model(model), given.folder)
