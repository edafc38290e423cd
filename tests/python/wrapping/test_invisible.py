"""Code that does not know of the wrapping gets what it would from the plain model, or is told what to do."""

import copy
import json

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, parametrize

import reference
from checks import STRATEGIES, assert_close, assert_same_bits, gradients_of, rank, run_backwards, weights_of, wrap
from models import Perceptron, feature_batches, square_loss

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


@pytest.mark.ranks(2)
@every_strategy
@pytest.mark.parametrize("kind", ["tensors", "parameters", "another model's"])
def test_a_functional_call_computes_with_its_tensors_and_changes_nothing(strategy, kind):
    model, other = wrap(Perceptron(), strategy), Perceptron(seed=1 + rank() * (kind != "another model's"))
    batch, before = feature_batches(1)[0].bfloat16(), weights_of(other)
    expected = copy.deepcopy(other).bfloat16()(batch)
    given = dict((wrap(other, strategy) if kind == "another model's" else other).named_parameters())
    given = {name: p.detach() for name, p in given.items()} if kind == "tensors" else given
    for _ in range(2):
        assert torch.equal(func.functional_call(model, given, batch), expected)
    assert_same_bits(weights_of(other), before)
    batches = [batch.bfloat16() for batch in feature_batches(2)]
    expected = reference.gradients(Perceptron(), square_loss, batches, dtype=torch.bfloat16)
    assert_same_bits(run_backwards(model, square_loss, batches), expected)


@pytest.mark.ranks(2)
@every_strategy
def test_gradients_flow_through_a_functional_calls_tensors(strategy):
    def loss_of(model, x):
        return func.functional_call(model, {n: 2 * p for n, p in model.named_parameters()}, x).square().sum()

    batches = feature_batches(2)
    actual = run_backwards(wrap(Perceptron(), strategy, None, mean=True), loss_of, batches)
    assert_close(actual, reference.gradients(Perceptron(), loss_of, batches, 2, 2), 1e-6)


def tangent_by_duals(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "jvp": lambda model, x: func.jvp(model, (x,), (x.cos(),))[1],
    "duals": tangent_by_duals,
    "vmap": lambda model, x: func.vmap(model)(x),
    "grad": lambda model, x: func.grad(lambda y: model(y).sum())(x),
    "jacrev": lambda model, x: func.vmap(func.jacrev(model))(x),
    "jacfwd": lambda model, x: func.jacfwd(model)(x[0]),
}


@pytest.mark.ranks(2)
@every_strategy
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_model_trains_through_a_transform(strategy, transform):
    def loss_of(model, x):
        return TRANSFORMS[transform](model, x).square().sum()

    expected = reference.gradients(Perceptron(), loss_of, feature_batches(4))
    assert_same_bits(run_backwards(wrap(Perceptron(), strategy, None), loss_of, feature_batches(4)), expected)


@pytest.mark.ranks(2, transports=["shm"])
@every_strategy
def test_gradients_for_each_sample(strategy):
    def for_each_sample(model):
        weights = {name: parameter.detach() for name, parameter in Perceptron(seed=1).named_parameters()}
        gradient = func.grad(lambda weights, x: func.functional_call(model, weights, x).square().sum())
        return func.vmap(gradient, (None, 0))(weights, feature_batches(1)[0])

    assert_same_bits(for_each_sample(wrap(Perceptron(), strategy, None)), for_each_sample(Perceptron()))


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("strategy", ["full", "replicate"])
def test_transformers_knows_a_wrapped_model_by_its_class(strategy, tmp_path):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.MixtralConfig(**sizes, num_hidden_layers=1, num_key_value_heads=2, router_aux_loss_coef=0.5)
    model, ids = transformers.MixtralForCausalLM(config), torch.arange(6)[None]
    options = {"labels": ids, "output_router_logits": True, "output_hidden_states": True}
    expected = model(ids, **options)
    actual = wrap(model, strategy, None, [*model.model.layers, model.model])(ids, **options)
    assert torch.equal(actual.loss, expected.loss) and len(actual.hidden_states) == len(expected.hidden_states) == 2
    assert type(model).__name__ == "MixtralForCausalLM"
    if strategy == "replicate":
        model.save_pretrained(tmp_path)
        assert rank() or json.loads((tmp_path / "config.json").read_text())["architectures"] == ["MixtralForCausalLM"]


@pytest.mark.ranks(2, transports=["shm"])
def test_a_parametrization_can_be_removed_from_a_wrapped_module():
    torch.manual_seed(0)
    plain, layer = nn.Linear(6, 6), parametrizations.weight_norm(nn.Linear(6, 6))
    plain.load_state_dict({"weight": layer.weight, "bias": layer.bias})
    parametrize.remove_parametrizations(wrap(layer, "replicate", None), "weight")
    expected = reference.gradients(plain, square_loss, feature_batches(2))
    assert_same_bits(run_backwards(layer, square_loss, feature_batches(2)), expected)


class Normalised(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.norm = kind(6, affine=True, track_running_stats=True).bfloat16()
        self.weight = nn.Parameter(torch.ones(6, 2))

    def forward(self, x):
        self.product = torch.zeros(0, dtype=torch.bfloat16)
        torch.mm(x[0].T.float(), self.weight.detach(), out=self.product)
        return self.norm(x)


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_an_override_loses_no_update_of_statistics_or_out(kind):
    model = wrap(Normalised(kind), overrides={"norm.*": torch.float32})
    x, plain = torch.stack(feature_batches(3)).mT.bfloat16(), kind(6, affine=True, track_running_stats=True)
    model(x), plain(x.float())
    assert_close(
        dict(model.norm.named_buffers()), {n: b.to(model.norm.get_buffer(n)) for n, b in plain.named_buffers()}, 1e-2
    )
    assert torch.equal(model.product, x[0].T @ torch.ones(6, 2, dtype=torch.bfloat16))


@pytest.mark.ranks(2, transports=["shm"])
def test_a_shard_used_outside_its_unit_says_what_to_do():
    model, batch = wrap(Perceptron(), dtype=None), feature_batches(1)[0]
    layer = model.blocks[0][0]
    for use in (
        lambda: layer(batch),
        lambda: batch @ layer.weight.T,
        lambda: nn.functional.linear(batch, layer.weight),
    ):
        with pytest.raises(RuntimeError, match=r"^isoshard: .* call unshard\(\)"):
            use()
    model.blocks[0].unshard()
    assert torch.equal(model.blocks[0][0](batch), Perceptron().blocks[0][0](batch))


class Projecting(torch.optim.SGD):
    """It keeps a plain tensor as its state, as several libraries' optimizers do."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad * torch.ones(parameter.shape))


@pytest.mark.ranks(2, transports=["shm"])
def test_an_optimizer_that_cannot_take_shards_is_named():
    model = wrap(Perceptron(), dtype=None)
    run_backwards(model, square_loss, feature_batches(2))
    with pytest.raises(RuntimeError, match="^isoshard: Projecting cannot update sharded .* isoshard.replicate"):
        Projecting(model.parameters()).step()
    assert gradients_of(model)["blocks.0.0.weight"].any()
