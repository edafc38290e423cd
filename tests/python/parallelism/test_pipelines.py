"""`torch.distributed.pipelining`, with isoshard in each stage."""

import inspect

import pytest
import torch
from torch.distributed import fsdp, pipelining

import isoshard
import reference
from checks import assert_close, assert_same_bits, gradients_of, weights_of
from models import feature_batches
from pipelines import LOOPED, SCHEDULES, V_SHAPED, Model, Pipeline, loss_of

pytestmark = [
    pytest.mark.devices("cpu"),
    pytest.mark.filterwarnings("ignore:isoshard. with gradient synchronisation off"),
]


def shard(module, mesh, library=isoshard, **options):
    for each in (*module.blocks, module):
        library.fully_shard(each, mesh=mesh, **options)


def shard_for_sums(module, mesh):
    shard(module, mesh)
    isoshard.set_gradient_reduce_sum(module)


def own_part(tensors, like):
    return {name: tensors[name] for name in like}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", SCHEDULES)
def test_every_schedule_gives_fsdp2s_bits_over_several_steps(name):
    def train(library):
        pipeline = Pipeline(name, lambda *args: shard(*args, library, reshard_after_forward=False), 8, scale_grads=True)
        optimizer = torch.optim.SGD(pipeline.parameters(), 0.01)
        for batches in torch.stack(feature_batches(24)).chunk(3):
            optimizer.zero_grad()
            pipeline.step(list(batches))
            optimizer.step()
        return pipeline.collect(weights_of)

    assert_same_bits(train(isoshard), train(fsdp))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", LOOPED + V_SHAPED)
def test_blocks_that_reshard_and_a_deferred_wait_give_plain_pytorchs_gradients(name):
    has_option = "defer_reduce_grad_wait" in inspect.signature(pipelining.ScheduleLoopedBFS).parameters
    pipeline = Pipeline(name, shard_for_sums, 8, **({"defer_reduce_grad_wait": True} if has_option else {}))
    batches = feature_batches(16)
    pipeline.step(batches[:8]), pipeline.step(batches[8:])
    gradients = pipeline.collect(gradients_of)
    assert_close(gradients, own_part(reference.gradients(Model(), loss_of, batches), gradients), 1e-6)


@pytest.mark.ranks(4, transports=["shm"])
@pytest.mark.parametrize("name", ["1F1B", "ZBVZeroBubble"])
def test_clipping_and_a_checkpoint_span_the_stages(name, tmp_path):
    pipeline, whole = Pipeline(name, shard_for_sums, 8), Model()
    optimizers = [isoshard.AdamW(module.parameters()) for module in pipeline.modules]
    pipeline.step(feature_batches(8))
    torch.distributed.all_gather_object(
        stages := [None, None], pipeline.collect(gradients_of), pipeline.mesh.get_group("pp")
    )
    for parameter_name, parameter in whole.named_parameters():
        parameter.grad = (stages[0] | stages[1])[parameter_name]
    norm = torch.cat([parameter.grad.flatten() for parameter in whole.parameters()]).double().norm().float()
    first = pipeline.parameters()[0]
    assert isoshard.clip_grad_norm_(first, torch.inf) == first.grad.full_tensor().double().norm().float()
    assert isoshard.clip_grad_norm_(pipeline.parameters(), torch.inf, pp_mesh=pipeline.mesh["pp"]) == norm
    assert isoshard.clip_grad_norm_(pipeline.parameters(), 0.1) == norm
    for optimizer in optimizers:
        optimizer.step()
    isoshard.save(tmp_path, pipeline.modules, optimizers)
    torch.distributed.barrier()

    isoshard.clip_grad_norm_(whole.parameters(), 0.1)
    isoshard.AdamW(whole.parameters()).step()
    isoshard.load(tmp_path, unsplit := isoshard.fully_shard(Model(seed=1)))
    assert_same_bits(weights_of(unsplit), weights_of(whole))
    resumed = Pipeline(name, shard_for_sums, 8, model_options={"seed": 2})
    its_optimizers = [isoshard.AdamW(module.parameters()) for module in resumed.modules]
    isoshard.load(tmp_path, resumed.modules, its_optimizers)
    for each, its in ((pipeline, optimizers), (resumed, its_optimizers)):
        for optimizer in its:
            optimizer.zero_grad()
        each.step(feature_batches(8))
        for optimizer in its:
            optimizer.step()
    assert_same_bits(resumed.collect(weights_of), pipeline.collect(weights_of))


@pytest.mark.ranks(4, transports=["shm"])
@pytest.mark.parametrize("name", ["GPipe", "Interleaved1F1B"])
def test_every_stage_reads_the_steps_loss_without_the_run_that_finds_the_shapes(name):
    def loss_fn(output, target):
        return loss.of(int(target[0]), output.square().sum(-1))

    pipeline, batches = Pipeline(name, shard_for_sums, 8, loss_fn), feature_batches(8)
    weights = [torch.arange(4.0) + k for k in range(8)]
    loss = isoshard.StepLoss(pipeline.modules, pipeline.own(weights), pp_mesh=pipeline.mesh["pp"])
    pipeline.step(batches, [torch.full((4,), k // 2) for k in range(8)])
    plain, weights = Model(), torch.stack(weights)
    expected = (plain(torch.stack(batches)).square().sum(-1) * weights).sum() / weights.sum()
    expected.backward()
    assert loss.value() == pytest.approx(expected.item(), rel=1e-6)
    assert_close(gradients := pipeline.collect(gradients_of), own_part(gradients_of(plain), gradients), 1e-5)
    if not pipeline.is_last:
        with pytest.raises(RuntimeError, match="Give StepLoss pp_mesh"):
            isoshard.StepLoss(pipeline.modules, []).value()


@pytest.mark.ranks(4, transports=["shm"])
def test_replicated_stages_keep_the_order_and_refuse_a_split_backward():
    def replicate(module, mesh):
        isoshard.set_gradient_reduce_sum(isoshard.replicate(module, mesh=mesh))

    pipeline, batches = Pipeline("1F1B", replicate, 8), feature_batches(8)
    pipeline.step(batches)
    gradients = pipeline.collect(gradients_of)
    assert_same_bits(gradients, own_part(reference.gradients(Model(), loss_of, batches), gradients))
    with pytest.raises(NotImplementedError, match="splits the backward needs fully_shard"):
        Pipeline("InterleavedZeroBubble", replicate, 8).step(batches)
