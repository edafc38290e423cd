"""The C++ front end on several ranks, and the example built outside the tree from the installed package."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import isoshard
from checks import assert_same_bits, gradients_of
from hosts import ADDRESSES, free_port, two_hosts
from places import BUILD, ROOT

TEXT = ROOT / "docs/numerics.md"
LAUNCHERS = {
    "by hand": {"WORLD_SIZE": "{ranks}", "RANK": "{rank}", "MASTER_ADDR": "127.0.0.1"},
    "mpirun": {
        "OMPI_COMM_WORLD_SIZE": "{ranks}",
        "OMPI_COMM_WORLD_RANK": "{rank}",
        "OMPI_COMM_WORLD_LOCAL_SIZE": "{ranks}",
    },
    "srun": {
        "SLURM_STEP_NUM_TASKS": "{ranks}",
        "SLURM_PROCID": "{rank}",
        "SLURM_STEP_NODELIST": "127.0.0.[1-3,9],other",
    },
}


def launch(command, ranks, launcher="by hand", transport="auto", hosts=([],)):
    """Starts ranks with the variables that a launcher sets, and returns what the first one printed."""
    common = os.environ | {"MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo", "ISOSHARD_TIMEOUT": "60"}
    common |= {"ISOSHARD_TRANSPORT": transport}
    processes = []
    for rank in range(ranks):
        own = {name: value.format(rank=rank, ranks=ranks) for name, value in LAUNCHERS[launcher].items()}
        processes.append(
            subprocess.Popen([*hosts[rank % len(hosts)], *command], env=common | own, stdout=subprocess.PIPE, text=True)
        )
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * ranks, "\n".join(outputs)
    return outputs[0]


@pytest.mark.parametrize(
    ("ranks", "launcher", "transport"),
    [(1, "by hand", "auto"), (2, "mpirun", "shm"), (3, "srun", "shm"), (3, "by hand", "c10d")],
)
def test_the_front_end(ranks, launcher, transport):
    assert "PASSED" in launch([BUILD / "tests/cpp/isoshard_rank_tests", "--gtest_brief=1"], ranks, launcher, transport)


@pytest.mark.parametrize("identity", ["OMPI_MCA_ess_base_jobid", "PMIX_NAMESPACE"])
def test_ranks_meet_under_sbatch_and_mpirun_though_the_first_host_is_in_no_step(identity):
    allocation = ["env", "MASTER_PORT=", "OMPI_COMM_WORLD_LOCAL_SIZE=1", f"{identity}={os.getpid()}", "SLURM_JOB_ID=7"]
    allocation += ["SLURM_JOB_NODELIST=127.0.0.[1-2]", "ISOSHARD_TIMEOUT=20"]
    step = ["SLURM_STEP_ID=0", "SLURM_STEP_NUM_TASKS=1", "SLURM_PROCID=0", "SLURM_STEP_NODELIST=127.0.0.2"]
    command = [BUILD / "tests/cpp/isoshard_rank_tests", "--gtest_brief=1"]
    assert "PASSED" in launch(command, 2, "mpirun", hosts=(allocation, allocation + step))


@pytest.fixture(scope="module")
def gpt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    shutil.copytree(ROOT / "examples/cpp", folder / "source")
    for arguments in (
        ["--install", BUILD, "--prefix", folder / "installed"],
        ["-S", folder / "source", "-B", folder, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={folder / 'installed'}"],
        ["--build", folder],
    ):
        subprocess.run(["cmake", *arguments], check=True)
    return folder / "gpt"


@pytest.mark.slow
def test_the_example_links_no_python(gpt):
    libraries = [line.split()[0] for line in subprocess.check_output(["ldd", gpt], text=True).splitlines()]
    assert "libtorch_cpu.so" in libraries and not [name for name in libraries if "python" in name]


@pytest.mark.slow
def test_the_example_ends_with_one_hash_however_it_is_run_or_resumed(gpt, tmp_path):
    def last_line(ranks, *options, steps=4, **how):
        return launch([gpt, TEXT, "--steps", str(steps), *options], ranks, **how).splitlines()[-1]

    hashes = [last_line(ranks, *options) for ranks in (1, 2, 3) for options in ([], ["--replicate"])]
    halfway = last_line(3, "--checkpoint", tmp_path / "state.pt", steps=2)
    hashes.append(last_line(2, "--checkpoint", tmp_path / "state.pt", transport="c10d"))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--no-python"]
    hashes.append(launch([*torchrun, "--nproc-per-node=2", gpt, TEXT, "--steps", "4"], 1).splitlines()[-1])
    assert len(set(hashes)) == 1 and hashes[0].startswith("weights ") and halfway != hashes[0]


@pytest.mark.slow
def test_the_example_gives_that_hash_on_two_hosts(gpt):
    command = [gpt, TEXT, "--steps", "2"]
    with two_hosts() as hosts:
        hosts = [[*host, f"MASTER_ADDR={ADDRESSES[0]}"] for host in hosts]
        assert launch(command, 3, hosts=hosts).endswith(launch(command, 1))  # Gloo may print a note first.


class Linear(nn.Linear):
    """As LibTorch's: for a batch of sequences, it rounds the product before it adds the bias."""

    def forward(self, x):
        return x @ self.weight.t() + self.bias


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend, self.mix = Linear(48, 144), Linear(48, 48)
        self.up, self.down = Linear(48, 192), Linear(192, 48)

    def forward(self, x):
        heads = self.attend(F.rms_norm(x, [48])).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.mix(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(F.rms_norm(x, [48]))))


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, 48), nn.Parameter(torch.empty(32, 48))
        self.blocks, self.output = nn.Sequential(Block(), Block()), Linear(48, 256)

    def forward(self, text):
        return self.output(F.rms_norm(self.blocks(self.tokens(text) + self.positions), [48]))


