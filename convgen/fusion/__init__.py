"""A `torch.compile` backend that folds the pad before a convolution, and the pointwise operators after it, into it."""

from collections.abc import Callable
from typing import Any

from torch import fx

from convgen.fusion import chains, nodes, pads, safety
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


def fuse(module: fx.GraphModule) -> None:
    for node in list(module.graph.nodes):
        nodes.take_over(node)
        for folds in (pads.padded, pads.joined, chains.folds):
            convolution = nodes.read(node)
            for fused, covered in folds(convolution, node) if convolution else ():
                if safety.nothing_changes_between(covered) and safety.gives_the_same(fused, covered[-1]):
                    node = nodes.put(module.graph, fused, covered)
                    break
    module.graph.lint()
    module.recompile()
