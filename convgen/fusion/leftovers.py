"""The operators that still write an activation once a graph is fused, each with the reason."""

from dataclasses import dataclass

from torch import Tensor, fx
from torch.nn import Parameter

from convgen.fusion import nodes, operators, safety
from convgen.fusion.nodes import name_of, value_of
from convgen.runtime.base import torch_internals
from convgen.runtime.pytorch import graph_node


@dataclass(frozen=True)
class Leftover:
    module: str
    operator: str
    why: str


def of(graph: fx.Graph) -> list[Leftover]:
    varying = set[fx.Node]()  # activations, and what is computed from them cell by cell. Weights are neither
    for node in graph.nodes:
        value = value_of(node)
        is_source = node.target is graph_node.run or (node.op == "placeholder" and not isinstance(value, Parameter))
        if (is_source or varying.intersection(node.all_input_nodes)) and (
            isinstance(value, tuple) or _is_an_activation(value)
        ):
            varying.add(node)
    left = (node for node in graph.nodes if node.op.startswith("call") and _writes_an_activation(node, varying))
    return [Leftover(torch_internals.module_of(node), _word(node), _why(node)) for node in left]


def _word(node: fx.Node) -> str:
    return name_of(node) or getattr(node.target, "__name__", str(node.target))


def _is_an_activation(value: object) -> bool:
    """Unlike what has one value for each channel, or for each position."""
    if not isinstance(value, Tensor) or value.ndim < 3:
        return False
    long = [not isinstance(size, int) or size > 1 for size in value.shape]
    return long[1] and any(long[2:])


def _writes_an_activation(node: fx.Node, varying: set[fx.Node]) -> bool:
    if node.target is graph_node.run or nodes.rerouted(node) or operators.is_only_reduced(node):
        return False
    is_alias = any(safety.share_memory(value_of(node), value_of(one)) for one in node.all_input_nodes)
    is_view = is_alias and not isinstance(operators.part_of(node), tuple)
    return node in varying and not is_view


def _why(node: fx.Node) -> str:
    if why := nodes.noted(node):
        return why
    if node.target is operators.laid_out:
        return "what comes next needs the strides that it had before"
    if operators.part_of(node) is None:
        return "no prologue or epilogue can compute it"
    last = node
    while len(last.users) == 1 and operators.part_of(user := next(iter(last.users))) is not None:
        last = user
    if len(last.users) > 1:
        return "its result is used more than once, and its input is not a convolution's alone"
    return "no convolution reads its result, and its input is not a convolution's alone"
