"""All that convgen needs of PyTorch and that PyTorch does not promise. Each has a test that fails if it moves."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from types import MethodType, ModuleType
from typing import Any, TypeVar

import torch
from torch import _C
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch._subclasses.functional_tensor import FunctionalTensorMode as FunctionalTensorMode
from torch.autograd import forward_ad, profiler
from torch.utils import _python_dispatch

Function = TypeVar("Function", bound=Callable[..., Any])

# The types of tensors that have sizes, perhaps symbolic ones, and no memory.
TRACED_TYPES = (FakeTensor, FunctionalTensor)
# How `F.pad` appears in Dynamo's graphs.
PADS = (torch.nn.functional.pad, _C._nn.pad)
# The method through which a convolution layer convolves.
CONV_FORWARD = "_conv_forward"
# The method by which DataParallel copies a module.
REPLICATE = "_replicate_for_data_parallel"

# The nodes that begin and end `with torch.autocast(...)` in Dynamo's graphs. The first has its arguments.
enter_autocast, exit_autocast = torch.amp.autocast_mode._enter_autocast, torch.amp.autocast_mode._exit_autocast
is_any_autocast_enabled = _C._is_any_autocast_enabled
# Some of autograd's formulas give such a tensor, which stands for zeros and has no memory.
is_zero_tensor = torch.Tensor._is_zerotensor
# `torch.backends.cudnn.conv.fp32_precision`, without the microsecond that it takes to get here.
convolution_precision = partial(_C._get_fp32_precision_getter, "cuda", "conv")
# Inside, no subclass's `__torch_function__` is asked.
without_subclasses = _C.DisableTorchFunctionSubclass


def subclasses_are_asked() -> bool:
    """False where a subclass's `__torch_function__` has passed a call on."""
    return _C._is_torch_function_enabled()


def is_deterministic() -> bool:
    """Whether the program has asked for results that repeat. The public way takes six times as long."""
    return _C._get_deterministic_algorithms() or _C._get_cudnn_deterministic()


def kernel_settings() -> tuple[bool, bool, bool]:
    """`is_deterministic`, and `torch.backends.cudnn.enabled` and `benchmark`, in one call."""
    must_repeat = _C._get_deterministic_algorithms() or _C._get_cudnn_deterministic()
    return must_repeat, _C._get_cudnn_enabled(), _C._get_cudnn_benchmark()


def unwatched_settings() -> tuple[object, ...] | None:
    """All of PyTorch's settings that decide how a call runs. None while a transform, a mode or a profiler watches.

    It repeats the functions around it, since calling each would take longer than the rest of a repeated call.
    """
    if _C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or _C._is_tracing():
        return None
    if _C._len_torch_dispatch_stack() or _python_dispatch._is_in_torch_dispatch_mode or profiler._is_profiler_enabled:
        return None
    return (
        _C.is_grad_enabled(),
        convolution_precision(),
        _C._get_deterministic_algorithms() or _C._get_cudnn_deterministic(),
        _C._get_cudnn_enabled(),
        _C._get_cudnn_benchmark(),
        _C._autograd._top_saved_tensors_default_hooks(True) is None,
    )


def tensors_like(*tensors: torch.Tensor) -> Callable[..., bool]:
    """Tells whether others have their classes, kinds, sizes, strides, dtypes, devices and `requires_grad`."""
    guards: Any = _C._dynamo.guards
    fits: Callable[..., bool] = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return fits


def tensors_with_rows_like(tensors: Sequence[torch.Tensor], have_rows: Sequence[bool]) -> Callable[..., bool]:
    """`tensors_like`, but for the length of the first axis of those that have rows."""
    guards: Any = _C._dynamo.guards
    sizes = [[None, *one.shape[1:]] if free else list(one.shape) for one, free in zip(tensors, have_rows, strict=True)]
    strides = [list(one.stride()) for one in tensors]
    fits: Callable[..., bool] = guards.TensorGuards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    ).check
    return fits


def version(tensor: torch.Tensor) -> int | None:
    """It grows with each change in place. A tensor from inference mode has none."""
    return None if tensor.is_inference() else tensor._version


def is_only_its_forward(layer: torch.nn.Module) -> bool:
    """Whether calling it runs its class's `forward`, and no hook."""
    own, shared = vars(layer), torch.nn.modules.module
    return not (
        "forward" in own
        or own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or shared._global_forward_hooks
        or shared._global_forward_pre_hooks
        or shared._global_backward_hooks
        or shared._global_backward_pre_hooks
    )


def is_transforming() -> bool:
    """Whether `torch.func`, forward-mode differentiation or `torch.jit.trace` is at work."""
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or _C._is_tracing()


def has_dispatch_mode() -> bool:
    """Whether something watches operators, such as the FLOP counter, selective checkpointing or `make_fx`."""
    return _C._len_torch_dispatch_stack() > 0 or _python_dispatch._is_in_torch_dispatch_mode


def is_recording_a_graph() -> bool:
    key = _C._TorchDispatchModeKey.PROXY
    return _C._get_dispatch_mode(key) is not None or torch._ops._get_dispatch_mode_pre_dispatch(key) is not None


def is_compiling_ahead_of_time() -> bool:
    """Whether AOTInductor is at work. It cannot be before its module has loaded."""
    inductor = sys.modules.get("torch._inductor.virtualized")
    return inductor is not None and inductor.V.aot_compilation is True


def is_exporting_to_onnx() -> bool:
    """The public question would load all of `torch.onnx`."""
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def example_size(size: Any) -> int | None:
    """What a symbolic size was in the call that is being traced, without making that a condition of the graph."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return hint if isinstance(hint, int) else None


def apply_in_operator(function: type[torch.autograd.Function], *arguments: Any) -> Any:
    """`function.apply` for an operator's autograd kernel, which runs once for each level of `torch.func`."""
    with enable_single_level_autograd_function():
        return _for_one_level(function).apply(*arguments)


