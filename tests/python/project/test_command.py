"""What all commands share: their help, their dtypes, and how they start."""

import contextlib
import json
import os
import re
import resource
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import isoshard
from _isoshard_command.arguments import parse
from isoshard.__main__ import main
from isoshard._tools.pretrained import skeletons
from ledgers import train
from places import ROOT

COMMANDS = ["check", "compare", "demo", "diverge", "doctor", "export", "plan", "run"]
STARTS = {"script": [Path(sys.executable).with_name("isoshard")], "module": [sys.executable, "-m", "isoshard"]}


def run(*command, cwd=None, **variables):
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | variables)


@pytest.mark.parametrize("words", [[], *([name] for name in COMMANDS), ["plan", "config.json", "--ranks=4"]])
def test_help_does_not_wait_for_torch(words):
    result = run(*STARTS["script"], *words, "--help", PYTHONPROFILEIMPORTTIME="1")
    imported = re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE)
    assert result.returncode == 0 and result.stdout.startswith(" ".join(["usage: isoshard", *words[:1]]))
    assert "argparse" in imported and not {"torch", "numpy"} & set(imported)


def help_of(capsys, *words):
    with pytest.raises(SystemExit):
        main([*words, "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize("name", COMMANDS)
def test_help_says_what_a_command_does_and_has_an_example_that_it_accepts(name, capsys, tmp_path, monkeypatch):
    assert sorted(re.findall(r"^    (\w+)  ", help_of(capsys), re.MULTILINE)) == COMMANDS
    _, description, *_, examples = help_of(capsys, name).split("\n\n")
    assert description.endswith(".") and examples.startswith("example")
    monkeypatch.chdir(tmp_path)
    Path("train.py").touch()
    lines = [shlex.split(line) for line in examples.splitlines()[1:]]
    assert name in [parse(words[words.index("isoshard") + 1 :]).command for words in lines]


@pytest.mark.slow
def test_help_after_a_scripts_name_is_the_scripts_own(tmp_path):
    (tmp_path / "train.py").write_text("import sys; print(sys.argv[1:])")
    assert run(*STARTS["module"], "run", tmp_path / "train.py", "--help").stdout == "['--help']\n"


@pytest.mark.parametrize(
    "words", [["compare", "a", "b", "--dtype"], ["export", "a", "b", "--dtype"], ["plan", "a", "--stored-dtype"]]
)
def test_every_command_spells_dtypes_alike(words, capsys):
    for short, full in {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}.items():
        assert parse([*words, short]) == parse([*words, full]) and full in vars(parse([*words, short])).values()
    with pytest.raises(SystemExit):
        parse([*words, "half"])
    assert "half is not bfloat16, float16, float32 or float64" in capsys.readouterr().err


def test_export_casts_to_a_dtype_by_its_short_name(tmp_path):
    isoshard.save(tmp_path / "run", model := torch.nn.Linear(2, 3))
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out.safetensors"), "--dtype=bf16"]) == 0
    weight = load_file(tmp_path / "out.safetensors")["weight"]
    assert weight.dtype == torch.bfloat16 and torch.equal(weight, model.weight.bfloat16())


@pytest.mark.parametrize(
    ("option", "limit"),
    [("--ranks=16392", "16384"), ("--micro-batches=1048577", "1048576"), ("--fan-in=" + "2," * 17, "16")],
)
def test_a_number_past_the_engines_limit_gets_one_line_with_the_limit(option, limit, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": 1}))
    assert main(["plan", str(tmp_path), option]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(rf"\b{limit}\b", line)


@pytest.mark.parametrize(
    "config, cause",
    [
        ({"model_type": "switch_transformers", "num_experts": 10**7}, "num_experts is 10000000"),
        ({"model_type": "resnet", "depths": [10**7] * 4}, "depths is 10000000"),
        ({"model_type": "bert", "num_labels": 10**9}, "num_labels is"),
        ({"model_type": "llava", "text_config": {"num_hidden_layers": 10**5}}, "num_hidden_layers is"),
        ({"model_type": "gpt2", "vocab_size": 10**14}, "parameters, and the limit"),
        ({"model_type": "gpt_neo", "attention_types": [[["global"], 10**12]]}, "a count in it is so large"),
        ({"model_type": "albert", "num_hidden_groups": 10**7}, "modules and parameters"),
    ],
)
def test_an_absurd_count_under_any_name_gets_one_line(config, cause, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(skeletons, "_MOST_MEMORY", 200 << 20)
    monkeypatch.setattr(skeletons, "MOST_PARTS", 2000)
    (tmp_path / "config.json").write_text(json.dumps(config))
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    assert main(["plan", str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and resource.getrlimit(resource.RLIMIT_DATA) == limits


def test_a_loop_that_makes_nothing_is_ended(monkeypatch):
    class Spinning(transformers.GPT2Model):
        def __init__(self, config):
            while config.n_embd:
                pass

    monkeypatch.setattr(skeletons, "_LONGEST_STALL", 0)
    with pytest.raises(ValueError, match="one module takes over"):
        skeletons.build(Spinning, {})


@contextlib.contextmanager
def full_disk():
    """No file can grow past 1000 bytes. Python ignores the signal that comes with the error."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "words",
    [
        "export run new/folder",
        "export run new.safetensors",
        "compare run run --html page",
        "diverge ledger ledger --html page",
        "doctor",
    ],
)
def test_a_full_disk_is_one_line_and_leaves_all_as_it_was(words, tmp_path, capsys, monkeypatch):
    def contents():
        return {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")}

    monkeypatch.chdir(tmp_path)
    isoshard.save("run", torch.nn.Linear(32, 32))
    train("ledger", steps=range(1))
    assert main(["compare", "run", "run", "--html", "page"]) == 0
    before = contents()
    with full_disk():
        status = main(words.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert status == 2 and "File too large" in line and contents() == before


@pytest.mark.parametrize("words", ["diverge ledger ledger --json", pytest.param("demo", marks=pytest.mark.slow)])
def test_a_report_that_is_sent_to_a_full_disk_is_one_line(tmp_path, words):
    train(tmp_path / "ledger", steps=range(1))
    with open("/dev/full", "w") as full:
        command = [*STARTS["module"], *words.split()]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and "No space left" in line


SAVING = """
import resource, sys, torch, isoshard
model = isoshard.fully_shard(torch.nn.Linear(32, 32))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
isoshard.save("run", model)
"""


def test_a_scripts_save_on_a_full_disk_is_one_line(tmp_path):
    (tmp_path / "train.py").write_text(SAVING)
    result = run(*STARTS["module"], "run", "train.py", cwd=tmp_path, PYTHONDONTWRITEBYTECODE="1")
    assert result.returncode == 2 and "File too large" in result.stderr and "Traceback" not in result.stderr


@pytest.fixture
def mismatched(tmp_path):
    """A folder with the package as it is after torch has changed, and with a mock of that torch."""
    package = shutil.copytree(ROOT / "python/isoshard", tmp_path / "isoshard", ignore=shutil.ignore_patterns("_builds"))
    shutil.copytree(ROOT / "python/_isoshard_command", tmp_path / "_isoshard_command")
    (tmp_path / "isoshard-1.dist-info").mkdir()
    (tmp_path / "isoshard-1.dist-info/METADATA").write_text("Name: isoshard\nVersion: 1")
    (package / "_builds/2.10.0").mkdir(parents=True)
    (package / "_builds/2.10.0/_C.abi3.so").touch()
    (tmp_path / "torch.py").write_text("__version__ = '2.12.0'")
    (tmp_path / "bin").mkdir()
    shutil.copy(STARTS["script"][0], tmp_path / "bin")
    return tmp_path


def test_a_build_for_another_torch_is_one_line_with_the_fix(mismatched):
    def isoshard_with(*words):  # Without the site's packages, the checkout's own is not found first.
        return run(sys.executable, "-S", "bin/isoshard", *words, cwd=mismatched, PYTHONPATH=str(mismatched))

    for words in (["demo"], ["run", "torch.py"], ["doctor", "--json"]):
        result = isoshard_with(*words)
        (line,) = result.stderr.splitlines()
        assert result.returncode == 2 and re.match("isoshard: .*torch 2.10.0, and this is 2.12.0.*pip install", line)
    assert json.loads(result.stdout) == {"error": line}
    assert isoshard_with("--version").stdout.endswith("torch 2.12.0\n")


@pytest.mark.parametrize("start", [["program.py"], ["-m", "program"], ["-m", "package"]])
def test_a_program_that_imports_isoshard_keeps_its_arguments_and_gets_an_import_error(start, mismatched):
    (mismatched / "package").mkdir()
    (mismatched / "package/__main__.py").touch()
    for file in ("program.py", "package/__init__.py"):
        (mismatched / file).write_text("try:\n    import isoshard\nexcept ImportError as error:\n    print(error)")
    result = run(sys.executable, "-S", *start, "isoshard", "--help", cwd=mismatched, PYTHONPATH=str(mismatched))
    assert result.returncode == 0 and result.stdout.startswith("isoshard: it was built for torch 2.10.0")
