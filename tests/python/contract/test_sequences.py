"""Random sequences of what users do leave the weights and gradients that plain PyTorch has, at every point."""

import itertools
import tempfile
import time

import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import sequences
from checks import STRATEGIES
from cluster import TRANSPORTS

SOAK_SECONDS = 600

names, flags = st.sampled_from(sequences.NAMES), st.booleans()
blocks = st.integers(0, 3)


def action(name, *arguments):
    return st.tuples(st.just(name), *(st.sampled_from(a) if isinstance(a, list) else a for a in arguments))


backward = action("backward", st.integers(0, 2), st.just([]))
actions = st.one_of(
    action("forward"),
    *[backward.map(tuple) for _ in range(3)],  # Equal strategies would count once.
    action("backward", st.integers(0, 2), st.lists(names, unique=True, max_size=3)),
    *[action("settle").map(tuple) for _ in range(2)],
    action("local_gradient", names),
    action("evaluate", ["no_grad", "inference_mode"]),
    action("evaluate_frozen"),
    action("set_synchronisation", [False, True], flags),
    action("zero_grad", ["model", "optimizer", "loop"], flags),
    action("set_trainable", names, flags),
    action("write", names, ["in place", "data", "rebind"]),
    action("write_during_forward", sequences.BLOCK_WEIGHTS, ["in place", "data"], ["layer", "earlier"]),
    action("toggle_hook", names),
    action("step"),
    action("fail", ["forward", "backward"], blocks, ["error", "interrupt"]),
    action("unshard", blocks),
    action("reshard"),
    action("save"),
    action("load"),
)
set_ups = st.fixed_dictionaries(
    {
        "strategy": st.sampled_from([*STRATEGIES, "hsdp", "default"]),
        "dtype": st.sampled_from([torch.float32, torch.bfloat16]),
        "reentrant": st.sampled_from([None, None, False, True]),
        "mean": flags,
    }
)
environments = st.fixed_dictionaries(
    {"ISOSHARD_POISON": st.sampled_from("01"), "ISOSHARD_SHRINK": st.sampled_from(["1", "8192", "1000000"])}
)


def test_any_sequence_leaves_the_state_that_plain_pytorch_has(cluster, request, is_thorough):
    @settings(
        max_examples=40 if is_thorough else 15, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(
        st.sampled_from([2, 3, 1, 4]),
        st.sampled_from(TRANSPORTS),
        environments,
        set_ups,
        st.lists(actions, min_size=12, max_size=40),
    )
    def check(count, transport, environment, set_up, actions):
        with tempfile.TemporaryDirectory() as folder:
            cluster.run(sequences.play, count, transport, environment, set_up=set_up, actions=actions, folder=folder)

    deadline = time.monotonic() + (SOAK_SECONDS if request.config.getoption("soak") else 0)
    for number in itertools.count():
        seed(number)(check)()
        if time.monotonic() > deadline:
            break
