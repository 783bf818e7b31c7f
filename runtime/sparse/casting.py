"""Autocast for a sparse convolution, which keeps its float32 weight and bias out of PyTorch's casts.

Kernels read such a bias as it is, and write the weight's gradient in float32. One launch narrows the weight for both
passes that read it, and lays it out for them.
"""

from functools import lru_cache

import torch
from torch import Tensor

from convgen.codegen.planning.plan import Plan
from convgen.codegen.planning.view import View, dense_strides
from convgen.codegen.schedules.helpers import copies
from convgen.codegen.specs.epilogue import OPERANDS
from convgen.runtime.base.tensors import DTYPE_NAMES, Tensors, autocast, is_aligned, under_autocast
from convgen.runtime.sparse import launching

STAY_WIDE = ("weight", "bias")


def under_own_autocast(given: Tensors) -> tuple[Tensors, bool]:
    """The tensors as the passes take them, and whether they have to narrow the weight."""
    x, weight = given["x"], given.get("weight")
    if not (_is_wide(weight) and isinstance(x, Tensor) and x.itemsize > 1):
        return under_autocast(given), False
    kind = "cuda" if x.is_cuda else "cpu"
    if not (torch.is_autocast_enabled(kind) and (x.is_cuda or x.is_cpu)):
        return given, False
    if (dtype := torch.get_autocast_dtype(kind)).itemsize != 2:
        return under_autocast(given), False
    rest = (name for name in given if not (name.startswith(OPERANDS) or (name in STAY_WIDE and _is_wide(given[name]))))
    cast = {
        name: autocast(one, dtype) for name in rest if isinstance(one := given[name], Tensor) and one.dtype != dtype
    }
    given = given | cast if cast else given
    return given, given["x"].dtype == dtype


def _is_wide(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype == torch.float32


def narrowed(weight: Tensor, dtype: torch.dtype) -> Tensor:
    strides = narrow_strides(weight.shape, weight.stride())
    copy = weight.new_empty_strided(weight.shape, strides, dtype=dtype)
    arguments = (weight.shape, weight.stride(), is_aligned(weight), dtype)
    launching.launch(_plan, arguments, weight=weight, narrow=copy)
    return copy


@lru_cache(maxsize=1024)
def narrow_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """Tensor cores take 16-bit tiles either way round, so a weight with channels innermost keeps its order."""
    own = torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride()
    has_channels_innermost = any(size > 1 and stride == 1 for size, stride in zip(shape[:2], own, strict=False))
    return own if has_channels_innermost else dense_strides(shape, channels_last=True)


def _plan(shape: tuple[int, ...], strides: tuple[int, ...], aligned: bool, dtype: torch.dtype) -> Plan:
    """`repack` writes its second axis innermost, and its first outermost."""
    inner, middle, outer = sorted(range(3), key=narrow_strides(shape, strides).__getitem__)
    sizes, steps = ([numbers[axis] for axis in (outer, inner, middle)] for numbers in (shape, strides))
    _, launch = copies.repack(View.of("weight", sizes, steps, "float32", aligned), "narrow", DTYPE_NAMES[dtype])
    return Plan("repack", (launch,))
