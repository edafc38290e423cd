"""A sharded meta model gets the weights that one plain process would draw."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils._python_dispatch import TorchDispatchMode

import isoshard
from checks import assert_same_bits, device, rank, switch_on, weights_of, wrap
from models import LanguageModel


class Careful(LanguageModel):
    """With the kinds of write that models' own initialisations make."""

    def __init__(self):
        super().__init__(layers=2, width=10, tied=True)
        self.gate, self.scale = nn.Parameter(torch.zeros(1, 10)), nn.Parameter(torch.zeros(()))
        self.register_buffer("frequencies", torch.zeros(5))

    def init_weights(self):
        first, second = self.blocks
        nn.init.trunc_normal_(self.embed.weight, std=0.5, a=-0.6, b=0.6)
        nn.init.orthogonal_(first.up.weight)
        nn.init.eye_(first.key.weight)
        nn.init.xavier_uniform_(self.gate)
        second.query.weight.data.normal_(0, 0.02)
        with torch.no_grad():
            self.embed.weight[51].zero_()
            self.embed.weight.data[0] = 3
            for part in second.up.weight.chunk(2):
                nn.init.normal_(part)
            second.down.weight.copy_(torch.randn(second.down.weight.shape))
            second.value.weight.add_(torch.randn_like(second.value.weight))
            self.scale.uniform_()
        self.frequencies = torch.rand(5)


def on_meta(build=Careful):
    with torch.device("meta"):
        return build()


def reset(model):
    model.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
    return model


def drawn_by_plain_pytorch(seed, init=Careful.init_weights):
    model = Careful()
    torch.manual_seed(seed)
    init(reset(model))
    return state_of(model)


def state_of(model):
    return weights_of(model) | {"frequencies": model.frequencies}


WRAPPINGS = {
    "by block": wrap,
    "replicated": lambda model: wrap(model, "replicate"),
    "by columns": lambda model: isoshard.fully_shard(model, shard_placement_fn=lambda p: Shard(max(p.ndim - 1, 0))),
}


@pytest.mark.ranks(1, 3, transports=["shm"])
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_initialize_gives_one_processs_weights_and_leaves_the_generators_alone(wrapping):
    expected, model = drawn_by_plain_pytorch(5), WRAPPINGS[wrapping](on_meta())
    torch.manual_seed(rank())
    before = torch.get_rng_state()
    assert isoshard.initialize(model, seed=5) is model
    assert torch.equal(torch.get_rng_state(), before)
    assert_same_bits(state_of(model), expected)
    assert model.head.weight is model.embed.weight


@pytest.mark.ranks(4, transports=["c10d"])
def test_initialize_takes_a_function_for_each_module_and_a_mesh_of_replicas():
    def init(module):
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            nn.init.uniform_(tensor)

    mesh = init_device_mesh(device(), (2, 2), mesh_dim_names=("replicate", "shard"))
    model = isoshard.initialize(isoshard.fully_shard(on_meta(), mesh=mesh), init, seed=1)
    assert_same_bits(state_of(model), drawn_by_plain_pytorch(1, lambda model: model.apply(init)))


@pytest.mark.ranks(2, transports=["shm"])
def test_initialize_runs_the_initialisation_of_a_transformers_model():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, pad_token_id=30, **sizes)
    model, plain = on_meta(lambda: transformers.LlamaForCausalLM(config)), transformers.LlamaForCausalLM(config)
    weights = weights_of(isoshard.initialize(wrap(model, units=model.model.layers), seed=0))
    table = weights["model.embed_tokens.weight"]
    assert not table[30].any() and 0.015 < table.std() < 0.025 and len(table.unique(dim=0)) == 50
    assert torch.equal(model.model.rotary_emb.inv_freq, plain.model.rotary_emb.inv_freq)


