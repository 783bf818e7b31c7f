"""A `torch.compile` backend that folds a pad before a convolution, and an add and an activation after it, into it."""

import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from convgen import calling, functional, rerouting
from convgen.codegen.errors import SpecError
from convgen.codegen.specs import padding
from convgen.runtime.base import torch_internals
from convgen.runtime.passes import routing
from convgen.runtime.pytorch import graph_node, guarded

_CALL, _AS_TORCH = "convgen.calling:call", "convgen.functional:call_as_torch"
_REROUTE = "convgen.rerouting:reroute"
_ADDS = (operator.add, operator.iadd, torch.add, "add", "add_")
_MODES = {"constant": "zeros", "reflect": "reflect", "replicate": "replicate", "circular": "circular"}
_ACTIVATIONS: dict[Any, str] = {
    spelling: name
    for name in ("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "hardswish", "sigmoid", "tanh", "hardtanh")
    for word in (name, f"{name}_")
    for spelling in (word, getattr(F, word, word), getattr(torch, word, word))
}


def fusing(backend: Any = "inductor") -> Callable[..., Any]:
    """For `torch.compile(model, backend=...)`: takes over convolutions, fuses around them, and calls `backend`."""

    def fuse_and_compile(graph: fx.GraphModule, inputs: Any, mode: str | None = None, options: Any = None) -> Any:
        for module in graph.modules():  # checkpointed regions have graphs of their own
            if isinstance(module, fx.GraphModule):
                fuse(module)
        return torch_internals.compiler_named(backend, mode, options)(graph, inputs)

    return fuse_and_compile


fuse_for_inductor = fusing()  # `backend="convgen"`, through the package's entry point


@dataclass(frozen=True)
class _Convolution:
    """A node of the graph, as the arguments of `call` or `call_as_torch`."""

    function: str
    settings: tuple[Any, ...]
    op: str
    tensors: dict[str, Any]
    number: int  # the channel axis for `call`, and the rank for `call_as_torch`
    keys: dict[str, Any]

    @property
    def arguments(self) -> tuple[Any, ...]:
        if self.function == _CALL:
            return (_CALL, *self.settings, (self.op, self.tensors, self.number, self.keys), {})
        return (_AS_TORCH, *self.settings, (self.op, self.number, self.tensors), self.keys)

    def adding(self, tensors: dict[str, Any], **keys: Any) -> "_Convolution":
        return replace(self, tensors=self.tensors | tensors, keys=self.keys | keys)


def fuse(module: fx.GraphModule) -> None:
    for node in list(module.graph.nodes):
        _take_over(node)
        convolution = _read(node)
        if convolution is None:
            continue
        for fold in (_fold_pad, _fold_add, _fold_activation):
            # The fused node takes the place of the last one that it covers.
            for fused, last in fold(convolution, node):
                if _gives_the_same(fused, last) and _nothing_changes_between(fused, node, last):
                    node, convolution = _put(module.graph, fused, node, last), fused
    module.graph.lint()
    module.recompile()


def _take_over(node: fx.Node) -> None:
    """One of PyTorch's convolutions becomes the call that `convert` would have made of it."""
    name = rerouting.NAMES.get(node.target, "") if callable(node.target) else ""
    tensors = [value for value in map(_value, (node, *node.all_input_nodes)) if isinstance(value, Tensor)]
    # A subclass may have a convolution of its own.
    if name.startswith("conv") and tensors and routing.are_traced(tensors):
        settings = [torch_internals.guarded_value(guarded, setting) for setting in ("backend", "has_trace")]
        arguments: Any = (_REROUTE, *settings, (name, node.args, node.kwargs), {})
        node.target, node.args, node.kwargs = graph_node.run, arguments, {}
        graph_node.add_key(node)


def _read(node: fx.Node) -> _Convolution | None:
    if node.target is not graph_node.run:
        return None
    given: Any = node.args
    function, settings, arguments, keys = given[0], tuple(given[1:3]), tuple(given[3]), dict(given[4])
    if function == "convgen.conversion:convolve":
        keys = dict(zip(("stride", "padding", "dilation", "groups", "padding_mode"), arguments[3:], strict=True))
        function, arguments = _AS_TORCH, ("conv", _value(arguments[1]).ndim - 2, calling.operands(*arguments[:3]))
    elif function == _REROUTE and arguments[0].startswith("conv"):
        name, listed, named = arguments
        keys = dict(inspect.signature(getattr(functional, name)).bind(*listed, **named).arguments)
        tensors = calling.operands(keys.pop("input"), keys.pop("weight"), keys.pop("bias", None))
        function, arguments = _AS_TORCH, (name[:-2], int(name[-2]), tensors)
    if function not in (_CALL, _AS_TORCH) or not arguments[0].startswith("conv"):
        return None
    if function == _CALL:
        return _Convolution(function, settings, arguments[0], dict(arguments[1]), arguments[2], dict(arguments[3]))
    return _Convolution(function, settings, arguments[0], dict(arguments[2]), arguments[1], keys)


def _fold_pad(convolution: _Convolution, node: fx.Node) -> Iterator[tuple[_Convolution, fx.Node]]:
    pad, keys = convolution.tensors["x"], convolution.keys
    if pad.target not in torch_internals.PADS or convolution.op != "conv" or convolution.number == -1:
        return
    given = _bound(pad, input=None, pad=(), mode="constant", value=None)
    dims, cells = _value(convolution.tensors["weight"]).ndim - 2, given["pad"]
    if convolution.tensors.get("prefix") is not None or given["value"] not in (None, 0) or len(pad.users) > 1:
        return
    if not isinstance(cells, list | tuple) or any(type(count) is not int or count < 0 for count in cells):
        return
    outer = [*zip(cells[::2], cells[1::2], strict=True), *[(0, 0)] * dims]
    if any(map(any, outer[dims:])):  # it pads the channels or the batch
        return
    try:
        own = keys.get("padding", 0)
        inner = padding.read(list(own) * dims if isinstance(own, list | tuple) and len(own) == 1 else own, dims)
    except SpecError:
        return
    modes = keys.get("padding_mode", "zeros")
    pads, merged = [], []
    for first, second, mode in zip(
        outer[:dims][::-1], inner, [modes] * dims if isinstance(modes, str) else modes, strict=True
    ):
        second = (0, 0) if second == "valid" else second
        if (
            any(first)
            and second != (0, 0)
            and (isinstance(second, str) or (mode, given["mode"]) != ("zeros", "constant"))
        ):
            return
        pads.append((first[0] + int(second[0]), first[1] + int(second[1])) if any(first) else second)
        merged.append(_MODES[given["mode"]] if any(first) else mode)
    yield convolution.adding({"x": given["input"]}, padding=pads, padding_mode=merged), node


def _fold_add(convolution: _Convolution, node: fx.Node) -> Iterator[tuple[_Convolution, fx.Node]]:
    user = _only_user(node)
    is_free = all(convolution.keys.get(key) is None for key in ("epilogue", "activation"))
    is_free &= convolution.tensors.get("residual") is None
    if user and is_free and user.target in _ADDS and len(user.args) == 2 and not user.kwargs:
        first, second = user.args
        other = second if first is node else first
        changes_other = user.target in (operator.iadd, "add_") and first is not node
        if isinstance(other, fx.Node) and other is not node and not changes_other:
            yield convolution.adding({"residual": other}), user


def _fold_activation(convolution: _Convolution, node: fx.Node) -> Iterator[tuple[_Convolution, fx.Node]]:
    user = _only_user(node)
    if not user or user.target not in _ACTIVATIONS or convolution.keys.get("activation") or "out" in user.kwargs:
        return
    activation: Any = _ACTIVATIONS[user.target]
    match activation:
        case "leaky_relu":
            activation = (activation, _bound(user, input=None, negative_slope=0.01)["negative_slope"])
        case "elu":
            activation = (activation, _bound(user, input=None, alpha=1.0)["alpha"])
        case "gelu" if user.kwargs.get("approximate") == "tanh":
            activation = "gelu_tanh"
        case "hardtanh":  # as `nn.ReLU6` calls it
            if tuple(_bound(user, input=None, min_val=-1, max_val=1).values())[1:] != (0, 6):
                return
            activation = "relu6"
    # For these, PyTorch's gradient does without the result and convgen's does not, so nothing may change that later.
    keeps_result = activation == "relu6" or isinstance(activation, tuple)
    if not (keeps_result and _value(user).requires_grad) or all(_only_reads(one, user) for one in user.users):
        yield convolution.adding({}, activation=activation), user


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _bound(node: fx.Node, **defaults: Any) -> dict[str, Any]:
    """The node's leading arguments by name."""
    return (
        defaults
        | dict(zip(defaults, node.args, strict=False))
        | {k: v for k, v in node.kwargs.items() if k in defaults}
    )


def _value(node: fx.Node) -> Any:
    return torch_internals.example_value(node)


def _gives_the_same(fused: _Convolution, last: fx.Node) -> bool:
    """On the graph's fake tensors. That rules out broadcasting, type promotion and whatever else convgen refuses."""
    expected = _value(last)
    if not isinstance(expected, torch_internals.TRACED_TYPES):
        return False
    arguments = fx.node.map_arg(fused.arguments, _value)
    try:
        with torch_internals.fake_mode_of(expected), torch.no_grad():
            got: Tensor = graph_node.run(*arguments)
    except SpecError:
        return False
    steps = zip(got.shape, got.stride(), expected.stride(), strict=False)
    return (got.shape, got.dtype) == (expected.shape, expected.dtype) and all(n == 1 or a == b for n, a, b in steps)


def _nothing_changes_between(fused: _Convolution, node: fx.Node, last: fx.Node) -> bool:
    """The convolution reads its tensors later than before, so no mutation or change of mode may lie on the way."""
    x = _read(node).tensors["x"]  # type: ignore[union-attr]
    between = (node if fused.tensors["x"] is x else x).next
    read = [_value(one) for name, one in fused.tensors.items() if name == "x" or one in node.all_input_nodes]
    while between is not last and between.prev is not last:
        if between is not node:
            if not isinstance(_value(between), Tensor | torch.SymInt):
                return False
            touched = (
                one for one in between.all_input_nodes if any(_share_memory(_value(one), other) for other in read)
            )
            if not all(_only_reads(between, one) for one in touched):
                return False
        between = between.next
    return True


def _only_reads(node: fx.Node, source: fx.Node) -> bool:
    """An operator that changes a tensor returns it, or returns no tensor, as the graph's output does."""
    value = _value(node)
    # Other libraries' operators and whole subgraphs keep no such rule.
    is_known = node.op != "call_module" and getattr(node.target, "namespace", "aten") == "aten"
    return is_known and isinstance(value, Tensor | torch.SymInt) and not _share_memory(value, _value(source))


def _share_memory(first: Any, second: Any) -> bool:
    both = isinstance(first, Tensor) and isinstance(second, Tensor)
    return both and first.untyped_storage() is second.untyped_storage()


def _put(graph: fx.Graph, fused: _Convolution, node: fx.Node, last: fx.Node) -> fx.Node:
    inputs = node.all_input_nodes
    with graph.inserting_after(last):
        new = graph.call_function(graph_node.run, fused.arguments)
    new.meta = dict(last.meta)
    graph_node.add_key(new)
    last.replace_all_uses_with(new)
    for old in dict.fromkeys((last, node, *(one for one in inputs if one.target in torch_internals.PADS))):
        if not old.users:
            graph.erase_node(old)
    return new
