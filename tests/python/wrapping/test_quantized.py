"""Quantized tensor subclasses from torchao and bitsandbytes, and the gather protocol that FSDP2 defines for them."""

import copy
from types import MethodType

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard
from torch.utils._pytree import tree_map_only

import isoshard
import reference
import simulator
from checks import STRATEGIES, assert_same_bits, device, run_backwards, wrap
from models import Perceptron, feature_batches, square_loss

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)
WIDTH = 64


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.adapter = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return (self.base(x) + self.adapter(x)).tanh()


def build(make_base):
    torch.manual_seed(0)
    return nn.Sequential(*(Adapted(make_base()) for _ in range(2)))


def frozen_linear():
    return nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)


def torchao_int8():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    layer = frozen_linear()
    quantize_(layer, Int8WeightOnlyConfig())
    return layer


def torchao_int4():
    from torchao.quantization import IntxWeightOnlyConfig, quantize_

    layer = frozen_linear()
    quantize_(layer, IntxWeightOnlyConfig(torch.int4))
    return layer


class Nf4Linear(nn.Module):
    def __init__(self):
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

        super().__init__()
        self.weight = nn.Parameter(to_nf4(torch.randn(WIDTH, WIDTH), 16, 4), requires_grad=False)

    def forward(self, x):
        return nn.functional.linear(x, self.weight)


def torchao_int8_training():
    from torchao.prototype.quantized_training import Int8QuantizedTrainingLinearWeight

    layer = frozen_linear()
    layer.weight = nn.Parameter(Int8QuantizedTrainingLinearWeight.from_float(layer.weight))
    return layer


def bitsandbytes_4bit(storage=torch.uint8):
    if device() == simulator.DEVICE:
        pytest.skip("bitsandbytes does not know the simulator")
    from bitsandbytes.nn import Linear4bit

    return Linear4bit(WIDTH, WIDTH, bias=False, quant_type="nf4", quant_storage=storage).to(device())


def loss_of(model, x):
    return model(x).float().square().sum()


def inputs():
    return list(torch.randn(6, 3, WIDTH, generator=torch.Generator().manual_seed(1)))


def plain_gradients(model, batches):
    """In fp32, the plain loop is the contract."""
    for batch in batches:
        loss_of(model, batch).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_trains_as_plain(make_base, strategy):
    model = build(make_base)
    wrap(model, strategy, torch.float32, units=list(model))
    expected = plain_gradients(build(make_base), inputs())
    for _ in range(2):
        model.zero_grad()
        assert_same_bits(run_backwards(model, loss_of, inputs()), expected)
    return model


@pytest.mark.ranks(2)
@every_strategy
@pytest.mark.parametrize("make_base", [torchao_int8, torchao_int4, Nf4Linear, torchao_int8_training, bitsandbytes_4bit])
def test_quantized_layers_give_the_plain_gradients(strategy, make_base):
    assert_trains_as_plain(make_base, strategy)


@pytest.mark.ranks(3, transports=["shm"])
def test_uneven_quantized_shards_hold_only_their_rows():
    weight = assert_trains_as_plain(torchao_int8, "full")[0].base.weight
    assert weight._local_tensor.qdata.untyped_storage().nbytes() <= 22 * WIDTH
    assert_trains_as_plain(bitsandbytes_4bit, "full")


@pytest.mark.ranks(2, transports=["shm"])
def test_4bit_codes_in_floating_storage_are_not_cast():
    def make_base():
        return bitsandbytes_4bit(torch.float32)

    batches = [x.bfloat16() for x in inputs()]
    expected = reference.gradients(build(make_base), loss_of, batches, dtype=torch.bfloat16, overrides={"*base*": None})
    assert_same_bits(run_backwards(wrap(build(make_base)), loss_of, batches), expected)


@pytest.mark.ranks(2, transports=["shm"])
def test_a_4bit_model_resumes_only_over_the_same_base(tmp_path):
    isoshard.save(tmp_path, wrap(build(bitsandbytes_4bit), dtype=None))
    model = wrap(build(bitsandbytes_4bit), dtype=None)
    isoshard.load(tmp_path, model)
    assert_same_bits(run_backwards(model, loss_of, inputs()), plain_gradients(build(bitsandbytes_4bit), inputs()))
    with pytest.raises(RuntimeError, match="same pretrained weights|has shape"):
        isoshard.load(tmp_path, wrap(nn.Sequential(*(Adapted(bitsandbytes_4bit()) for _ in range(2)))))


class Opaque(torch.Tensor):
    """A wrapper that says nothing of what it holds."""

    def __new__(cls, values):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=values.device)

    def __init__(self, values):
        self.values_ = values

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        result = func(*tree_map_only(Opaque, lambda tensor: tensor.values_, args), **(kwargs or {}))
        keeps_class = func.overloadpacket.__name__ in ("detach", "split", "clone", "view")
        return tree_map_only(torch.Tensor, cls, result) if keeps_class else result


class SentAsHalf(Opaque):
    """Travels in fp16, and is widened into memory of its own."""

    def fsdp_pre_all_gather(self, mesh):
        return (self.values_.half(),), "note"

    def fsdp_post_all_gather(self, outputs, metadata, param_dtype, *, out=None):
        assert metadata == "note"
        if out is not None:
            out.data.copy_(outputs[0][: len(out)])
            return None
        whole = outputs[0].to(param_dtype)
        return whole, (whole,)


