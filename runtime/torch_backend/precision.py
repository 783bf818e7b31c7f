"""The type in which PyTorch's operators must work, for a result that is rounded only once.

On a CPU that is never a 16-bit one. There they round sums on the way, and oneDNN's convolutions give wrong values,
spread NaN and corrupt memory on layers that no rule tells from the rest. On a GPU, 16 bits are the point of using them.
"""

import math

import torch

from convgen.codegen.specs.geometry import Geometry
from convgen.codegen.specs.pooling import Pool
from convgen.runtime.base.tensors import is_known

NATIVE_DIMS = 3  # PyTorch has no operator for more
_FEW_TERMS = 16  # of a sum that a GPU may keep in 16 bits, as PyTorch's own layers do
_LONG_STRIDE, _MANY_PHASES = 2048, 2**16


def of_convolution(geometry: Geometry, dtype: torch.dtype, place: torch.device) -> torch.dtype | None:
    """None where `dtype` itself is safe."""
    if place.type != "cpu":
        return None
    strides = [axis.stride for axis in geometry.window.axes]
    # oneDNN's code grows with the stride, until the process crashes. Float64 does not go through it.
    if max(strides) > _LONG_STRIDE or math.prod(strides) > _MANY_PHASES:
        return torch.float64
    return torch.float32 if dtype.itemsize == 2 else None


def copies_often(geometry: Geometry) -> bool:
    """Whether a convolution's operator gets so many copies of a cell that their gradients need a wider sum.

    Padding copies a corner, and each tap of an axis that the operator lacks copies the whole input.
    """
    axes = geometry.window.axes
    copies = math.prod(
        1 + max(*pad, 0) if is_known(pad) else axis.extent
        for axis, pad in zip(axes, geometry.pads, strict=True)
        if axis.mode == "replicate"
    )
    return copies * math.prod(axis.size for axis in axes[:-NATIVE_DIMS]) > _FEW_TERMS


def of_pool(geometry: Geometry, pool: Pool, dtype: torch.dtype, place: torch.device) -> torch.dtype | None:
    """None where `dtype` itself is safe."""
    if dtype.itemsize > 2 or pool.kind == "unpool":
        return None
    is_long = uses_atomics(geometry, pool) and _windows_per_cell(geometry, pool) > _FEW_TERMS
    return torch.float32 if place.type == "cpu" or is_long else None


def uses_atomics(geometry: Geometry, pool: Pool) -> bool:
    """Whether PyTorch's gradient on a GPU adds each window's share in memory, in the tensor's type and in any order."""
    return len(geometry.pads) == NATIVE_DIMS or pool.adaptive


def _windows_per_cell(geometry: Geometry, pool: Pool) -> float:
    """At most."""
    if not pool.adaptive:
        return math.prod(-(-axis.extent // axis.stride) for axis in geometry.window.axes)
    sizes = [pair for pair in zip(geometry.x[2:], geometry.y[2:], strict=True) if not is_known(pair[1:]) or pair[1] > 1]
    return math.prod(-(-outputs // size) + 1 if is_known((size, outputs)) else math.inf for size, outputs in sizes)
