"""`isoshard run` reaches the processes that a script starts."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from checks import assert_same_bits
from places import SUPPORT
from scripts import output_of

STARTING = """
import multiprocessing, subprocess, sys

def train(rank, folder):
    import torch, torch.distributed as dist
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(40, 40))  # From the switch's seed.
    for rows in torch.randn(4, 5, 40, generator=torch.Generator().manual_seed(1))[rank::2]:
        (model(rows).square().mean() / 2).backward()
    if rank == 0:
        torch.save({name: p.grad for name, p in model.module.named_parameters()}, f"{folder}/gradients")
    dist.destroy_process_group()

if __name__ == "__main__":
    sys.stderr, (how, folder) = sys.stdout, sys.argv[1:]
    if how.isdecimal():
        train(int(how), folder)
    elif how == "subprocess":
        ranks = [subprocess.Popen([sys.executable, __file__, rank, folder]) for rank in "01"]
        assert not any(rank.wait() for rank in ranks)
    else:
        import torch.multiprocessing
        torch.multiprocessing.start_processes(train, (folder,), 2, start_method=how)
"""


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.mark.parametrize("how", ["spawn", *slow("fork", "forkserver", "subprocess")])
def test_ranks_that_a_script_starts_give_the_bits_of_one_plain_process(how, tmp_path):
    (script := tmp_path / "train.py").write_text(STARTING)
    command = [sys.executable, "-m", "isoshard", "run", "--reproducible", "--seed=7", script, how, tmp_path]
    done = subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True)
    assert done.returncode == 0 and "nothing wrapped" not in done.stdout, done.stdout + done.stderr
    torch.manual_seed(7)
    model = nn.Linear(40, 40)
    for rows in torch.randn(4, 5, 40, generator=torch.Generator().manual_seed(1)):
        (model(rows).square().mean() / 4).backward()
    assert_same_bits(torch.load(tmp_path / "gradients"), {name: p.grad for name, p in model.named_parameters()})


def output_of_child(tmp_path, code, *options, before=""):
    script = f"import os, subprocess, sys\n{before}\nchild = [sys.executable, '-c', {code!r}]\n"
    (tmp_path / "parent.py").write_text(f"{script}print(subprocess.check_output(child, text=True))")
    return output_of("isoshard", "run", *options, tmp_path / "parent.py").strip()


def test_a_child_without_torch_is_left_alone_and_runs_the_sitecustomize_that_it_had(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mark = 'theirs'")
    code = "import sitecustomize, sys; print(sitecustomize.mark, {'torch', 'isoshard'} & set(sys.modules))"
    before = f"os.environ['PYTHONPATH'] += ':{tmp_path}'"
    assert output_of_child(tmp_path, code, "--reproducible", before=before) == "theirs set()"


def test_a_child_of_another_python_is_left_alone(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    (tmp_path / "torch.py").touch()
    before = f"sys.executable = '{tmp_path}/other/bin/python'; os.chdir('{tmp_path}')"
    code = "import torch, sys; print('isoshard' in sys.modules)"
    assert output_of_child(tmp_path, code, "--reproducible", before=before) == "False"


@pytest.mark.parametrize(
    "first", ["isoshard", *slow("torch.distributed.fsdp", "safetensors.torch", "transformers.trainer", "lightning")]
)
def test_whichever_import_brings_torch_into_a_child_turns_the_switch_on(tmp_path, first):
    code = f"import {first}, torch; print(torch.initial_seed(), torch.are_deterministic_algorithms_enabled())"
    assert output_of_child(tmp_path, code, "--reproducible", "--seed=7") == "7 True"


POOL = """
import multiprocessing, numpy, random, torch

def draw(_):
    return random.random(), numpy.random.rand(), torch.rand(()).item()

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        assert all(first != second for first, second in zip(*pool.map(draw, range(2), chunksize=1)))
"""


@pytest.mark.slow
def test_a_pools_workers_still_draw_different_numbers(tmp_path):
    (tmp_path / "pool.py").write_text(POOL)
    subprocess.run([sys.executable, "-m", "isoshard", "run", "--reproducible", tmp_path / "pool.py"], check=True)


@pytest.mark.slow
def test_without_the_switch_a_child_only_has_fsdp2_replaced(tmp_path):
    code = "import torch, torch.distributed.fsdp as f; print(f.fully_shard.__module__, torch.initial_seed() == 0)"
    assert output_of_child(tmp_path, code) == "isoshard._wrap.api.wrap False"


@pytest.mark.slow
def test_lightnings_own_launcher_gives_the_weights_of_one_rank(tmp_path):
    for ranks in "12":
        script = [SUPPORT / "unchanged/with_lightning.py", tmp_path / ranks, "--ddp", "--steps=2"]
        environment = os.environ | {"RANKS_TO_START": ranks, "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run(
            [sys.executable, "-m", "isoshard", "run", "--reproducible", *script], env=environment, check=True
        )
    assert_same_bits(*(torch.load(tmp_path / ranks / "result.pt")["weights"] for ranks in "12"))
