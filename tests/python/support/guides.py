"""Follows a guide in docs/guides/ as a reader would, in an empty folder, with real shells."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from hosts import ADDRESSES, free_port, two_hosts
from places import ROOT

GUIDES = {page.stem: page for page in sorted(ROOT.glob("docs/guides/*.md"))}
ON_EACH_HOST = "# On each host:\n"
EXITS_WITH_1 = "# It exits 1."


def follow(page, folder, environment, *, installs):
    """Saves each script, makes each edit, runs each command, and looks for each output that the guide shows."""
    script, output = None, ""
    for language, block in re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            script = folder / re.match(r"# (\w+\.py)\n", block)[1]
            script.write_text(block)
        elif language == "bash":
            (file := folder / re.match(r"# (\w+\.sh)\n", block)[1]).write_text(block)
            subprocess.run(["bash", "-n", file], check=True)
        elif language == "diff":
            old, new = ("".join(re.findall(rf"^[{sign}](.*\n)", block, re.MULTILINE)) for sign in "-+")
            assert script.read_text().count(old) == 1, old
            script.write_text(script.read_text().replace(old, new))
        elif language == "sh" and block.startswith(ON_EACH_HOST):
            with two_hosts() as hosts:
                places = [[*host, f"FIRST_HOST={ADDRESSES[0]}", f"HOST_NUMBER={n}"] for n, host in enumerate(hosts)]
                output = _run(block, folder, environment, places)
        elif language == "sh":
            lines = [line for line in block.splitlines() if installs or not line.startswith("pip install")]
            output = "".join(_run(line, folder, environment) for line in lines)
        else:
            assert language == "text", f"a block in {language!r} is not followed"
            for shown in block.splitlines():
                assert " ".join(shown.split()) in " ".join(output.split()), f"{shown!r} is not in:\n{output}"


def follow_offline(page, folder):
    """In the tests' own environment, with a tiny model."""
    import hub_models  # tests/installs/ has no peft.

    # A folder of that name comes before the hub.
    hub_models.publish(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    # The guides start dozens of interpreters, and each would spend half its life collecting among torch's modules.
    (site := folder / ".site").mkdir()
    (site / "sitecustomize.py").write_text("import atexit, gc\ngc.disable()\natexit.register(gc.freeze)\n")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = {"PATH": path, "PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    follow(page, folder, os.environ | variables, installs=False)


def _run(command, folder, environment, hosts=((),)):
    # The guides leave torchrun its usual port, which another job on this machine may have.
    environment = environment | {"GLOO_SOCKET_IFNAME": "lo", "PET_MASTER_PORT": str(free_port())}
    with ExitStack() as cleanup:
        log = cleanup.enter_context(tempfile.TemporaryFile("a+"))
        options = {"cwd": folder, "env": environment, "stdout": log, "stderr": log, "start_new_session": True}
        shells = [subprocess.Popen([*host, "bash", "-c", command], **options) for host in hosts]
        for shell in shells:
            cleanup.callback(_end, shell)
        statuses = {shell.wait(600) for shell in shells}
        log.seek(0)
        output = log.read()
    assert statuses == {int(command.endswith(EXITS_WITH_1))}, f"{command}\n{output[-6000:]}"
    return output


def _end(shell):
    """Torchrun passes the signal on to its ranks."""
    if shell.poll() is None:
        os.killpg(shell.pid, signal.SIGTERM)
        shell.wait()
