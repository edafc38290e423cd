"""Dumps of real runs, `parity`, and `doctor`."""

import copy
import json
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import isoshard
import reference
from checks import assert_same_bits, device, rank, ranks, relative_error, run_backwards, wrap
from decoder import Decoder
from isoshard.__main__ import main
from models import LanguageModel, next_token_loss, token_batches
from places import DATA
from test_compare import causes


def stock_fsdp2(model, dtype=torch.bfloat16):
    policy = fsdp.MixedPrecisionPolicy(dtype, torch.float32)
    for module in [*model.blocks, model]:
        fsdp.fully_shard(module, mesh=init_device_mesh(device(), (ranks(),)), mp_policy=policy)
    return model


def checkpointed_and_compiled(model):
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    return torch.compile(DistributedDataParallel(model), backend="eager")


WRAPPERS = {
    "ddp": checkpointed_and_compiled,
    "fsdp2": lambda model: stock_fsdp2(model, None),
    "full": lambda model: wrap(model, "full", None, mean=True),
    "replicate": lambda model: wrap(model, "replicate", None, mean=True),
}


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_dump_holds_whole_gradients_under_plain_names(tmp_path, wrapper):
    model, batches = LanguageModel(layers=1), token_batches(2)
    model.blocks[0].up.bias.requires_grad_(False)
    expected = reference.gradients(copy.deepcopy(model), next_token_loss, batches, ranks=2, divisor=2)
    model = WRAPPERS[wrapper](model)
    next_token_loss(model, batches[rank()]).backward()
    isoshard.dump_gradients(model, tmp_path / "new" / "dump")
    del expected["blocks.0.up.bias"]
    assert_same_bits(load_file(tmp_path / "new" / "dump"), expected)


@pytest.mark.ranks(2, transports=["shm"])
def test_a_dump_that_fails_is_an_error_on_every_rank_and_keeps_the_old_file(tmp_path):
    model = wrap(LanguageModel(layers=1))
    (tmp_path / "old").write_bytes(old := (DATA / "gradients-v1.safetensors").read_bytes())
    dist.barrier()
    with pytest.raises(RuntimeError, match="no parameter has a gradient"):
        isoshard.dump_gradients(model, tmp_path / "old")
    run_backwards(model, batches=token_batches(2))
    with pytest.raises(RuntimeError, match="could not write"):
        isoshard.dump_gradients(model, tmp_path / "old" / "dump")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [old]


def decoder():
    torch.manual_seed(0)
    return Decoder(width=16, layers=1, context=64, vocabulary=53)


def dump(path, model, autocast=False):
    with torch.autocast("cpu", enabled=autocast):
        loss = next_token_loss(model, token_batches(2, 32, 64)[rank()])
    loss.backward()
    isoshard.dump_gradients(model, path)
    dist.barrier()
    return path


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["shm"])
def test_stock_fsdp2_against_stock_ddp_flags_the_embedding_until_it_is_fixed(tmp_path):
    ddp = dump(tmp_path / "ddp", DistributedDataParallel(decoder()), autocast=True)
    report = isoshard.compare(ddp, dump(tmp_path / "fsdp2", stock_fsdp2(decoder())))
    assert causes(report) == {"tokens.weight": "low_precision_accumulation"}
    assert f"{tmp_path / 'fsdp2'} sums" in report.summary[0]
    assert "isoshard.set_embedding_accumulation(model, torch.float32)" in report.summary[0]

    isoshard.set_embedding_accumulation(fixed := stock_fsdp2(decoder()), torch.float32)
    assert main(["compare", str(ddp), str(dump(tmp_path / "fixed", fixed))]) == 0

    isoshard.set_gradient_reduce_sum(summed := wrap(decoder(), mean=True))
    assert "number of ranks" in isoshard.compare(ddp, dump(tmp_path / "sum", summed)).summary[0]


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["shm"])
def test_a_compiled_table_that_is_only_rounded_is_normal(tmp_path):
    model = decoder()
    model.tokens.compile()
    ddp = dump(tmp_path / "ddp", DistributedDataParallel(decoder()), autocast=True)
    report = isoshard.compare(ddp, dump(tmp_path / "fsdp2", stock_fsdp2(model)))
    # Older releases sum in bf16 even when compiled.
    tables = [load_file(tmp_path / name)["tokens.weight"] for name in ("fsdp2", "ddp")]
    if relative_error(*tables) < 2**-7:
        assert report.ok and "The largest absolute difference" in report.summary[1]
    else:
        assert torch.__version__ < "2.16" and causes(report) == {"tokens.weight": "low_precision_accumulation"}


@pytest.mark.devices("cpu")
@pytest.mark.ranks(3, transports=["shm"])
def test_autocast_is_inferred_from_a_mean_over_three_ranks(tmp_path):
    for name in ("float32", "bfloat16"):
        model = DistributedDataParallel(decoder())
        with torch.autocast("cpu", enabled=name == "bfloat16"):
            next_token_loss(model, token_batches()[rank()]).backward()
        isoshard.dump_gradients(model, tmp_path / name)
        report = isoshard.compare(tmp_path / "float32", tmp_path / name)
        assert report.ok and report.compute_dtype == name


