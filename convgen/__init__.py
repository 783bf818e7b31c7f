"""Convolutions of any rank for PyTorch, compiled from specs into Triton kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from convgen.codegen.errors import SpecError
    from convgen.codegen.spec import Spec
    from convgen.functions import conv, conv_transpose
    from convgen.runtime.settings import backend
    from convgen.runtime.tracing import trace

__version__ = "0.1.0"
__all__ = ["Spec", "SpecError", "backend", "conv", "conv_transpose", "trace"]

# Names load on first use, so that specs can be checked and built where torch is not installed.
_HOMES = {
    "Spec": "convgen.codegen.spec",
    "SpecError": "convgen.codegen.errors",
    "backend": "convgen.runtime.settings",
    "conv": "convgen.functions",
    "conv_transpose": "convgen.functions",
    "trace": "convgen.runtime.tracing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'convgen' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
