"""The C++ front end on several ranks, and the example built outside the tree from the installed package."""

import json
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
from checks import assert_same_bits, switch_on
from cluster import Cluster
from cpp_example import build_example
from hosts import ADDRESSES, free_port, two_hosts
from isoshard.__main__ import main
from isoshard._tools.ledger.file import Reader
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
    return build_example(ROOT / "examples/cpp", tmp_path_factory.mktemp("example"))


def test_the_example_links_no_python(gpt):
    libraries = [line.split()[0] for line in subprocess.check_output(["ldd", gpt], text=True).splitlines()]
    assert "libtorch_cpu.so" in libraries and not [name for name in libraries if "python" in name]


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
        return x + F.dropout(self.down(F.gelu(self.up(F.rms_norm(x, [48])))), 0.1)


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, 48), nn.Parameter(torch.empty(32, 48))
        self.blocks, self.output = nn.Sequential(Block(), Block()), Linear(48, 256)

    def forward(self, text):
        return self.output(F.rms_norm(self.blocks(self.tokens(text) + self.positions), [48]))


def train_in_python(checkpoint, steps, folder):
    """The example's loop, from the weights of its first step."""
    switch_on()
    model = Gpt()
    model.load_state_dict(torch.load(checkpoint, weights_only=True)["model"])
    isoshard.auto_shard(model, mp_policy=isoshard.MixedPrecisionPolicy(torch.bfloat16))
    optimizer = isoshard.AdamW(model.parameters(), 3e-3)
    rows = torch.tensor(list(TEXT.read_bytes())).unfold(0, 33, 32)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(isoshard._C.derive_seed("order", [0, 0])))
    with isoshard.Ledger(folder / "python.ledger", model):
        for number in range(steps):
            optimizer.zero_grad()
            batches = rows[order[24 * number :][:24]].split(4)
            for k in isoshard.micro_batches(model, 6):
                logits = model(batches[k][:, :-1]).flatten(0, 1).float()
                (F.cross_entropy(logits, batches[k][:, 1:].flatten()) / 6).backward()
            isoshard.dump_gradients(model, folder / "python")
            isoshard.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()


@pytest.fixture
def switched_cluster():
    yield (cluster := Cluster())
    cluster.stop()


def test_python_gets_the_same_gradients_dropout_and_ledger(gpt, switched_cluster, tmp_path):
    saving = ["--checkpoint", tmp_path / "state.pt"]
    launch([gpt, TEXT, "--steps", "0", *saving], 1)
    switched_cluster.run(train_in_python, 2, checkpoint=tmp_path / "state.pt", steps=3, folder=tmp_path)
    launch([gpt, TEXT, "--steps", "3", "--dump", tmp_path / "cpp", "--ledger", tmp_path / "cpp.ledger"], 4)
    assert_same_bits(load_file(tmp_path / "cpp"), load_file(tmp_path / "python"))
    verdicts = isoshard.compare(tmp_path / "cpp", tmp_path / "python").parameters
    assert {verdict.cause for verdict in verdicts} == {"identical"}
    assert main(["diverge", str(tmp_path / "cpp.ledger"), str(tmp_path / "python.ledger")]) == 0


def test_the_examples_ledger_goes_on_after_a_resume_and_hides_no_other_run(gpt, tmp_path, capfd):
    def run(ranks, steps, ledger, *options, text=TEXT):
        return launch([gpt, text, "--steps", str(steps), "--ledger", tmp_path / ledger, *options], ranks)

    def diverge(ledger):
        capfd.readouterr()
        return main(["diverge", str(tmp_path / "whole"), str(tmp_path / ledger), "--json"])

    last_line = run(1, 4, "whole").splitlines()[-1]
    run(2, 1, "resumed")  # It is killed before it saves, and so starts again.
    run(3, 2, "resumed", "--checkpoint", tmp_path / "state.pt")
    assert run(2, 4, "resumed", "--checkpoint", tmp_path / "state.pt", "--replicate").endswith(f"{last_line}\n")
    assert Reader(tmp_path / "resumed").steps == [0, 1, 2, 3] and diverge("resumed") == 0
    run(1, 1, "other", text=ROOT / "README.md")
    assert diverge("other") == 1 and json.loads(capfd.readouterr().out)["stage"] == "inputs"

    (tmp_path / "notes").write_text("Not a ledger.")
    for name, complaint in (("other", "is the ledger of another run"), ("notes", "is not a ledger")):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(AssertionError):
            run(2, 2, name)
        assert capfd.readouterr().err.count(complaint) == 2 and (tmp_path / name).read_bytes() == before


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
    # The project has no build type. Without NDEBUG, torch's headers would not fit its libraries.
    engine = [line for line in commands.splitlines() if "isoshard_engine.dir" in line and " -c " in line]
    assert engine and all("-DNDEBUG" in line for line in engine)


def test_the_guides_code_is_taken_from_the_example():
    sources = "".join(file.read_text() for file in sorted((ROOT / "examples/cpp").iterdir()))
    blocks = re.findall(r"```(?:cpp|cmake)\n(.*?)```", (ROOT / "docs/cpp.md").read_text(), re.DOTALL)
    assert blocks and [block for block in blocks if "".join(block.split()) not in "".join(sources.split())] == []
