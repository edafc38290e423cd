"""Torchtitan's own debug configurations, with random tokens for data and each metric written to a file."""

import hashlib
import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.sources import IndexedJsonlSource
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.validator import Validator
from torchtitan.config import Configurable
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan_recipes.tests.models.deepseek_v3 import deepseek_v3_debugmodel
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel
from torchtitan_recipes.tests.models.qwen3 import qwen3_debugmodel, qwen3_moe_debug

from . import on_cpu

MODELS = {
    "llama": llama3_debugmodel,
    "qwen": qwen3_debugmodel,
    "qwen_moe": qwen3_moe_debug,
    "deepseek": deepseek_v3_debugmodel,
}
TOKENS = 16


class Letters(Configurable):
    eos_id = 1

    @dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):
        pass

    def __init__(self, config, **_):
        pass

    def encode(self, text, **_):
        return [0, *text.encode(), self.eos_id]


def reading(loader, path):
    """Torchtitan's own loader and packing, on that file."""
    texts = replace(loader.dataset.dataset, source=IndexedJsonlSource.Config(patterns=(path,)))
    return replace(loader, dataset=replace(loader.dataset, dataset=texts), shuffle=True)


class RandomTokens(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        repeat: bool = True

    def __init__(self, config, *, dp_world_size, dp_rank, **_):
        self._rank, self._ranks, self._given = dp_rank, dp_world_size, 0

    def __iter__(self):
        while True:
            generator = torch.Generator().manual_seed(self._given * self._ranks + self._rank)
            tokens = torch.randint(options().get("words", 2048), (TOKENS + 1,), generator=generator)
            self._given += 1
            yield TokenizedTrainingMicrobatch(
                input=tokens[:-1],
                labels=tokens[1:],
                positions=torch.arange(TOKENS),
                padding_mask=torch.zeros(TOKENS, dtype=torch.bool),
                loss_token_counts=torch.tensor(TOKENS),
                routing_token_counts=torch.tensor([TOKENS]),
            )

    def state_dict(self):
        return {"given": self._given}

    def load_state_dict(self, state):
        self._given = state["given"]


class Recorder(MetricsProcessor):
    @dataclass(kw_only=True, slots=True)
    class Config(MetricsProcessor.Config):
        pass

    def __init__(self, config, *, dump_folder, **more):
        super().__init__(config, dump_folder=dump_folder, **more)
        self._path = Path(dump_folder) / f"metrics-{dist.get_rank()}.jsonl"

    def log(self, step, loss, largest_loss, norm, **more):
        if step == options().get("fails_in"):
            raise RuntimeError(f"a fault in step {step}")
        super().log(step, loss, largest_loss, norm, **more)
        is_ours = hasattr(self.model_parts[0], "_isoshard_unit")
        self._write(step=step, loss=loss, norm=norm, is_on_isoshard=is_ours)
        if "texts" in options():
            weights = (each.detach().full_tensor().numpy().tobytes() for each in self.model_parts[0].parameters())
            self._write(step=step, weights=hashlib.sha256(b"".join(weights)).hexdigest())

    def log_validation(self, loss, step, **more):
        super().log_validation(loss, step, **more)
        self._write(step=step, validation_loss=loss)

    def _write(self, **record):
        with self._path.open("a") as file:
            print(json.dumps(record), file=file)


def options():
    return json.loads((output_folder() / "options.json").read_text())


def output_folder():
    return Path(sys.argv[sys.argv.index("--output-dir") + 1])


def from_options():
    given = options()
    on_cpu.install(given.get("fan_in"), draws_whole=not given.get("is_switched"))
    config = MODELS[given["model"]](TOKENS, parallelism=ParallelismConfig(**given.get("parallelism", {})))
    config.model.layers = config.model.layers[: given.get("layers")]
    config.model.local_compile_regions = []
    if "ZeroBubble" in config.parallelism.pipeline_parallel_schedule:
        config.activation_remat = None  # It cannot serve two backwards, on FSDP2 either.
    config.hf_assets_path = str(output_folder())
    config.tokenizer = Letters.Config()
    config.dataloader = reading(config.dataloader, given["texts"]) if "texts" in given else RandomTokens.Config()
    config.metrics = Recorder.Config(log_freq=1)
    config.validator = Validator.Config(freq=2, steps=1, dataloader=RandomTokens.Config())
    if "ZBV" in config.parallelism.pipeline_parallel_schedule:
        config.validator = None  # That schedule cannot evaluate.
    config.checkpointer = CheckpointManager.Config(interval=2) if given.get("saves") else None
    config.debug.seed, config.debug.enable_structured_logging = 0, False
    config.debug.spmd_typechecking = given.get("checks_types", False)
    config.training.steps = 4
    config.training.disable_cuda_graphs = True
    config.training.mixed_precision_param = given.get("dtype", "float32")
    config.training.num_tokens_per_microbatch_per_dp_rank = TOKENS
    config.training.num_tokens_per_train_step = given.get("micro_batches", 0) * TOKENS or -1
    return config
