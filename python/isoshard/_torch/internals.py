"""Every private torch name that the package uses, so that a new torch release breaks one file."""

import functools
import gc
import hashlib
import importlib
import io
import pickle
import sys
import threading
import weakref
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from types import FrameType, ModuleType, SimpleNamespace
from typing import IO, Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, _weights_only_unpickler, nn, serialization
from torch._C._dynamo import eval_frame
from torch._dynamo import convert_frame
from torch._dynamo.decorators import set_stance, skip
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.variables import builder
from torch._functorch import pyfunctorch
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.autograd import forward_ad
from torch.distributed import _composable_state
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.checkpoint import filesystem as dcp_filesystem
from torch.distributed.checkpoint import metadata as dcp_metadata
from torch.distributed.checkpoint import state_dict as dcp_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard import _fsdp_common, _fsdp_init, _fsdp_state
from torch.distributed.tensor import DTensor, Placement, _redistribute
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.utils import stateless

from . import patching

Function = TypeVar("Function", bound=Callable[..., Any])

# What wrappers put into parameters' names.
WRAPPER_NAMES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def tensor_slots(module: nn.Module, name: str) -> dict[str, Any]:
    """Its parameters or its buffers, whichever has that name."""
    return module._parameters if name in module._parameters else module._buffers


def twin_of(module: nn.Module, class_of: Callable[[nn.Module], type], convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """A tree of modules with converted parameters and buffers. All their other attributes are shared."""
    twin: Any = object.__new__(class_of(module))
    vars(twin).update(
        vars(module),
        _parameters={n: p if p is None else nn.Parameter(convert(p), False) for n, p in module._parameters.items()},
        _buffers={name: b if b is None else convert(b) for name, b in module._buffers.items()},
        _modules={name: m if m is None else twin_of(m, class_of, convert) for name, m in module._modules.items()},
        _non_persistent_buffers_set=set(module._non_persistent_buffers_set),
    )
    return twin  # type: ignore[no-any-return]


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def hook_tables(module: nn.Module) -> dict[str, dict[int, Any]]:
    return {name: table for name, table in vars(module).items() if name.endswith("_hooks") and isinstance(table, dict)}


def child_slots(module: nn.Module) -> Mapping[str, nn.Module | None]:
    return module._modules


def local_of(tensor: Tensor) -> Tensor:
    """This rank's part, without the autograd node that `to_local` adds."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def make_dtensor(local: Tensor, mesh: DeviceMesh, placements: tuple[Placement, ...], shape: torch.Size) -> DTensor:
    """Unlike `from_local`, this runs no operator on `local`, which a quantized tensor might not have."""
    meta = TensorMeta(shape, torch.empty(shape, device="meta").stride(), local.dtype)
    return DTensor(local, DTensorSpec(mesh, placements, tensor_meta=meta), requires_grad=False)


def rebind(tensor: DTensor, other: DTensor) -> None:
    """The part of `tensor.data = other` that torch leaves out."""
    tensor._local_tensor, tensor._spec = other._local_tensor, other._spec


def completed(tensor: Tensor) -> Tensor:
    """The plain result of a functional collective."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def strided_shard(dim: int, pieces: int) -> Placement:
    """Cuts within each of `pieces` equal parts of the dimension."""
    return _StridedShard(dim, split_factor=pieces)


def joined_mesh(*slices: DeviceMesh) -> DeviceMesh:
    return DeviceMesh._concatenate(list(slices))


def mesh_info_for(mesh: DeviceMesh, dp_mesh_dims: Any) -> Any:
    """What a `shard_placement_fn` gives as `mesh_info`. Its `mesh` is the data-parallel slice, flattened as needed."""
    if dp_mesh_dims is not None:
        return _fsdp_init._get_mesh_info(mesh, dp_mesh_dims)
    # Older torch has no such function, or one that takes the mesh alone.
    return _fsdp_common.FSDPMeshInfo(mesh, 0) if mesh.ndim == 1 else _fsdp_common.HSDPMeshInfo(mesh, 1, 0)


def as_parameter(tensor: Tensor) -> Tensor:
    """Makes a tensor subclass pass for an `nn.Parameter`, without the operator that the constructor runs."""
    tensor._is_param = True  # type: ignore[attr-defined]
    return tensor


def distribute_like(local: Tensor, model: Tensor) -> Tensor:
    """`local` as a part of a tensor that has `model`'s shape and placement."""
    if not isinstance(model, DTensor):
        return local
    if local.dtype != model.dtype:
        return make_dtensor(local, model.device_mesh, model.placements, model.shape)
    # `__init__` does nothing, slowly, and this runs for every gradient of every step.
    return DTensor.__new__(DTensor, local, model._spec, requires_grad=False)


def is_placed_like(tensor: Tensor, model: DTensor) -> bool:
    return isinstance(tensor, DTensor) and (
        tensor._spec is model._spec or (tensor.device_mesh, tensor.placements) == (model.device_mesh, model.placements)
    )


def is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor's class implements operators itself, as one with no memory of its own must."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and type(tensor) is not FakeTensor


def is_fake(tensor: Tensor) -> bool:
    """Whether it was made under `FakeTensorMode`, and so has no values."""
    return isinstance(local_of(tensor), FakeTensor)


def with_real_tensors(function: Function) -> Function:
    """Decorates a function that reads a mesh, whose ranks are a tensor."""
    return unset_fake_temporarily()(function)


def inner_tensors(wrapper: Any) -> dict[str, Tensor] | None:
    """`None` if the class does not say what it holds."""
    if not hasattr(wrapper, "__tensor_flatten__"):
        return None
    return {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}


def with_inner_tensors(wrapper: Any, replacements: dict[str, Tensor], shape: Sequence[int]) -> Tensor:
    inner, context = (inner_tensors(wrapper) or {}) | replacements, wrapper.__tensor_flatten__()[1]
    strides = torch.empty(shape, device="meta").stride()
    return type(wrapper).__tensor_unflatten__(inner, context, torch.Size(shape), strides)


def as_class(tensor_class: type, tensor: Tensor) -> Tensor:
    """Makes that very tensor a parameter of the class, without calling the class."""
    tensor.__class__ = tensor_class
    return tensor if issubclass(tensor_class, nn.Parameter) else as_parameter(tensor)


# As assigning to `__class__`, past any `__setattr__`.
set_class: Callable[[Tensor, type], None] = vars(object)["__class__"].__set__


def drop_values(tensor: Tensor) -> None:
    """Lets go of a leaf's memory, which its aliases keep."""
    tensor.grad = None
    if isinstance(tensor, DTensor):
        tensor._local_tensor = torch.empty(0, device="meta")
    elif is_wrapper(tensor):
        vars(tensor).clear()
    elif not is_fake(tensor) and not tensor.is_meta and not tensor.is_inference():
        tensor.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)


