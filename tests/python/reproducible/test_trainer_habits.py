"""Trainers with drawn options, held to the contract: change only the number of ranks, and the run is one rank's."""

import importlib
import inspect
import itertools
import time

import numpy as np
import pytest

from cluster import Cluster
from isoshard._torch.patches import TESTED
from trainer_habits import RANDOM, REFUSED, SAVED_STEP, SCRIPTS, drawn, run

pytestmark = [pytest.mark.reproducible, pytest.mark.devices("cpu")]

# They themselves resume these in another way than they would have gone on.
NO_RESUME = {"short epochs", "best model", "early stopping", "late evaluation"}


@pytest.fixture(scope="module")
def plain():
    yield (cluster := Cluster())
    cluster.stop()


def as_bytes(result):
    return {name: weight.tobytes() for name, weight in result[0].items()}, result[1]


def hold_to_contract(cluster, plain, name, habits, count, rank_counts, folder):
    def switched(ranks, resume=None):
        # A loop on Accelerate is the script's own, which divides the step among the ranks itself.
        accumulation = count // ranks if name == "Accelerate" else 1
        switch = {} if resume or name == "Accelerate" else {"micro_batches": count}
        place = {"folder": folder / f"{ranks}-{bool(resume)}", "resume": resume}
        return cluster.run(run, ranks, name=name, habits=habits, accumulation=accumulation, switch=switch, **place)

    (reference,) = switched(1)
    assert not isinstance(reference, str), reference
    if not RANDOM & set(habits):
        ((weights, seen),) = plain.run(run, 0, name=name, habits=habits, accumulation=count, folder=folder / "plain")
        for key, weight in weights.items():
            np.testing.assert_allclose(reference[0][key], weight, rtol=1e-3, atol=1e-4, err_msg=key)
        assert [each[0] for each in seen] == [each[0] for each in reference[1]]
    for ranks in rank_counts:
        for result in switched(ranks):
            assert not isinstance(result, str), result
            assert result[1] == reference[1]
            assert as_bytes(result) == as_bytes(reference), f"the weights on {ranks} ranks differ"
    if name != "Trainer" or not NO_RESUME & set(habits):
        for result in switched(rank_counts[0], folder / f"{rank_counts[-1]}-False"):
            if "--allow monitor" in result and {"plateau", "training plateau"} & set(habits):
                continue
            assert not isinstance(result, str), result
            assert as_bytes(result)[0] == as_bytes(reference)[0], "the resumed weights differ"
            later = [[each for each in seen if each[0] > SAVED_STEP] for _, seen in (result, reference)]
            assert later[0] == later[1]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_trainer_with_drawn_options_makes_one_ranks_run(cluster, plain, name, is_thorough, request, tmp_path):
    end = time.monotonic() + 600
    for seed in itertools.count() if request.config.getoption("soak") else range(40 if is_thorough else 3):
        try:
            hold_to_contract(cluster, plain, name, *drawn(name, seed), tmp_path / str(seed))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {drawn(name, seed)}") from error
        if time.monotonic() > end:
            break


@pytest.mark.parametrize(
    ("name", "habits"),
    [
        ("Trainer", ["dropout", "stream"]),
        ("Lightning", ["by index", "batch norm", "training plateau"]),
        ("Lightning", ["reading gradients"]),
    ],
)
def test_a_step_that_is_dealt_by_branches_is_one_ranks_too(cluster, plain, name, habits, tmp_path):
    hold_to_contract(cluster, plain, name, habits, 8, [2, 3], tmp_path)


@pytest.mark.parametrize(
    ("name", "habit"), [(name, habit) for name, (_, table) in SCRIPTS.items() for habit in table if habit in REFUSED]
)
def test_an_option_that_follows_the_ranks_stops_them_all(cluster, name, habit, tmp_path):
    for refusal in cluster.run(run, 3, name=name, habits=[habit], accumulation=2, folder=tmp_path, switch={}):
        assert REFUSED[habit] in refusal


# The arguments that no habit gives, by why they need none.
OTHERS = {
    "transformers.TrainingArguments": {
        "every script gives it": """output_dir learning_rate save_steps gradient_accumulation_steps use_cpu
            disable_tqdm dataloader_pin_memory""",
        "it only logs, saves or publishes": """logging_strategy logging_steps logging_first_step log_on_each_node
            logging_nan_inf_filter log_level log_level_replica report_to run_name project trackio_space_id
            trackio_bucket_id trackio_static_space_id save_only_model save_strategy save_on_each_node save_total_limit
            enable_jit_checkpoint push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push
            hub_revision debug skip_memory_metrics""",
        "it changes one rank's arithmetic or data alike": """optim_args optim_target_modules fp16 bf16_full_eval
            fp16_full_eval tf32 gradient_checkpointing gradient_checkpointing_kwargs torch_compile torch_compile_backend
            torch_compile_mode use_liger_kernel liger_kernel_config use_cache ignore_data_skip remove_unused_columns
            label_names length_column_name""",
        "Trainer ignores it, or it changes no value": """torch_empty_cache_steps ddp_static_graph ddp_backend
            ddp_timeout do_train do_eval do_predict resume_from_checkpoint local_rank""",
        "it is refused as a habit is, or leaves nothing wrapped": "batch_eval_metrics deepspeed",
        "test_beside_tensor_parallelism.py has it": "parallelism_config",
    },
    "lightning.Trainer": {
        "every script gives it": """accelerator strategy devices logger callbacks enable_progress_bar
            enable_model_summary accumulate_grad_batches""",
        "it only logs, saves or times": """log_every_n_steps enable_checkpointing profiler barebones default_root_dir
            enable_autolog_hparams model_registry max_time""",
        "the audit refuses it": "sync_batchnorm",
        "it is another way to give a habit's": "num_nodes fast_dev_run plugins",
        "it changes no value of a fit": "limit_test_batches limit_predict_batches inference_mode detect_anomaly",
    },
    "accelerate.Accelerator": {
        "every script gives it": "cpu gradient_accumulation_plugin gradient_accumulation_steps",
        "it is another way to give a habit's": "split_batches",
        "it only logs or places": "log_with project_dir project_config device_placement rng_types kwargs_handlers",
        "it changes one rank's arithmetic alike": "dynamo_backend dynamo_plugin fsdp_plugin",
        "it leaves nothing wrapped": "deepspeed_plugin deepspeed_plugins megatron_lm_plugin",
        "test_beside_tensor_parallelism.py has it": "torch_tp_plugin parallelism_config",
    },
}


@pytest.mark.parametrize(("name", "target"), [*zip(SCRIPTS, OTHERS, strict=True)])
def test_every_argument_is_drawn_or_refused_or_needs_neither(name, target):
    library, kind = target.split(".")
    if (module := importlib.import_module(library)).__version__ != TESTED[library]:
        pytest.skip(f"the list is that of {library} {TESTED[library]}")
    given = {argument for arguments in SCRIPTS[name][1].values() for argument in arguments}
    others = set(" ".join(OTHERS[target].values()).split())
    assert set(inspect.signature(getattr(module, kind)).parameters) == given | others
