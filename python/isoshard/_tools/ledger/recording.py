"""`Ledger`: follows a run's steps, and has their fingerprints taken.

    a forward --more micro-batches--> clipping or an optimizer --the last optimizer--> the end
    weights, inputs    inputs, terms            sum                      update

On an accelerator the ranks add up a step at the end of the next, when its fingerprints have long reached the host.
"""

import atexit
import functools
import gc
import itertools
import operator
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ... import _C
from ..._checkpoints.names import modules_in
from ..._checkpoints.storage.locations import local_path
from ..._switch.clock import running_clock
from ..._torch.internals import in_backward, in_custom_forward, in_transform
from ..._torch.patching import around, replace_everywhere, wrapping
from ..._torch.pytrees import tensors_in
from ..._training import seeds
from ..._training.dealer import in_turn
from ..._wrap.parameters.stand_ins import stored_for
from ..._wrap.runtime import listeners
from ..._wrap.runtime.clearing import has_closure, parameters_of
from ..._wrap.runtime.engines import default_mesh, engine_for, share_json
from ..._wrap.runtime.handles import finish_reductions
from ..._wrap.runtime.model import named_units
from ..._wrap.runtime.unit import Unit
from . import set_up
from .keeping import Appender, Replayer
from .rechecking import Rechecker
from .totals import PURPOSE, OwnStep, Totals
from .watching import Naming, OnHost, Taken, WatchedModel, data_in, fingerprints_of_all


