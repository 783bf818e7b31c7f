"""Under `torch.compile`, a call is one node of Dynamo's graph, and the layers below trace through its Python."""

from typing import Any

from convgen.runtime import settings, tracing


def add_call(function: str, *arguments: Any, **keys: Any) -> Any:
    """For code that Dynamo is tracing. `function` is "module:name", as a graph holds only plain values."""
    from convgen.runtime import graph_node  # it imports Dynamo, which is here by now

    # Dynamo compiles again when either setting changes, because they are read here.
    return graph_node.run(function, settings.guarded_backend, bool(tracing.active), arguments, keys)
