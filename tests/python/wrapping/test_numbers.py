"""Python numbers that a script reads from its shards."""

import pytest
import torch.distributed as dist

from checks import rank, wrap
from models import Perceptron, feature_batches, square_loss


@pytest.mark.ranks(2, 3)
def test_item_of_a_reduction_over_shards_is_the_whole_tensors():
    model, plain, batch = wrap(Perceptron(), dtype=None), Perceptron(), feature_batches(1)[0]
    seen = {model: {}, plain: {}}
    for each in (model, plain):
        for name, parameter in each.named_parameters():
            note = lambda p, name=name, into=seen[each]: into.update({name: p.grad.norm().item()})  # noqa: E731
            parameter.register_post_accumulate_grad_hook(note)
        (square_loss(each, batch) * (dist.get_world_size() if each is plain else 1)).backward()
    assert seen[model] == pytest.approx(seen[plain], rel=1e-5) and seen[plain]
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert float(ours.grad.abs().sum()) == pytest.approx(float(theirs.grad.abs().sum()), rel=1e-5)
        assert ours.detach().max().item() == theirs.max().item()


@pytest.mark.ranks(2, transports=["shm"])
def test_reading_one_on_a_single_rank_is_an_error_on_all():
    model, batch = wrap(Perceptron(), dtype=None), feature_batches(1)[0]
    square_loss(model, batch).backward()
    with pytest.raises(RuntimeError, match=r"item\(\) of a sum over shards, which every rank must call"):
        next(model.parameters()).grad.norm().item() if rank() == 0 else model(batch)
