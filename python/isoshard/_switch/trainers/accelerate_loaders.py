"""Accelerate's loaders. Each gives the batches of one process in turn, for training and for an evaluation alike."""

import functools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..._torch.patching import around, require_called
from .. import dealing, loaders
from ..clock import Clock
from ..findings import Finding
from ..intake import Pass
from . import gathering

_FINDINGS = "_isoshard_findings"
_COUNTS_A_FILLER = Finding(
    "the script gathers from batches that it has read ahead, and some ranks have a filler among them",
    "Use a number of samples that makes whole steps.",
    allow="uneven-epoch",
)
# For a loader that Accelerate divides itself, if that turns out to be for training.
_SPLITS_BATCHES = Finding(
    "split_batches cuts each batch by the number of ranks", "Leave it off, and use a smaller batch."
)
_IS_STATEFUL = Finding(
    "a stateful loader's saved place counts one rank's batches",
    "Leave use_stateful_dataloader off, and resume with skip_first_batches.",
)


class Passes:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.micro_batches: int | None = None  # In a step, if the script's accumulation has been overridden.
        self.trainers_loader: dealing.DealtBatches | None = None  # Trainer numbers its epochs and marks its batches.
        self.wave = range(0)  # Of the last batch that was given out.

    def iterate(self, iterate: Callable[[Any], Iterator[Any]], loader: Any) -> Iterator[Any]:
        """Its loaders read a batch ahead, so only they know which one the script has."""
        clock, dealer = self._clock, dealing.dealer_of(loader)
        source = Pass(is_dealt=True, findings=[*vars(loader).get(_FINDINGS, ())])
        vars(loader.base_dataloader)[loaders.ANNOUNCED] = clock.run.rank, clock.run.ranks
        is_trainers = dealer is not None and dealer is self.trainers_loader
        if dealer is not None:
            source.given = source.taken = _batches_skipped(loader)
            self._set_up(dealer, source, is_trainers)
        try:
            for index, batch in enumerate(iterate(loader), source.given):
                count_ranks = None if dealer is None else self._note_wave(loader, dealer, dealer.wave(index), source)
                if not is_trainers:
                    clock.note_batch(source, batch)
                with nullcontext() if is_trainers else gathering.counting(count_ranks):
                    yield batch
            clock.note_end_of(source, is_whole=True)
        finally:
            if dealer is not None and not (source.has_trained or source.was_evaluated):
                clock.pass_seeds.give_back(dealer.seed)
            clock.note_end_of(source, is_whole=False)

    def _set_up(self, dealer: dealing.DealtBatches, source: Pass, is_trainers: bool) -> None:
        """Collective, unless it is for an evaluation, which one rank may make alone."""
        dealer.is_checked = is_trainers or (torch.is_grad_enabled() and not loaders.are_models_evaluating())
        dealer.seed = self._clock.settle_seed() if dealer.is_checked else self._clock.run.settled_seed
        if not is_trainers:
            # Accelerate counts only whole passes, and from 0 after a resume.
            dealer.follows_epoch = False
            lengths = (dealing.length_of(dealer.source) or 0, dealing.length_of(dealer) or 1 << 62)
            dealer.seed = self._clock.pass_seeds.take(source, *lengths, None, not dealer.is_checked, dealer.seed)
            source.place_after = lambda count: dealer.wave(count).start
            if not source.given:
                source.to_skip = dealer.waves_before((self._clock.pass_seeds.resumed_places or {}).get(dealer.seed, 0))
            elif source.given < lengths[1]:
                self._require_saved_place(dealer.wave(source.given).start, dealer.seed)

    def _require_saved_place(self, place: int, seed: int) -> None:
        places = self._clock.pass_seeds.resumed_places
        if places is not None and place != (saved := places.get(seed, 0)):
            cause = (
                f"skip_first_batches goes on after {place} of the epoch's batches, over all ranks, and the checkpoint "
                f"was saved after {saved}"
            )
            fix = "Count the steps that were taken in this epoch, and skip that many times a rank's accumulation."
            self._clock.findings.require_allowed(Finding(cause, fix, allow="loader"))

    def _note_wave(
        self, loader: Any, dealer: dealing.DealtBatches, wave: range, source: Pass
    ) -> Callable[[], int] | None:
        """Returns what counts the ranks in a gather, unless they are all alike."""
        self.wave, is_short = wave, len(wave) < dealer.num_processes
        if is_short:
            source.note_short_wave(is_filler=dealer.rank >= len(wave))
        if loader.end_of_dataloader and loader.remainder >= 0 and dealer.batch_size:
            rest = loader.total_dataset_length % dealer.batch_size
            loader.remainder = rest and (len(wave) * gathering.count_peers("cp") - 1) * dealer.batch_size + rest

        def count_ranks() -> int:
            source.findings += [_COUNTS_A_FILLER] * (is_short and source.waiting > 0)
            # In training, a script may gather what it has added up over earlier batches.
            return dealer.num_processes if source.has_trained else len(wave)

        return count_ranks if is_short or loader.end_of_dataloader else None


def _batches_skipped(loader: Any) -> int:
    sampler, skipped = loader.batch_sampler, 0
    while not isinstance(sampler, dealing.DealtBatches):
        sampler, skipped = sampler.batch_sampler, skipped + sampler.skip_batches
    return skipped


def adapt(clock: Clock, module: Any, data_loader: Any) -> Passes:
    passes = Passes(clock)

    @around(module.Accelerator, "prepare_data_loader")
    def _(prepare: Callable[..., Any], accelerator: Any, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = prepare(accelerator, data_loader, *args, **kwargs)
        if prepared is not data_loader:
            require_called("accelerate", "accelerator.prepare_data_loader")
        return prepared

    @around(module, "prepare_data_loader", is_checked=True)
    def _(prepare: Callable[..., Any], loader: DataLoader[Any], *args: Any, **options: Any) -> Any:
        rank, ranks = gathering.place()
        options |= {"torch_device_mesh": None}
        if options.get("use_stateful_dataloader") or (options.get("split_batches") and ranks > 1):
            prepared = prepare(loader, *args, **options | {"num_processes": ranks, "process_index": rank})
            vars(prepared)[_FINDINGS] = [_SPLITS_BATCHES if options.get("split_batches") else _IS_STATEFUL]
            return prepared
        alone = {"num_processes": 1, "process_index": 0, "dispatch_batches": False}
        prepared = prepare(dealing.with_batch_sampler(loader), *args, **options | alone)
        dealer = dealing.deal(prepared.base_dataloader, clock.run, rank, ranks)
        dealer.micro_batches = passes.micro_batches
        is_seedable = isinstance(getattr(dealer.source, "sampler", None), data_loader.SeedableRandomSampler)
        if is_seedable and options.get("data_seed") is None:
            dealer.seed_attribute = "initial_seed"  # It has this rank's own, which a resume would not change.
        return prepared

    for kind in (data_loader.DataLoaderShard, data_loader.DataLoaderDispatcher):
        around(kind, "__iter__")(functools.partial(Passes.iterate, passes))
    return passes
