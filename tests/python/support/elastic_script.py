"""A loop of its own that keeps its state through `Checkpoints`, and never reaches a save. Usage: FOLDER STEPS

While FOLDER/slow exists it takes its time. A rank that finds its host and a point in FOLDER/trap says so, and pauses.
"""

import contextlib
import hashlib
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import isoshard
from isoshard._checkpoints import contents, loading
from isoshard._checkpoints.snapshots import finding, hosts, writing
from isoshard._checkpoints.storage import manifest

folder, steps = Path(sys.argv[1]), int(sys.argv[2])


def say(text):
    print(f"{text}\n", end="", flush=True)


def reach(point):
    with contextlib.suppress(FileNotFoundError):
        if (folder / "trap").read_text() == f"{os.environ.get('ISOSHARD_HOST')} {point}":
            (folder / "trap").unlink()
            say(f"trapped {os.getpid()}")
            time.sleep(0.5)


def set_trap(owner, name):
    function = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: (reach(name), function(*args, **kwargs))[1])


for owner, names in [
    (contents.Contents, "cut write"),
    (manifest, "require_intact"),
    (hosts.Hosts, "spread _lock"),
    (writing, "write_privately"),
    (finding, "_intact_data_files"),
    (loading._Plan, "read_and_check carry_out"),
]:
    for name in names.split():
        set_trap(owner, name)

reach("start")
dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(40, 700), nn.BatchNorm1d(700), nn.Dropout(0.1), nn.Linear(700, 40))
for module in (model[0], model):
    isoshard.fully_shard(module)
optimizer = torch.optim.AdamW(model.parameters())
checkpoints = isoshard.Checkpoints(folder / "checkpoints", every=10**6, signals=())
for step in range(checkpoints.load_latest(model, optimizer) or 0, steps):
    for _ in isoshard.micro_batches(model, 5):
        loss = (model(x := torch.randn(4, 40)) - x).square().mean()
        reach("backward")
        loss.backward()
    reach("update")
    optimizer.step()
    optimizer.zero_grad()
    checkpoints.save(step + 1, model, optimizer, extra=step + 1)
    if dist.get_rank() == 0:
        say(f"step {step + 1} on {dist.get_world_size()}")
    time.sleep(0.4 * (folder / "slow").exists())
whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.state_dict().values()]
if dist.get_rank() == 0:
    say(f"hash {hashlib.sha256(b''.join(each.numpy().tobytes() for each in whole)).hexdigest()[:16]}")
dist.destroy_process_group()
