"""The function that stands for every call of convgen in Dynamo's graphs."""

import pkgutil
from typing import Any

import torch
from torch import fx

from convgen.runtime.base import scopes, torch_internals
from convgen.runtime.pytorch import graph_keys


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def run(
    function: str, backend: str, _has_trace: bool, arguments: tuple[Any, ...], keys: dict[str, Any], _key: str = ""
) -> Any:
    return outside(function, backend, arguments, keys)


def add_key(node: fx.Node) -> None:
    """Lets AOTAutograd cache the node's graph. As a guard, the key would recompile a graph after each race."""
    given: Any = node.args
    values = [torch_internals.example_value(one) for one in node.all_input_nodes]
    node.args = (*given[:5], graph_keys.key(node.graph, given[1], values))
    torch_internals.allow_in_cached_graphs(run)


@torch.compiler.disable(
    reason="this call of convgen is in a Stream, or has a tensor subclass or an argument that no graph can hold"
)  # type: ignore[untyped-decorator]
def outside(function: str, backend: str, arguments: tuple[Any, ...], keys: dict[str, Any]) -> Any:
    """Where a call could not join a graph, it runs between two, and Dynamo must not look inside."""
    if (node := torch_internals.node_being_added()) and node.target is run:
        add_key(node)
    with scopes.backend(backend), scopes.for_dynamo.raised():
        return pkgutil.resolve_name(function)(*arguments, **keys)