@pytest.mark.ranks(2, transports=["shm"])
def test_initialize_refuses_what_would_be_silently_wrong():
    with pytest.raises(RuntimeError, match="nothing has initialised 'gate' and 2 more"):
        isoshard.initialize(wrap(on_meta()), lambda: None, seed=0)
    with pytest.raises(RuntimeError, match="Give every rank the same"):
        isoshard.initialize(wrap(on_meta()), seed=rank())
    with pytest.raises(ValueError, match="Wrap it first"):
        isoshard.initialize(on_meta(), seed=0)


class Wholes(TorchDispatchMode):
    """Counts the tensors of a whole parameter's size that exist at once."""

    def __init__(self, elements):
        super().__init__()
        self.elements, self.storages, self.most = elements, {}, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = operator(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not result.is_meta:
            storage = result.untyped_storage()
            if storage.nbytes() >= 4 * self.elements:
                self.storages[storage.data_ptr()] = torch.multiprocessing.reductions.StorageWeakRef(storage)
            self.most = max(self.most, sum(not each.expired() for each in self.storages.values()))
        return result


@pytest.mark.devices("cpu")
@pytest.mark.ranks(3, transports=["shm"])
def test_a_rank_holds_one_whole_parameter_at_a_time():
    model = wrap(on_meta(lambda: nn.Sequential(*(nn.Linear(100, 100) for _ in range(4)))))
    with Wholes(100 * 100) as wholes:
        isoshard.initialize(model, seed=0)
    assert wholes.most == 1


@pytest.mark.reproducible
@pytest.mark.ranks(3, transports=["shm"])
def test_under_the_switch_a_models_own_methods_do_the_same_from_rank_0s_seed():
    switch_on()
    expected, model = drawn_by_plain_pytorch(5), wrap(on_meta()).to_empty(device=device())
    model.head.weight = model.embed.weight
    torch.manual_seed(5 + rank())
    reset(model).init_weights()
    assert_same_bits(state_of(model), expected)


@pytest.mark.reproducible
@pytest.mark.ranks(2, transports=["shm"])
def test_under_the_switch_ranks_that_built_other_weights_start_from_rank_0s():
    switch_on()
    expected = weights_of(copy.deepcopy(LanguageModel(seed=0)))
    assert_same_bits(weights_of(wrap(LanguageModel(seed=rank()))), expected)


@pytest.mark.devices("cpu", "simulated")
@pytest.mark.ranks(3, transports=["shm"])
def test_without_the_switch_ranks_that_share_a_seed_draw_what_one_process_would():
    def build():
        return nn.Sequential(nn.Embedding(7, 4, padding_idx=4), nn.Linear(4, 5))

    def fill(model):
        torch.manual_seed(0)
        reset(model)
        nn.init.trunc_normal_(model[1].weight)
        with torch.no_grad():
            model[1].bias.exponential_().add_(torch.randn_like(model[1].bias))
        return weights_of(model)

    assert_same_bits(fill(wrap(on_meta(build)).to_empty(device=device())), fill(build()))


@pytest.mark.devices("cpu", "simulated")
@pytest.mark.ranks(2, transports=["shm"])
def test_without_the_switch_a_rank_may_fill_its_shard_alone():
    model = wrap(on_meta(lambda: nn.Linear(4, 4))).to_empty(device=device())
    for turn in range(2):
        torch.manual_seed(turn)
        reset(model) if turn == rank() else None
        dist.barrier()
    assert len(weights_of(model)["weight"].cpu().unique()) == 16


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["c10d"])
def test_a_model_that_outlived_its_process_group_takes_no_part(tmp_path):
    expected, earlier, place = drawn_by_plain_pytorch(5), wrap(LanguageModel()), rank()
    dist.destroy_process_group()
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=place, world_size=2)
    model, rounds = wrap(on_meta()), isoshard.stats(earlier).rounds
    assert_same_bits(state_of(isoshard.initialize(model, seed=5)), expected)
    assert isoshard.stats(earlier).rounds == rounds
