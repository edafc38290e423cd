"""Wraps a model, runs this rank's micro-batches, and compares with the reference."""

import gc

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import isoshard
import reference
from models import next_token_loss, token_batches

STRATEGIES = ("full", "zero2", "replicate")


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def device():
    return torch.get_default_device().type


def wrap(model, strategy="full", dtype=torch.bfloat16, units=None, mean=False, **policy):
    policy = isoshard.MixedPrecisionPolicy(param_dtype=dtype, **policy)
    for module in [*(getattr(model, "blocks", []) if units is None else units), model]:
        if strategy == "replicate":
            isoshard.replicate(module, mp_policy=policy)
        else:
            isoshard.fully_shard(module, mp_policy=policy, reshard_after_forward=strategy == "full")
    if not mean:
        isoshard.set_gradient_reduce_sum(model)
    return model


def switch_on(seed=0, **options):
    """For tests with the mark `reproducible`. The models of earlier tests must be gone."""
    gc.collect()
    isoshard.reproducible(seed, **options)
    gc.collect()  # The switch held the last one until now.


def as_bytes(tensors):
    """For a rank's result, which is compared in another process."""
    return {name: None if tensor is None else _bytes_of(tensor).numpy().tobytes() for name, tensor in tensors.items()}


def whole(tensor):
    """An offloaded shard goes back to its mesh's device first."""
    if not isinstance(tensor, DTensor):
        return tensor
    if tensor.device_mesh.device_type == "cuda" and dist.is_initialized() and "gloo" in dist.get_backend():
        return whole_through_the_host(tensor).cuda()
    return tensor.to(tensor.device_mesh.device_type).full_tensor()


def whole_through_the_host(tensor):
    """`full_tensor` can crash on CUDA over Gloo."""
    mesh = tensor.device_mesh
    names = mesh.mesh_dim_names or tuple(map(str, range(mesh.ndim)))
    with torch.device("cpu"):
        twin = DeviceMesh.from_group(mesh.get_all_groups(), "cpu", mesh.mesh, mesh_dim_names=names)
        layout = {"shape": tensor.shape, "stride": tensor.stride()}
        return DTensor.from_local(tensor.to_local().cpu(), twin, tensor.placements, **layout).full_tensor()


def _is_cut_by_rows(tensor):
    is_plain_shard = ranks() > 1 and isinstance(tensor, DTensor) and type(tensor.to_local()) is torch.Tensor
    return is_plain_shard and (tensor.placements, tensor.device_mesh.mesh.tolist()) == ((Shard(0),), [*range(ranks())])


def whole_copies(named):
    """Tensors that are cut by rows share one collective, since one for each would take most of a test's time."""
    cut = {name: tensor for name, tensor in named.items() if _is_cut_by_rows(tensor) and tensor.numel()}
    copies = {name: None if t is None or name in cut else whole(t).clone() for name, t in named.items()}
    if not cut:
        return copies
    sizes = [-(-len(tensor) // ranks()) * tensor.nbytes // len(tensor) for tensor in cut.values()]
    mine = torch.zeros(sum(sizes), dtype=torch.uint8)
    for tensor, place in zip(cut.values(), mine.split(sizes), strict=True):
        place[: tensor.to_local().nbytes] = tensor.to_local().flatten().contiguous().view(torch.uint8)
    dist.all_gather(everyone := [torch.empty_like(mine) for _ in range(ranks())], mine)
    for (name, tensor), rows in zip(cut.items(), torch.stack(everyone).split(sizes, 1), strict=True):
        copies[name] = rows.flatten()[: tensor.nbytes].clone().view(tensor.dtype).view(tensor.shape)
    return copies


def _by_plain_name(model):
    named = model.named_parameters()
    return {name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", ""): p for name, p in named}


@torch.no_grad()
def gradients_of(model):
    return whole_copies({name: parameter.grad for name, parameter in _by_plain_name(model).items()})


@torch.no_grad()
def weights_of(model):
    return whole_copies({name: parameter.detach() for name, parameter in _by_plain_name(model).items()})


def run_backwards(model, loss_of=next_token_loss, batches=None):
    for batch in (token_batches() if batches is None else batches)[rank() :: ranks()]:
        loss_of(model, batch).backward()
    return gradients_of(model)


def _bytes_of(tensor):
    """All NaNs count as one value, and the two zeros as two."""
    if tensor.is_floating_point() and tensor.element_size() > 1:
        tensor = torch.where(tensor.isnan(), torch.nan, tensor)
    return tensor.detach().flatten().contiguous().view(torch.uint8).cpu()


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys(), actual.keys() ^ expected.keys()
    for name, wanted in expected.items():
        got = actual[name]
        assert (got is None) == (wanted is None), f"{name}: only one side is None"
        if wanted is not None:
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"{name}: {got.dtype} {got.shape}"
            assert torch.equal(_bytes_of(got), _bytes_of(wanted)), f"{name}: off by {relative_error(got, wanted):.1e}"


def relative_error(actual, expected):
    actual, expected = actual.cpu(), expected.cpu()
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_close(actual, expected, tolerance):
    """For what docs/numerics.md promises only to rounding."""
    assert actual.keys() == expected.keys(), actual.keys() ^ expected.keys()
    for name, wanted in expected.items():
        assert (actual[name] is None) == (wanted is None), f"{name}: only one side is None"
        if wanted is not None and not torch.equal(actual[name], wanted):
            assert relative_error(actual[name], wanted) < tolerance, name


def assert_meets_contract(model, strategy, loss_of=next_token_loss, batches=None, dtype=torch.bfloat16, units=None):
    """For fp32 parameters in SUM mode, so the reference is not told how many ranks there are. Returns the model."""
    batches = token_batches() if batches is None else batches
    expected = reference.gradients(model, loss_of, batches, dtype=dtype)
    assert_same_bits(run_backwards(wrap(model, strategy, dtype, units), loss_of, batches), expected)
    return model
