"""One parameter of a unit: how it is stored, and how it is described to the engine."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ... import _C
from ..._torch import spmd_types
from ..._torch.internals import as_parameter, give_hooks, is_wrapper, local_of, set_class, take_hooks
from . import stand_ins, subclasses
from .copies import Copy
from .placing import Placing
from .shards import Cut, unusual_strides
from .slots import Slot


@dataclass
class Entry:
    slots: list[Slot]  # A tie puts one parameter in several.
    stored: nn.Parameter
    cut: Cut
    # The shape that the unit gathers.
    part_shape: torch.Size
    strides: list[int]
    plain_class: type = nn.Parameter
    assembly: subclasses.Assembly | None = None
    compute_dtype: torch.dtype | None = None
    gathered: Tensor | None = None
    copy: Copy | None = None  # Its tensor is `gathered`.
    original: Tensor | None = None  # What `stored` was cut from.

    # What the engine was last told.
    is_assembled: bool = False
    shape: torch.Size | None = None
    requires_grad: bool = False
    part_count: int = 0

    @property
    def names(self) -> list[str]:
        return [name for slot in self.slots for name in slot.names]

    def follow_freezing(self) -> bool:
        """Freezing a module that shows gathered parameters reaches only those. Returns whether anything changed."""
        gathered, stored = self.gathered, self.stored
        if gathered is not None and gathered.requires_grad != self.requires_grad and self.shape is not None:
            stored.requires_grad_(gathered.requires_grad)
        if stored.requires_grad == self.requires_grad:
            return False
        if self.copy is not None and (self.copy.tensor.is_floating_point() or self.copy.tensor.is_complex()):
            self.copy.set_requires_grad(stored.requires_grad)
        self.requires_grad = stored.requires_grad
        return True

    def describe(self) -> tuple[_C.StoredParameter, list[_C.StoredParameter]]:
        """The parameter, and the frozen parts that a wrapper subclass travels as."""
        if self.original is not None and _C.has_accumulator_hooks(self.original):
            raise RuntimeError(
                f"isoshard: '{self.names[0]}' has a hook on the autograd node that it had before it was sharded, and "
                "no gradient reaches that node. Take the node after fully_shard, or use "
                "register_post_accumulate_grad_hook."
            )
        values = local_of(self.stored)
        self.shape, self.requires_grad = self.stored.shape, self.stored.requires_grad
        self.is_assembled = is_assembled = is_wrapper(values) or self.assembly is not None
        parts = self.assembly.take_apart(values) if self.assembly else []
        self.part_count = len(parts)
        keeps_dtype = subclasses.holds_packed_bits(self.stored) or (is_assembled and not self.assembly)
        if is_assembled:  # The engine reads only its dtype, device and shape.
            values = torch.empty((), dtype=values.dtype, device=values.device).expand(values.shape)
        parameter = _C.StoredParameter(
            names=self.names,
            shape=self.part_shape if self.cut.parallel_mesh else self.shape,
            strides=self.strides,
            values=values,
            requires_grad=self.requires_grad,
            compute_dtype=values.dtype if keeps_dtype else self.compute_dtype,
            is_written=any(slot.is_written for slot in self.slots),
            is_assembled=is_assembled,
            shard_dim=self.cut.dim,
            is_wrapped=self.cut.is_gradient_wrapped,
            grad_dtype=self.stored.grad_dtype if _C.has_own_grad_dtype(self.stored) else None,
            takes_any_grad_dtype=self.stored.grad_dtype is None,
        )
        return parameter, [
            _C.StoredParameter(
                [f"part {index} of {self.names[0]}"], shape, [], own, False, own.dtype, shard_dim=dim, is_derived=True
            )
            for index, (shape, own, dim) in enumerate(parts)
        ]

    def follow_gather_hooks(self, policy: object) -> None:
        """They may be set on one plain shard, at any time."""
        shard = local_of(self.stored)
        if is_wrapper(shard) or shard is self.stored or subclasses.has_protocol(shard) == (self.assembly is not None):
            return
        if self.assembly is not None:
            self.assembly = None
        elif reason := subclasses.refusal_by_protocol(shard, self.part_shape, self.cut):
            raise NotImplementedError(f"isoshard: '{self.names[0]}' is a shard {reason}. Remove the hook.")
        else:
            self.assembly = subclasses.assembly_for(shard, self.part_shape, self.cut, self.slots[0].module, policy)

    def adopt(self, gathered: Tensor | None, parts: list[Tensor]) -> None:
        earlier, self.gathered, self.copy = self.copy, None, None
        if gathered is not None and self.assembly:
            self.assembly.parts, self.assembly.compute_dtype, self.assembly.leaf = parts, gathered.dtype, None
        elif gathered is not None and not self.is_assembled:
            shown = self.cut.for_forward(gathered, self.stored.shape)
            is_plain = shown is gathered
            self.set_gathered(
                subclasses.as_parameter_like(self.plain_class, shown, self.stored) if is_plain else as_parameter(shown)
            )
        if earlier is not None and self.copy is not None:
            self.copy.succeed(earlier, self.names[0])

    def assemble(self) -> None:
        """Call it once the parts are gathered."""
        assert self.assembly is not None
        leaf = self.assembly.assemble(local_of(self.stored))
        if self.gathered is not None and local_of(self.gathered) is leaf:
            self.gathered.requires_grad_(self.requires_grad)
            return
        shown = self.cut.for_forward(leaf, self.stored.shape)
        self.set_gathered(leaf if shown is leaf else as_parameter(shown))

    def set_gathered(self, gathered: Tensor) -> None:
        is_subclass = is_wrapper(gathered) and type(gathered) is not DTensor
        self.copy = Copy(gathered, self.stored, has_own_attributes=is_subclass or self.cut.annotations is not None)
        set_class(gathered, self.copy.classes.computing)
        self.gathered = gathered.requires_grad_(self.requires_grad)


def make_entry(
    slots: list[Slot], given: nn.Parameter, name: str, earlier: Entry | None, placing: Placing, policy: object
) -> Entry:
    """Shards `given` if it needs it. It takes the place of `earlier`'s parameter, if there was one."""
    is_like_earlier = earlier is not None and earlier.stored.shape == given.shape
    # A tensor-parallel table that has been resized stays tensor-parallel.
    is_cut_alike = earlier is not None and (is_like_earlier or earlier.cut.parallel_mesh is not None)
    cut = placing.cut_for(given, name, earlier.cut if earlier and is_cut_alike else None)
    entry = Entry(slots, given, cut, given.shape, [] if is_wrapper(given) else unusual_strides(given))
    is_replicated = placing.is_replicated
    if earlier is not None:
        entry.compute_dtype, entry.gathered, entry.copy = earlier.compute_dtype, earlier.gathered, earlier.copy
    if is_replicated:
        entry.plain_class = type(given) if issubclass(type(given), nn.Parameter) else nn.Parameter
        if not given.is_meta and given.device != cut.device:
            given.data = given.data.to(cut.device)
    elif not cut.made(given):
        _shard(entry, given, policy)
    elif earlier is not None and is_like_earlier:
        entry.part_shape, entry.strides, entry.plain_class = earlier.part_shape, earlier.strides, earlier.plain_class
        entry.assembly = earlier.assembly if is_wrapper(local_of(given)) else None
        vars(given).update({key: value for key, value in vars(earlier.stored).items() if key not in vars(given)})
    elif cut.parallel_mesh is not None:
        entry.part_shape = cut.part_of(torch.empty(given.shape, device="meta")).shape
    if not is_replicated and is_wrapper(local_of(entry.stored)) and entry.assembly is None:
        raise NotImplementedError(
            f"isoshard: '{entry.names[0]}' is a DTensor of {type(local_of(given)).__name__} shards. Quantize the "
            "model before wrapping it."
        )
    if entry.copy is not None:
        entry.copy.stand_for(entry.stored)
    return entry


