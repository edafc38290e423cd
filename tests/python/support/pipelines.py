"""A model of four parts, under any of torch's schedules."""

import torch
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh

from checks import device, ranks

SINGLE = ["GPipe", "1F1B"]
LOOPED = ["LoopedBFS", "Interleaved1F1B", "InterleavedZeroBubble"]
V_SHAPED = ["ZBVZeroBubble", "DualPipeV"]
SCHEDULES = SINGLE + LOOPED + V_SHAPED


class Model(nn.Module):
    """A stage keeps the names that its parts have in the whole."""

    def __init__(self, parts=range(4), dropout=0.0, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        blocks = [nn.Sequential(nn.Linear(6, 7), nn.Dropout(dropout), nn.Tanh(), nn.Linear(7, 6)) for _ in range(4)]
        self.parts = nn.ModuleDict({str(number): blocks[number] for number in parts})

    @property
    def blocks(self):
        return list(self.parts.values())

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def squared_error(output, target):
    return (output.float() - target).square().sum()


def loss_of(model, batch):
    return squared_error(model(batch.to(next(model.parameters()).dtype)), batch)


class Stage(pipelining.PipelineStage):
    def _get_init_p2p_neighbors_ops(self):
        """Torch 2.10 and 2.11 greet the next stage even if it is on the same rank, which Gloo cannot do."""
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.group_peer != self.group_rank]


class Pipeline:
    """Two stages deep, or four on two ranks. `wrap(module, mesh)` wraps each."""

    def __init__(self, name, wrap, micro_batches, loss_fn=squared_error, model_options=(), **options):
        self.mesh = init_device_mesh(device(), (2, ranks() // 2), mesh_dim_names=("pp", "dp"))
        place, self._share = self.mesh.get_coordinate()
        numbers = [place] if name in SINGLE else [place, place + 2 if name in LOOPED else 3 - place]
        count = 2 * len(numbers)
        self.modules = [
            Model(torch.arange(4).view(count, -1)[number].tolist(), **dict(model_options)) for number in numbers
        ]
        for module in self.modules:
            wrap(module, self.mesh["dp"])
        group, on = self.mesh.get_group("pp"), torch.device(device())
        stages = [
            Stage(module, number, count, on, group=group) for module, number in zip(self.modules, numbers, strict=True)
        ]
        self._is_first, self.is_last = 0 in numbers, count - 1 in numbers
        kind, chunks = getattr(pipelining, f"Schedule{name}"), micro_batches // self.mesh["dp"].size()
        self.schedule = kind(
            stages[0] if name in SINGLE else stages, chunks, loss_fn, **{"scale_grads": False} | options
        )

    def own(self, batches):
        return batches[self._share :: self.mesh["dp"].size()]

    def step(self, batches, targets=None, run="step"):
        x, target = torch.cat(self.own(batches)), torch.cat(self.own(batches if targets is None else targets))
        getattr(self.schedule, run)(*[x] * self._is_first, **({"target": target} if self.is_last else {}))

    def parameters(self):
        return [parameter for module in self.modules for parameter in module.parameters()]

    def collect(self, read):
        return {name: tensor for module in self.modules for name, tensor in read(module).items()}
