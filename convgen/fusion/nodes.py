"""A convolution in Dynamo's graph: how it is recognised, and how a fused one takes its place."""

import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from convgen import calling, functional, rerouting
from convgen.codegen.specs.ops import SEQUENCE_KEYS
from convgen.runtime.base import torch_internals
from convgen.runtime.passes import routing
from convgen.runtime.pytorch import graph_node, guarded

_NOTE = "convgen_left"
_CALL, _AS_TORCH = "convgen.calling:call", "convgen.functional:call_as_torch"
_REROUTE = "convgen.rerouting:reroute"


@dataclass(frozen=True)
class PerChannel:
    """A node with one value per channel, as an operand against a result of `ndim` axes."""

    node: fx.Node
    ndim: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (-1, *[1] * (self.ndim - 2))


@dataclass(frozen=True)
class Convolution:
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

    def with_views(self, view: Callable[[PerChannel], Any]) -> "Convolution":
        return self.adding({name: view(one) for name, one in self.tensors.items() if isinstance(one, PerChannel)})

    def evaluated(self, values: Callable[[fx.Node], Any] | None = None) -> Any:
        """On the graph's fake tensors, or on those that `values` gives."""
        given = values or value_of
        viewed = self.with_views(lambda operand: given(operand.node).view(operand.shape))
        with torch_internals.fake_mode_of(given(self.tensors["x"])):
            return graph_node.run(*fx.node.map_arg(viewed.arguments, given))

    @property
    def has_channels_second(self) -> bool:
        """With a batch axis before them."""
        return self.number != -1 and value_of(self.tensors["x"]).ndim == value_of(self.tensors["weight"]).ndim

    def adding(self, tensors: dict[str, Any], **keys: Any) -> "Convolution":
        return replace(self, tensors=self.tensors | tensors, keys=self.keys | keys)


def under_their_autocast(graph: fx.Graph) -> Iterator[fx.Node]:
    """Its nodes as they are now, each while autocast is as it will be when that node runs."""
    with ExitStack() as regions:
        entered: dict[Any, ExitStack] = {}
        for node in list(graph.nodes):
            if node.target is torch_internals.enter_autocast:
                settings: Any = node.args
                entered[node] = regions.enter_context(ExitStack())
                entered[node].enter_context(torch.autocast(*settings))
            elif node.target is torch_internals.exit_autocast and node.args[0] in entered:
                entered.pop(node.args[0]).close()
            yield node


def take_over(node: fx.Node) -> None:
    """One of PyTorch's convolutions becomes the call that `convert` would have made of it."""
    name = rerouting.NAMES.get(node.target, "") if callable(node.target) else ""
    tensors = [value for value in map(value_of, (node, *node.all_input_nodes)) if isinstance(value, Tensor)]
    # A subclass may have a convolution of its own.
    if name.startswith("conv") and tensors and routing.are_traced(tensors):
        reroute(node, name, node.args, dict(node.kwargs))


def reroute(node: fx.Node, name: str, arguments: tuple[Any, ...], keys: dict[str, Any]) -> None:
    """Makes it a call of that function of `convgen.functional`."""
    settings = [torch_internals.guarded_value(guarded, setting) for setting in ("backend", "has_trace")]
    rewrite(node, (_REROUTE, *settings, (name, arguments, keys), {}))


def rewrite(node: fx.Node, arguments: tuple[Any, ...]) -> None:
    node.target, node.args, node.kwargs = graph_node.run, arguments, {}
    graph_node.add_key(node)


def rerouted(node: fx.Node) -> tuple[str, tuple[Any, ...], dict[str, Any]] | None:
    """The name and the arguments of a convolution or pool of PyTorch's, whether convgen has taken it over or not."""
    given: Any = node.args
    if node.target is graph_node.run:
        return (given[3][0], tuple(given[3][1]), dict(given[3][2])) if given[0] == _REROUTE else None
    name = rerouting.NAMES.get(node.target) if callable(node.target) else None
    return (name, given, dict(node.kwargs)) if name else None


