"""Launches that copy a tensor into another layout, or a weight into a wider one."""

import math
from dataclasses import dataclass

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.emit.walk import axis_names
from convgen.codegen.planning.plan import Launch, Work
from convgen.codegen.planning.view import View
from convgen.codegen.schedules.base import Arguments, cdiv, index_type, per_axis, power_of_two

TILE = 4096  # elements per program
SPREAD = Kernel.of("spread")


@dataclass(frozen=True)
class _Named:
    """An axis for a kernel that has no window."""

    name: str
    mode: str = "zeros"


@dataclass(frozen=True)
class Embedding:
    """How a weight lies in the wider one of a restated problem."""

    merge: int = 1  # groups on the diagonal of one
    group_out: int = 1  # output channels of each of them
    lead: int = 0  # taps of zeros before the weight's own on the last axis
    trail: int = 0  # and after them

    def wide_shape(self, weight: View) -> tuple[int, ...]:
        out, per_group, *taps = weight.shape
        return (out, self.merge * per_group, *taps[:-1], self.lead + taps[-1] + self.trail)

    def constants(self, weight: View) -> dict[str, int]:
        flat, row = weight.merged(2), weight.shape[-1]
        assert flat is not None
        names = ("OUT", "IN", "TAPS", "STRIDE_OUT", "STRIDE_IN", "STRIDE_TAP")
        own = dict(zip(names, flat.shape + flat.strides, strict=True))
        wide = {"ROW": row, "WIDE_ROW": self.lead + row + self.trail, "LEAD": self.lead}
        return own | wide | {"GROUP_OUT": self.group_out, "MERGE": self.merge}


def repack_kernel(dims: int) -> Kernel:
    return Kernel.of("repack", f"{dims}d", axes=bare_axes(("zeros",) * dims))


def repack(view: View, buffer: str, dtype: str | None = None) -> tuple[View, Launch]:
    """A dense copy of `view` in `buffer`, with axis 1 innermost."""
    packed = View.dense(buffer, view.shape, dtype or view.dtype, channels_last=True)
    source = view.merged(2) or view
    batch, channels, *sizes = source.shape
    rows = batch * math.prod(sizes)
    block_c = min(power_of_two(channels), 64)
    block_rows = min(TILE // block_c, 512) // (2 if view.itemsize > 2 else 1)
    if channels % 2 and sizes[-1] % 2:  # each element then has an address of its own at both ends, and they would spill
        block_rows //= 2
    arguments: Arguments = {
        "x_ptr": source,
        "y_ptr": packed,
        "batch": batch,
        "x_stride_n": source.strides[0],
        "x_stride_c": source.strides[1],
        **per_axis("x_stride_{}", source.strides[2:]),
        **per_axis("size_{}", sizes),
        "CHANNELS": channels,
        "BLOCK_ROWS": block_rows,
        "BLOCK_C": block_c,
        "INDEX": index_type(view, packed),
    }
    programs = cdiv(rows, block_rows) * cdiv(channels, block_c)
    return packed, Launch(repack_kernel(len(sizes)), programs, arguments, (packed,), Work(view.nbytes + packed.nbytes))


def spread(weight: View, result: View, embedding: Embedding) -> Launch:
    arguments: Arguments = {
        "weight_ptr": weight,
        "result_ptr": result,
        **embedding.constants(weight),
        "BLOCK": 1024,
        "INDEX": index_type(weight, result),
    }
    return Launch(SPREAD, cdiv(result.span, 1024), arguments, (result,), Work(weight.nbytes + result.nbytes))


def bare_axes(modes: tuple[str, ...]) -> tuple[_Named, ...]:
    return tuple(map(_Named, axis_names(len(modes)), modes))
