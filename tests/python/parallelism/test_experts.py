"""Expert parallelism: each rank of a pair holds half of the experts, which serve both ranks' tokens."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp._fully_shard import _fsdp_common, _fsdp_init
from torch.distributed.nn.functional import all_to_all_single
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.data import DataLoader

import isoshard
from checks import assert_close, assert_same_bits, device, gradients_of, rank, ranks, weights_of
from models import feature_batches, square_loss

pytestmark = [
    pytest.mark.devices("cpu"),
    pytest.mark.skipif(not hasattr(_fsdp_common, "ShardPlacementResult"), reason="this torch has one mesh a unit"),
]


class Block(nn.Module):
    """The first half of a batch's rows goes to the first half of the experts."""

    pair = None

    def __init__(self):
        super().__init__()
        self.dense, self.experts = nn.Linear(6, 6), nn.Parameter(torch.randn(4, 6, 6) / 3)

    def forward(self, batches):
        """Plain, it takes a pair's batches together, so that each operator sees what it does on ranks."""
        if self.pair is None:
            x = torch.stack([self.dense(batch).tanh() for batch in batches])
            served = [self.serve(x[:, 2 * half : 2 * half + 2], own) for half, own in enumerate(self.experts.chunk(2))]
            return torch.cat(served, 1)
        x = self.exchange(self.dense(batches).tanh())
        return self.exchange(self.serve(x.view(2, 2, 6), self.experts.to_local()).flatten(0, 1))

    @staticmethod
    def serve(x, experts):
        return (x.transpose(0, 1).contiguous() @ experts).transpose(0, 1)

    def exchange(self, x):
        return all_to_all_single(torch.empty(x.shape), x.contiguous(), group=self.pair)


def plain_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(Block(), Block())


