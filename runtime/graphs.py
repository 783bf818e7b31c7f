"""Under `torch.compile`, a call is one node of Dynamo's graph, and the layers below trace through its Python."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from convgen.runtime import guarded


def add_call(function: str, *arguments: Any, **keys: Any) -> Any:
    """For code that Dynamo is tracing. `function` is "module:name", as a graph holds only plain values."""
    from convgen.runtime import graph_node  # it imports Dynamo, which is here by now

    return graph_node.run(function, guarded.backend, guarded.has_trace, arguments, keys)


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """For what PyTorch calls back, perhaps while Dynamo is watching. Unlike `disable`, it does not import Dynamo."""

    @wraps(function)
    def wrapper(*arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(function)(*arguments)
        return function(*arguments)

    return wrapper
