"""`dp_mesh_dims`."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor

import isoshard
import reference
from checks import assert_close, assert_same_bits, device, gradients_of, run_backwards, weights_of
from models import LanguageModel, feature_batches, next_token_loss, token_batches

Dims = getattr(fsdp, "DataParallelMeshDims", None)
pytestmark = [pytest.mark.devices("cpu"), pytest.mark.skipif(Dims is None, reason="this torch has no dp_mesh_dims")]
BF16 = isoshard.MixedPrecisionPolicy(torch.bfloat16)

LAYOUTS = {
    "sharded": ({"dp": 2, "tp": 2}, {"shard": "dp"}),
    "tensor-parallel first": ({"tp": 2, "dp": 2}, {"shard": "dp"}),
    "replicated": ({"dp": 2, "tp": 2}, {"replicate": "dp"}),
    "hsdp": ({"copy": 2, "dp": 2, "tp": 1}, {"replicate": "copy", "shard": "dp"}),
    "two that shard": ({"dp": 2, "cp": 1, "tp": 2}, {"shard": ("dp", "cp")}),
    "hsdp and two that shard": ({"copy": 1, "dp": 2, "cp": 2, "tp": 1}, {"replicate": "copy", "shard": ("dp", "cp")}),
}


def mesh_of(sizes):
    return init_device_mesh(device(), tuple(sizes.values()), mesh_dim_names=tuple(sizes))


class Mlp(nn.Module):
    CUTS = (("scale", None), ("up", 0), ("down", 1))

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.scale, self.up, self.down = map(nn.Parameter, (torch.randn(6), torch.randn(8, 6), torch.randn(5, 8)))

    def forward(self, x):
        return F.linear(F.linear(x * self.scale, self.up).tanh(), self.down)


def placements_on(mesh, dim, other=Replicate()):  # noqa: B008
    return [other if name != "tp" else Replicate() if dim is None else Shard(dim) for name in mesh.mesh_dim_names]


def as_dtensors(mesh):
    model = Mlp()
    for name, dim in Mlp.CUTS:
        setattr(model, name, nn.Parameter(distribute_tensor(getattr(model, name).data, mesh, placements_on(mesh, dim))))
    return model


def own_batch(mesh):
    """And all ranks' batches."""
    data = mesh.mesh.movedim(mesh.mesh_dim_names.index("tp"), -1).flatten(0, -2)
    batches = feature_batches(len(data))
    return batches[(data == dist.get_rank()).nonzero()[0, 0]], batches


