"""Models from `transformers` configurations, wrapped by `auto_shard`, over three optimizer steps."""

import copy

import pytest
import torch
from torch import nn

import isoshard
import reference
from checks import assert_same_bits, rank, ranks, run_backwards, weights_of
from models import LanguageModel, token_batches

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 53, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0, "use_cache": False}
LLAMA = TEXT | {"intermediate_size": 22, "num_key_value_heads": 1}
# The class, its configuration, and how many blocks it has.
MODELS = {
    "GPT-2": ("GPT2LMHeadModel", TEXT | {"n_positions": 16}, 2),
    "Llama": ("LlamaForCausalLM", LLAMA | {"tie_word_embeddings": True}, 2),
    "BERT": ("BertForMaskedLM", TEXT | {"intermediate_size": 22, "max_position_embeddings": 16}, 2),
    "T5": (
        "T5ForConditionalGeneration",
        TEXT | {"d_kv": 8, "d_ff": 22, "num_decoder_layers": 2, "decoder_start_token_id": 0},
        4,
    ),
    "ViT": ("ViTForImageClassification", SIZES | {"intermediate_size": 22, "image_size": 8, "patch_size": 4}, 2),
    "Mixtral": ("MixtralForCausalLM", LLAMA | {"num_local_experts": 5, "experts_implementation": "eager"}, 2),
    "ResNet": ("ResNetForImageClassification", {"embedding_size": 6, "hidden_sizes": [8, 12], "depths": [2, 1]}, None),
}


def build(name):
    import transformers

    model_class = getattr(transformers, MODELS[name][0])
    torch.manual_seed(0)
    return model_class(model_class.config_class(**MODELS[name][1]))


def loss_of(model, batch):
    seed, tokens = batch
    torch.manual_seed(seed)
    if model.main_input_name == "pixel_values":
        images = torch.randn(4, 3, 8, 8).to(torch.bfloat16 if model.config.model_type == "vit" else torch.float32)
        return model(images, labels=torch.tensor([0, 1, 1, 0])).loss
    return model(tokens, labels=tokens).loss


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("count", "transport"), [(2, "c10d"), (3, "shm")])
@pytest.mark.sampled(2)
def test_the_contract_holds_over_three_steps(cluster, name, count, transport):
    cluster.run(_train_beside_plain_pytorch, count, transport, name=name)


def _train_beside_plain_pytorch(name):
    # Batch norm's statistics are buffers, which are not cast.
    dtype = None if name == "ResNet" else torch.bfloat16
    plain = build(name)
    model = isoshard.auto_shard(copy.deepcopy(plain), mp_policy=isoshard.MixedPrecisionPolicy(dtype))
    isoshard.set_gradient_reduce_sum(model)
    units = sum(isinstance(module, isoshard.FSDPModule) for module in model.modules())
    assert units > 2 if MODELS[name][2] is None else units == MODELS[name][2] + 1
    optimizer = torch.optim.SGD(model.parameters(), 2**-7)
    for step in range(3):
        batches = list(enumerate(token_batches()))[step * ranks() : (step + 1) * ranks()]
        expected = reference.gradients(plain, loss_of, batches, dtype=dtype)
        assert_same_bits(run_backwards(model, loss_of, batches), expected)
        optimizer.step()
        optimizer.zero_grad()
        for key, parameter in plain.named_parameters():
            parameter.data -= 0 if expected[key] is None else 2**-7 * expected[key]
    assert_same_bits(weights_of(model), weights_of(plain))


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("name", ["Llama", "T5"])
def test_ranks_generate_texts_of_different_lengths_between_steps(name):
    plain = build(name).eval()
    model = isoshard.auto_shard(copy.deepcopy(plain))
    batch, prompt = (0, token_batches()[rank()]), token_batches()[rank()][:1]
    for mode in (torch.no_grad, torch.inference_mode):
        loss_of(model, batch).backward()
        options = {
            "max_new_tokens": 2 + 3 * rank(),
            "min_new_tokens": 2 + 3 * rank(),
            "do_sample": False,
            "use_cache": True,
        }
        with mode():
            assert torch.equal(model.generate(prompt, **options), plain.generate(prompt, **options))


@pytest.mark.ranks(2, transports=["shm"])
def test_auto_shard_keeps_tied_blocks_together():
    model, batches = LanguageModel(layers=5), token_batches(2)
    model.blocks[2].up.weight = model.blocks[0].up.weight
    model.blocks[3].query.bias = model.extra = nn.Parameter(torch.zeros(22))
    expected = reference.gradients(model, lambda model, tokens: model(tokens).sum(), batches, 2, 2)
    isoshard.auto_shard(model)
    assert [isinstance(block, isoshard.FSDPModule) for block in model.blocks] == [True, True, True, False, True]
    assert_same_bits(run_backwards(model, lambda model, tokens: model(tokens).sum(), batches), expected)
