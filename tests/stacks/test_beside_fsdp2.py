"""Each trainer under `isoshard run`, beside the same script on stock FSDP2."""

import pytest

from checks import assert_close, assert_same_bits
from scripts import through_torchrun
from unchanged_scripts import Script

ON_ISOSHARD = ("isoshard", "run")


@pytest.mark.parametrize(
    ("name", "options", "for_stock"),
    [("with_trl", "", "--force"), ("with_trl", "--dpo", "--force"), ("with_lightning", "--plain", "")],
)
def test_two_ranks_give_stocks_weights(output_of, tmp_path, name, options, for_stock):
    script = Script(output_of, name, tmp_path, *options.split())
    stock = script.run(2, *for_stock.split(), command=())
    assert_same_bits(script.run(2, command=ON_ISOSHARD)["weights"], stock["weights"])


@pytest.mark.parametrize(
    ("ranks", "options", "for_stock"),
    [
        (2, "", ""),
        (2, "--experts", ""),
        (4, "--replicas", ""),
        # Here stock FSDP2 leaves plain PyTorch after the first step, and is a fifth off after the fourth.
        (4, "--experts", "--plain"),
        (4, "--tensor", "--plain"),
    ],
)
def test_transformers_own_sharding_gives_stocks_updates_with_tied_weights(tmp_path, ranks, options, for_stock):
    # These ranks have not imported transformers yet, which takes `fully_shard` as it is imported.
    script = Script(through_torchrun, "with_distributed_config", tmp_path, *options.split())
    ours, stock = script.run(ranks, command=ON_ISOSHARD), script.run(ranks, *for_stock.split(), command=())
    assert_close(*({name: w - run["start"][name] for name, w in run["weights"].items()} for run in (ours, stock)), 1e-3)