@pytest.mark.ranks(4, transports=["shm"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sampled(2)
def test_dtensors_on_the_whole_mesh_are_stored_as_by_fsdp2_and_get_plain_pytorchs_gradients(layout):
    mesh, dims = mesh_of(LAYOUTS[layout][0]), Dims(**LAYOUTS[layout][1])
    model, (batch, batches) = isoshard.fully_shard(as_dtensors(mesh), mesh=mesh, dp_mesh_dims=dims), own_batch(mesh)
    if dims.shard is not None:
        stock = fsdp.fully_shard(as_dtensors(mesh), mesh=mesh, dp_mesh_dims=dims)
        for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
            assert (ours.device_mesh, ours.placements) == (theirs.device_mesh, theirs.placements)
            assert torch.equal(ours.to_local(), theirs.to_local())
    model.to_empty(device=device()).load_state_dict(Mlp().state_dict())
    output = model(DTensor.from_local(batch, mesh, placements_on(mesh, None, Shard(0))))
    output.redistribute(placements=placements_on(mesh, None, Shard(0))).to_local().square().sum().backward()
    expected = reference.gradients(Mlp(), lambda m, x: m(x).square().sum(), batches, len(batches), len(batches))
    assert_close(gradients_of(model), expected, 1e-6)
    norm = torch.cat([gradient.flatten() for gradient in gradients_of(model).values()]).double().norm()
    assert isoshard.clip_grad_norm_(model.parameters(), 1) == norm.float()


@pytest.mark.ranks(2)
def test_a_gradient_that_arrives_cut_over_the_data_ranks_counts_once():
    class Offsets(nn.Linear):
        def forward(self, x):
            return x * self.weight

    mesh, (x, y) = mesh_of({"dp": 2}), feature_batches(2)
    model = distribute_module(Offsets(6, 4, bias=False), mesh)
    isoshard.fully_shard(model, mesh=mesh, dp_mesh_dims=Dims(shard="dp"))
    isoshard.set_gradient_reduce_sum(model)
    model(distribute_tensor(x, mesh, [Shard(0)])).backward(distribute_tensor(y, mesh, [Shard(0)]))
    assert_same_bits(gradients_of(model), {"weight": x * y})


def annotated(mesh, **kinds):
    """Each rank has its part as a plain tensor, and its output is a partial sum."""
    spmd, model, group = pytest.importorskip("spmd_types"), Mlp(), mesh.get_group("tp")
    for name, dim in Mlp.CUTS:
        whole = getattr(model, name).data
        part = nn.Parameter(whole if dim is None else whole.chunk(group.size(), dim)[group.rank()].clone())
        kind = kinds.get(name, spmd.R if dim is None else spmd.S(dim))
        setattr(model, name, part if kind is None else spmd.assert_type(part, {group: kind}))
    return model


@pytest.mark.ranks(4)
@pytest.mark.parametrize("layout", ["sharded", "tensor-parallel first", "two that shard"])
def test_annotated_parts_stay_plain_and_partial_gradients_are_added_in_fp32(layout):
    mesh, dims = mesh_of(LAYOUTS[layout][0]), Dims(**LAYOUTS[layout][1])
    model, (batch, batches) = annotated(mesh), own_batch(mesh)
    isoshard.fully_shard(model, mesh=mesh, dp_mesh_dims=dims, mp_policy=BF16)
    isoshard.set_gradient_reduce_sum(model)
    assert_same_bits(weights_of(model), weights_of(Mlp()))
    model(batch).sum().backward()

    def gradients_of_part(part, x):
        twin = Mlp().bfloat16()
        twin.up.data, twin.down.data = twin.up.data.chunk(2)[part], twin.down.data.chunk(2, 1)[part].contiguous()
        return [gradient.float() for gradient in torch.autograd.grad(twin(x.bfloat16()).sum(), [*twin.parameters()])]

    def whole_gradients(x):
        scale, up, down = zip(gradients_of_part(0, x), gradients_of_part(1, x), strict=True)
        return sum(scale), torch.cat(up), torch.cat(down, 1)

    expected = map(sum, zip(*map(whole_gradients, batches), strict=True))
    assert_same_bits(gradients_of(model), dict(zip(("scale", "up", "down"), expected, strict=True)))


@pytest.mark.ranks(4, transports=["shm"])
def test_a_mesh_that_is_all_data_parallel_meets_the_contract_and_its_checkpoint_loads_anywhere(tmp_path):
    mesh, plain = mesh_of({"copy": 2, "dp": 2, "tp": 1}), LanguageModel(1, tied=True)
    model = copy.deepcopy(plain)
    for module in (*model.blocks, model):
        isoshard.fully_shard(module, mesh=mesh, dp_mesh_dims=Dims(shard="dp", replicate="copy"), mp_policy=BF16)
    isoshard.set_gradient_reduce_sum(model)
    expected = reference.gradients(plain, next_token_loss, token_batches(), dtype=torch.bfloat16)
    assert_same_bits(run_backwards(model), expected)
    isoshard.save(tmp_path, model)
    isoshard.load(tmp_path, other := isoshard.fully_shard(LanguageModel(1, tied=True, seed=1)))
    assert_same_bits(weights_of(other), weights_of(plain))


@pytest.mark.ranks(4, transports=["shm"])
def test_what_leaves_a_parameters_place_open_is_refused():
    spmd, mesh, dims = pytest.importorskip("spmd_types"), mesh_of({"dp": 2, "tp": 2}), Dims(shard="dp")
    refused = {
        "'scale' of 'Mlp' is a plain tensor": (annotated(mesh, scale=None), mesh, dims),
        "'up' of 'Mlp' has the spmd type V on the mesh's dimension 'tp'": (annotated(mesh, up=spmd.V), mesh, dims),
        "has spmd types. Pass the whole mesh": (annotated(mesh), mesh["dp"], None),
        r"be Replicate\(\) along the data-parallel": (as_dtensors(mesh), mesh, Dims(shard="tp")),
        r"names \['ep'\], and the mesh's dimensions are": (Mlp(), mesh, Dims(shard="ep")),
        "those that replicate before those that shard": (Mlp(), mesh, Dims(shard="dp", replicate="tp")),
    }
    for message, (model, on, names) in refused.items():
        with pytest.raises(ValueError, match=message):
            isoshard.fully_shard(model, mesh=on, dp_mesh_dims=names)
