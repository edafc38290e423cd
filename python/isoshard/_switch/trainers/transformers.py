"""`transformers.Trainer`, and with it TRL's trainers.

Its loss depends on the rank count twice: it is multiplied by that count, or divided by the accumulation count. Here
each rank computes the loss that a single rank would, and the gradients are summed.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch.patching import around, require_called
from ..._wrap.runtime.model import named_units
from .. import scaling
from ..clock import Clock
from . import accelerate

_LABELS = ("labels", "shift_labels")
_IGNORED_LABEL = -100


def adapt(clock: Clock, module: Any) -> None:
    @around(module.Trainer, "_inner_training_loop", is_checked=True)
    def _(loop: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        for cause, fix in _findings_about(trainer, module.Trainer):
            clock.object_to(cause, fix)

        # On the instance, since a subclass may have methods of its own.
        def get_train_dataloader(get: Callable[[], Any] = trainer.get_train_dataloader) -> Any:
            with accelerate.loading_for_trainer():
                return get()

        def training_step(*args: Any, step: Callable[..., Tensor] = trainer.training_step, **kwargs: Any) -> Tensor:
            with clock.marked():
                return step(*args, **kwargs)

        with _setting(trainer, get_train_dataloader=get_train_dataloader, training_step=training_step):
            return loop(trainer, *args, **kwargs)

    @around(module.Trainer, "_init_training_state")
    def _(start: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """Trainer resumes a stream as if it had never begun a second pass."""
        place = start(trainer, *args, **kwargs)
        folder = inspect.signature(start).bind(trainer, *args, **kwargs).arguments["resume_from_checkpoint"]
        if module.has_length(trainer.train_dataset) or not trainer.state.global_step or trainer.args.ignore_data_skip:
            return place
        saved = module.TrainerState.load_from_json(Path(folder) / module.TRAINER_STATE_NAME)
        epoch = math.ceil(saved.epoch) - 1
        steps = math.ceil(round((saved.epoch - epoch) * saved.max_steps, 4))
        return epoch, steps * trainer.args.gradient_accumulation_steps

    @around(module.Trainer, "_get_num_items_in_batch", is_checked=True)
    def _(count: Callable[..., Any], trainer: Any, batches: list[Any], *args: Any, **kwargs: Any) -> Any:
        dealer = _dealer_at_its_end(trainer)
        if dealer is not None and dealer.ends_with_filler and batches and batches[-1] is dealer.last_batch:
            labels = {key: torch.full_like(batches[-1][key], _IGNORED_LABEL) for key in _LABELS if key in batches[-1]}
            batches = [*batches[:-1], {**batches[-1], **labels}]
        return count(trainer, batches, *args, **kwargs)

    @around(module.Trainer, "training_step", is_checked=True)
    def _(step: Callable[..., Tensor], trainer: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        ranks = trainer.accelerator.num_processes
        if not accelerate.is_data_parallel_alone(trainer.accelerator):
            return step(trainer, model, *args, **kwargs)
        if not scaling.take_over(named_units(model), ranks, also_from_sums=True):
            return step(trainer, model, *args, **kwargs)
        dealer = _dealer_at_its_end(trainer)
        total = trainer.current_gradient_accumulation_steps * ranks - (0 if dealer is None else dealer.fillers)
        alone = functools.partial(_compute_loss_alone, trainer, ranks, trainer.compute_loss)
        with (
            scaling.losses_are_divided(),
            _setting(trainer, current_gradient_accumulation_steps=total, compute_loss=alone),
        ):
            loss = step(trainer, model, *args, **kwargs)
        # It logs the mean of this over ranks.
        return torch.zeros_like(loss) if clock.is_in_filler else loss * ranks


def require_adapted(trainer: Any, base: type) -> None:
    """A subclass need not call a method that it overrides, or one that an override would have called."""
    callers = {
        "_inner_training_loop": "_inner_training_loop",
        "training_step": "training_step",
        "_get_num_items_in_batch": "get_batch_samples",
    }
    for name, caller in callers.items():
        if all(getattr(type(trainer), each, None) is getattr(base, each, None) for each in (name, caller)):
            require_called("transformers", f"Trainer.{name}")


def _compute_loss_alone(trainer: Any, ranks: int, compute_loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    total = trainer.args.gradient_accumulation_steps * ranks
    with accelerate.pretending(num_processes=1), _setting(trainer.args, gradient_accumulation_steps=total):
        return compute_loss(*args, **kwargs)


def _dealer_at_its_end(trainer: Any) -> Any:
    """The training loader's, if this step has its last wave."""
    dealer = accelerate.dealer_of(trainer.callback_handler.train_dataloader)
    return None if dealer is None or dealer.last_batch is None else dealer


@contextmanager
def _setting(owner: object, **attributes: object) -> Iterator[None]:
    members = vars(owner)
    with ExitStack() as undoing:
        for name in attributes:
            if name in members:
                undoing.callback(members.__setitem__, name, members[name])
            else:
                undoing.callback(members.pop, name)
        members.update(attributes)
        yield


def _findings_about(trainer: Any, base: type) -> Iterator[tuple[str, str]]:
    options = trainer.args
    counts_tokens = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
    if counts_tokens and not options.average_tokens_across_devices:
        yield "each rank divides the loss by its own number of tokens", "Leave average_tokens_across_devices on."
    strategy = getattr(options, "train_sampling_strategy", None)
    if strategy in ("group_by_length", "batch_rebalance") or getattr(options, "group_by_length", False):
        yield "Trainer groups samples by length in a way that depends on the ranks", "Use the random sampling strategy."
    if options.auto_find_batch_size:
        yield "the batch size depends on the memory that each rank has left", "Leave auto_find_batch_size off."
    kinds = [kind for kind in type(trainer).__mro__ if issubclass(kind, base) and kind is not base]
    for function in [trainer.compute_loss_func, *(vars(kind).get("compute_loss") for kind in kinds)]:
        code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
        if code is not None and {"get_world_size", "world_size"} & set(code.co_names):
            yield f"{code.co_name} reads the world size", "Read accelerator.num_processes there, which isoshard adapts."
