"""Runs the reference pages' code, and checks the links and the API reference. test_cpp.py has the C++."""

import gc
import inspect
import os
import re
import shlex
import shutil
import subprocess

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed import run as torchrun
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.data import DataLoader

import hub_models
import isoshard
import simulator
from _isoshard_command.arguments import parse
from checks import assert_close, device, gradients_of, wrap
from isoshard.__main__ import main
from models import LanguageModel, next_token_loss, token_batches
from places import DATA, ROOT

PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text() for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
}
REFERENCE = {page: text for page, text in sorted(PAGES.items()) if "/guides/" not in page}
OWN_LOSS = "model(**batch).loss"


def blocks_in(language):
    found = {page: re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL) for page, text in REFERENCE.items()}
    return {f"{page}:{index}": block for page in found for index, block in enumerate(found[page])}


class ReadersModel(LanguageModel):
    def init_weights(self):
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter, std=0.02)


def what_a_reader_has(code):
    """The names that the pages take for granted."""
    model, batches = LanguageModel(layers=1, width=8), token_batches(2)
    if "fully_shard(" not in code:
        wrap(model, mean=True)
        next_token_loss(model, batches[0]).backward()
    dataset = [(row[:-1], row[1:]) for batch in token_batches(16) for row in batch]
    names = {"model": model, "dataset": dataset, "batches": batches, "loss_fn": next_token_loss}
    names |= {"optimizer": isoshard.AdamW(model.parameters()), "sampler": isoshard.MicroBatchSampler(dataset, 2, 2)}
    names |= {"build_model": lambda: ReadersModel(layers=1, width=8), "DataLoader": DataLoader, "device": device()}
    names |= {"fully_shard": isoshard.fully_shard, "MixedPrecisionPolicy": isoshard.MixedPrecisionPolicy}
    names |= {"get_state_dict": get_state_dict, "set_state_dict": set_state_dict}
    return names | {"torch": torch, "isoshard": isoshard, "F": F, "dcp": dcp}


each_block = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.reproducible] * ("reproducible(" in code))
        for name, code in blocks_in("python").items()
        if OWN_LOSS not in code
    ],
)


@pytest.mark.devices(simulator.DEVICE, "cuda")
@pytest.mark.ranks(2)
@each_block
def test_python_in_the_manual_runs_on_an_accelerator_with_deterministic_operators(name, tmp_path):
    if "isoshard.parity(" in blocks_in("python")[name] and device() == simulator.DEVICE:
        pytest.skip("it runs stock DDP, which the simulator cannot")
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        test_python_in_the_manual_runs_and_leaves_a_model_that_trains(name, tmp_path)
    finally:
        torch.use_deterministic_algorithms(before or "reproducible(" in blocks_in("python")[name])


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["auto"])
@each_block
def test_python_in_the_manual_runs_and_leaves_a_model_that_trains(name, tmp_path):
    code = blocks_in("python")[name].replace("until=1000", "until=2")
    gc.collect()  # The switch comes before any model.
    names = what_a_reader_has(code)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        if "dcp.load" in code:
            isoshard.save("run/latest", names["model"], names["optimizer"])
        exec(code, names)
    next_token_loss(names["model"], names["batches"][0]).backward()
    assert all(gradient.isfinite().all() for gradient in gradients_of(names["model"]).values())


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["auto"])
def test_the_loop_over_a_models_own_losses_gives_the_gradient_of_the_whole_batch():
    (code,) = [code for code in blocks_in("python").values() if OWN_LOSS in code]
    tokens = torch.arange(32).view(4, 8)
    labels = tokens.where(torch.arange(8) < torch.tensor([[8], [2], [5], [3]]), -100)
    (plain := hub_models.build())(input_ids=tokens, labels=labels).loss.backward()

    dataset = [{"input_ids": row, "labels": own} for row, own in zip(tokens, labels, strict=True)]
    sampler, model = isoshard.MicroBatchSampler(dataset, 1, 4), wrap(hub_models.build(), dtype=None)
    for step in sampler.steps(DataLoader(dataset, batch_sampler=sampler)):
        exec(code, {"isoshard": isoshard, "model": model, "step": step})
    assert_close(gradients_of(model), gradients_of(plain), 1e-5)


def commands():
    lines = "".join(blocks_in("sh").values()).replace("\\\n", " ").splitlines()
    return [re.sub(r"[][]", "", line) for line in lines]


def prepare_files():
    import transformers

    model = wrap(LanguageModel(layers=1, width=8))
    next_token_loss(model, token_batches(1)[0]).backward()
    isoshard.save("run/latest", model)
    for name in ("ddp", "fsdp2"):
        isoshard.dump_gradients(model, f"{name}.safetensors")
    for name in "ab":
        shutil.copy(DATA / "ledger-v1.jsonl", f"{name}.ledger")
    transformers.GPT2Config(n_layer=2).save_pretrained(".")


@pytest.mark.parametrize("line", commands())
def test_a_command_in_the_manual_runs_or_is_understood(line, tmp_path, monkeypatch):
    """What needs a cluster, a GPU or a download is only parsed. Other tests run the demo, the doctor and check."""
    monkeypatch.chdir(tmp_path)
    words = shlex.split(line, comments=True)
    if words[0] == "python":
        assert (ROOT / words[1]).is_file()
    elif "torchrun" in words:
        arguments = torchrun.parse_args(words[words.index("torchrun") + 1 :])
        readers_own = ("train.py", "isoshard", "build/gpt/gpt")
        assert arguments.training_script in readers_own or (ROOT / arguments.training_script).is_file()
        if arguments.training_script == "isoshard":
            (tmp_path / "train.py").touch()
            parse(arguments.training_script_args)
    elif words[0] == "make":
        subprocess.run([*words, "--dry-run"], cwd=ROOT, env={"PATH": os.environ["PATH"]}, check=True)
    elif words[:2] in (["isoshard", "doctor"], ["isoshard", "demo"]):
        assert len(words) == 2
    elif words[:2] == ["isoshard", "check"]:
        (tmp_path / "train.py").touch()
        parse(words[1:])
    elif words[0] == "isoshard":
        prepare_files()
        assert main(words[1:]) == 0
    else:
        assert words[0].startswith(("pip", "cmake", "first=", "srun")), "test it here"
        subprocess.run(["bash", "-n", "-c", line], check=True)


def prose_of(text):
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def anchors_of(text):
    headings = re.findall(r"^#+ (.+)", prose_of(text), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(text)):
            file = (ROOT / page).parent / target if target else ROOT / page
            assert file.exists() and (not anchor or anchor in anchors_of(file.read_text())), (
                f"{page}: {target}#{anchor}"
            )
        assert page == "README.md" or f"]({page})" in PAGES["README.md"].partition("## Manual")[2]


def test_the_api_reference_has_every_name_with_its_arguments():
    cells = " ".join(row.split("|")[1] for row in PAGES["docs/api.md"].splitlines() if row.startswith("|"))
    listed = dict(re.findall(r"`(\w+)(?:\((.*?)\))?`", cells))
    assert sorted(listed) == sorted(isoshard.__all__)
    for name, arguments in listed.items():
        value, written = getattr(isoshard, name), re.findall(r"\w+", arguments)
        real = list(inspect.signature(value).parameters) if written or inspect.isfunction(value) else []
        if name == "MixedPrecisionPolicy":  # Torch adds fields to it.
            assert set(written) <= set(real)
        else:
            assert written == real, name
