"""Compiled models under the switch: what runs for a micro-batch does not depend on what its rank ran before."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import isoshard
from checks import as_bytes, rank, ranks, switch_on, weights_of
from isoshard._switch import compiling

pytestmark = [pytest.mark.reproducible, pytest.mark.devices("cpu")]
LENGTHS = [40, 7, 5, 100, 6, 23, 9, 2, 31, 12, 8, 3]  # More than the eight that torch would compile.


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.score, self.out = nn.Linear(16, 16), nn.Linear(16, 2)

    def forward(self, x, count, scale):
        return self.out(((self.score(x) @ x.mT * scale).softmax(-1) @ x).sum(1) / count)


def telling_backend(graph, examples):
    """Like Inductor, it rounds by whether its graph is general, and by the example that it was given."""
    sizes = [size for each in examples for size in (each.shape if isinstance(each, torch.Tensor) else [each])]
    is_general = any(isinstance(size, torch.SymInt) for size in sizes) or any(each.dim() == 0 for each in examples)
    factor = 1 + 2**-20 * (1 + is_general + sum(getattr(getattr(size, "node", None), "hint", size) for size in sizes))
    return lambda *inputs: [output * factor for output in graph(*inputs)]


def train(lengths, steps=range(2), marks=False, save=None, resume=None, **options):
    torch.compiler.reset()
    switch_on()
    model = Pooling()
    model.compile(**options)
    isoshard.set_gradient_reduce_sum(isoshard.fully_shard(model))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if resume:
        isoshard.load(resume, model, optimizer)
    for step in steps:
        for length in (lengths[::-1] if step % 2 else lengths)[rank() :: ranks()]:
            x = torch.randn(2, length, 16, generator=torch.Generator().manual_seed(step + length))
            if marks:
                torch._dynamo.mark_dynamic(x, 1)
            model(x, length, 1 / length).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    if save:
        isoshard.save(save, model, optimizer)
    return as_bytes(weights_of(model))


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"marks": True}, {"fullgraph": True}], ids=str)
@pytest.mark.sampled(4)
def test_many_lengths_give_one_result_on_any_rank_count_and_after_a_resume(cluster, options, tmp_path):
    options = options | {"lengths": LENGTHS, "backend": telling_backend}
    cluster.run(train, 3, steps=[0], save=tmp_path, **options)
    assert cluster.run(train, 2, steps=[1], resume=tmp_path, **options)[0] == cluster.run(train, 1, **options)[0]


def test_inductor_gives_one_result_on_any_rank_count(cluster, is_thorough):
    lengths, counts = (LENGTHS, (2, 3, 1)) if is_thorough else (LENGTHS[:2], (2, 1))
    first, *others = (cluster.run(train, count, lengths=lengths, timeout=1200)[0] for count in counts)
    assert all(other == first for other in others)


@pytest.mark.ranks(1)
def test_a_jagged_tensor_is_compiled_for_the_size_of_its_values():
    switch_on()
    counter = CompileCounter()
    compiled = torch.compile(lambda x: x.relu(), backend=counter)
    for lengths in ([2, 3], [2, 5], [3, 2], [9, 9]):
        x = torch.nested.nested_tensor([torch.randn(length, 4) for length in lengths], layout=torch.jagged)
        assert torch.equal(compiled(x).values(), x.values().relu())
    assert counter.frame_count == 3


@pytest.mark.ranks(1)
def test_a_function_that_never_settles_gets_advice_and_then_an_error():
    switch_on()
    compiled = torch.compile(lambda x, step: x + step, backend="eager")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiling, "MOST_COMPILATIONS", 10)
        compiling._warn_of_time.cache_clear()
        with pytest.warns(UserWarning, match="Pad batches to a few lengths"):
            assert [compiled(torch.ones(()), step).item() for step in range(10)] == list(range(1, 11))
        with pytest.raises(RuntimeError, match="^isoshard: a function has been compiled 10 times.*as tensors"):
            compiled(torch.ones(()), 10)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("stance", ["eager_then_compile", "aot_eager_then_compile", "eager_on_recompile"])
def test_a_stance_that_goes_by_earlier_calls_is_refused(stance):
    switch_on()
    with pytest.raises(RuntimeError, match=f"^isoshard: .*'{stance}'.*Remove the call of set_stance"):
        torch.compiler.set_stance(stance)
    with torch.compiler.set_stance("force_eager"):
        assert torch.compile(torch.compiler.is_compiling)() is False
