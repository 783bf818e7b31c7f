"""The function that stands for every call of convgen in Dynamo's graphs."""

import pkgutil
from typing import Any

import torch

from convgen.runtime import scopes


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def run(function: str, backend: str, _has_trace: bool, arguments: tuple[Any, ...], keys: dict[str, Any]) -> Any:
    return _run(function, backend, arguments, keys)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run(function: str, backend: str, arguments: tuple[Any, ...], keys: dict[str, Any]) -> Any:
    """Where a call could not join a graph, it runs between two, and Dynamo must not look inside."""
    with scopes.backend(backend), scopes.for_dynamo.raised():
        return pkgutil.resolve_name(function)(*arguments, **keys)
