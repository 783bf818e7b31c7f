"""Where PyTorch's CPU convolutions, which are oneDNN's, cannot be trusted, and a wider type that keeps clear of it.

The bounds come from random layers against float64, on torch 2.14 and a CPU with bfloat16 instructions.
"""

import math

import torch

from convgen.codegen.geometry import Geometry
from convgen.runtime import torch_internals
from convgen.runtime.tensors import is_known

_FEW_OUTPUTS = 8  # on an axis
_LONG_STRIDE, _MANY_PHASES = 2048, 2**16


def safe_dtype(geometry: Geometry, dtype: torch.dtype, place: torch.device) -> torch.dtype | None:
    """None where `dtype` itself is safe."""
    if place.type != "cpu":
        return None
    strides = [axis.stride for axis in geometry.window.axes]
    # Its code grows with the stride, until the process crashes. Float64 does not go through it.
    if max(strides) > _LONG_STRIDE or math.prod(strides) > _MANY_PHASES:
        return torch.float64
    if dtype.itemsize != 2:
        return None
    # Where oneDNN lacks the type, PyTorch rounds a gradient to 16 bits after each tap and each sample.
    if dtype not in torch_internals.ONEDNN_16_BIT:
        return torch.float32
    # In 16 bits it gives wrong values or crashes where the borders are most of an axis, or hold whole windows.
    for axis, pad, outputs in zip(geometry.window.axes, geometry.pads, geometry.y[2:], strict=True):
        is_short = not is_known((outputs, *pad)) or outputs < _FEW_OUTPUTS
        if (is_short and axis.stride * axis.dilation > 1) or (is_known(pad) and min(pad) >= axis.extent):
            return torch.float32
    return None