def take_hooks(source: Tensor) -> tuple[Any, Any]:
    hooks = source._backward_hooks, source._post_accumulate_grad_hooks
    if hooks[0] is not None:
        source._backward_hooks = None
    return hooks


def give_hooks(target: Tensor, hooks: tuple[Any, Any]) -> None:
    """The same dictionaries, so that the handles still remove them."""
    if hooks[0] is not None:
        target._backward_hooks = hooks[0]
    if hooks[1] is not None:
        target._post_accumulate_grad_hooks = hooks[1]
    for nodes, place in multi_grad_nodes(target) if target.requires_grad else ():
        nodes[place] = torch.autograd.graph.get_gradient_edge(target).node


def multi_grad_nodes(tensor: Tensor) -> list[tuple[list[Any], int]]:
    """Gives the nodes that each hook from `register_multi_grad_hook` waits for, and the place of this tensor's."""
    hooks: Iterable[Any] = (tensor._backward_hooks or {}).values()
    multi = (hook for hook in hooks if getattr(hook, "__qualname__", "").startswith("register_multi_grad_hook."))
    closures = (dict(zip(hook.__code__.co_freevars, hook.__closure__, strict=True)) for hook in multi)
    return [(cells["grad_fns"].cell_contents, cells["idx"].cell_contents) for cells in closures if "grad_fns" in cells]


