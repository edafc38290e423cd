"""A job under stock torchrun's elastic agents, on hosts that are network namespaces and see only their own snapshots.

Run as a script, it is such an agent, whose ranks fork so that a restart need not import torch.
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

SCRIPT = Path(__file__).with_name("elastic_script.py")
SWITCH = ["run", "--reproducible"]
TIMEOUT = 6  # Seconds, for a rank that is silent.


class Job:
    def __init__(self, folder, prefixes, ranks, steps, environment=()):
        """`ranks` has each host's count. Host 0 holds the rendezvous."""
        self.folder, self._prefixes, self.ranks, self._steps = folder, prefixes, ranks, steps
        self._environment, self.agents = dict(environment), {}
        for name in ("slow", "log"):
            (folder / name).touch()
        (folder / "snapshots").mkdir()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def start(self, host):
        (disk := self.folder / f"disks/{host}").mkdir(parents=True, exist_ok=True)
        hide = 'mount --bind "$1" "$2" && mount -t tmpfs none "$(dirname "$1")" && shift 2 && exec "$@"'
        waits = (
            f"is_host={host == 0},last_call_timeout=2,keep_alive_interval=1,keep_alive_max_attempt=4,read_timeout=15"
        )
        torchrun = [f"--nnodes=1:{len(self.ranks)}", f"--nproc-per-node={self.ranks[host]}", "--max-restarts=200"]
        torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=10.77.0.1:29400", "--rdzv-id=job", f"--rdzv-conf={waits}"]
        torchrun += [f"--local-addr=10.77.0.{host + 1}", f"--log-dir={self.folder / 'agents'}"]
        script = ["--snapshots", self.folder / "snapshots", "--snapshot-every=2", SCRIPT, self.folder, self._steps]
        command = [*self._prefixes[host], "sh", "-c", hide, "-", disk, self.folder / "snapshots", sys.executable]
        command += [__file__, *torchrun, "--start-method=fork", "--run-path", __file__, *SWITCH, *script]
        variables = {"ISOSHARD_HOST": f"host{host}", "ISOSHARD_TIMEOUT": str(TIMEOUT), "OMP_NUM_THREADS": "1"}
        variables |= {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "2", "TORCH_CPP_LOG_LEVEL": "ERROR"} | self._environment
        with (self.folder / "log").open("a") as log:
            options = {"env": os.environ | variables, "stdout": log, "stderr": log, "cwd": self.folder}
            self.agents[host] = subprocess.Popen(list(map(str, command)), **options)

    def signal(self, host, number):
        """To the agent and its ranks."""
        if (agent := self.agents[host]).poll() is None:
            agent.send_signal(signal.SIGSTOP)
            children = [
                pid for file in Path(f"/proc/{agent.pid}/task").glob("*/children") for pid in file.read_text().split()
            ]
            for pid in [*map(int, children), agent.pid]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def kill(self, host, loses_disk=False):
        self.signal(host, signal.SIGKILL)
        self.agents.pop(host).wait()
        if loses_disk:
            shutil.rmtree(self.folder / f"disks/{host}")

    def wait_for(self, pattern, since=None, seconds=120):
        since, deadline = len(self.log) if since is None else since, time.monotonic() + seconds
        while not (match := re.search(pattern, self.log[since:], re.MULTILINE)):
            assert time.monotonic() < deadline and self.agents[0].poll() is None, f"no {pattern} in {self.folder}"
            time.sleep(0.02)
        return match

    def wait_for_steps(self, hosts):
        """Until a snapshot of those hosts' is whole."""
        self.wait_for(rf"(^step \d+ on {sum(self.ranks[host] for host in hosts)}\n){{4}}")

    def trap(self, host, point):
        """Gives a function, which waits until a rank of the host has reached the point, and returns its process."""
        since = len(self.log)
        (self.folder / "trap").write_text(f"host{host} {point}")
        return lambda: int(self.wait_for(r"^trapped (\d+)", since)[1])

    def finish(self):
        """Returns the hashes that it has printed."""
        (self.folder / "slow").unlink()
        assert [agent.wait(600) for agent in self.agents.values()] == [0] * len(self.agents), self.log[-3000:]
        return set(re.findall(r"^hash (\w+)", self.log, re.MULTILINE))

    def close(self):
        for host in list(self.agents):
            self.kill(host)


if __name__ == "__main__":
    import torch.distributed.run

    from isoshard.__main__ import main

    if sys.argv[1] == "run":
        if status := main():
            sys.exit(status)
    else:
        torch.distributed.run.main()
