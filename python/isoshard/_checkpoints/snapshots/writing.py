"""Writes a snapshot. It is a checkpoint, of which each host has the index, its own data files and another host's.

The index is written last, when every data file has been verified in both places. Then the snapshot before it goes.
"""

import io
import json
import pickle
import secrets
import shutil
from pathlib import Path
from typing import Any

from .. import fingerprints, receipts
from ..contents import Contents
from ..storage import home, manifest
from ..storage.locations import names_in
from ..storage.manifest import Checksum
from ..writing import Receipt
from .channel import BLOCK
from .hosts import Hosts, create, write_privately

NOTE = "snapshot.json"
DESCRIPTION = NOTE, home.MANIFEST, home.METADATA  # In the order in which they are written.


def name_for(step: int) -> str:
    return f"step-{step:08}-{secrets.token_hex(6)}"


def snapshots_in(folder: Path) -> list[str]:
    return [name for name in names_in(folder) if name.startswith("step-")]


def write(hosts: Hosts, path: Path, contents: Contents, note: dict[str, Any], last: str | None) -> None:
    """Collective, over the channel alone. `last` names the newest whole snapshot, which stays if this one fails."""
    channel = hosts.channel

    def keep_only(name: str | None) -> None:
        for other in snapshots_in(path.parent) if hosts.leads else ():
            if other != name:
                shutil.rmtree(path.with_name(other), ignore_errors=True)

    def write_own() -> None:
        contents.write(create(path / home.data_file_name(path.name, channel.rank)))
        write_privately(path / f"receipt-{channel.rank}", pickle.dumps(contents.receipt))

    def copy_and_verify() -> None:
        # A copy is read from the original file, so it verifies both.
        for rank in hosts.wards() if len(hosts.ranks) > 1 else [channel.rank]:
            if (receipt := receipt_of(rank)).checksums is not None:
                if rank != channel.rank:
                    hosts.copy_from(rank, path / receipt.file)
                manifest.require_intact(path / receipt.file, receipt.checksums)

    def receipt_of(rank: int) -> Receipt:
        if rank == channel.rank:
            return contents.receipt
        name, content = str((path / f"receipt-{rank}").relative_to(hosts.folder)), io.BytesIO()
        while count := channel.read(rank, name, content.tell(), block):
            content.write(block[:count])
        return receipts.decode(content.getvalue())  # type: ignore[no-any-return]

    def describe() -> None:
        written = [receipt_of(rank) for rank in range(channel.count)]
        fingerprints.merged(receipt.fingerprints for receipt in written)
        index, data_files = receipts.index_of(written)
        text = json.dumps(note).encode()
        index_bytes, manifest_bytes = home.serialise(index, data_files | {NOTE: Checksum.of_bytes(text)}, None)
        for name, content in zip(DESCRIPTION, (text, manifest_bytes, index_bytes), strict=True):
            write_privately(path / name, content)

    block = memoryview(bytearray(BLOCK // 32))
    channel.each(lambda: keep_only(last))
    try:
        channel.each(write_own)
        channel.each(copy_and_verify)
    except RuntimeError:
        keep_only(last)
        raise
    channel.first(describe)
    hosts.spread([path / name for name in DESCRIPTION], holders=[0])
    (path / f"receipt-{channel.rank}").unlink(missing_ok=True)
    keep_only(path.name)
