"""Under `torch.compile`, a call is one node of Dynamo's graph, and the layers below trace through its Python."""

from typing import Any

import torch

from convgen.runtime.base import subclasses
from convgen.runtime.pytorch import guarded


def add_call(function: str, *arguments: Any, **keys: Any) -> Any:
    """For code that Dynamo is tracing. `function` is "module:name", as a graph holds only plain values."""
    from convgen.runtime.pytorch import graph_node  # it imports Dynamo, which is here by now

    given = [one for argument in arguments for one in (argument.values() if isinstance(argument, dict) else [argument])]
    if subclasses.must_see_call([type(one) for one in given if isinstance(one, torch.Tensor)]):
        # Dynamo would show the subclass the node's function, and trace that on plain tensors.
        return graph_node.outside(function, guarded.backend, arguments, keys)
    return add_plain_call(function, arguments, keys)


def add_plain_call(function: str, arguments: tuple[Any, ...], keys: dict[str, Any]) -> Any:
    """`add_call` for a caller that has looked for subclasses. Dynamo takes less time over it."""
    from convgen.runtime.pytorch import graph_node

    if guarded.in_stream:
        return graph_node.outside(function, guarded.backend, arguments, keys)
    return graph_node.run(function, guarded.backend, guarded.has_trace, arguments, keys)
