"""What DDP scripts do with their module after training: they save it whole, export it or trace it."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import isoshard
from checks import assert_same_bits, gradients_of, rank

pytestmark = [pytest.mark.devices("cpu"), pytest.mark.ranks(2, transports=["shm"])]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)
        self.block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.block(self.embed(tokens)))


class WithoutIsoshard(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("isoshard"), (module, name)
        return super().find_class(module, name)


WAYS = {
    "pickle": lambda model, _: WithoutIsoshard(io.BytesIO(pickle.dumps(model))).load(),
    "pickled copy": lambda model, _: WithoutIsoshard(io.BytesIO(pickle.dumps(copy.deepcopy(model)))).load(),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "trace": lambda model, x: torch.jit.trace(model, x),
    "script": lambda model, _: torch.jit.script(model),
    "fx": lambda model, _: torch.fx.symbolic_trace(model),
}


@pytest.mark.parametrize("way", WAYS)
def test_one_rank_takes_a_plain_model_out_and_training_goes_on(way):
    if way in ("trace", "script") and not hasattr(torch.jit, way):
        pytest.skip("this torch has no TorchScript")
    plain, model, tokens = Tagger().eval(), Tagger().eval(), torch.arange(6)
    isoshard.replicate(model.block), isoshard.replicate(model)
    model(tokens).sum().backward()
    if rank() == 0:
        assert WAYS[way](model, tokens)(tokens.flip(0)).equal(plain(tokens.flip(0)))
    model.zero_grad()
    model(tokens[rank() :: 2]).sum().backward()
    for half in (tokens[::2], tokens[1::2]):
        (plain(half).sum() / 2).backward()
    torch.testing.assert_close(gradients_of(model), gradients_of(plain))


def test_what_cannot_work_names_a_fix(tmp_path):
    model, ones = isoshard.replicate(nn.Linear(2, 2)), torch.ones(2)
    casting = isoshard.replicate(nn.Linear(2, 2), mp_policy=isoshard.MixedPrecisionPolicy(torch.bfloat16))
    for other in (casting, isoshard.fully_shard(nn.Linear(2, 2))):
        with pytest.raises(RuntimeError, match="cannot be exported or traced. Load its full state_dict"):
            torch.export.export(other, (ones,))
    with pytest.raises(NotImplementedError, match="Remove register_comm_hook"):
        model.register_comm_hook(None, print)
    with pytest.raises(TypeError, match="Use deepcopy"):
        copy.copy(model)
    with pytest.raises(TypeError, match="Use the plain optimizer"):
        isoshard.save(tmp_path / "saved", model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))


class Graph(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("edges", torch.eye(3).roll(1, 0).to_sparse())

    def forward(self, x):
        return torch.sparse.mm(self.edges, torch.sparse.mm(x, self.weight)).square().sum()


def test_sparse_buffers_and_inputs_work():
    torch.manual_seed(0)
    plain, inputs = Graph(), [(torch.eye(3) * scale).to_sparse() for scale in (1, 2)]
    model = isoshard.replicate(copy.deepcopy(plain))
    model(inputs[rank()]).backward()
    ((plain(inputs[0]) + plain(inputs[1])) / 2).backward()
    assert_same_bits({"weight": model.weight.grad}, {"weight": plain.weight.grad})