def read(node: fx.Node) -> Convolution | None:
    if node.target is not graph_node.run:
        return None
    given: Any = node.args
    function, settings, arguments, keys = given[0], tuple(given[1:3]), tuple(given[3]), dict(given[4])
    if function == "convgen.conversion:convolve":
        keys = dict(zip(("stride", "padding", "dilation", "groups", "padding_mode"), arguments[3:], strict=True))
        function, arguments = _AS_TORCH, ("conv", value_of(arguments[1]).ndim - 2, calling.conv_tensors(*arguments[:3]))
    elif function == _REROUTE and arguments[0].startswith("conv"):
        name, listed, named = arguments
        keys = dict(inspect.signature(getattr(functional, name)).bind(*listed, **named).arguments)
        tensors = calling.conv_tensors(keys.pop("input"), keys.pop("weight"), keys.pop("bias", None))
        function, arguments = _AS_TORCH, (name[:-2], int(name[-2]), tensors)
    if function not in (_CALL, _AS_TORCH) or not arguments[0].startswith("conv"):
        return None
    if not routing.are_traced(value_of(one) for one in node.all_input_nodes if isinstance(value_of(one), Tensor)):
        return None  # as inside `torch.vmap`
    if function == _CALL and any(key in given for key in SEQUENCE_KEYS for given in (arguments[1], arguments[3])):
        return None  # its own kernels take nothing more, and it may have a second result
    if function == _CALL:
        return Convolution(function, settings, arguments[0], dict(arguments[1]), arguments[2], dict(arguments[3]))
    return Convolution(function, settings, arguments[0], dict(arguments[2]), arguments[1], keys)


def changes_state(node: fx.Node) -> bool:
    given: Any = node.args
    return node.target is graph_node.run and any(isinstance(one, dict) and "state" in one for one in given[3])


def value_of(node: fx.Node) -> Any:
    return torch_internals.example_value(node)


def name_of(node: fx.Node) -> str:
    """Of a method, or of one of PyTorch's or Python's own functions. Else empty."""
    name = str(node.target if node.op == "call_method" else getattr(node.target, "__name__", ""))
    homes = (operator, torch, torch.nn.functional)
    return name if node.op == "call_method" or any(getattr(home, name, None) is node.target for home in homes) else ""


def evaluated(node: fx.Node, values: Callable[[fx.Node], Any] = value_of) -> Any:
    """What it gives on fake tensors."""
    arguments, keys = fx.node.map_arg((node.args, node.kwargs), values)
    target: Any = node.target
    return (
        getattr(arguments[0], target)(*arguments[1:], **keys)
        if node.op == "call_method"
        else target(*arguments, **keys)
    )


def written(before: fx.Node, function: Callable[..., Any], *arguments: Any) -> fx.Node:
    """Traces `function` into the graph, as a part of what `before` does. Returns the node of its result."""
    graph, start = before.graph, before.prev
    given = [value_of(one) for one in (before, *arguments) if isinstance(one, fx.Node)]
    like = next(one for one in given if isinstance(one, Tensor))
    as_proxy: Any = partial(fx.Proxy, tracer=fx.proxy.GraphAppendingTracer(graph))
    with graph.inserting_before(before):
        result: fx.Node = function(*fx.node.map_arg(arguments, as_proxy)).node
    with torch_internals.fake_mode_of(like), torch.set_grad_enabled(like.requires_grad):
        while (start := start.next) is not before:
            start.meta = {key: value for key, value in before.meta.items() if key != _NOTE}
            torch_internals.set_example_value(start, evaluated(start))
    return result


def called(function: Callable[..., Any], first: fx.Proxy, *others: Any) -> fx.Proxy:
    """Inside `written`: one node for a function of convgen's, which the layers below Dynamo trace."""
    torch_internals.allow_in_cached_graphs(function)
    return first.tracer.create_proxy("call_function", function, (first, *others), {})


def put(fused: Convolution, value: Any, covered: Sequence[fx.Node]) -> fx.Node:
    """In the place of the last of the nodes that it covers. Those that something else reads stay."""
    graph, last = covered[-1].graph, covered[-1]
    viewed = fused.with_views(lambda operand: written(last, lambda one: one.view(operand.shape), operand.node))
    with graph.inserting_before(last):
        new = graph.call_function(graph_node.run, viewed.arguments)
    new.meta = {key: value for key, value in last.meta.items() if key != _NOTE}
    torch_internals.set_example_value(new, value)
    graph_node.add_key(new)
    last.replace_all_uses_with(written(last, lambda one: one[0], new) if isinstance(value, tuple) else new)
    erase(covered)
    return new


def erase(covered: Sequence[fx.Node]) -> None:
    for old in reversed(covered):
        if not old.users:
            old.graph.erase_node(old)


def note(left: Iterable[fx.Node], why: str) -> None:
    """For `convgen explain`. The first reason stands."""
    for node in left:
        node.meta.setdefault(_NOTE, why)


def noted(node: fx.Node) -> str | None:
    return node.meta.get(_NOTE)