def names_that_ddp_ignores(model: nn.Module) -> set[str]:
    return {name.removeprefix(".") for name in getattr(model, "_ddp_params_and_buffers_to_ignore", ())}


def is_ignored_by_ddp(tensor: Tensor) -> bool:
    return getattr(tensor, "_ddp_ignored", False)


def unsaved_buffers(module: nn.Module) -> dict[str, Tensor]:
    """The module's own buffers that `state_dict` leaves out."""
    return {name: b for name in module._non_persistent_buffers_set if (b := module._buffers.get(name)) is not None}


def is_same_memory(first: Tensor, second: Tensor) -> bool:
    return torch._C._is_alias_of(first, second) and first.numel() == second.numel()  # type: ignore


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def frames() -> Iterator[FrameType]:
    """The caller's, and those that it was called from."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def in_functional_call() -> bool:
    return any(frame.f_code is stateless._functional_call.__code__ for frame in frames())


def in_transform() -> bool:
    """Whether a transform of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()


def outside_transforms() -> AbstractContextManager[object]:
    return pyfunctorch.temporarily_clear_interpreter_stack() if in_transform() else nullcontext()


def transform_runs_a_backward() -> bool:
    """Or is nested, so that some of its results cannot be reached."""
    stack = torch._C._functorch.get_interpreter_stack() or []
    return len(stack) > 1 or any(level.key() == torch._C._functorch.TransformType.Grad for level in stack)


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def under_transforms(tensor: Tensor) -> Tensor:
    """The real tensor in what a transform has wrapped."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def fsdp2_namespaces() -> list[ModuleType]:
    names = ("fsdp", "fsdp._fully_shard", "_composable", "_composable.fsdp")
    return [importlib.import_module(f"torch.distributed.{name}") for name in names]


def replicate_namespaces() -> tuple[list[ModuleType], list[ModuleType]]:
    """Where torch has its two composable `replicate`s: the one on DDP, and the one on FSDP2."""
    names = ("", ".replicate", ".replicate_with_fsdp")
    *on_ddp, on_fsdp = (importlib.import_module(f"torch.distributed._composable{name}") for name in names)
    return on_ddp, [on_fsdp]


FSDPState: Any = _fsdp_state.FSDPState


def register_state(module: nn.Module, state: Any) -> None:
    """Torch's table holds both weakly."""
    _composable_state._module_state_mapping[module] = weakref.ref(state)


def pipeline_stage_class() -> type:
    return importlib.import_module("torch.distributed.pipelining.stage")._PipelineStageBase


def stages_of(schedule: Any) -> list[Any]:
    """This rank's."""
    return schedule._stages if hasattr(schedule, "_stages") else [schedule._stage]


def splits_backwards(schedule: Any) -> bool:
    """Whether its next step has, on some rank, a backward for the inputs alone."""
    orders = (getattr(schedule, "pipeline_order", None) or {}).values() if schedule._has_backward else ()
    return any(action and action.computation_type.name == "BACKWARD_INPUT" for order in orders for action in order)


def count_micro_batches(schedule: Any) -> int:
    return schedule._n_microbatches


# A schedule's methods that run a micro-batch to find its shapes.
SHAPE_FINDING_METHODS = frozenset({"_initialize_stage", "_initialize_stages"})


def mark_as_sharded(module: nn.Module, is_sharded: bool = True) -> None:
    """By this, `transformers` keeps a rank that has finished generating in step with the others.

    The compiler drops its guards on such a module, so no other is marked.
    """
    vars(module).update(_is_fsdp_managed_module=is_sharded, _fsdp_use_orig_params=True)


def is_marked_as_sharded(module: nn.Module) -> bool:
    return bool(vars(module).get("_is_fsdp_managed_module"))


def is_joining(joinable: Any) -> bool:
    return bool(joinable._join_config.enable)


