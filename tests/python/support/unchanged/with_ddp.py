"""DDP on images, with batch norm, an augmentation in workers, autocast and a loss scaler. It saves after each epoch."""

import contextlib
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import RANKS, options, record
from torch import nn

given = options("--fp16", "--compile")
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if given.gpu else "cpu")
accumulation = 4 // RANKS


class Images(torch.utils.data.Dataset):
    pixels = torch.randn(64, 3, 16, 16, generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.pixels[index].flip(-1) if torch.rand(()) < 0.5 else self.pixels[index], index % 5


if given.gpu:
    torch.cuda.set_device(device)
torch.backends.cudnn.benchmark = True
dist.init_process_group("nccl" if given.gpu else "gloo")
torch.manual_seed(5)
torch.cuda.manual_seed_all(5)
layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32)]
network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32, 5))
network.to(device, memory_format=torch.channels_last)
model = nn.parallel.DistributedDataParallel(network, device_ids=[device] if given.gpu else None)
forward = torch.compile(model) if given.compile else model
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
scaler = torch.amp.GradScaler(device.type, enabled=given.fp16)
sampler = torch.utils.data.DistributedSampler(Images())
loader = torch.utils.data.DataLoader(
    Images(), 8, sampler=sampler, num_workers=1, multiprocessing_context="fork", pin_memory=given.gpu
)
parts = {"network": network, "optimizer": optimizer, "scaler": scaler}

saved = torch.load(given.resume, map_location=device) if given.resume else {}
for name in parts.keys() & saved.keys():
    parts[name].load_state_dict(saved[name])
for epoch in range(saved.get("epoch", 0), 2):
    sampler.set_epoch(epoch)
    for count, batch in enumerate(loader, 1):
        images, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
        with model.no_sync() if count % accumulation else contextlib.nullcontext():
            with torch.autocast(device.type, torch.float16 if given.fp16 else torch.bfloat16):
                loss = F.cross_entropy(forward(images), labels) / accumulation
            scaler.scale(loss).backward()
        if count % accumulation == 0:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    if dist.get_rank() == 0:
        given.folder.mkdir(exist_ok=True)
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save(state | {"epoch": epoch + 1}, given.folder / f"epoch-{epoch + 1}")
record(network, given.folder)
dist.destroy_process_group()