def test_layer_norm_that_sums_in_bf16_is_suspected_without_confidence(tmp_path):
    for dtype in (torch.float32, torch.bfloat16):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8)).to(dtype)
        (model(torch.randn(8192, 8).to(dtype)) * torch.rand(8192, 8) * torch.arange(1, 9)).sum().backward()
        isoshard.dump_gradients(model, tmp_path / str(dtype))
    worst = isoshard.compare(tmp_path / "torch.float32", tmp_path / "torch.bfloat16").parameters[0]
    assert (worst.layer, worst.cause, worst.confidence) == ("LayerNorm", "low_precision_accumulation", "unknown")


@pytest.mark.devices("cpu")
@pytest.mark.ranks(0, 2, transports=["shm"])
def test_parity_measures_its_range_and_flags_stock_fsdp2_alone(tmp_path):
    had_group, random_state = dist.is_initialized(), torch.get_rng_state()
    result = isoshard.parity(decoder, next_token_loss, token_batches(2, 32, 64))
    expected = {"ddp": {}, "fsdp2": {"tokens.weight": "low_precision_accumulation"}, "isoshard": {}}
    assert {name: causes(report) for name, report in result.reports.items()} == expected
    limits = [verdict.expected_range[1] for verdict in result.reports["isoshard"].parameters]
    assert len(set(limits)) > 3 and max(limits) < 0.1
    assert dist.is_initialized() == had_group and torch.equal(torch.get_rng_state(), random_state)
    result.write_html(page := tmp_path / f"{rank()}.html")
    assert page.read_text().count("<h1>") == 3


def small_cnn():
    return nn.Sequential(nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.2), nn.Conv2d(8, 2, 3))


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.ranks(0)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_assert_parity_passes_healthy_set_ups_and_explains_a_faulty_one(dtype):
    def halved(model):
        model[0].weight.register_hook(lambda gradient: gradient / 2)
        return model

    def loss(model, batch):
        return nn.functional.mse_loss(model(batch["x"]).to(batch["y"].dtype), batch["y"])

    torch.manual_seed(0)
    batches = [{"x": torch.randn(8, 2, 10, 10), "y": torch.randn(8, 2, 6, 6)} for _ in range(2)]
    assert isoshard.assert_parity(small_cnn, loss, batches, dtype=dtype).ok
    with pytest.raises(AssertionError, match="A constant factor in '0.weight'"):
        isoshard.assert_parity(small_cnn, loss, batches, dtype=dtype, setups={"mine": isoshard.SetUp(halved, True)})
    with pytest.raises(ValueError, match="Name some of"):
        isoshard.parity(small_cnn, loss, batches, setups=["zero3"])


@pytest.mark.slow
def test_doctor_alone_starts_two_ranks_and_finds_nothing_wrong():
    result = subprocess.run([sys.executable, "-m", "isoshard", "doctor", "--json"], capture_output=True, check=True)
    checks = json.loads(result.stdout)["checks"]
    assert checks[0] == {"name": "back end", "status": "ok", "detail": "gloo on 2 ranks"}
    statuses = {check["name"]: check["status"] for check in checks}
    assert (
        statuses["SUM in bf16"]
        == statuses["isoshard over shm in fp16"]
        == statuses["isoshard over c10d in fp32"]
        == "ok"
    )
    assert statuses["PreMulSum in bf16"] in ("ok", "unsupported")


class Zeroing(dist.ProcessGroup):
    """Gloo, but with a PreMulSum that gives zeros for bf16, as NCCL's has."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, self.gloo)
        self._set_default_backend(dist.ProcessGroup.BackendType.GLOO)

    def reduce_scatter(self, outputs, inputs, options):
        if options.reduceOp != dist.ReduceOp.PREMUL_SUM or outputs[0].dtype != torch.bfloat16:
            return self.gloo.reduce_scatter(outputs, inputs, options)
        return self.gloo.allreduce([outputs[0].zero_()])

    def allreduce(self, tensors, options):
        if options.reduceOp != dist.ReduceOp.PREMUL_SUM or tensors[0].dtype != torch.bfloat16:
            return self.gloo.allreduce(tensors, options)
        return self.gloo.allreduce([tensors[0].zero_()])


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["auto"])
def test_doctor_finds_a_process_group_that_zeroes_its_results(tmp_path):
    from isoshard._tools.cli.doctor import examine

    me = rank()
    dist.barrier()
    dist.destroy_process_group()
    dist.Backend.register_backend("zeroing", Zeroing, devices=["cpu"])
    dist.init_process_group("zeroing", store=dist.FileStore(str(tmp_path / "store"), 2), rank=me, world_size=2)
    wrong = [check for check in examine(None)[0] if check.status == "wrong"]
    assert [check.name for check in wrong] == ["PreMulSum in bf16"]
    assert "gave zeros" in wrong[0].detail and "set_gradient_reduce_sum" in wrong[0].detail
    assert main(["doctor"]) == 1
