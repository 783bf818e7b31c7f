"""A convolution in Dynamo's graph: how it is recognised, and how a fused one takes its place."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, fx

from convgen import calling, functional, rerouting
from convgen.runtime.base import torch_internals
from convgen.runtime.passes import routing
from convgen.runtime.pytorch import graph_node, guarded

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

    def adding(self, tensors: dict[str, Any], **keys: Any) -> "Convolution":
        return replace(self, tensors=self.tensors | tensors, keys=self.keys | keys)


def take_over(node: fx.Node) -> None:
    """One of PyTorch's convolutions becomes the call that `convert` would have made of it."""
    name = rerouting.NAMES.get(node.target, "") if callable(node.target) else ""
    tensors = [value for value in map(value_of, (node, *node.all_input_nodes)) if isinstance(value, Tensor)]
    # A subclass may have a convolution of its own.
    if name.startswith("conv") and tensors and routing.are_traced(tensors):
        settings = [torch_internals.guarded_value(guarded, setting) for setting in ("backend", "has_trace")]
        arguments: Any = (_REROUTE, *settings, (name, node.args, node.kwargs), {})
        node.target, node.args, node.kwargs = graph_node.run, arguments, {}
        graph_node.add_key(node)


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
    if function == _CALL:
        return Convolution(function, settings, arguments[0], dict(arguments[1]), arguments[2], dict(arguments[3]))
    return Convolution(function, settings, arguments[0], dict(arguments[2]), arguments[1], keys)


def value_of(node: fx.Node) -> Any:
    return torch_internals.example_value(node)


def put(graph: fx.Graph, fused: Convolution, covered: Sequence[fx.Node]) -> fx.Node:
    """In the place of the last of the nodes that it covers."""

    def view(operand: PerChannel) -> fx.Node:
        node = graph.call_method("view", (operand.node, operand.shape))
        torch_internals.set_example_value(node, value_of(operand.node).view(operand.shape))
        return node

    with graph.inserting_before(covered[-1]):
        new = graph.call_function(graph_node.run, fused.with_views(view).arguments)
    new.meta = dict(covered[-1].meta)
    graph_node.add_key(new)
    covered[-1].replace_all_uses_with(new)
    for old in reversed(covered):
        graph.erase_node(old)
    return new