@cache
def _for_one_level(function: type[torch.autograd.Function]) -> Any:
    methods = {name: vars(function)[name] for name in ("forward", "backward")}
    return type(function)(function.__name__, (torch.autograd.function._SingleLevelFunction,), methods)  # type: ignore[misc]


@contextmanager
def below_autograd(grad_enabled: bool) -> Iterator[None]:
    """Inside, an operator skips this level's autograd. A Function has turned off what outer levels still need."""
    with torch.set_grad_enabled(grad_enabled), forward_ad._set_fwd_grad_enabled(True), _C._AutoDispatchBelowAutograd():
        yield


def saved_tensor_hook() -> Callable[..., Any] | None:
    """What packs the tensors that are saved for backward, as under activation checkpointing."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks else None


def repeat_in_recomputation(
    hook: Callable[..., Any], name: str, context: Callable[[], AbstractContextManager[Any]]
) -> None:
    """If `hook` is that of `torch.utils.checkpoint`, its region will run again inside `context`, once for each name."""
    if getattr(hook, "__qualname__", "") != "_checkpoint_hook.__init__.<locals>.pack_hook":
        return
    frame = inspect.getclosurevars(hook).nonlocals["frame"]
    if vars(frame).setdefault(f"convgen_{name}", context) is context:
        recompute = frame.recompute_fn

        def within(*arguments: Any) -> Any:
            with context():
                return recompute(*arguments)

        frame.recompute_fn = within


def all_to_all(rows: torch.Tensor, coming: list[int], leaving: list[int], mesh: Any, mesh_axis: int) -> torch.Tensor:
    """With those counts of rows for each rank. Unlike the public one, it has a gradient and can be part of a graph."""
    from torch.distributed import _functional_collectives as collectives

    arrived: torch.Tensor = collectives.wait_tensor(
        collectives.all_to_all_single(rows, coming, leaving, (mesh, mesh_axis))
    )
    return arrived


def flop_tables() -> Iterator[dict[Any, Any]]:
    """The formulas of the FLOP counters that are at work, which each copied when it was made."""
    for mode in _python_dispatch._get_current_dispatch_mode_stack():
        if table := getattr(getattr(mode, "counter", None), "flop_registry", None):
            yield table


def compiler_named(name: Any, mode: str | None, options: dict[str, Any] | None) -> Callable[..., Any]:
    """The backend that `torch.compile` would make of these arguments."""
    if name == "inductor":
        return torch._TorchCompileInductorWrapper(mode, options, None)
    return torch._TorchCompileWrapper(name, mode, options, None)


def example_value(node: torch.fx.Node) -> Any:
    """What a node of Dynamo's graph gave on fake tensors."""
    return node.meta.get("example_value")


def set_example_value(node: torch.fx.Node, value: Any) -> None:
    node.meta["example_value"] = value


def module_of(node: torch.fx.Node) -> str:
    """The name of the innermost module that was running when Dynamo made the node, as `named_modules` has it."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    words = re.findall(r"\w+", paths[-1])[2:] if paths else []  # as in L['self']._modules['stem'].conv
    return ".".join(word for word in words if word != "_modules")


def constant_in_graphs(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, which would import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def node_being_added() -> torch.fx.Node | None:
    """The node of Dynamo's graph that is running now, on fake tensors."""
    from torch._dynamo.utils import get_current_node

    return get_current_node()


def allow_in_cached_graphs(function: Callable[..., Any]) -> None:
    """AOTAutograd caches no graph with a function that it does not know. The setting is per thread."""
    from torch._inductor import config

    if (name := f"{function.__module__}.{function.__name__}") not in config.unsafe_marked_cacheable_functions:
        config.unsafe_marked_cacheable_functions = config.unsafe_marked_cacheable_functions | {name: "1"}


def guarded_value(module: ModuleType, name: str) -> Any:
    """A module's attribute. If Dynamo is making a graph, that will serve only while the attribute stays the same."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    if torch._guards.TracingContext.try_get():
        source = InstructionTranslator.current_tx().import_source(module.__name__)
        install_guard(AttrSource(source, name).make_guard(GuardBuilder.CONSTANT_MATCH))
    return getattr(module, name)


def fake_mode_of(tensor: Any) -> AbstractContextManager[Any]:
    mode: AbstractContextManager[Any] = tensor.fake_mode
    return mode


def conv_methods(kind: type) -> tuple[Any, Any]:
    """The two that make up a convolution layer's forward pass."""
    return getattr(kind, "forward", None), getattr(kind, CONV_FORWARD, None)


def has_conv_methods(layer: Any, known: tuple[Any, ...]) -> bool:
    """Whether both of a layer's are among those known. Dynamo traces this for each layer, so it is terse."""
    method = layer._conv_forward
    return isinstance(method, MethodType) and method.__func__ in known and _has_forward(type(layer), known)


@constant_in_graphs  # Dynamo does not guard the `forward` of an unconverted layer's class either
def _has_forward(kind: Any, known: tuple[Any, ...]) -> bool:
    return kind.forward in known


def mode_padding(layer: Any) -> list[tuple[int, int]]:
    """What such a layer pads each axis by, under a padding mode."""
    cells = layer._reversed_padding_repeated_twice
    return [(cells[index], cells[index + 1]) for index in range(len(cells) - 2, -1, -2)]


def inductor_options() -> list[str]:
    from torch import _inductor

    return _inductor.list_options()
