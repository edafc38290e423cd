"""torchao's tensors come back with their own codes and scales, on any number of ranks."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import isoshard
from checks import assert_same_bits, run_backwards, whole, wrap
from isoshard.__main__ import main

WIDTH = 96


def quantize(layer, kind):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.prototype.quantized_training import Int8QuantizedTrainingLinearWeight
    from torchao.quantization import Int8WeightOnlyConfig, IntxWeightOnlyConfig, PerTensor, quantize_
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

    configs = {"int8": Int8WeightOnlyConfig(), "one scale": Int8WeightOnlyConfig(granularity=PerTensor())}
    configs |= {"int4": IntxWeightOnlyConfig(torch.int4), "int2": IntxWeightOnlyConfig(torch.int2)}
    if kind in configs:
        quantize_(layer, configs[kind])
    elif kind == "nf4":
        layer.weight = nn.Parameter(to_nf4(layer.weight.detach(), 16, 4), requires_grad=False)
    elif kind == "int8 training":
        layer.weight = nn.Parameter(Int8QuantizedTrainingLinearWeight.from_float(layer.weight))
    else:
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        return convert_to_float8_training(layer, config=config)
    return layer


def build(kind, seed):
    torch.manual_seed(seed)
    return nn.Sequential(quantize(nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False), kind), nn.Linear(WIDTH, 2))


def loss_of(model, x):
    return model(x).square().sum()


def save_quantized(folder, kind):
    isoshard.save(folder / "now", model := wrap(build(kind, 1), dtype=None))
    checkpoints = isoshard.Checkpoints(folder, signals=())
    checkpoints.save(1, model)
    checkpoints.wait()


def resume_quantized(folder, kind):
    batches, plain = list(torch.randn(6, 16, WIDTH, generator=torch.Generator().manual_seed(1))), build(kind, 1)
    for batch in batches:
        loss_of(plain, batch).backward()
    for name in ("now", "step-00000001"):
        model = wrap(build(kind, 2), dtype=None)
        run_backwards(model, loss_of, batches)
        model.zero_grad()
        isoshard.load(folder / name, model)
        gradients = run_backwards(model, loss_of, batches)
        assert_same_bits({"": gradients["1.weight"]}, {"": plain[1].weight.grad})


@pytest.mark.parametrize("kind", ["int8", "one scale", "int4", "nf4", "int8 training", "float8 training"])
def test_a_quantized_model_resumes_on_any_ranks_and_exports_its_values(cluster, tmp_path, kind):
    cluster.run(save_quantized, 2, folder=tmp_path, kind=kind)
    for count in (1, 2, 3):
        cluster.run(resume_quantized, count, folder=tmp_path, kind=kind)
    assert main(["export", str(tmp_path), str(tmp_path / "out.safetensors")]) == 0
    weight = build(kind, 1)[0].weight
    values = (
        weight._tensor if "float8" in kind else weight.get_original_weight() if kind == "nf4" else weight.dequantize()
    )
    assert torch.equal(load_file(tmp_path / "out.safetensors")["0.weight"], values)


@pytest.mark.parametrize("other", ["int2", "int8"])
def test_another_way_of_quantizing_is_refused_before_anything_changes(tmp_path, other):
    isoshard.save(tmp_path, wrap(build("int4", 1), dtype=None))
    with pytest.raises(RuntimeError, match="'model.0.weight' was saved as .*int4.*Quantize the model as it was"):
        isoshard.load(tmp_path, model := wrap(build(other, 2), dtype=None))
    assert torch.equal(whole(model[1].weight), build(other, 2)[1].weight)


def train_in_8_bits(folder, first, last):
    from torchao.optim import AdamW8bit

    torch.manual_seed(first)
    model = wrap(nn.Sequential(nn.Linear(256, WIDTH, bias=False)), dtype=None)
    optimizer = AdamW8bit(model.parameters())
    isoshard.load(folder, model, optimizer) if first else None
    for step in range(first, last):
        run_backwards(model, loss_of, list(torch.randn(6, 3, 256, generator=torch.Generator().manual_seed(step))))
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
        optimizer.zero_grad()
    isoshard.save(folder, model, optimizer)
    return whole(model[0].weight).tolist()


def test_an_optimizer_with_quantized_state_goes_on_with_the_same_bits(cluster, tmp_path):
    undisturbed = cluster.run(train_in_8_bits, 2, folder=tmp_path, first=0, last=4)[0]
    cluster.run(train_in_8_bits, 2, folder=tmp_path, first=0, last=2)
    assert cluster.run(train_in_8_bits, 3, folder=tmp_path, first=2, last=4)[0] == undisturbed