class Ledger:
    """Records fingerprints of every step of a wrapped model, for `isoshard diverge`. Make it on every rank.

    With `replay`, it writes nothing, and raises at the first step that is not as in the file. With `recheck_every`,
    the ranks check each other's computing once in that many steps. One ledger is open at a time.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: nn.Module | list[nn.Module],
        *,
        replay: bool = False,
        recheck_every: int | None = None,
    ) -> None:
        modules = modules_in(model)
        if not named_units(*modules):
            raise ValueError(f"isoshard: Ledger found no unit in this {type(modules[0]).__name__}. Wrap it first.")
        self._recorder = _Recorder(path, modules, replay, recheck_every)

    def close(self) -> None:
        """Stops recording. Call it on every rank, or leave it to the end of the script."""
        self._recorder.close()

    def __enter__(self) -> "Ledger":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._recorder.close(is_in_step=kind is None)


def _open_recorder() -> "_Recorder | None":
    return next((each for each in listeners.of_models if isinstance(each, _Recorder)), None)


def _start_if_asked(_: Unit) -> None:
    """Starts a ledger that the environment asks for. It follows every wrapped model that is trained."""
    written, replayed, every = (os.environ.get(f"ISOSHARD_{name}") for name in ("LEDGER", "REPLAY", "RECHECK"))
    if _open_recorder() is not None or not (written or replayed or every):
        return
    if every and not (every.isdecimal() and (written or replayed)):
        raise ValueError(
            f"isoshard: ISOSHARD_RECHECK is '{every}'. Set it to a number of steps, and set ISOSHARD_LEDGER."
        )
    if written and replayed:
        raise ValueError(
            "isoshard: ISOSHARD_LEDGER and ISOSHARD_REPLAY are both set. A replay writes no ledger: unset one."
        )
    _Recorder(written or replayed or "", None, bool(replayed), int(every) if every else None)


listeners.after_wrapping.append(_start_if_asked)


class _Recorder:
    def __init__(
        self, path: str | os.PathLike[str], modules: list[nn.Module] | None, replays: bool, recheck_every: int | None
    ) -> None:
        if recheck_every is not None and operator.index(recheck_every) < 1:
            raise ValueError(f"isoshard: the ledger is to recheck every {recheck_every} steps. Give at least 1.")
        if "://" in os.fspath(path):
            raise ValueError(f"isoshard: {path} is a URL, and a ledger is appended to. Give a file.")
        self._path = local_path(path).absolute()
        self._modules = None if modules is None else [weakref.ref(module) for module in modules]
        self._replays, self._keeper = replays, (Replayer if replays else Appender)(self._path)
        self._rechecker = None if recheck_every is None else Rechecker(recheck_every)
        self._totals = Totals()
        self._models: weakref.WeakKeyDictionary[Unit, WatchedModel] = weakref.WeakKeyDictionary()
        self._followed: weakref.WeakSet[Unit] = weakref.WeakSet()
        self._followed_as_of: int | None = None  # A value of `Unit.count_made`.
        self._trained: set[int] | None = None  # The parameters that some optimizer has, by `id`.
        self._awaited: set[int] | None = None
        self._naming: Naming | None = None
        self._step: OwnStep | None = None
        self._pending: tuple[_C.Engine, OwnStep, OnHost] | None = None
        self._failure: str | None = None
        self._steps_kept = 0
        self._step_before_first = -1
        self._expects_fillers = False  # Only a recheck has a use for them.
        self._forwards = itertools.count()
        self._given: tuple[list[Tensor], seeds.States] | None = None  # Inputs that a filler may repeat.
        self._process = os.getpid()
        if earlier := _open_recorder():
            earlier.close()
        _install()
        listeners.of_models.append(self)

    # What the units and the optimizers report.

    def before_forward(self, root: Unit, arguments: Any) -> None:
        self._given = None
        is_training = (torch.is_grad_enabled() or in_custom_forward()) and not in_backward() and not in_transform()
        if not is_training or root.is_fake or not self._follows(root):
            return
        if self._step is not None and self._updated:
            self._end_step()
        if self._step is None:
            self._begin_step(root)
        step = self._step
        assert step is not None
        if root not in self._roots:
            self._roots[root] = self._watched(root)
            self._watched_ids.update(map(id, self._roots[root].parameters))
            self._awaited = None
            step.taken += self._roots[root].take("weights")
        k, is_filler = self._next_micro_batch(root), root.core.runs_filler
        self._is_summed = False
        step.has_filler |= is_filler
        if k < 0:  # A pipeline is finding its shapes.
            return
        inputs = fingerprints_of_all(data_in(arguments))
        if not is_filler:
            step.ranks[k] = root.engine.rank
            step.taken += [Taken("inputs", values, micro_batch=k) for values in inputs]
        if self._rechecker is not None and not is_filler:
            self._rechecker.before_forward(root, k, arguments)
        if self._expects_fillers and len(tensors_in(arguments)) == len(data_in(arguments)):
            self._given = inputs, seeds.States()

    def after_forward(self, output: Any) -> None:
        if self._rechecker is None or self._step is None:
            return
        self._rechecker.after_forward(output)
        given, self._given = self._given, None
        # A filler has random numbers of its own.
        if given is not None and given[0] and not given[1].has_moved():
            number, outputs = next(self._forwards), fingerprints_of_all(tensors_in(output))
            self._step.taken += [Taken("given", values, micro_batch=number) for values in given[0]]
            self._step.taken += [Taken("returned", values, micro_batch=number) for values in outputs]

    def before_gradients_change(self) -> None:
        if self._step is None or self._is_summed or self._updated or in_backward():
            return
        finish_reductions()
        self._take_terms(self._roots)
        self._is_summed = True
        # Another micro-batch may have come since the last clipping.
        self._step.taken = [each for each in self._step.taken if each.array != "sum"]
        for model in self._roots.values():
            self._step.taken += model.take("sum")
        if self._rechecker and (fault := self._rechecker.check(next(iter(self._roots.values())), self._step.taken)):
            raise RuntimeError(_corruption(fault))

    def after_update(self, optimizer: Optimizer) -> None:
        if self._step is None or in_backward():
            return
        watched = self._watched_ids
        if not (own := watched.intersection(map(id, parameters_of(optimizer)))):
            return
        if not self._steps_kept and not self._updated:
            self._step.steps_before = _steps_before_last(optimizer)
        self._updated |= own
        rates = (group.get("lr") for group in optimizer.param_groups[:1])
        self._step.rates += [rate for rate in rates if isinstance(rate, float)]
        if self._trained is None:
            # The step ends with its last optimizer, and nothing keeps a list of them.
            found = [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]
            made = [optimizer, *filter(_is_made, found)]
            lists = {each: {id(stored_for(p)) for p in parameters_of(each)} for each in made}
            self._trained = set().union(*lists.values())
            self._totals.set_up = set_up.describe(list(self._roots), (each for each in lists if lists[each] & watched))
        if self._awaited is None:
            self._awaited = (self._trained & watched) - self._updated
        self._awaited -= own
        if not self._awaited:
            self._end_step()

    def close(self, is_in_step: bool = True) -> None:
        """Without `is_in_step`, the other ranks may be anywhere."""
        if self not in listeners.of_models:
            return
        listeners.of_models.remove(self)
        try:
            if is_in_step:
                self.flush()
        finally:
            self._keeper.close()
            for model in self._models.values():
                model.stop()

    def flush(self) -> None:
        if self._step is not None and self._updated:
            self._end_step()
        self._add_up_pending()
        if failure := self._failure:
            self._failure = None
            raise RuntimeError(failure)

    def close_at_exit(self) -> None:
        if self._process != os.getpid():
            return
        try:
            self.close(is_in_step=not hasattr(sys, "last_value"))
        except RuntimeError as error:
            print(error, file=sys.stderr, flush=True)
            _C.fail_at_exit()
        if not self._steps_kept and not hasattr(sys, "last_value"):
            print(f"isoshard: no optimizer stepped after a backward, so {self._path} was not used.", file=sys.stderr)

    def _given_modules(self) -> list[nn.Module]:
        return [module for each in self._modules or () if (module := each()) is not None]

    def _follows(self, root: Unit) -> bool:
        if self._modules is None or root in self._models:
            return True
        if self._followed_as_of != Unit.count_made:
            self._followed, self._followed_as_of = weakref.WeakSet(named_units(*self._given_modules())), Unit.count_made
        return root in self._followed

    def _watched(self, root: Unit) -> WatchedModel:
        former = self._models.get(root)
        if former is not None and former.is_as(root):
            return former
        self._naming = self._naming or Naming(name for model in self._models.values() for name in model.shards.names)
        modules = root.modules if self._modules is None else self._given_modules()
        name_of = self._naming.for_model(root, modules, [] if former is None else former.shards.names)
        self._models[root], self._trained = WatchedModel(root, name_of), None
        return self._models[root]

    def _begin_step(self, root: Unit) -> None:
        clock = running_clock()
        self._step = OwnStep(None if clock is None else clock.run.step)
        self._roots: dict[Unit, WatchedModel] = {}
        self._naming = None
        # Parameters, by `id`: the step's, those that an optimizer has updated, and those that one has yet to.
        self._watched_ids: set[int] = set()
        self._updated: set[int] = set()
        self._awaited = None
        self._is_summed = False
        self._wave = 0
        self._micro_batches: dict[Unit, int] = {}  # The k of each model's last forward.
        if self._rechecker is not None:
            self._rechecker.begin_step(root, set_up.ranks_in_job())

    def _next_micro_batch(self, root: Unit) -> int:
        """Outside reproducible mode, one ends when its first model runs again after a backward."""
        clock = running_clock()
        # Each block may be a model, so only the first looks at them all.
        is_first = root is next(iter(self._roots))
        if self._take_terms(self._roots if is_first else [root]) and is_first:
            self._wave += 1
        if (k := root.core.micro_batch) is None:
            k = in_turn(root.engine.rank, root.engine.ranks, self._wave if clock is None else clock.wave)
        self._micro_batches[root] = k
        return k

    def _take_terms(self, roots: Iterable[Unit]) -> bool:
        """Returns whether there were any."""
        assert self._step is not None
        terms = [each for root in roots for each in self._roots[root].take_terms(self._micro_batches.get(root, -1))]
        terms = [each for each in terms if each.micro_batch in self._step.ranks]
        self._step.taken += terms
        return bool(terms)

    def _end_step(self) -> None:
        step, self._step = self._step, None
        assert step is not None
        for model in self._roots.values():
            step.taken += model.take("update")
        root, self._roots, self._micro_batches = next(iter(self._roots)), {}, {}
        self._naming = self._followed_as_of = None
        is_on_all = root.engine.ranks == set_up.ranks_in_job()
        engine = root.engine if is_on_all else engine_for(default_mesh(root.device.type), device=root.device)
        self._add_up_pending()
        self._pending = engine, step, OnHost(step.taken)
        if root.device.type == "cpu" or self._replays:
            self._add_up_pending()

    def _add_up_pending(self) -> None:
        if self._pending is None:
            return
        (engine, step, on_host), self._pending = self._pending, None
        failure, self._failure = self._failure, None
        outcome = self._totals.add_up(engine, step, on_host, failure)
        try:
            if engine.rank == 0:
                self._keeper.take(outcome.record, step.steps_before)
        except RuntimeError as error:
            self._failure = f"isoshard: {error}"
        except OSError as error:
            reason = error.strerror or error
            self._failure = f"isoshard: cannot keep the ledger {self._path}: {reason}. Give a place that has room."
        self._steps_kept += 1
        # Otherwise the others hear of a failure in the next step, which spares a round.
        if self._steps_kept == 1 or self._replays or outcome.corruption:
            own, self._failure = [outcome.record.step, self._failure], None
            outcome.record.step, failure = share_json(engine, PURPOSE, own)[0]
            if failure:
                raise RuntimeError(failure)
            self._step_before_first = outcome.record.step - self._steps_kept
        if outcome.corruption:
            raise RuntimeError(_corruption(f"at the start of step {outcome.record.step}, {outcome.corruption}"))
        if self._rechecker is not None:
            self._expects_fillers = outcome.has_fillers
            self._rechecker.note_forwards(outcome.forwards, self._step_before_first + self._steps_kept)


def _is_made(optimizer: Optimizer) -> bool:
    """Trainers have wrappers that only look like one."""
    return "param_groups" in vars(optimizer) and "defaults" in vars(optimizer)


def _steps_before_last(optimizer: Optimizer) -> int | None:
    """Adam and its like count their steps, and a checkpoint keeps that count."""
    states = [state for state in getattr(optimizer, "state", {}).values() if isinstance(state, dict)]
    counts = [state["step"] for state in states if isinstance(state.get("step"), int | float | Tensor)]
    return int(max(float(torch.as_tensor(count).max()) for count in counts)) - 1 if counts else None


def _corruption(finding: str) -> str:
    return f"isoshard: silent corruption: {finding} Check that hardware, and resume from a checkpoint."


@functools.cache
def _install() -> None:
    def fingerprint_and_clip(clip: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before_gradients_change()
        return clip(*args, **kwargs)

    @torch.compiler.disable
    def before_gradients_change() -> None:
        if active := _open_recorder():
            active.before_gradients_change()

    def with_fingerprinting(closure: Callable[[], Any]) -> Any:
        loss = closure()
        before_gradients_change()
        return loss

    @torch.compiler.disable
    def before_step(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def wrapped(argument: Any) -> Any:
            return functools.partial(with_fingerprinting, argument) if callable(argument) else argument

        if not has_closure(args, kwargs):
            return before_gradients_change()
        return _open_recorder() and ((args[0], *map(wrapped, args[1:])), {key: wrapped(v) for key, v in kwargs.items()})

    @torch.compiler.disable
    def after_step(optimizer: Optimizer, *_: object) -> None:
        if active := _open_recorder():
            active.after_update(optimizer)

    @around(dist, "destroy_process_group")
    def _(destroy: Callable[..., None], group: Any = None) -> None:
        if (active := _open_recorder()) and group in (None, dist.group.WORLD) and sys.exc_info()[0] is None:
            active.flush()
        destroy(group)

    @atexit.register
    def close() -> None:
        if active := _open_recorder():
            active.close_at_exit()

    for clip in (nn.utils.clip_grads_with_norm_, nn.utils.clip_grad_value_):
        replace_everywhere(clip, wrapping(clip, fingerprint_and_clip))
    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)
