"""`full_parameters`."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import isoshard
import reference
from checks import assert_same_bits, device, gradients_of, rank, run_backwards, weights_of, wrap
from models import VOCABULARY, LanguageModel, next_token_loss, token_batches

both_strategies = pytest.mark.parametrize("strategy", ["full", "replicate"])


def assert_is_and_trains_like(model, plain):
    assert_same_bits(weights_of(model), weights_of(plain))
    model.zero_grad()
    expected = reference.gradients(plain, next_token_loss, token_batches(), dtype=torch.bfloat16)
    assert_same_bits(run_backwards(model), expected)


@pytest.mark.ranks(3)
@both_strategies
def test_parameters_are_whole_copies_and_writes_do_not_last(strategy):
    model, plain = wrap(LanguageModel(1, tied=True), strategy), LanguageModel(1, tied=True)
    before = run_backwards(model)
    with isoshard.full_parameters(model):
        assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
        assert model.head.weight is model.embed.weight
        handed_over = model.state_dict()
        model.blocks[0].up.weight.data.zero_()
    assert_same_bits(gradients_of(model), before)
    assert_is_and_trains_like(model, plain)
    plain.blocks[0].up.weight.data.zero_()
    assert_same_bits(handed_over, plain.state_dict())


@pytest.mark.ranks(2)
def test_one_rank_can_run_the_model_alone_in_its_compute_dtype():
    model, tokens = wrap(LanguageModel(1)), token_batches()[0]
    with isoshard.full_parameters(model):
        if rank() == 1:
            output = model(tokens)
            assert torch.equal(output, LanguageModel(1).bfloat16()(tokens))
            with pytest.raises(RuntimeError, match="its gradient would be lost"):
                output.sum().backward()
    assert_is_and_trains_like(model, LanguageModel(1))


@pytest.mark.ranks(3)
@both_strategies
@pytest.mark.parametrize("part", ["", "blocks.0", "blocks.0.up"])
def test_the_first_ranks_writes_are_stored_in_the_same_parameters(strategy, part):
    model, plain = wrap(LanguageModel(1), strategy), LanguageModel(1)
    run_backwards(model)
    parameters = list(model.parameters())
    with isoshard.full_parameters(model.get_submodule(part), write_back=True), torch.no_grad():
        model.blocks[0].up.weight += 1 + rank()
    plain.blocks[0].up.weight.data += 1
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), parameters, strict=True))
    assert_is_and_trains_like(model, plain)


def grow(model, how, seed):
    rows = torch.randn(3, 22, generator=torch.Generator().manual_seed(seed), device="cpu").to(device())
    table = torch.cat([model.embed.weight.detach(), rows])
    if how == "data":
        model.embed.weight.data = table
    else:
        model.embed = nn.Embedding.from_pretrained(table, freeze=False)
        model.head.weight = model.embed.weight


@pytest.mark.ranks(2)
@both_strategies
@pytest.mark.parametrize("how", ["data", "module"])
def test_a_resized_table_is_sharded_again_and_stays_tied(strategy, how):
    model, plain = wrap(LanguageModel(1, tied=True), strategy), LanguageModel(1, tied=True)
    run_backwards(model)
    optimizer = torch.optim.SGD(model.parameters())
    with isoshard.full_parameters(model, write_back=True):
        grow(model, how, seed=rank())
    grow(plain, how, seed=0)
    assert isinstance(model.embed.weight, DTensor) == (strategy == "full")
    assert model.head.weight is model.embed.weight and len(model.head.weight) == VOCABULARY + 3
    assert_is_and_trains_like(model, plain)
    if how == "data":
        optimizer.step()
        assert optimizer.param_groups[0]["params"][0] is model.embed.weight


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["shm"])
def test_peft_merges_and_transformers_resizes_and_generates():
    import peft
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))
    plain = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model, prompt = isoshard.auto_shard(copy.deepcopy(plain)), torch.tensor([[1, 2]])

    def change(model):
        torch.manual_seed(1)
        merged = model.merge_and_unload()
        merged.resize_token_embeddings(35)
        return merged, merged.generate(prompt, max_new_tokens=2 + rank(), do_sample=False)

    with isoshard.full_parameters(model, write_back=True):
        _, text = change(model)
    merged, expected = change(plain)
    assert torch.equal(text, expected)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    assert_same_bits(weights_of(model), weights_of(plain))
    assert torch.equal(model(prompt).logits, merged(prompt).logits)


@pytest.mark.devices("cpu")
@pytest.mark.ranks(4, transports=["shm"])
def test_a_tensor_parallel_parameter_is_whole_too():
    mesh = init_device_mesh(device(), (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    plain, x = nn.Linear(4, 8), torch.randn(3, 4)
    model = isoshard.fully_shard(
        parallelize_module(copy.deepcopy(plain), mesh["tp"], ColwiseParallel()), mesh=mesh["dp"]
    )
    with isoshard.full_parameters(model, write_back=True), torch.no_grad():
        assert torch.equal(model.weight, plain.weight)
        model.weight *= 2 + rank()
    plain.weight.data *= 2
    assert_same_bits(weights_of(model), weights_of(plain))
    with isoshard.full_parameters(model):
        inside = model(x)
    assert torch.equal(inside, model(x))


@pytest.mark.ranks(2, transports=["shm"])
def test_misuse_is_an_error_that_loses_nothing():
    model = wrap(LanguageModel(1))
    optimizer = torch.optim.SGD(model.parameters())
    misuses = {
        "already open": lambda: isoshard.full_parameters(model.blocks[0].up).__enter__(),
        "only a part of its model": lambda: model(token_batches()[0]),
        "cannot step inside": optimizer.step,
    }
    for message, misuse in misuses.items():
        with pytest.raises(RuntimeError, match=message), isoshard.full_parameters(model.blocks[0], write_back=True):
            model.blocks[0].up.weight.data.zero_()
            misuse()
    with pytest.raises(RuntimeError, match="Pass write_back=True"), isoshard.full_parameters(model):
        grow(model, "data", 0)
    with (
        pytest.raises(RuntimeError, match="full_parameters, tensor 0"),
        isoshard.full_parameters(model, write_back=True),
    ):
        model.blocks[0].up.weight.data.zero_()
        model.head.weight.data = torch.zeros(1 + rank(), 22)
    assert_is_and_trains_like(model, LanguageModel(1))
