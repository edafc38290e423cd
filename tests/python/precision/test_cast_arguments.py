"""A forward gets cast copies of its arguments. What it does to them reaches the caller, as in plain PyTorch."""

import collections
import dataclasses

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import isoshard

pytestmark = pytest.mark.ranks(1)

FINE = 1 + 2**-20  # bf16 would round it.


class Block(nn.Linear):
    def __init__(self, body):
        super().__init__(2, 2)
        self.body = body

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def unit(body, **policy):
    return isoshard.fully_shard(Block(body), mp_policy=isoshard.MixedPrecisionPolicy(torch.bfloat16, **policy))


def fine():
    return torch.full([2], FINE)


@dataclasses.dataclass(slots=True)
class Cache:
    keys: list
    last: torch.Tensor
    length: int = 0


def test_changes_to_containers_reach_the_callers_and_its_tensors_stay_its_own():
    def body(_, losses, again, *, state):
        assert losses is again and losses[0].dtype == state["cache"].last.dtype == torch.bfloat16
        losses.insert(0, "first")
        del state["old"]
        state["new"].append(1)
        state["cache"].keys.append("key")
        state["cache"].length += 1

    loss, cache = fine(), Cache([key := fine()], last := fine())
    losses, keys, state = [loss], cache.keys, collections.defaultdict(list, cache=cache, old=fine())
    unit(body)(losses, losses, state=state)
    assert losses[0] == "first" and losses[1] is loss and len(losses) == 2
    assert list(state) == ["cache", "new"] and state["cache"] is cache and state["new"] == [1]
    assert cache.keys is keys and keys[0] is key and keys[1] == "key" and cache.last is last and cache.length == 1


@pytest.mark.parametrize("output_dtype", [None, torch.float16])
def test_a_container_that_is_returned_is_the_callers(output_dtype):
    def body(block, losses):
        losses.append(block.weight.sum())
        return block.bias * 2, losses

    block, losses = unit(body, output_dtype=output_dtype), [first := fine()]
    for count in (2, 3):
        output, returned = block(losses)
        assert returned is losses and len(losses) == count and losses[0] is first
        assert output.dtype == losses[-1].dtype == (output_dtype or torch.bfloat16)
    sum(losses[1:]).backward()
    assert block.weight.grad.to_local().tolist() == [[2, 2], [2, 2]]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_write_to_a_cast_tensor_reaches_the_callers(mode):
    block = unit(lambda _, cache: cache["keys"][1:].fill_(3))
    with mode():
        block(cache := {"keys": fine()})
    assert cache["keys"].tolist() == [FINE, 3]


def test_gradients_flow_through_such_a_write():
    block, total = unit(lambda block, total: total.add_(block.bias).sum()), torch.zeros(2)
    block(total)
    (total * 3).sum().backward()
    assert block.bias.grad.to_local().tolist() == [3, 3]


def test_a_checkpoint_in_the_unit_recomputes_with_the_casts():
    def body(block, inputs):
        return checkpoint(lambda inputs: nn.Linear.forward(block, inputs[0]).square(), inputs, use_reentrant=False)

    block, plain = unit(body), Block(body).bfloat16()
    plain.load_state_dict({name: value.to_local() for name, value in block.state_dict().items()})
    block([fine()]).sum().backward()
    plain([fine().bfloat16()]).sum().backward()
    assert torch.equal(block.weight.grad.to_local(), plain.weight.grad.float())


def test_changing_both_the_copy_and_the_original_is_refused():
    losses = [fine()]
    with pytest.raises(RuntimeError, match="^isoshard: 'Block' was given a copy of a list"):
        unit(lambda _, given: (given.append(1), losses.append(2)))(losses)