class SentPadded(SentAsHalf):
    def fsdp_pre_all_gather(self, mesh, outer_size, outer_stride, module, mp_policy):
        assert isinstance(module, nn.Linear) and mp_policy.param_dtype == torch.float32
        missing = -(-outer_size[0] // mesh.size()) - len(self)
        return (nn.functional.pad(self.values_, (0, 0, 0, missing)).half(),), "note"


def with_weights_of(model, wrapper):
    model = copy.deepcopy(model)
    for block in model:
        block.base.weight = nn.Parameter(wrapper(block.base.weight.detach()))
    return model


def rounded_to_half():
    return nn.Linear(WIDTH, WIDTH).half().float()


@pytest.mark.ranks(2, 3)
def test_the_gather_protocol_with_either_signature_frees_what_it_computes():
    plain, seen = build(rounded_to_half), []
    model = with_weights_of(plain, SentAsHalf if torch.distributed.get_world_size() == 2 else SentPadded)
    wrap(model, dtype=torch.float32, units=list(model))
    model[0].base.register_forward_pre_hook(
        lambda layer, _: seen.append((layer.weight, layer.weight.untyped_storage()))
    )
    assert_same_bits(run_backwards(model, loss_of, inputs()), plain_gradients(plain, inputs()))
    assert seen[0][0] is seen[-1][0] and seen[0][1].nbytes() == 0


def send_as_half(shard, mesh):
    return (shard.half(),), None


def widen(shard, outputs, metadata, param_dtype, *, out=None):
    if out is None:
        return outputs[0].to(param_dtype), ()
    out.data.copy_(outputs[0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("steps_before", [0, 2])
def test_hooks_on_one_shard_count_from_when_they_are_set_until_they_are_removed(steps_before):
    plain, batches = Perceptron(), feature_batches(4)
    model, rounded = wrap(copy.deepcopy(plain), dtype=None), copy.deepcopy(plain)
    rounded.blocks[1][0].half().float()
    rounded.blocks[1][0].bias = plain.blocks[1][0].bias

    def assert_trains_like(twin):
        assert_same_bits(run_backwards(model, square_loss, batches), reference.gradients(twin, square_loss, batches))
        model.zero_grad()

    for _ in range(steps_before):
        assert_trains_like(plain)
    shard = model.blocks[1][0].weight._local_tensor
    shard.fsdp_pre_all_gather, shard.fsdp_post_all_gather = MethodType(send_as_half, shard), MethodType(widen, shard)
    assert_trains_like(rounded)
    del shard.fsdp_pre_all_gather, shard.fsdp_post_all_gather
    assert_trains_like(plain)


class Contagious(Opaque):
    """Every operator returns one, so its gradient is one too."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        result = func(*tree_map_only(Opaque, lambda tensor: tensor.values_, args), **(kwargs or {}))
        return args[0] if func.overloadpacket.__name__.endswith("_") else tree_map_only(torch.Tensor, cls, result)

    def fsdp_pre_all_gather(self, mesh):
        return (self.values_,), None

    def fsdp_post_all_gather(self, outputs, metadata, param_dtype, *, out=None):
        return None if out is not None else (Contagious(outputs[0]), outputs)


@pytest.mark.ranks(2)
def test_a_gradient_that_is_a_subclass_is_summed_as_its_plain_values():
    plain, batches = Perceptron(), feature_batches(4)
    model = copy.deepcopy(plain)
    model.blocks[1][0].weight = nn.Parameter(Contagious(model.blocks[1][0].weight.detach()))
    expected = reference.gradients(plain, square_loss, batches)
    assert_same_bits(run_backwards(wrap(model, dtype=None), square_loss, batches), expected)


class SentWithScales(Opaque):
    """Each column has a scale, which travels along another dimension than the values do."""

    def fsdp_pre_all_gather(self, mesh):
        scales = torch.full(self.shape[1:], 2.0 ** mesh.get_local_rank())
        return (self.values_ / scales, torch.distributed.fsdp.AllGatherInput(scales, dim=-1)), None

    def fsdp_post_all_gather(self, outputs, metadata, param_dtype, *, out=None):
        whole = outputs[0].view(-1, len(outputs[1])) * outputs[1]
        return (whole, (whole,)) if out is None else out.data.copy_(whole)


@pytest.mark.ranks(2)
def test_the_gather_protocol_follows_a_cut_along_another_dimension():
    if not hasattr(torch.distributed.fsdp, "AllGatherInput"):
        pytest.skip("this torch has no AllGatherInput")
    plain, batches = Perceptron(), feature_batches(4)
    model = copy.deepcopy(plain)
    model.blocks[1][0].weight = nn.Parameter(SentWithScales(model.blocks[1][0].weight.detach()))
    isoshard.fully_shard(model, shard_placement_fn=lambda parameter: Shard(-1))
    isoshard.set_gradient_reduce_sum(model)
    assert_same_bits(run_backwards(model, square_loss, batches), reference.gradients(plain, square_loss, batches))


@pytest.mark.ranks(3, transports=["shm"])
def test_what_cannot_be_sharded_is_refused_by_name():
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    refused = {
        "Opaque, which has no fsdp_pre_all_gather": with_weights_of(build(frozen_linear), Opaque),
        "SentAsHalf, whose fsdp_pre_all_gather needs equal shards": with_weights_of(build(frozen_linear), SentAsHalf),
        "Int8Params": build(lambda: Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False)),
        "Params4bit, which is not quantized": build(lambda: Linear4bit(WIDTH, WIDTH)),
    }
    for message, model in refused.items():
        with pytest.raises(NotImplementedError, match=rf"'0\.base\.weight' of 'Sequential' is a {message}"):
            isoshard.fully_shard(model)
