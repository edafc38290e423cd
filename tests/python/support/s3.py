"""A real S3 server on loopback: SeaweedFS."""

import contextlib
import os
import shutil
import subprocess
import time

import fsspec
import pytest

from hosts import free_port
from places import ROOT

_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


@contextlib.contextmanager
def server(folder):
    """Gives the environment in which `s3://bucket` is there."""
    weed = shutil.which("weed", path=os.pathsep.join([str(ROOT / "build/seaweedfs/bin"), os.environ["PATH"]]))
    if weed is None:
        pytest.skip("SeaweedFS is not installed. .ci/run installs it.")
    numbers = set()
    while len(numbers) < len(_PORTS):
        numbers.add(free_port())
    ports = dict(zip(_PORTS, numbers, strict=True))
    settings = {"AWS_ACCESS_KEY_ID": "made-up", "AWS_SECRET_ACCESS_KEY": "made-up", "AWS_EC2_METADATA_DISABLED": "true"}
    settings |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}", "NO_PROXY": "127.0.0.1"}
    options = [f"-{name}={port}" for name, port in ports.items()]
    options += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}", "-master.volumeSizeLimitMB=64"]
    options += ["-volume.max=100", "-master.telemetry=false", "-s3.port.iceberg=0"]
    with open(folder / "log", "w") as log, pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        process = subprocess.Popen([weed, "server", "-s3", *options], stdout=log, stderr=log, cwd=folder)
        try:
            _make_bucket(process, folder / "log")
            yield settings
        finally:
            process.kill()
            process.wait()


def _make_bucket(process, log):
    deadline = time.monotonic() + 90
    while True:
        try:
            store = fsspec.filesystem("s3", skip_instance_cache=True)
            store.makedirs("bucket", exist_ok=True)
            return store.pipe_file("bucket/ready", b"yes")
        except Exception:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-2000:]
            time.sleep(0.2)
