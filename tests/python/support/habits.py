"""Training scripts that are composed from ordinary habits. They run with or without the switch."""

import contextlib
import copy
import itertools
import random
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import isoshard
from checks import as_bytes, rank, ranks, switch_on, whole

BATCH, EPOCHS, STEPS_PER_EPOCH, WIDTH, LATE = 3, 2, 3, 4, 3

CHOICES = {
    "loop": ["unmarked", "unmarked", "micro_batches"],
    "wrapping": ["fully_shard", "replicate"],
    "count": [2, 4, 6, 8],
    "data": [
        *("indexed", "own shuffle", "global shuffle", "random rows", "random rows ahead", "one iterator"),
        *("distributed", "distributed", "distributed ahead", "distributed in steps", "distributed early"),
        *("plain loader", "shuffled loader"),
    ],
    "augments": [False, True],
    "draws": ["none", "none", "dropout", "input", "NumPy input", "loss", "step", "gradients"],
    "draws_from": [0, LATE],
    "seeding": ["none", "alike", "alike", "by rank", "by rank after wrapping", "each epoch", "NumPy"],
    "skips_sync": [False, True],
    "validation": ["none", "no_grad", "with graph", "random", "rank 0", "training mode", "with graph in training mode"],
    "schedule": ["none", "linear", "plateau", "own plateau"],
    "models": ["one", "batch norm", "average norm", "two", "teacher"],
    "extra": ["none", "none", "second loss", "unfreezing", "late penalty", "late buffer", "late gather", "loose"],
    "precision": ["fp32", "bf16", "fp16", "scaled fp16", "scaled fp16"],
    "clips": [False, True],
    "validates_late": [False, True],  # After the next step's first batch has been read.
    "resumes_at": [None, None, 2, 3],
}


@dataclass(frozen=True)
class Habits:
    loop: str = "unmarked"
    wrapping: str = "fully_shard"
    count: int = 4
    data: str = "indexed"
    augments: bool = False
    draws: str = "none"
    draws_from: int = 0
    seeding: str = "alike"
    skips_sync: bool = False
    validation: str = "none"
    schedule: str = "none"
    models: str = "one"
    extra: str = "none"
    precision: str = "fp32"
    clips: bool = False
    validates_late: bool = False
    resumes_at: int | None = None

    @classmethod
    def drawn(cls, seed):
        """Few habits differ from the plainest script's, or nearly all scripts would be refused."""
        generator = random.Random(seed)
        names = {"loop", "wrapping", "count", "data", *generator.sample(sorted(CHOICES), generator.randint(1, 7))}
        return cls(**{name: generator.choice(CHOICES[name]) for name in sorted(names)})

    @property
    def has_loader(self):
        return "distributed" in self.data or "loader" in self.data

    @property
    def is_random(self):
        has_random_data = self.data in ("global shuffle", "random rows", "random rows ahead", "shuffled loader")
        return has_random_data or self.draws != "none" or self.augments or self.validation == "random"


class Rows(Dataset):
    def __init__(self, habits):
        size = habits.count * BATCH * STEPS_PER_EPOCH
        self.rows = torch.randn(size, WIDTH, generator=torch.Generator().manual_seed(1))
        self.augments = habits.augments and habits.has_loader

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + (np.random.rand() + random.random() if self.augments else 0)


class Network(nn.Sequential):
    def __init__(self, habits):
        norms = {"batch norm": nn.BatchNorm1d(WIDTH), "average norm": nn.BatchNorm1d(WIDTH, momentum=None)}
        dropout = nn.Dropout(0.25 if habits.draws == "dropout" else 0)
        middle = norms.get(habits.models, nn.Identity())
        super().__init__(nn.Linear(WIDTH, WIDTH, bias=False), middle, nn.Tanh(), dropout, nn.Linear(WIDTH, WIDTH))
        self.register_buffer("shift", torch.zeros(WIDTH))
        self.follows_inputs = False
        generator = torch.Generator().manual_seed(2)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -1, 1, generator=generator)

    def forward(self, x):
        if self.follows_inputs and self.training:
            self.shift += 0.01 * x.detach().mean(0)
        return super().forward(x + self.shift)


