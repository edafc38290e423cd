"""docs/numerics.md in plain single-process PyTorch. Nothing here imports isoshard."""

import copy
import fnmatch
import functools

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

CASTABLE = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def at_least_fp32(dtype):
    return torch.promote_types(dtype, torch.float32)


def in_compute_dtypes(model, dtype=None, overrides=None):
    twin = copy.deepcopy(model)
    for name, parameter in twin.named_parameters():
        parameter.grad = None
        matches = [choice for pattern, choice in (overrides or {}).items() if fnmatch.fnmatchcase(name, pattern)]
        wanted = matches[0] if matches else dtype
        if wanted is not None and parameter.dtype in CASTABLE:
            parameter.data = parameter.data.to(wanted)
    return twin


class _Fp32Tables(TorchFunctionMode):
    """Sends each lookup in a trainable table to a wide copy of that table."""

    def __init__(self, model):
        super().__init__()
        tables = [p for p in model.parameters() if p.requires_grad and p.ndim == 2 and p.is_floating_point()]
        self.wide = {table: table.detach().to(at_least_fp32(table.dtype)).requires_grad_() for table in tables}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.embedding and args[1] in self.wide:
            return func(args[0], self.wide[args[1]], *args[2:], **(kwargs or {})).to(args[1].dtype)
        return func(*args, **(kwargs or {}))


def _sum(terms, dtype):
    """Left to right, skipping `None`, in `dtype` or the widest term's."""
    terms = [term for term in terms if term is not None]
    if not terms:
        return None
    wide = functools.reduce(torch.promote_types, [term.dtype for term in terms], at_least_fp32(dtype))
    return functools.reduce(torch.add, [term.to(wide) for term in terms])


def _local_gradients(twin, parameters, loss_of, batch, wide_lookups):
    """Rule 1. What the forward writes to a parameter does not last."""
    before = {parameter: parameter.detach().clone() for parameter in parameters.values() if parameter.requires_grad}
    for parameter in before:
        parameter.grad = None
    tables = _Fp32Tables(twin)
    if wide_lookups:
        with tables:
            loss = loss_of(twin, batch)
    else:
        loss = loss_of(twin, batch)
    loss.backward()
    for parameter, values in before.items():
        parameter.data.copy_(values)
    return {
        n: _sum([tables.wide[p].grad if p in tables.wide else None, p.grad], p.dtype) for n, p in parameters.items()
    }


def gradients(model, loss_of, batches, ranks=1, divisor=1, reduce_dtype=None, wide_lookups=True, prepare=None, **casts):
    """Rules 2 to 4: `.grad` after `ranks` ranks have worked through the batches.

    `prepare` changes the copy that runs, to compile it for instance.
    """
    totals = dict.fromkeys(dict(model.named_parameters()))
    twin = in_compute_dtypes(model, **casts)
    parameters = dict(twin.named_parameters())
    if prepare:
        prepare(twin)
    for first in range(0, len(batches), ranks):
        terms = [_local_gradients(twin, parameters, loss_of, b, wide_lookups) for b in batches[first : first + ranks]]
        for name, parameter in model.named_parameters():
            mine = [term[name] for term in terms]
            if all(term is None for term in mine):
                continue
            if divisor != 1:
                mine = [_sum(mine, parameter.dtype) / divisor]
            total = _sum([totals[name], *mine], parameter.dtype)
            totals[name] = total.to(reduce_dtype or total.dtype).to(parameter.dtype)
    return totals


DEFAULT_FAN_IN = (4,) * 10  # Under the switch.


def gradients_on_tree(model, loss_of, batches, fan_in, divisor=1, reduce_dtype=None, start=None, **casts):
    """Rule 6. `start` has the `.grad` that the step began with."""
    twin = in_compute_dtypes(model, **casts)
    local = [_local_gradients(twin, dict(twin.named_parameters()), loss_of, batch, True) for batch in batches]
    totals = {}
    for name, parameter in model.named_parameters():
        terms = [None if each[name] is None else _sum([each[name]], parameter.dtype) / divisor for each in local]
        for width in fan_in:
            terms = [_sum(terms[first : first + width], parameter.dtype) for first in range(0, len(terms), width)]
        total = _sum([start[name] if start else None, *terms], parameter.dtype)
        totals[name] = None if total is None else total.to(reduce_dtype or total.dtype).to(parameter.dtype)
    return totals


def seed(purpose, *numbers):
    """How the seeds of draws are derived, which must never change. It absorbs each word through SplitMix64's mixer."""
    state, words = len(purpose), 1 << 64
    for word in (*purpose.encode(), *numbers):
        state = (state + 0x9E3779B97F4A7C15) % words ^ word
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            state = (state ^ state >> shift) * factor % words
    return state >> 8
