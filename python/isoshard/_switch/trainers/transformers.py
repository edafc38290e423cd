"""`transformers.Trainer`, and with it TRL's trainers.

Trainer counts in steps, and every rank is dealt the same number of batches for each step. So its epochs, schedules and
resumes are one rank's. Within a micro-batch it sees one rank that accumulates them all, and the gradients are summed.
"""

import functools
import importlib
import inspect
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..._torch.internals import frames
from ..._torch.patching import around, on_instance, require_called, when_imported
from ..._training import seeds
from ..._wrap.runtime.model import named_units
from .. import dealing, scaling, step_size
from ..clock import Clock
from ..findings import Finding
from . import accelerate, gathering, hooks, transformers_snapshots, trl

# In the trainer's state, beside its callbacks'.
KEY, VERSION = "isoshard_step", 1

_GENERATES = Finding(
    "the trainer generates inside a micro-batch, and may share the results between micro-batches or ranks",
    "Generate only from the micro-batch's own inputs.",
    allow="generation",
)


class _Training:
    """One call of `train`. Its methods get the trainer's own as their first argument."""

    def __init__(self, clock: Clock, trainer: Any, size: step_size.StepSize, saved_state: Any) -> None:
        self._clock, self._trainer, self._size, self._saved_state = clock, trainer, size, saved_state
        self._dealer: dealing.DealtBatches | None = None
        self._waves: deque[range] = deque()  # Of the batches that have been read and not run.
        self._wave = range(size.ranks)  # The last that ran.
        self._reads_gradients = hooks.names_grad(trainer, "training_step")

    def get_train_dataloader(self, get: Callable[[], Any]) -> Any:
        if self._dealer is not None:  # A callback wants one of its own.
            return get()
        trainer = self._trainer
        with self._as_one_rank(), patch.object(trainer.args.distributed_state, "process_index", 0):
            loader = get()
            if not getattr(loader, "_is_accelerate_prepared", False):
                # Accelerate makes a loader anew, and would leave a subclass's own way of iterating out.
                is_plain = type(loader).__iter__ is DataLoader.__iter__
                loader = trainer.accelerator.prepare(loader if is_plain else dealing.reading_all_of(loader))
        self._dealer = accelerate.passes.trainers_loader = dealing.dealer_of(loader)
        if self._dealer is not None:
            self._dealer.micro_batches = self._size.micro_batches
        return loader

    def on_train_begin(self, on_train_begin: Callable[..., Any], *args: Any) -> Any:
        """The model has been wrapped and loaded."""
        control, trainer = on_train_begin(*args), self._trainer
        owners = [trainer, *trainer.callback_handler.callbacks]
        if self._dealer is not None and not hooks.may_read_gradients(owners, ["training_step", "on_substep_end"]):
            self._dealer.branches = self._clock.branches_for(trainer.model, self._size.ranks)
        return control

    def get_batch_samples(self, get: Callable[..., Any], batches: Iterator[Any], count: int, device: Any) -> Any:
        """The loss's divisor is added up over the step's real batches."""
        if self._dealer is None:
            return get(batches, count, device)
        read = [(batch, accelerate.passes.wave) for batch in itertools.islice(batches, count)]
        self._waves = deque(wave for _, wave in read)
        parts = [[batch for batch, wave in read if self._is_filler(wave) == wanted] for wanted in (False, True)]
        with self._as_one_rank():
            (real, items), (fillers, unused) = (get(iter(part), len(part), device) for part in parts)
        if items is None and unused is not None:
            items = torch.zeros_like(torch.as_tensor(unused))
        if items is not None and self._size.ranks > 1:
            own = torch.as_tensor(items, device=device)
            items = (self._trainer.accelerator.reduce(own.double(), "sum") / gathering.count_peers()).to(own.dtype)
        return real + fillers, items

    def training_step(self, step: Callable[..., Tensor], model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        clock, trainer, ranks = self._clock, self._trainer, self._size.ranks
        is_dealt = bool(self._waves)
        self._wave = self._waves.popleft() if is_dealt else range(ranks)
        turn = self._dealer.turn_in(self._wave) if self._dealer is not None and is_dealt else None
        count, is_filler = (self._size.micro_batches, False) if turn is None else (turn.count, turn.is_filler)
        with (
            clock.marked() if turn is None else clock.dealt(model, turn, self._reads_gradients),
            ExitStack() as settings,
        ):
            if not scaling.take_over(named_units(model), ranks * gathering.count_peers("cp"), also_from_sums=True):
                cause = "the model has a gradient divide factor of its own, or is wrapped on other ranks than Trainer's"
                clock.object_to(cause, "Leave the factor unset, and wrap on all ranks.")
                return step(model, *args, **kwargs)
            settings.enter_context(scaling.losses_are_divided())
            settings.enter_context(self._as_one_rank(self._note_gather))
            settings.enter_context(patch.object(trainer, "current_gradient_accumulation_steps", count))
            settings.enter_context(trl.leaving_no_metrics(trainer) if is_filler else nullcontext())
            loss = step(model, *args, **kwargs)
        return torch.zeros_like(loss) if is_filler else loss * ranks  # It logs the mean of this over ranks.

    def track_tokens(self, track: Callable[[Any], None], inputs: Any) -> None:
        with gathering.counting(None if len(self._wave) == self._size.ranks else self._wave.__len__):
            track(inputs)

    def count_operations(self, count: Callable[[Any], int], inputs: Any) -> int:
        return 0 if self._is_filler(self._wave) else count(inputs)

    def finish(self, finish: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """It would report this rank's loss for the steps since the last log."""
        trainer = self._trainer
        trainer._tr_loss = trainer.accelerator.reduce(trainer._tr_loss, "mean")
        trl.join_metrics(trainer, "train")
        return finish(*args, **kwargs)

    def on_step_end(self, on_step_end: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        if self._dealer is not None:
            length = dealing.length_of(self._dealer.source) or state.max_steps * self._size.micro_batches
            state.epoch = self._dealer.epoch + self._wave.stop / length
        return on_step_end(args, state, control)

    def maybe_log(self, log: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        if trainer.control.should_log and trainer.state.global_step > trainer._globalstep_last_logged:
            trl.join_metrics(trainer, "train")
        log(*args, **kwargs)

    def start_state(self, start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer, place = self._trainer, start(*args, **kwargs)
        state = trainer.state
        state.stateful_callbacks[KEY] = {"version": VERSION, **self._size.saved}
        is_stream = self._dealer is not None and dealing.length_of(self._dealer) is None
        if not is_stream or not state.global_step or trainer.args.ignore_data_skip:
            return place
        # Trainer would resume a stream as if it had never begun a second pass.
        epoch = math.ceil(state.epoch) - 1
        return epoch, math.ceil(round((state.epoch - epoch) * self._saved_state.max_steps, 4)) * self._size.turns

    def _is_filler(self, wave: range) -> bool:
        return self._dealer is not None and self._dealer.rank >= len(wave)

    def _as_one_rank(self, on_gather: Callable[[], None] | None = None) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(gathering.alone(on_gather))
        stack.enter_context(patch.object(self._trainer.args, "gradient_accumulation_steps", self._size.micro_batches))
        return stack

    def _note_gather(self) -> None:
        modules = (frame.f_globals.get("__name__", "") for frame in frames())
        caller = next(name for name in modules if not name.startswith(("accelerate.", "isoshard.")))
        if caller != "transformers.trainer" and caller not in trl.KNOWN_MODULES:
            cause = f"{caller} gathers inside a micro-batch, where isoshard gives it only that micro-batch's values"
            fix = "Compute each loss from its own micro-batch, and gather what you log outside training_step."
            self._clock.findings.add(Finding(cause, fix, allow="collectives"))


def adapt(clock: Clock, module: Any) -> None:
    keepers = transformers_snapshots.adapt(module)

    @around(module.Trainer, "create_accelerator_and_postprocess")
    def _(create: Callable[[Any], None], trainer: Any) -> None:
        create(trainer)
        vars(trainer.accelerator)[accelerate.IS_A_TRAINERS] = True
        if getattr(trainer.model, "_mesh_manager", None) is not None and not named_units(trainer.model):
            _shard_on_one_rank(trainer.model)

    @around(module.Trainer, "_inner_training_loop", is_checked=True)
    def _(loop: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        for cause, fix in _findings_about(trainer, module.Trainer):
            clock.object_to(cause, fix)
        trl.require_supported(trainer, ranks := gathering.place()[1])
        folder = inspect.signature(loop).bind(trainer, *args, **kwargs).arguments.get("resume_from_checkpoint")
        state = module.TrainerState.load_from_json(Path(folder, module.TRAINER_STATE_NAME)) if folder else None
        saved = state and state.stateful_callbacks.get(KEY)
        if saved and saved["version"] != VERSION:
            raise RuntimeError(f"isoshard: the checkpoint's '{KEY}' has version {saved['version']}. Upgrade isoshard.")
        size = step_size.choose_for_trainer(
            clock.run.micro_batches, trainer.args.gradient_accumulation_steps, ranks, saved
        )
        training = _Training(clock, trainer, size, state)
        methods: dict[str, Any] = {
            "get_train_dataloader": training.get_train_dataloader,
            "get_batch_samples": training.get_batch_samples,
            "training_step": training.training_step,
            "_track_num_input_tokens": training.track_tokens,
            "_maybe_log_save_evaluate": training.maybe_log,
            "_init_training_state": training.start_state,
            "floating_point_ops": training.count_operations,
            "_finalize_training": training.finish,
        }
        with clock.run.in_a_trainer(size), ExitStack() as settings:
            settings.enter_context(patch.object(trainer.args, "gradient_accumulation_steps", size.turns))
            for name in ("on_train_begin", "on_step_end"):
                settings.enter_context(on_instance(trainer.callback_handler, name, getattr(training, name)))
            for name, replacement in methods.items():
                settings.enter_context(on_instance(trainer, name, replacement))
            if (kept := keepers.get(trainer)) is not None:
                kept.follow(settings)
            return loop(trainer, *args, **kwargs)

    @around(module.Trainer, "evaluation_loop")
    def _(loop: Callable[..., Any], trainer: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if (dealer := dealing.dealer_of(dataloader)) is None:
            return loop(trainer, dataloader, *args, **kwargs)
        predict = functools.partial(_predict, clock, trainer, dealer, trainer.preprocess_logits_for_metrics)
        with (
            on_instance(trainer, "prediction_step", predict),
            patch.object(trainer, "preprocess_logits_for_metrics", None),
            # With eval_use_gather_object it would take tensors apart, too.
            patch.object(trainer, "gather_function", trainer.accelerator.gather_for_metrics),
        ):
            output = loop(trainer, dataloader, *args, **kwargs)
        trl.join_metrics(trainer, "eval")
        return output

    @around(module.Trainer, "_issue_warnings_after_load")
    def _(warn: Callable[..., None], trainer: Any, result: Any) -> None:
        _require_trained_weights(trainer.model, set(result.missing_keys))
        warn(trainer, result)

    when_imported("transformers.generation.utils", functools.partial(_watch_generation, clock))


def require_adapted(trainer: Any, base: type) -> None:
    """A subclass need not call a method that it overrides."""
    if getattr(type(trainer), "_inner_training_loop", None) is getattr(base, "_inner_training_loop", None):
        require_called("transformers", "Trainer._inner_training_loop", "training_step")
        require_called("transformers", "get_train_dataloader", "get_batch_samples")


def _shard_on_one_rank(model: Any) -> None:
    """Beside tensor parallelism, transformers leaves FSDP2 out if there is one data-parallel rank."""
    _, experts, plan = model._resolve_parallel_plans(model.config.distributed_config)
    fsdp = importlib.import_module("transformers.distributed.fsdp")
    fsdp.apply_fully_sharded_data_parallelism(model, model._mesh_manager, plan, experts)


def _predict(
    clock: Clock,
    trainer: Any,
    dealer: dealing.DealtBatches,
    preprocess: Callable[[Any, Any], Any] | None,
    step: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """One batch of an evaluation. Its logits are processed before they are padded to the other ranks'."""
    wave = accelerate.passes.wave
    with (
        gathering.alone(),
        seeds.seeded(seeds.derive("evaluation", dealer.seed, dealer.own_place(wave))),
        trl.leaving_no_metrics(trainer) if dealer.rank >= len(wave) else nullcontext(),
    ):
        loss, logits, labels = step(*args, **kwargs)
        return loss, logits if logits is None or preprocess is None else preprocess(logits, labels), labels


def _watch_generation(clock: Clock, module: Any) -> None:
    @around(module.GenerationMixin, "generate")
    def _(generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        clock.findings.add(*[_GENERATES] * clock.is_in_a_trainers_micro_batch)
        return generate(*args, **kwargs)


def _require_trained_weights(model: nn.Module, missing: set[str]) -> None:
    """A tied weight is saved under one of its names."""
    named = [*model.named_parameters(remove_duplicate=False)]
    loaded = {id(parameter) for name, parameter in named if name not in missing}
    if left_out := [name for name, parameter in named if parameter.requires_grad and id(parameter) not in loaded]:
        raise RuntimeError(
            f"isoshard: Trainer's checkpoint has nothing under the name '{left_out[0]}', so {len(left_out)} trained "
            "weights would not be loaded. Models such as mixtures of experts are saved under other names. Pass "
            "fsdp=True and fsdp_config={'version': 2} to the TrainingArguments, whose checkpoints keep the names."
        )


def _findings_about(trainer: Any, base: type) -> Iterator[tuple[str, str]]:
    options = trainer.args
    if options.auto_find_batch_size:
        yield "the batch size depends on the memory that each rank has left", "Leave auto_find_batch_size off."
    follows_metrics = trainer.compute_metrics is not None and options.metric_for_best_model is not None
    if follows_metrics and (options.batch_eval_metrics or not options.eval_do_concat_batches):
        cause = "compute_metrics gets all ranks' batches as one, and its results choose the best model"
        yield cause, "Leave batch_eval_metrics off and eval_do_concat_batches on."
    kinds = [kind for kind in type(trainer).__mro__ if issubclass(kind, base) and kind is not base]
    for function in [trainer.compute_loss_func, *(vars(kind).get("compute_loss") for kind in kinds)]:
        code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
        # Only `args.world_size` is one rank's there. A copy that the trainer has kept is not.
        is_kept = code is not None and "world_size" in code.co_names and "world_size" in vars(trainer)
        if code is not None and ("get_world_size" in code.co_names or is_kept):
            yield f"{code.co_name} reads the world size", "Read accelerator.num_processes there, which isoshard adapts."
