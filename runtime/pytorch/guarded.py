"""The settings that a compiled graph depends on, as attributes that are worked out whenever they are read.

Dynamo cannot follow a context variable, but it reads a module's attribute again before it reuses a graph.
"""

from convgen.runtime import tracing
from convgen.runtime.base import scopes

backend: str
has_trace: bool
in_stream: bool


def __getattr__(name: str) -> object:
    if name == "backend":
        return scopes.current_backend()
    if name == "has_trace":
        return bool(tracing.active)
    if name == "in_stream":
        return scopes.stream.get() is not None
    raise AttributeError(name)