def _shard(entry: Entry, given: nn.Parameter, policy: object) -> None:
    cut = entry.cut
    is_part = spmd_types.is_annotated(given)
    whole = cut.as_parallel(given.detach(), cut.shape_around(given)) if is_part else given
    if is_wrapper(local_of(whole)):
        part = cut.part_of(whole)
        entry.assembly = subclasses.assembly_for(part, part.shape, cut, entry.slots[0].module, policy)
        try:
            local = entry.assembly.shard_of(part)
        except (AssertionError, RuntimeError) as error:
            raise NotImplementedError(
                f"isoshard: '{entry.names[0]}' is a {type(part).__name__} that cannot be cut into {cut.shards} "
                f"shards ({error}). Pass it in ignored_params."
            ) from error
    else:
        entry.plain_class = nn.Parameter if type(given) in (Tensor, DTensor) else type(given)
        part = cut.part_of(whole if isinstance(whole, DTensor) else whole.as_subclass(Tensor))
        local = cut.own_rows(part)
    entry.part_shape = part.shape
    entry.stored = nn.Parameter(cut.distribute(local, whole), given.requires_grad)
    entry.original = given
    stand_ins.mark_shard(entry.stored, given)
    # A wrapper's own attributes are those that its shard has too.
    own = {*spmd_types.ATTRIBUTES, *(vars(local) if is_wrapper(local) else ())}
    vars(entry.stored).update({k: value for k, value in stand_ins.users_attributes(given).items() if k not in own})
    give_hooks(entry.stored, take_hooks(given))
    if _C.has_own_grad_dtype(given):
        entry.stored.grad_dtype = given.grad_dtype
    if given.grad is not None:
        entry.stored.grad = cut.shard(cut.as_parallel(given.grad, whole.shape) if is_part else given.grad)
