"""A model's gradients on four simulated ranks: healthy ones, and ones with each fault.

Each micro-batch's gradient is computed once, in one process. A run is a weighted sum of those.
"""

import copy
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from architectures import Architecture, Batch, loss_of
from isoshard import _C
from isoshard._tools.parity.capture import parameters_of, run_of
from isoshard._tools.parity.runs import ParameterFacts, Run

Gradients = dict[str, Tensor]

ROWS = (5, 8, 7, 12)  # In each rank's micro-batch.
SHARES = [rows / sum(ROWS) for rows in ROWS]
RANKS = len(ROWS)


@dataclass(frozen=True)
class Fault:
    name: str
    cause: str  # "unexplained" if none is right.
    run: Run
    struck: list[str]  # The parameters that it changes.


class Case:
    def __init__(self, architecture: Architecture, depth: int, dtype: torch.dtype, seed: int) -> None:
        self._dtype, self._draw = dtype, random.Random(seed)
        self._scale = architecture.loss_scale if dtype == torch.float16 else 1
        self._model = model = architecture.build(depth, seed)
        self._parameters = parameters_of(model, None)
        self._ties = [parameter.names for parameter in self._parameters if len(parameter.names) > 1]
        self._hashes = {
            parameter.names[0]: _C.weight_hashes(parameter.stored.detach()) for parameter in self._parameters
        }
        self._layers = run_of(model).layers
        batches = [architecture.batch(rows, 10 * seed + k) for k, rows in enumerate(ROWS)]
        others = [architecture.batch(rows, 10 * seed + 5 + k) for k, rows in enumerate(ROWS[:2])]

        # As DDP computes under autocast, and as FSDP2 does with its parameters cast.
        self.baseline = self._run(self._sum(self._terms(batches, torch.float32, autocast=dtype.itemsize == 2), SHARES))
        *self._own, first, second = self._terms([*batches, *others], dtype)
        self._other = self._sum([first, second], [ROWS[0] / sum(ROWS[:2]), ROWS[1] / sum(ROWS[:2])])
        self._total = self._sum(self._own, SHARES)
        self.healthy, self.is_finite = self._run(self._total), all(g.isfinite().all() for g in self._total.values())
        precise = torch.float64 if dtype == torch.float32 else torch.float32
        self.reference = self._run(self._sum(self._terms(batches, precise), SHARES), precise)
        self._narrow = None
        if dtype.itemsize == 2 and not architecture.takes_images and not architecture.pretrained:
            inputs, labels = map(torch.cat, zip(*batches, strict=True))
            (self._narrow,) = self._terms([(inputs, labels)], dtype, widens=False)

    def _terms(
        self, batches: list[Batch], dtype: torch.dtype, autocast: bool = False, widens: bool = True
    ) -> Iterator[Gradients]:
        """Tied weights get a gradient for each name."""
        model = copy.deepcopy(self._model)
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                setattr(module, name, nn.Parameter(parameter.detach().to(dtype, copy=True)))
            if isinstance(module, nn.BatchNorm2d):
                module.running_mean = module.running_var = None
            if isinstance(module, nn.Embedding) and widens and dtype.itemsize == 2:
                module.float().register_forward_hook(lambda _, __, rows: rows.to(dtype))
        for batch in batches:
            with torch.autocast("cpu", self._dtype if autocast else None, enabled=autocast):
                loss = loss_of(model, batch)
            (loss * self._scale).backward()
            yield {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
            model.zero_grad()

    @staticmethod
    def _sum(terms: Iterable[Gradients], weights: list[float]) -> Gradients:
        total: Gradients = {}
        for term, weight in zip(terms, weights, strict=True):
            for name, values in term.items():
                wide = values.to(torch.promote_types(values.dtype, torch.float32))
                total[name] = total[name].add_(wide, alpha=weight) if name in total else wide * weight
        return total

    def _tied(self, gradients: Gradients) -> Gradients:
        tied = dict(gradients)
        for names in self._ties:
            tied[names[0]] = sum(tied.pop(name) for name in names if name in tied)  # type: ignore[assignment]
        return tied

    def _run(self, gradients: Gradients, dtype: torch.dtype | None = None, is_tied: bool = True) -> Run:
        """With what `dump_gradients` records."""
        facts = {
            name: ParameterFacts(p.layer, torch.float32, dtype or self._dtype, self._hashes[p.names[0]])
            for p in self._parameters
            for name in p.names
        }
        run = Run("a run", {}, self._ties if is_tied else [], ranks=RANKS, layers=self._layers, parameters=facts)
        for name, values in (self._tied(gradients) if is_tied else gradients).items():
            run.keep(name, values)
        return run

    def faults(self) -> Iterator[Fault]:
        total, own, everything = self._total, self._own, list(self.healthy.tensors)
        k = self._draw.randrange(RANKS)
        weights = {
            "sum over ranks": ("constant_factor", [RANKS * share for share in SHARES]),
            "divided by 3 again": ("constant_factor", [share / 3 for share in SHARES]),
            "clipped": ("constant_factor", [share * 0.8 for share in SHARES]),
            "dropped micro-batch": ("micro_batch_weights", [share * (n != k) for n, share in enumerate(SHARES)]),
            "repeated micro-batch": ("micro_batch_weights", [share * (1 + (n == k)) for n, share in enumerate(SHARES)]),
            "mean of means": ("micro_batch_weights", [1 / RANKS] * RANKS),
        }
        for name, (cause, shares) in weights.items():
            yield Fault(name, cause, self._run(self._sum(own, shares)), everything)
        yield Fault(
            "stale gradients", "stale_gradients", self._run(self._sum([total, self._other], [1, 1])), everything
        )
        yield Fault("other data", "unexplained", self._run(self._other), everything)

        norms = [p.names[0] for p in self._parameters if "Norm" in p.layer and p.names[0] in total]
        for name, share in (("norms from one rank", 1), ("norms from one rank's share", SHARES[k])):
            yield Fault(name, "not_reduced", self._run(total | {n: own[k][n].float() * share for n in norms}), norms)
        if self._ties:
            yield Fault("untied", "untied", self._run(total, is_tied=False), [names[0] for names in self._ties])
        tables = [p.names[0] for p in self._parameters if p.layer == "Embedding"]
        if self._narrow is not None:
            narrow = {tables[0]: self._narrow[tables[0]].float()}
            yield Fault("narrow table", "low_precision_accumulation", self._run(total | narrow), tables[:1])
        yield from self._faults_in_one_matrix()

    def _faults_in_one_matrix(self) -> Iterator[Fault]:
        total = self._tied(self._total)
        matrices = [
            n
            for n, values in total.items()
            if values.ndim > 1 and len(values) % RANKS == 0 and values.count_nonzero() > 0.9 * values.numel()
        ]
        for name, cause, spoil in (
            ("one factor", "constant_factor", lambda g: g * 2),
            ("one wrong kernel", "unexplained", lambda g: g + 0.5 * g.flip(1)),
            ("one zero", "all_zero", torch.zeros_like),
            ("NaN", "non_finite", lambda g: g.index_fill(0, torch.tensor(1), torch.nan)),
            ("lost shard", "missing_shard", lambda g: g.index_fill(0, torch.arange(len(g) // RANKS), 0)),
            ("swapped shards", "misplaced_shard", lambda g: g.roll(len(g) // RANKS, 0)),
        ):
            victim = self._draw.choice([name for name in matrices if total[name].shape[1] > 1])
            run = replace(self.healthy, tensors=dict(self.healthy.tensors))
            run.keep(victim, spoil(total[victim]))
            yield Fault(name, cause, run, [victim])
