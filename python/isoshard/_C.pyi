"""The C++ extension. Its documentation is in include/isoshard/."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

MOST_PLANNED_RANKS: int

def owned_rows(rows: int, rank: int, ranks: int, /) -> tuple[int, int]: ...
def fingerprint(tensor: Tensor, /) -> int: ...
def watch_dtensor_operators(dtensor: type, advise: Callable[[bytes], str | None], /) -> None: ...
def has_own_grad_dtype(tensor: Tensor, /) -> bool: ...
def share_version(alias: Tensor, tensor: Tensor, /) -> None: ...
def require_match(pattern: str, names: Sequence[str], /) -> None: ...
def reaches_a_unit(outputs: Sequence[Tensor], /) -> bool: ...
def why_no_kernels(device: torch.device, /) -> str: ...
def additive_fingerprints(
    tensors: Sequence[Tensor | None], places: Sequence[tuple[Sequence[int], Sequence[int]]], device: torch.device, /
) -> Tensor: ...
def fail_at_exit() -> bool: ...
def count_launches() -> int: ...

class KernelTrial:
    name: str
    bytes: int
    def run(self) -> list[Tensor]: ...

def kernel_trials(device: torch.device, elements: int, /) -> list[KernelTrial]: ...

class Traffic:
    rounds: int
    transfers: int
    gather_bytes: int
    exchange_bytes: int
    seconds_waiting: float
    peak_buffer_bytes: int
    control_messages: int
    control_bytes: int

class ReductionTree:
    def __init__(self, fan_in: Sequence[int], /) -> None: ...
    fan_in: tuple[int, ...]

class Turn:
    micro_batch: int
    branch: int

def deal(tree: ReductionTree, micro_batches: int, rank: int, ranks: int, ranks_per_host: int, /) -> list[Turn]: ...
def even_cut_dimension(shape: Sequence[int], shards: int, /) -> int: ...

MOST_PLANNED_MICRO_BATCHES: int

class PlannedParameter:
    def __init__(
        self, shape: Sequence[int], stored: torch.dtype, compute: torch.dtype, is_table: bool, is_cut_evenly: bool, /
    ) -> None: ...

class PlannedJob:
    def __init__(
        self, ranks: int, ranks_per_host: int, shards: int, tree: ReductionTree, micro_batches: int, /
    ) -> None: ...
    shards: int
    tree: ReductionTree

class Plan: ...

class Recommendation:
    job: PlannedJob
    plan: Plan
    fits: bool

_PlannedModel = Sequence[Sequence[PlannedParameter]]

def plan(units: _PlannedModel, job: PlannedJob, /) -> list[Plan]: ...
def recommend(units: _PlannedModel, job: PlannedJob, device_bytes: int, /) -> Recommendation: ...
def warnings_about(units: _PlannedModel, job: PlannedJob, /) -> list[str]: ...

class Engine:
    rank: int
    ranks: int
    ranks_per_host: int
    def traffic(self) -> Traffic: ...
    def __init__(self) -> None: ...
    def on_mesh(
        self,
        data: ProcessGroup | None,
        control: ProcessGroup | None,
        device: torch.device,
        timeout: timedelta | None,
        find_subgroup: Callable[[list[int]], ProcessGroup | None],
        /,
    ) -> Engine: ...
    @property
    def transport(self) -> str: ...
    def share(self, purpose: str, message: bytes, /) -> list[bytes]: ...
    def broadcast(self, purpose: str, tensors: Sequence[Tensor], /) -> None: ...
    def add_up(self, purpose: str, integers: Sequence[int], /) -> list[int]: ...
    def broadcast_from(self, source: int, purpose: str, tensors: Sequence[Tensor], /) -> None: ...

class Precision:
    def __init__(
        self,
        param_dtype: torch.dtype | None,
        reduce_dtype: torch.dtype | None,
        overrides: Sequence[tuple[str, torch.dtype | None]],
        grad_dtype: torch.dtype | None,
        /,
    ) -> None: ...
    def compute_dtype(self, names: Sequence[str], stored: torch.dtype, /) -> torch.dtype: ...

class StoredParameter:
    def __init__(
        self,
        names: Sequence[str],
        shape: Sequence[int],
        strides: Sequence[int],
        values: Tensor,
        requires_grad: bool,
        compute_dtype: torch.dtype | None,
        is_written: bool = False,
        is_assembled: bool = False,
        shard_dim: int = 0,
        is_wrapped: bool = False,
        is_derived: bool = False,
        grad_dtype: torch.dtype | None = None,
        takes_any_grad_dtype: bool = False,
    ) -> None: ...

class Snapshot:
    def __init__(
        self,
        parameters: Sequence[StoredParameter],
        slots: Sequence[tuple[dict[str, Any], str, Tensor, Tensor | None]],
        tensors: Sequence[Tensor],
        is_lasting: bool,
        /,
    ) -> None: ...
    def still_holds(self) -> bool: ...

class Behaviour:
    turn: Turn | None
    reshard_after_forward: bool
    reshard_after_backward: bool
    team_after_forward: int
    gather_in_backward: bool
    sync_gradients: bool
    sync_replicas: bool
    divide_factor: float | None
    widen_lookups: bool
    runs_filler: bool
    has_joined: bool
    set_aside_wave: int | None
    fingerprints_terms: bool
    keep_gathered_memory: bool

class UnitStats:
    gathers: int
    exchanges: int
    gathered_bytes: int
    whole_bytes: int
    gather_bytes: int
    exchange_bytes: int
    seconds_waiting_for_gathers: float
    seconds_waiting_for_exchanges: float

class GroupOptions:
    def __init__(
        self,
        engine: Engine,
        store: object,
        replicated: bool,
        precision: Precision,
        replicas: int,
        device: torch.device,
        /,
    ) -> None: ...

class Unit:
    def __init__(self, name: str, groups: Sequence[GroupOptions], /) -> None: ...
    def group(self, index: int, /) -> Unit: ...
    def submit_wave(self, wave: int, /) -> None: ...
    def run_empty_backward(self) -> None: ...
    @staticmethod
    def link(model: Sequence[tuple[str, Unit]], /) -> None: ...
    def before_forward(self, tag: int, /) -> None: ...
    def after_forward(self, outputs: Sequence[Tensor], more_follows: bool, /) -> list[Tensor]: ...
    def abandon_forward(self, tag: int, /) -> None: ...
    def gather(self) -> None: ...
    def release(self) -> None: ...
    def set_forward_prefetch(self, units: Sequence[Unit], /) -> None: ...
    def set_backward_prefetch(self, units: Sequence[Unit], /) -> None: ...
    def start_gather(self) -> None: ...
    def finish_gather(self) -> bool: ...
    def start_reduce(self) -> None: ...
    def finish_reduce(self) -> None: ...
    def discard_kept_gradients(self) -> None: ...
    @staticmethod
    def set_reduction_tree(units: Sequence[Unit], tree: ReductionTree, /) -> None: ...
    @staticmethod
    def make_reproducible(units: Sequence[Unit], tree: ReductionTree, /) -> None: ...
    @staticmethod
    def begin_micro_batch(units: Sequence[Unit], /) -> None: ...
    def reduction_tree(self) -> ReductionTree: ...
    def has_open_branch(self) -> bool: ...
    def kept_gradients(self) -> list[int]: ...
    def note_cleared_gradients(self, parameters: Sequence[int], /) -> None: ...
    def note_loaded(self) -> None: ...
    def let_go_of_shards(self) -> None: ...
    def widen_lookup(self, rows: Tensor, /) -> bool: ...
    def lookup_sink(self, table: Tensor, /) -> Tensor | None: ...
    def behaviour(self) -> Behaviour: ...
    def set_behaviour(self, behaviour: Behaviour, /) -> None: ...
    def stats(self) -> UnitStats: ...
    def take_term_fingerprints(self) -> list[tuple[Tensor, int | None]]: ...

class MuonScaling:
    __members__: dict[str, MuonScaling]

class MuonOptions:
    def __init__(
        self,
        learning_rate: float,
        weight_decay: float,
        momentum: float,
        nesterov: bool,
        coefficients: Sequence[float],
        epsilon: float,
        iterations: int,
        scaling: MuonScaling,
        /,
    ) -> None: ...

class MuonTensors:
    def __init__(
        self,
        parameter: Tensor,
        gradient: Tensor,
        momentum: Tensor,
        shape: Sequence[int],
        shard_dim: int,
        shards: int,
        options: MuonOptions,
        /,
    ) -> None: ...

def muon_step(engine: Engine, tensors: Sequence[MuonTensors], /) -> None: ...
def adamw_step(
    rows: Sequence[tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]],
    learning_rate: Tensor | float,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
    maximize: bool,
    gradient_scale: Tensor | None,
    /,
) -> None: ...
def queue_clipping(
    groups: Sequence[tuple[Sequence[Tensor], Engine | None]],
    max_norm: float,
    norm_type: float,
    error_if_nonfinite: bool,
    in_place: bool,
    stages: Engine | None,
    /,
) -> tuple[Tensor, Tensor, Tensor]: ...

class Weighting:
    __members__: dict[str, Weighting]

def loss_weights(labels: Tensor, by: Weighting, ignore_index: int, sequence_ids: Tensor | None, /) -> Tensor: ...

class StepLoss:
    def __init__(self, engine: Engine, model: Sequence[Unit], weights: Sequence[Tensor], /) -> None: ...
    def span_stages(self, stages: Engine, /) -> None: ...
    def set_counted(self, is_counted: bool, /) -> None: ...
    def of(self, micro_batch: int, losses: Tensor, /) -> Tensor: ...
    def value(self) -> float: ...
    @property
    def total_weight(self) -> float: ...

class ExpertLosses:
    def __init__(self, engine: Engine, model: Sequence[Unit], masks: Sequence[Tensor], /) -> None: ...
    def span_stages(self, stages: Engine, /) -> None: ...
    def set_counted(self, is_counted: bool, /) -> None: ...
    def load_balancing(self, micro_batch: int, logits: Sequence[Tensor], choices: Sequence[Tensor], /) -> Tensor: ...
    def router_z(self, micro_batch: int, logits: Sequence[Tensor], /) -> Tensor: ...
    def load_balancing_value(self) -> float: ...
    def router_z_value(self) -> float: ...

class DumpedRun:
    layers: list[str]
    def __init__(self, ranks: int, wrapper: str, layers: Sequence[str], /) -> None: ...

class GradientDump:
    def __init__(self, path: str, run: DumpedRun, /) -> None: ...
    def describe(
        self,
        names: Sequence[str],
        layer: str,
        compute_dtype: torch.dtype | None,
        gradient_dtype: torch.dtype | None,
        weight: Tensor | None,
        /,
    ) -> None: ...
    def write(self, name: str, gradient: Tensor, /) -> None: ...
    def finish(self) -> None: ...

def weight_hashes(weight: Tensor, /) -> dict[str, str]: ...
def relative_error(baseline: Tensor, values: Tensor, /) -> float: ...

class ComparedRun:
    def __init__(self, name: str, ranks: int, layers: Sequence[str], holds_weights: bool, /) -> None: ...

class ComparedTensor:
    def __init__(
        self,
        values: Tensor | None,
        is_listed: bool,
        stored_dtype: torch.dtype | None,
        compute_dtype: torch.dtype | None,
        weight_hashes: dict[str, str],
        /,
    ) -> None: ...

class Diagnosis:
    compute_dtype: torch.dtype
    summary: list[str]
    assumptions: list[str]
    verdicts: list[dict[str, Any]]

class Comparison:
    def __init__(self, first: ComparedRun, second: ComparedRun, compute_dtype: torch.dtype | None, /) -> None: ...
    def add(
        self, name: str, layer: str, first: ComparedTensor, second: ComparedTensor, healthy_errors: Sequence[float], /
    ) -> None: ...
    def add_broken_tie(self, names: list[str], untied_run: int, is_recorded: bool, joint_error: float, /) -> None: ...
    def diagnose(self) -> Diagnosis: ...
    def diagnose_exactly(self) -> Diagnosis: ...

def judge_by_reference(pair: Diagnosis, first: Diagnosis, second: Diagnosis, /) -> Diagnosis: ...