def set_not_joining(joinable: Any) -> None:
    joinable._join_config = joinable._join_config._replace(enable=False)


def no_split_classes(module: nn.Module) -> Iterable[str]:
    """The classes of a Hugging Face model's blocks."""
    return getattr(module, "_no_split_modules", None) or ()


def stock_fsdp_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def stock_fsdp_sums(module: Any) -> bool:
    return all(g.gradient_divide_factor == 1 and g.force_sum_reduction_for_comms for g in stock_fsdp_groups(module))


def stock_fsdp_policy(module: Any) -> Any:
    return module._get_fsdp_state()._mp_policy


def premultiplied_sum(factor: float) -> Any:
    return dist._make_nccl_premul_sum(factor)


def is_state_dict(value: object) -> bool:
    return hasattr(value, "_metadata")


def mesh_without_process_group(device_type: str) -> DeviceMesh:
    return DeviceMesh(device_type, [0], _init_backend=False, _rank=0)


def carries(group: dist.ProcessGroup, device_type: str) -> bool:
    return any(device.type == device_type for device in group._device_types)


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta | None:
    options = getattr(group._get_backend(device), "options", None)
    return cast("timedelta | None", getattr(options, "_timeout", None))


def new_group_among(ranks: list[int], timeout: timedelta | None) -> dist.ProcessGroup:
    """Only those ranks call it, once for each world."""
    c10d: Any = dist.distributed_c10d
    world, name = c10d._get_default_group(), f"isoshard-{hashlib.sha256(repr(ranks).encode()).hexdigest()[:32]}"
    before = c10d._process_group_name, world.bound_device_id
    # Torch's name counts the groups that this rank has made or joined, which may differ between the ranks. And a world
    # that is bound to a device makes a group by splitting itself, for which every rank would have to be here.
    c10d._process_group_name, world.bound_device_id = lambda *_, **__: name, None
    try:
        return cast(dist.ProcessGroup, dist.new_group(ranks, timeout, use_local_synchronization=True))
    finally:
        c10d._process_group_name, world.bound_device_id = before


def is_destroyed(group: dist.ProcessGroup) -> bool:
    return group not in dist.distributed_c10d._world.pg_map


def active_function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


@contextmanager
def outside_function_modes() -> Iterator[None]:
    """Hides a look at a model's tensors from a script's modes, such as a type checker."""
    with ExitStack() as stack:
        for _ in active_function_modes():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield


def not_traced(function: Function) -> Function:
    """The compiler leaves this function alone, and still compiles what it calls.

    `torch.compiler.disable(recursive=False)` adds a wrapper, which torch 2.10 takes off a method along with its `self`.
    """
    return skip(function)  # type: ignore[return-value]


def never_compiled(function: Function) -> Function:
    """Does as `torch.compiler.disable` for a function whose callers are not traced, without its wrapper's time."""
    eval_frame.set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


@never_compiled  # In compiled code, torch 2.10 always says that it is exporting.
def is_exporting() -> bool:
    """Whether `torch.export`, TorchScript or `torch.fx` is recording a forward, to run it without isoshard."""
    return torch.fx._symbolic_trace.is_fx_symbolic_tracing() or torch.compiler.is_exporting() or torch.jit.is_tracing()


# The compiler's own functions, each as its owner and its name.
COMPILE_FRAME = convert_frame, "_compile"
EXCEEDS_RECOMPILE_LIMIT = convert_frame, "exceeds_recompile_limit"
CHOOSE_DYNAMIC_SIZES = builder, "_automatic_dynamic"
SET_STANCE = set_stance, "__init__"


def count_compiled_graphs() -> int:
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def static_compilation() -> Any:
    """In this context, the compiler takes every size and Python number for a constant."""
    return torch._dynamo.config.patch(
        automatic_dynamic_shapes=False, assume_static_by_default=True, specialize_int=True, specialize_float=True
    )


def pin_inductor() -> None:
    """No kernel is then chosen by timing it, or by the address of its first input. Defaults hold on every thread."""
    settings = importlib.import_module("torch._inductor.config")._config
    settings["deterministic"].default = settings["assume_aligned_inputs"].default = True


