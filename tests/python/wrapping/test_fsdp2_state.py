"""FSDP2's private state, as trainers read it. Where stock FSDP2 has an answer, ours must be the same."""

import pytest
import torch
from torch.distributed import fsdp
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp._fully_shard._fsdp_state import _get_module_fsdp_state
from torch.distributed.tensor import DTensor

import isoshard
import reference
from checks import assert_same_bits, gradients_of, rank, wrap
from models import Perceptron, feature_batches, square_loss

POLICY = fsdp.MixedPrecisionPolicy(torch.bfloat16)


def readings(library):
    model = Perceptron()
    library.fully_shard(list(model.blocks[:2]), mp_policy=POLICY)
    library.fully_shard(model.blocks[2], mp_policy=POLICY)
    library.fully_shard(model, mp_policy=POLICY)
    model.blocks[2].set_reshard_after_backward(False)
    model.blocks[2].set_gradient_divide_factor(3.0)
    model._get_fsdp_state()._lazy_init()
    states = [module._get_fsdp_state() for module in (model, *model.blocks)]
    with torch.no_grad():
        model.blocks[0](feature_batches(1)[0])
    seen = [states[1] is states[2], states[1]._modules_to_run_forward == {model.blocks[1]}]
    for module, state in zip((model, *model.blocks), states, strict=True):
        assert state is fsdp.fully_shard.state(module) is library.fully_shard.state(module)
        assert state is _get_module_fsdp_state(module) and module in _module_state_mapping
        seen += [
            state._is_root,
            state._mp_policy,
            state._device,
            len(state._modules),
            state._comm_ctx is states[0]._comm_ctx,
        ]
        listed = [states.index(each) for each in state._state_ctx.all_states]
        # Torch 2.10 and 2.11 repeat a list's state for each of its modules.
        seen.append(list(dict.fromkeys(listed)) if library is fsdp else listed)
        if group := state._fsdp_param_group:
            seen += [group.reshard_after_backward, group.reduce_grads, group.gradient_divide_factor, group.is_unsharded]
            seen += [group.mesh_info.shard_mesh_size, group.mesh_info.shard_mesh_rank]
            seen += [(p.sharded_param.shape, p.param_dtype, p._module_info.param_name) for p in group.fsdp_params]
    states[1]._post_forward(model.blocks[0], None, None)
    states[1]._modules_to_run_forward.clear()
    return [*seen, isinstance(model.blocks[0][0].weight, DTensor)]


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["shm"])
def test_what_trainers_read_is_what_fsdp2_says():
    assert readings(isoshard) == readings(fsdp)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:isoshard. with gradient synchronisation off")
def test_post_backward_exchanges_what_has_added_up_and_torchs_own_setters_work():
    model, batches = wrap(Perceptron(), dtype=None), feature_batches(2)
    fsdp.FSDPModule.set_requires_gradient_sync(model, False)
    square_loss(model, batches[rank()]).backward()
    assert all(parameter.grad is None for parameter in model.parameters())
    fsdp.FSDPModule.set_requires_gradient_sync(model, True)
    root = isoshard.fully_shard.state(model)
    for state in root._state_ctx.all_states:
        if state._fsdp_param_group:
            state._fsdp_param_group.post_backward()
    root._root_post_backward_final_callback()
    assert_same_bits(gradients_of(model), reference.gradients(Perceptron(), square_loss, batches))


def test_what_is_lacking_is_named_and_a_write_is_never_ignored():
    state = wrap(Perceptron()).blocks[0]._get_fsdp_state()
    lacking = {"_training_state": state, "_pre_backward": state, "all_gather_stream": state._comm_ctx}
    for name, view in (lacking | {"post_forward_mesh_info": state._fsdp_param_group}).items():
        with pytest.raises(AttributeError, match=rf"private FSDP\w+\.{name} has no counterpart"):
            getattr(view, name)
    with pytest.raises(AttributeError, match="_mp_policy would have no effect"):
        state._mp_policy = POLICY


def test_options_that_only_tune_fsdp2_get_one_notice():
    isoshard._wrap.api.modules._note_no_tuning.cache_clear()
    model = wrap(Perceptron())
    with pytest.warns(UserWarning, match="have no effect here") as notices:
        model.set_allocate_memory_from_process_group_for_comm(True)
        model._set_unshard_async_op(True)
    assert len(notices) == 1