@pytest.mark.slow
def test_python_reads_the_checkpoint_and_gets_the_same_gradients(gpt, tmp_path):
    checkpoint = ["--checkpoint", tmp_path / "state.pt"]
    launch([gpt, TEXT, "--steps", "1", *checkpoint], 2)
    model = Gpt()
    model.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True)["model"])
    launch([gpt, TEXT, "--steps", "2", *checkpoint, "--dump", tmp_path / "cpp"], 3)

    torch.set_num_threads(1)
    isoshard.auto_shard(model, mp_policy=isoshard.MixedPrecisionPolicy(torch.bfloat16))
    isoshard.set_gradient_reduce_sum(model)
    text = torch.tensor(list(TEXT.read_bytes()))
    batches = text[(torch.arange(24, 48) * 7919 % (len(text) - 33))[:, None] + torch.arange(33)].split(4)
    loss = isoshard.StepLoss(model, [isoshard.loss_weights(batch[:, 1:]) for batch in batches])
    for index, batch in enumerate(batches):
        logits = model(batch[:, :-1]).flatten(0, 1).float()
        loss.of(index, F.cross_entropy(logits, batch[:, 1:].flatten(), reduction="none")).backward()
    assert_same_bits(load_file(tmp_path / "cpp"), gradients_of(model))
    isoshard.dump_gradients(model, tmp_path / "python")
    assert {verdict.cause for verdict in isoshard.compare(tmp_path / "cpp", tmp_path / "python").parameters} == {
        "identical"
    }


def test_a_project_can_add_the_tree_as_a_subdirectory(tmp_path):
    """It is only configured: building would compile the same targets once more."""
    project = (ROOT / "examples/cpp/CMakeLists.txt").read_text()
    project = project.replace("find_package(isoshard REQUIRED)", f"add_subdirectory({ROOT} isoshard)")
    shutil.copytree(ROOT / "examples/cpp", tmp_path, dirs_exist_ok=True)
    (tmp_path / "CMakeLists.txt").write_text(project)
    subprocess.run(
        ["cmake", "-S", tmp_path, "-B", tmp_path / "build", "-G", "Ninja", f"-DTORCH_ROOT={torch.__path__[0]}"],
        check=True,
    )
    commands = subprocess.check_output(["ninja", "-C", tmp_path / "build", "-t", "commands", "gpt"], text=True)
    assert "libisoshard_engine.a" in commands.splitlines()[-1] and "torch_python" not in commands


def test_the_guides_code_is_taken_from_the_example():
    sources = "".join(file.read_text() for file in sorted((ROOT / "examples/cpp").iterdir()))
    blocks = re.findall(r"```(?:cpp|cmake)\n(.*?)```", (ROOT / "docs/cpp.md").read_text(), re.DOTALL)
    assert blocks and [block for block in blocks if "".join(block.split()) not in "".join(sources.split())] == []
