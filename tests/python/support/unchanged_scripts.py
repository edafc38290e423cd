"""Runs the scripts of `unchanged/` under the switch, and compares what they end with."""

import itertools

import torch

from checks import assert_close, assert_same_bits
from places import SUPPORT

_numbers = itertools.count()


class Script:
    def __init__(self, output_of, name, folder, *options):
        self._output_of, self._path, self._folder = output_of, SUPPORT / "unchanged" / f"{name}.py", folder
        self._options = options

    def run(self, ranks, *options, command=("isoshard", "run", "--reproducible")):
        """What it recorded, and the folder that has its checkpoints."""
        folder = self._folder / f"run-{next(_numbers)}"
        self._output_of(*command, self._path, folder, *self._options, *options, ranks=ranks)
        result = torch.load(folder / "result.pt")
        assert result["is_on_isoshard"] == bool(command)
        return result | {"folder": folder}

    def assert_one_result(self, counts, resumes=()):
        """`resumes` has checkpoints of the first run, each with the rank count to go on with."""
        first = self.run(counts[0])
        assert all(weight.isfinite().all() for weight in first["weights"].values())
        for ranks in counts[1:]:
            assert_same_bits(self.run(ranks)["weights"], first["weights"])
        for name, ranks in resumes:
            assert_same_bits(self.run(ranks, "--resume", first["folder"] / name)["weights"], first["weights"])
        return first

    def assert_updates_are_stocks(self, ranks, *options, stock_ranks=None):
        """With nothing random and plain SGD, so that a gradient of the wrong scale shows."""
        options = "--samples", 34, *options  # No batch is short, and an epoch still ends with fillers.
        ours = self.run(ranks, "--plain", *options)
        stock = self.run(stock_ranks, "--plain", "--ddp", *options, command=())
        assert_close(
            *({name: w - run["start"][name] for name, w in run["weights"].items()} for run in (ours, stock)), 1e-3
        )
        return ours, stock
