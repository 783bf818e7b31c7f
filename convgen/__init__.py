"""Convolution and pooling of any rank for PyTorch, compiled from specs into Triton kernels."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from convgen import old_paths  # noqa: F401 - importing it is what makes them resolve
from convgen.runtime.base import locks

if TYPE_CHECKING:
    from convgen import compat, functional, nn, sparse
    from convgen.codegen.errors import SpecError
    from convgen.codegen.specs.spec import Spec
    from convgen.conversion import convert, revert
    from convgen.convolutions import conv, conv_transpose
    from convgen.fusion import fusing
    from convgen.pools import (
        adaptive_avg_pool,
        adaptive_max_pool,
        avg_pool,
        lp_pool,
        max_pool,
        max_unpool,
        min_pool,
        sum_pool,
    )
    from convgen.rerouting import override
    from convgen.runtime.base.scopes import backend
    from convgen.runtime.pytorch.exporting import decompositions
    from convgen.runtime.streams import Stream
    from convgen.runtime.tracing import trace

__version__ = "0.1.0"
__all__ = [
    "Spec",
    "SpecError",
    "Stream",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "backend",
    "compat",
    "conv",
    "conv_transpose",
    "convert",
    "decompositions",
    "functional",
    "fusing",
    "lp_pool",
    "max_pool",
    "max_unpool",
    "min_pool",
    "nn",
    "override",
    "revert",
    "sparse",
    "sum_pool",
    "trace",
]

# Names load on first use, so that specs can be checked and built where torch is not installed.
_HOMES = {
    "Spec": "codegen.spec",
    "SpecError": "codegen.errors",
    "Stream": "runtime.streams",
    "backend": "runtime.scopes",
    "conv": "convolutions",
    "conv_transpose": "convolutions",
    "convert": "conversion",
    "decompositions": "runtime.pytorch.exporting",
    "fusing": "fusion",
    "override": "rerouting",
    "revert": "conversion",
    "trace": "runtime.tracing",
} | {name: "pools" for name in __all__ if name.endswith("pool")}


@locks.delaying_forks()
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'convgen' has no attribute {name!r}")
    if name not in _HOMES:
        return import_module(f"convgen.{name}")
    globals()[name] = value = getattr(import_module(f"convgen.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if sys.modules.get("torch"):  # so that an exported or scripted program finds its operators
    import_module("convgen.runtime.pytorch.exporting")
    import_module("convgen.layer_calls")