def parallel_model(seed=0, replicas=1, **options):
    model = plain_model(seed)
    dense = init_device_mesh(device(), (replicas, ranks() // replicas), mesh_dim_names=("copy", "dp"))
    sparse = init_device_mesh(device(), (replicas, ranks() // replicas // 2, 2), mesh_dim_names=("copy", "edp", "ep"))
    info = _fsdp_init._get_mesh_info(sparse["copy", "edp"])

    def place(parameter):
        return _fsdp_common.ShardPlacementResult(Shard(1), info) if parameter.ndim == 3 else None

    for block in model:
        block.pair = sparse.get_group("ep")
        block.experts = nn.Parameter(distribute_tensor(block.experts.data, sparse["ep"], [Shard(0)]))
        isoshard.fully_shard(block, mesh=dense, shard_placement_fn=place, **options)
    return isoshard.fully_shard(model, mesh=dense)


def summing(model):
    isoshard.set_gradient_reduce_sum(model)
    return model


def expected_for(batches):
    model = plain_model()
    for first in range(0, len(batches), 2):
        square_loss(model, batches[first : first + 2]).backward()
    return gradients_of(model)


def run(model, batches):
    for batch in batches[rank() :: ranks()]:
        square_loss(model, batch).backward()
    return gradients_of(model)


def experts_in(tensors):
    return {name: tensor for name, tensor in tensors.items() if "experts" in name}


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("reshard_after_forward", [True, False])
def test_experts_get_the_left_fold_over_their_own_mesh_on_any_number_of_ranks(reshard_after_forward):
    model, batches = summing(parallel_model(reshard_after_forward=reshard_after_forward)), feature_batches(8)
    for _ in range(3):  # The last is replayed.
        model.zero_grad()
        gradients, expected = run(model, batches), expected_for(batches)
        assert_same_bits(experts_in(gradients), experts_in(expected))
        assert_close(gradients, expected, 1e-6)


@pytest.mark.ranks(4, transports=["shm"])
def test_clipping_a_step_and_a_checkpoint_span_the_meshes(tmp_path):
    def step(model, optimizer):
        gradients = run(model, feature_batches(4))
        norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).double().norm()
        assert isoshard.clip_grad_norm_(model.parameters(), 0.1) == norm.float()
        optimizer.step()
        optimizer.zero_grad()

    model, resumed = summing(parallel_model()), summing(parallel_model(seed=1, replicas=2))
    optimizer, its_optimizer = isoshard.AdamW(model.parameters()), isoshard.AdamW(resumed.parameters())
    step(model, optimizer)
    isoshard.save(tmp_path, model, optimizer)
    isoshard.load(tmp_path, resumed, its_optimizer)
    isoshard.load(tmp_path, plain := plain_model(seed=2))
    assert_same_bits(weights_of(plain), weights_of(model))
    step(model, optimizer), step(resumed, its_optimizer)
    assert_same_bits(weights_of(resumed), weights_of(model))


@pytest.mark.ranks(4)
@pytest.mark.filterwarnings("ignore:isoshard. with gradient synchronisation off")
def test_what_adds_up_without_synchronisation_is_cleared_and_exchanged_on_both_meshes():
    model, batches = summing(parallel_model()), feature_batches(8)
    model.set_requires_gradient_sync(False)
    run(model, batches[:4])
    with pytest.raises(RuntimeError, match="cannot see the gradient of 'experts'"):
        torch.optim.SGD([model[1].experts]).step()
    model.zero_grad()
    run(model, batches[:4])
    model.set_requires_gradient_sync(True)
    assert_close(run(model, batches[4:]), expected_for(batches), 1e-6)


@pytest.mark.ranks(2)
def test_a_fillers_rank_keeps_what_other_ranks_tokens_gave_its_experts():
    model, batches, plain = summing(parallel_model()), feature_batches(3), plain_model()
    sampler = isoshard.MicroBatchSampler(batches, 1, 3, shuffle=False)
    for _, batch in next(sampler.steps(DataLoader(batches, batch_sampler=sampler))).run(model):
        square_loss(model, batch[0]).backward()
    square_loss(plain, batches).backward()
    assert_close(gradients_of(model), gradients_of(plain), 1e-6)


@pytest.mark.ranks(4, transports=["shm"])
def test_auxiliary_losses_count_the_tokens_of_all_ranks():
    model, batches = summing(parallel_model()), feature_batches(4)
    losses = isoshard.ExpertLosses(model, [torch.ones(4)])
    losses.router_z(0, model(batches[rank()])).backward()
    expected = (plain := plain_model())(batches).logsumexp(-1).square().mean()
    expected.backward()
    assert losses.router_z_value() == pytest.approx(expected.item(), rel=1e-6)
    assert_close(gradients_of(model), gradients_of(plain), 1e-5)


@pytest.mark.ranks(4, transports=["shm"])
def test_the_default_mean_is_refused_and_the_fix_that_it_names_gives_the_mean():
    model, batches = parallel_model(), feature_batches(4)
    with torch.no_grad():
        model(batches[rank()])
    with pytest.raises(RuntimeError, match=r"^isoshard: .*'experts' of '0'.* set_gradient_divide_factor\(4\)"):
        run(model, batches)
    for block in model:
        block.set_gradient_divide_factor(4)
    assert_close(run(model, batches), {name: total / 4 for name, total in expected_for(batches).items()}, 1e-6)


def with_own_experts(has_root=True):
    """Each rank has one expert, in a unit of its own."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    isoshard.fully_shard(model[1], mesh=init_device_mesh(device(), (1, 2), mesh_dim_names=("edp", "ep"))["edp"])
    isoshard.fully_shard(model if has_root else model[0])
    return model


@pytest.mark.ranks(2, transports=["shm"])
def test_experts_in_a_unit_of_their_own_need_a_factor_once_they_are_trained():
    model, batch = with_own_experts(), feature_batches(1)[0]
    model[1].requires_grad_(False)
    square_loss(model, batch).backward()
    model[1].requires_grad_(True)
    with pytest.raises(RuntimeError, match="'weight' of '1' would be divided by 1"):
        model(batch)
    model[1].set_gradient_divide_factor(1)  # As a trainer that scales them by hand would say.
    square_loss(model, batch).backward()
    torch.manual_seed(0)
    square_loss(plain := nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)), batch).backward()
    assert torch.equal(model[1].weight.grad.to_local(), plain[1].weight.grad)


@pytest.mark.ranks(2, transports=["shm"])
def test_with_no_wrapped_root_the_optimizers_first_step_is_refused():
    model = with_own_experts(has_root=False)
    square_loss(model, feature_batches(1)[0]).backward()
    with pytest.raises(RuntimeError, match=r"set_gradient_divide_factor\(2\)"):
        torch.optim.SGD(model.parameters()).step()


@pytest.mark.ranks(2, transports=["shm"])
def test_ignored_experts_are_refused_under_the_mean_too():
    block, mesh = Block(), init_device_mesh(device(), (2,))
    block.experts = nn.Parameter(distribute_tensor(block.experts.data, mesh, [Shard(0)]))
    isoshard.fully_shard(block, mesh=mesh, ignored_params={block.experts})
    with pytest.raises(RuntimeError, match="'experts' of 'Block'.* a fully_shard call of their own"):
        block(feature_batches(1)[0])


@pytest.mark.ranks(2, transports=["shm"])
def test_experts_with_no_mesh_of_their_own_are_refused_and_not_told_to_be_ignored():
    block, mesh = Block(), init_device_mesh(device(), (dist.get_world_size(),))
    block.experts = nn.Parameter(distribute_tensor(block.experts.data, mesh, [Shard(0)]))
    with pytest.raises(NotImplementedError, match="through shard_placement_fn") as error:
        isoshard.fully_shard(block, mesh=init_device_mesh(device(), (1, 2)))
    assert "ignored_params" not in str(error.value)
