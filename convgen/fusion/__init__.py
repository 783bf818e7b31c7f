"""A `torch.compile` backend that folds what surrounds a convolution into it: pads, norms and pointwise operators."""

from collections.abc import Callable
from typing import Any

from torch import fx

from convgen.fusion import epilogues, layout, nodes, norms, pools, prologues, safety, windows
from convgen.runtime.base import torch_internals


def fusing(backend: Any = "inductor") -> Callable[..., Any]:
    """For `torch.compile(model, backend=...)`: takes over convolutions, fuses around them, and calls `backend`."""

    def fuse_and_compile(graph: fx.GraphModule, inputs: Any, mode: str | None = None, options: Any = None) -> Any:
        for module in graph.modules():  # checkpointed regions have graphs of their own
            if isinstance(module, fx.GraphModule):
                fuse(module)
        return torch_internals.compiler_named(backend, mode, options)(graph, inputs)

    return fuse_and_compile


fuse_for_inductor = fusing()  # `backend="convgen"`, through the package's entry point


# From the convolution outwards, on each side.
_FOLDS = (windows.padded, windows.joined, windows.upsampled, prologues.folds, windows.cropped, epilogues.folds)


def fuse(module: fx.GraphModule) -> None:
    """In the graph's order, so an operator between two convolutions goes into the first if it can."""
    graph = module.graph
    for node in graph.nodes:
        nodes.take_over(node)
    for node in nodes.under_their_autocast(graph):
        if not node.users and node not in graph.nodes:  # an earlier one has taken it in
            continue
        if nodes.read(node):
            norms.from_moments(_folded(node))
        else:
            pools.fold_pad(node)
            norms.for_a_prologue(node)
    layout.choose(graph)
    graph.lint()
    module.recompile()


def _folded(node: fx.Node) -> fx.Node:
    for folds in _FOLDS:
        convolution = nodes.read(node)
        for fused, covered in (
            folds(convolution, node) if convolution and convolution.keys.get("moments") is None else ()
        ):
            if not safety.nothing_changes_between(covered):
                nodes.note(covered, "a tensor that it reads, or a mode, may change before the convolution runs")
            elif found := safety.giving_the_same(fused, covered[-1]):
                node = nodes.put(*found, covered)
                break
    return node