def compiler_stance() -> str:
    return torch._dynamo.eval_frame._stance.stance


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def adapt_backwards(change_input: Callable[[Any], Any], keeps_thread: Callable[[Sequence[Any]], bool]) -> None:
    """Changes each of a backward's `inputs`, which no `__torch_function__` is asked about.

    Where `keeps_thread` is true of the outputs, the backward also runs on the calling thread.
    """
    run_backward = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    @functools.wraps(run_backward)
    def run(outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        # The inputs follow the outputs' gradients, `retain_graph` and `create_graph`.
        if len(args) > 3 and args[3]:
            args = (*args[:3], tuple(map(change_input, args[3])), *args[4:])
        with torch.autograd.set_multithreading_enabled(False) if keeps_thread(outputs) else nullcontext():
            return run_backward(outputs, *args, **kwargs)

    for module in (torch.autograd, torch.autograd.graph):  # torch.compile's tracing restores the first from the second.
        patching.replace(module, "_engine_run_backward", run)


def uncompiled(module: nn.Module) -> nn.Module:
    inner = child_slots(module).get("_orig_mod")
    return module if inner is None else inner


def follow_new_class(module: nn.Module) -> None:
    """What `torch.compile(module)` returned holds the `__call__` of the class that the module had then."""
    for compiled in list(_compiled_modules()):
        # A forward that something else has put there stays.
        is_torchs = getattr(vars(compiled).get("forward"), "__globals__", {}).get("OptimizedModule") is OptimizedModule
        if is_torchs and uncompiled(compiled) is module:
            compiled._initialize()


@functools.cache
def _compiled_modules() -> "weakref.WeakSet[Any]":
    """A search of the heap is slow, so only the first call makes one."""
    found = weakref.WeakSet(each for each in gc.get_referrers(OptimizedModule) if type(each) is OptimizedModule)
    initialize = OptimizedModule._initialize

    def note(compiled: Any) -> None:
        initialize(compiled)
        found.add(compiled)

    patching.replace(OptimizedModule, "_initialize", note)
    return found


class _WithoutStrides(dcp_metadata.TensorProperties):
    """Newer torch stores a sixth property, the strides, which older torch refuses. No reader here needs them."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        super().__setstate__(state[:5] if len(state) == 6 else state)
        self.__class__ = dcp_metadata.TensorProperties  # type: ignore[assignment]  # An index may be pickled again.


# The classes in a checkpoint's index, by their bare names, since some have moved between modules.
INDEX_CLASSES: dict[str, type] = {
    **{name: getattr(dcp_metadata, name) for name in dcp_metadata.__all__},
    **dict.fromkeys(("MEM_FORMAT_ENCODING", "_MEM_FORMAT_ENCODING"), dcp_metadata._MEM_FORMAT_ENCODING),
    **({} if hasattr(dcp_metadata.TensorProperties, "strides") else {"TensorProperties": _WithoutStrides}),
    "_StorageInfo": dcp_filesystem._StorageInfo,
}


LOAD_OPTIMIZER_STATES = dcp_state_dict, "_load_optim_state_dict"


def empty_index() -> Any:
    return dcp_metadata.Metadata({}, {}, {}, dcp_metadata.StorageMeta(), dcp_filesystem.CURRENT_DCP_VERSION)


def stored_piece(file: str, offset: int, length: int) -> Any:
    return dcp_filesystem._StorageInfo(file, offset, length)


def untransformed(content: Any, place: Any) -> Any:
    """Stock PyTorch can compress a checkpoint's pieces."""
    if not (descriptors := getattr(place, "transform_descriptors", None)):
        return content
    transforms: Any = dcp_filesystem._StorageReaderTransforms()
    return io.BytesIO(transforms.transform_load_stream(None, descriptors, content).read(-1))


def quantized_state_for(optimizer: Any, parameter: Tensor, name: str) -> Tensor | None:
    """What one of torchao's optimizers would keep that state in."""
    is_known = hasattr(optimizer, "_new_buffer") and name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    return optimizer._new_buffer(parameter.detach(), name == "exp_avg") if is_known else None


def before_threads_end(function: Function) -> Function:
    """Runs it at exit while thread pools, which fsspec needs, still take work. `atexit` comes too late for that."""
    importlib.import_module("concurrent.futures.thread")  # The last to register runs first.
    threading._register_atexit(function)  # type: ignore[attr-defined]
    return function


def torch_globals() -> dict[str, Any]:
    """What `torch.load` lets any pickle name: tensors, dtypes, and the functions that rebuild them."""
    return _weights_only_unpickler._get_allowed_globals()


def registered_globals() -> dict[str, Any]:
    """What `torch.serialization.add_safe_globals` has been given."""
    return _weights_only_unpickler._get_user_allowed_globals()


def unpickle_archive(stream: IO[bytes], device: str | None, unpickler: type) -> Any:
    """Reads what `torch.save` wrote, with that unpickler and no other.

    `torch.load` would hand a TorchScript archive to the compiler, which runs its code.
    """
    if not serialization._is_zipfile(stream):
        raise pickle.UnpicklingError("it is not an archive that torch.save wrote")
    with serialization._open_zipfile_reader(stream) as archive:
        # Newer torch then checks sparse tensors. Older torch passes the keyword on to the unpickler.
        return serialization._load(archive, device, SimpleNamespace(Unpickler=unpickler), weights_only=True)


SET_DEFAULT_GROUP = dist.distributed_c10d, "_update_default_pg"


def forget_meshes() -> None:
    """Torch takes a new mesh for an equal old one, so its caches would give new tensors this process's old place."""
    DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
    _redistribute._gen_transform_infos.cache_clear()
    # Older torch lacks these two.
    getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", bool)()
    getattr(_redistribute, "clear_redistribute_planner_cache", bool)()


def source_of(work: Any) -> int:
    """The rank from which a `recv_anysource` has received."""
    return int(work._source_rank())


def job_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def data_file_sizes(checkpoint_metadata: Any) -> dict[str, int]:
    """How far into each file the checkpoint's values reach."""
    sizes: dict[str, int] = {}
    for place in checkpoint_metadata.storage_data.values():
        sizes[place.relative_path] = max(sizes.get(place.relative_path, 0), place.offset + place.length)
    return sizes


def in_custom_forward() -> bool:
    """Whether the forward of an autograd function, such as a reentrant checkpoint, is running."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


class _Bypassed(threading.local):
    operators: frozenset[Any] = frozenset()


_bypassed = _Bypassed()


class _HandlerKey:
    """Stands for an operator in DTensor's table of handlers, except on a thread that is in `without_handler`."""

    def __init__(self, operator: Any) -> None:
        self._operator = operator

    def __hash__(self) -> int:
        return hash(self._operator)

    def __eq__(self, other: object) -> bool:
        return other is self._operator and other not in _bypassed.operators


def handle(operator: Any, handler: Callable[..., Any] | None, *, overrules_torch: bool = True) -> None:
    """`handler` runs in place of DTensor's own dispatch, with the operator, `args` and `kwargs`. `None` ends that."""
    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
    if operator in handlers and not overrules_torch:
        return
    handlers.pop(operator, None)
    if handler is not None:
        patching.installed.add(str(operator.overloadpacket))
        handlers[_HandlerKey(operator)] = handler


def scalar_reader() -> Any:
    """The operator behind `item`, `float` and `bool`."""
    return torch.ops.aten._local_scalar_dense.default


def without_handler(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Lets one of those handlers do as DTensor would have."""
    before, _bypassed.operators = _bypassed.operators, _bypassed.operators | {operator}
    try:
        return operator(*args, **kwargs)
    finally:
        _bypassed.operators = before


def raisers_of_dispatch_errors() -> list[tuple[type, str]]:
    """Where DTensor refuses an operator that it cannot shard. The name differs between releases."""
    kind = type(DTensor._op_dispatcher)
    return [(kind, name) for name in vars(kind) if name.startswith("_propagate_op_sharding")]


def written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


# DTensor calls this only for an operator that it has to redistribute for, or a random one.
RUN_REDISTRIBUTED = type(DTensor._op_dispatcher), "_dispatch_get_local_results_slow_path"


def with_class(tensor: Tensor, tensor_class: type[Tensor]) -> Any:
    """Another tensor on the same memory."""
    return Tensor._make_subclass(tensor_class, tensor)


NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Its parameters and buffers, as `Module.to` does."""
    module._apply(convert)


def own_reset(module: nn.Module) -> Callable[[], object] | None:
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def keeps_running_statistics(module: nn.Module) -> bool:
    """Whether it is a batch norm that counts its updates. An instance norm does not."""
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm) and module.num_batches_tracked is not None


def is_saved(module: nn.Module, buffer: Tensor) -> bool:
    return not any(each is buffer for each in unsaved_buffers(module).values())


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def is_batch_norm(module: nn.Module) -> bool:
    """Or instance norm, which can keep running statistics too."""
    return isinstance(module, torch.nn.modules.batchnorm._NormBase)


# A `DataLoader` calls its `fetch(indices)` for each batch of a map-style dataset.
Fetcher: Any = torch.utils.data._utils.fetch._MapDatasetFetcher

# The base class of a `DataLoader`'s iterators. `_reset(loader)` begins a pass that reuses one.
LoaderIterator: Any = torch.utils.data.dataloader._BaseDataLoaderIter
NEXT_INDEX, NEXT_PASS = "_next_index", "_reset"


def replace_batch_sampler(loader: Any, batch_sampler: object) -> None:
    """A `DataLoader` refuses this once it has been made."""
    object.__setattr__(loader, "batch_sampler", batch_sampler)


def multiply_loss_scale(scaler: Any, factor: float) -> None:
    scaler._init_scale *= factor
    if scaler._scale is not None:
        scaler._scale = scaler._scale * factor


def nodes_behind(losses: Iterable[object], last: str | None = None) -> Iterator[Any]:
    """Each node that a backward from these reaches. It goes no further than those whose name is `last`."""
    pending: list[Any] = [loss.grad_fn for loss in losses if isinstance(loss, Tensor) and loss.grad_fn is not None]
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        if node.name() != last:
            following = {each for each, _ in node.next_functions if each is not None} - seen
            seen |= following
            pending += following


def has_fp16_gradients(losses: Iterable[object]) -> bool:
    """Whether a backward from these computes one. A compiled graph shows only those of its outputs."""
    return any(each.dtype == torch.float16 for node in nodes_behind(losses) for each in node._input_metadata)


def fused_update(name: str) -> tuple[ModuleType, str, Callable[..., Any]]:
    """Gives where the step of "adam", "sgd" or "adagrad" looks up the fused update, and the plain one."""
    module = importlib.import_module(f"torch.optim.{name}")
    return module, f"_fused_{name}", getattr(module, f"_single_tensor_{name}")


@contextmanager
def only_optimizer_hook(hook: Callable[..., None]) -> Iterator[None]:
    """The process's own hooks must not count a trial as a step. Torch may be going through them, so they stay whole."""
    names = vars(importlib.import_module("torch.optim.optimizer"))
    trials = {"_global_optimizer_pre_hooks": [hook], "_global_optimizer_post_hooks": []}
    before = {name: names[name] for name in trials}
    names.update({name: _HooksOfThread(before[name], hooks) for name, hooks in trials.items()})
    try:
        yield
    finally:
        names.update(before)


class _HooksOfThread(UserDict[int, Any]):
    """To every other thread it is `usual`."""

    def __init__(self, usual: dict[int, Any], own: list[Any]) -> None:
        self.data, self._own, self._thread = usual, own, threading.current_thread()

    def values(self) -> Any:
        return self._own if threading.current_thread() is self._thread else self.data.values()


def holds_optimizer_hooks(attribute: str) -> bool:
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")


def step_without_hooks(optimizer: torch.optim.Optimizer) -> None:
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)