class Script:
    """`is_plain` leaves isoshard out, for one process."""

    def __init__(self, habits, is_plain):
        self.habits, self.is_plain, self.step = habits, is_plain, 0
        self.is_marked = habits.loop == "micro_batches"
        self.inputs = []
        self.seed("alike", 3), self.seed("by rank", 3 + rank()), self.seed("NumPy", 3)
        self.model = Network(habits)
        self.parts = nn.ModuleList([self.model, *[Network(habits)] * (habits.models == "two")])
        self.teacher = copy.deepcopy(self.model).requires_grad_(False) if habits.models == "teacher" else None
        for module in [] if is_plain else [*self.parts, *filter(None, [self.teacher])]:
            getattr(isoshard, habits.wrapping)(module)
        self.seed("by rank after wrapping", 3 + rank())
        self.shard = self.model[0].weight
        self.loose = nn.Parameter(torch.ones(()), requires_grad=False)
        self.model[0].requires_grad_(habits.extra != "unfreezing")
        loose = [self.loose] * (habits.extra == "loose")
        self.optimizer = torch.optim.SGD([*self.parts.parameters(), *loose], 0.05, momentum=0.5)
        # Its scale is small, so that some values underflow.
        self.scaler = torch.amp.GradScaler("cpu", 2.0**-10, growth_interval=2, enabled="scaled" in habits.precision)
        self.dataset = Rows(habits)
        self.sampler = DistributedSampler(self.dataset, ranks(), rank(), seed=4)
        sampler = self.sampler if "distributed" in habits.data else None
        self.loader = DataLoader(self.dataset, BATCH, habits.data == "shuffled loader", sampler)

    def seed(self, habit, seed):
        if self.habits.seeding == habit:
            np.random.seed(seed) if habit == "NumPy" else torch.manual_seed(seed)

    def run(self, history, until=EPOCHS * STEPS_PER_EPOCH):
        """Adds the state after each update to `history`."""
        for epoch in range(self.step // STEPS_PER_EPOCH, EPOCHS):
            self.seed("each epoch", epoch)
            self.sampler.set_epoch(epoch)
            self.begin_epoch(epoch)
            while self.step < min(until, (epoch + 1) * STEPS_PER_EPOCH):
                self.take_step()
                history.append(self.state())
                if not self.habits.validates_late:
                    self.validate()
            if self.step == until:
                return

    def begin_epoch(self, epoch):
        habits, rows = self.habits, self.dataset.rows
        own = torch.Generator().manual_seed(epoch) if habits.data == "own shuffle" else None
        self.table = (
            rows[torch.randperm(len(rows), generator=own)] if "shuffle" in habits.data.split() else rows
        ).split(BATCH)
        self.batches = iter(self.loader if habits.has_loader else self.table)
        per_step = habits.count if self.is_marked else habits.count // ranks()
        for _ in range(self.step % STEPS_PER_EPOCH * per_step):
            next(self.batches)
        self.ahead = self.fetch() if "ahead" in habits.data or "early" in habits.data else None

    def fetch(self):
        if "random rows" in self.habits.data:
            return self.dataset.rows[torch.randint(len(self.dataset), (BATCH,))]
        return next(self.batches, None)

    def batch_for(self, k, read):
        if self.habits.data == "distributed ahead":
            batch, self.ahead = self.ahead, self.fetch()
            return batch
        if self.ahead is not None:
            return self.ahead
        if read:
            return read[k if len(read) == self.habits.count else k // ranks()]
        if self.habits.data in ("indexed", "own shuffle", "global shuffle"):
            return self.table[self.step % STEPS_PER_EPOCH * self.habits.count + k]
        return self.fetch()

    def draws(self, habit):
        return self.habits.draws == habit and self.step >= self.habits.draws_from

    def has(self, extra):
        return self.habits.extra == extra and self.step >= LATE

    def take_step(self):
        habits, count = self.habits, self.habits.count
        self.model.follows_inputs = self.has("late buffer")
        self.model[0].requires_grad_(habits.extra != "unfreezing" or self.step >= LATE)
        self.loose.requires_grad_(self.has("loose"))
        scale = 1 + torch.rand(()) if self.draws("step") else 1
        own = range(count) if self.is_marked else range(rank(), count, ranks())
        reads_all = habits.data == "distributed in steps" or (self.is_marked and "loader" in habits.data)
        read = list(itertools.islice(self.batches, len(own))) if reads_all else []
        for k in isoshard.micro_batches(self.model, count) if self.is_marked and not self.is_plain else own:
            if habits.skips_sync and not self.is_plain:
                self.model.set_requires_gradient_sync(k == own[-1] or self.is_marked)
            x = self.batch_for(k, read) * scale
            if habits.validates_late and k == own[0] and not self.is_marked:
                self.validate()
            x = x + torch.randn_like(x) if self.draws("input") else x
            x = x + np.random.rand() if self.draws("NumPy input") else x
            self.inputs.append(tuple(x.flatten().tolist()))
            with self.autocast():
                loss = self.loss_of(x)
            self.ahead = self.fetch() if habits.data == "random rows ahead" else self.ahead
            self.scaler.scale(loss / len(own)).backward()
            self.ahead = self.fetch() if habits.data == "distributed early" else self.ahead
            if habits.extra == "second loss":
                with self.autocast():
                    loss = self.model(-x).float().square().mean()
                self.scaler.scale(loss / len(own)).backward()
        self.scaler.unscale_(self.optimizer)
        if habits.clips:
            nn.utils.clip_grad_norm_(self.parts.parameters(), 0.3)
        for parameter in self.model.parameters() if self.draws("gradients") else ():
            if parameter.grad is not None:
                parameter.grad.mul_(1 + random.random())
        if habits.schedule == "linear":
            self.optimizer.param_groups[0]["lr"] = 0.05 / (1 + self.step)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.step += 1
        if hasattr(self.teacher, "reshard"):
            self.teacher.reshard()
        with torch.no_grad():
            for old, new in (
                zip(self.teacher.parameters(), self.model.parameters(), strict=True) if self.teacher else ()
            ):
                old.copy_(0.5 * (old + new))

    def autocast(self):
        precision = self.habits.precision
        return torch.autocast("cpu", torch.bfloat16 if precision == "bf16" else torch.float16, precision != "fp32")

    def loss_of(self, x):
        with torch.no_grad():
            target = x if self.teacher is None else self.teacher(x.flip(1))
        output = x
        for part in self.parts:
            output = part(output)
        if self.has("late gather") and ranks() > 1:
            dist.all_gather(everyone := [torch.empty_like(target) for _ in range(ranks())], target)
            target = target + torch.stack(everyone).mean()
        elif self.has("late gather"):
            target = target + target.mean()
        target = target + torch.randn_like(target) if self.draws("loss") else target
        loss = (output.float() - target).square().mean() * self.loose
        if self.has("late penalty"):
            product = self.shard @ self.shard.T
            penalty = product.square().sum()
            loss = loss + 0.01 * (penalty.full_tensor() if hasattr(penalty, "full_tensor") else penalty)
        return loss

    def validate(self):
        way, rows = self.habits.validation, self.dataset.rows
        if (
            way == "none"
            or self.step not in (2, LATE)
            or (way == "rank 0" and rank() > 0 and self.habits.wrapping == "replicate")
        ):
            return
        is_own = self.habits.schedule == "own plateau"
        self.model.train("training mode" in way)
        with contextlib.nullcontext() if "graph" in way else torch.no_grad():
            x = rows[torch.randint(len(rows), (5,))] if way in ("random", "rank 0") else rows[rank() * is_own :][:5]
            loss = self.model(x).square().mean().item()
        self.model.train()
        if hasattr(self.model, "reshard"):
            self.model.reshard()
        if "plateau" in self.habits.schedule and way != "rank 0":
            self.optimizer.param_groups[0]["lr"] = 0.05 / (1 + loss)

    @property
    def everything(self):
        return nn.ModuleList([self.parts, *filter(None, [self.teacher])])

    def state(self):
        return {name: whole(value).clone() for name, value in self.everything.state_dict().items()}


def run_plain(habits):
    Script(habits, is_plain=True).run(history := [])
    return history


def run_switched(habits, saves=None, resumes=None, allow=(), is_raw=False):
    """Returns the state after each update, any refusal, and the inputs."""
    switch_on(allow=allow)
    script, history, refusal = Script(habits, is_plain=False), [], None
    try:
        if resumes:
            extra = isoshard.load(resumes, script.everything, script.optimizer)
            script.step = extra["step"]
            script.scaler.load_state_dict(extra["scaler"])
        script.run(history, *[habits.resumes_at] * bool(saves))
        if saves:
            extra = {"step": script.step, "scaler": script.scaler.state_dict()}
            isoshard.save(saves, script.everything, script.optimizer, extra=extra)
    except RuntimeError as error:
        if not str(error).startswith("isoshard: "):
            raise
        refusal = str(error)
    return history if is_raw else [*map(as_bytes, history)], refusal, script.inputs
