"""Passes on sparse tensors: x and y are (rows, channels), and a neighbour table says which rows meet at each tap."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

from convgen.codegen.planning.problem import ConvProblem, PoolProblem, Problem
from convgen.codegen.planning.view import View, dense_strides
from convgen.codegen.specs.geometry import Geometry
from convgen.codegen.specs.pooling import Pool
from convgen.codegen.specs.window import Window

TILE = 128  # rows of a table that share one list of taps
FEW_ROWS = 1024  # all counts up to this share a tuned choice
# Plans are made before any table exists, for surfaces such as those of a scanned room.
_PRESENT = 0.4  # the share of a window's taps that meet a site
_VISITED = 1.5  # pairs of rows that a sorted tile visits, for each that exists


def capacity(rows: int) -> int:
    """A round count, at most a quarter more, for what must not change with every row."""
    step = max(1 << max(rows.bit_length() - 3, 0), TILE)
    return max(-(-rows // step), 1) * step


def weight_strides(shape: tuple[int, ...], layout: str | None, transposed: bool) -> tuple[int, ...]:
    """Of a weight whose taps are on one axis. "taps_first" is (tap, in, out) in memory, for the op's own in and out."""
    if layout != "taps_first":
        return dense_strides(shape, layout == "channels_last")
    first, second, _ = shape
    return (second, 1, first * second) if transposed else (1, first, first * second)


@dataclass(frozen=True, kw_only=True)
class SparseProblem(Problem):
    sparse = True
    taps: int  # the table's, which may leave out some of the window's
    input_rows: int  # of the op's own input, whichever pass this is, or the count whose choice it shares
    is_rounded: bool = field(default=False, repr=False)  # x and y have their `capacity`, whatever the call's rows

    def replacing(self, **changes: Any) -> Self:
        for name in changes.keys() & {"x", "y", "choices"} if self.is_rounded else ():
            own = getattr(self, name)
            changes[name] = changes[name].reshaped(own.shape, own.strides)
        return super().replacing(**changes)

    @property
    def pairs(self) -> float:
        """An estimate of how many (row, tap) meet a site."""
        per_input = math.prod(-(-axis.size // axis.tap_period) for axis in self.window.axes)
        most = min(self.y.shape[0] * self.taps, self.x.shape[0] * per_input)
        return max(min(most, self.y.shape[0] * self.taps * _PRESENT), min(most, self.y.shape[0]), 1)

    @property
    def visited_taps(self) -> float:
        """Per tile of the result."""
        return max(min(self.pairs * _VISITED / max(self.result.shape[0], 1), self.taps), 1)


@dataclass(frozen=True, kw_only=True)
class SparseConvProblem(SparseProblem, ConvProblem):
    """The weight is (out, in / groups, taps)."""

    @property
    def flops(self) -> int:
        return round(2 * self.pairs * math.prod(self.weight.shape[:2]))


@dataclass(frozen=True, kw_only=True)
class SparsePoolProblem(SparseProblem, PoolProblem):
    """A max's choices are rows of x, or -1."""

    @property
    def extra(self) -> View | None:
        return View.dense("extra", self.y.shape, "int32") if self.with_extra else None

    @property
    def flops(self) -> int:
        return round(self.pairs * self.x.shape[1])


def flattened(sizes: Geometry, x_rows: int, y_rows: int, taps: int) -> Geometry:
    """With x and y as (rows, channels), and the weight's taps on one axis."""
    weight = (*sizes.weight[:2], taps) if sizes.weight else ()
    return Geometry(
        sizes.window, (), sizes.groups, (x_rows, sizes.x[1]), weight, (y_rows, sizes.y[1]), sizes.transposed
    )


def problem(
    sizes: Geometry, taps: int, pool: Pool | None, pass_name: str, dtype: str, tf32: bool, strides: tuple[int, ...]
) -> SparseProblem:
    """From flattened `sizes` and the weight's `strides`, with no epilogue."""
    x, y = View.dense("x", sizes.x, dtype), View.dense("y", sizes.y, dtype)
    shared: dict[str, Any] = {"pass_name": pass_name, "window": sizes.window, "pads": (), "x": x, "y": y}
    shared |= {"taps": taps, "input_rows": sizes.input_shape[0]}
    if pool:
        routes = pool.selects and pass_name == "grad_input"
        return SparsePoolProblem(
            **shared, pool=pool, choices=View.dense("choices", sizes.y, "int32") if routes else None
        )
    weight = View.of("weight", sizes.weight, strides, dtype)
    return SparseConvProblem(**shared, groups=sizes.groups, weight=weight, tf32=tf32 and dtype == "float32")


def expected_rows(window: Window, rows: int, transposed: bool) -> int:
    """An estimate of the sites that a window reaches from `rows` on a surface."""
    dims = len(window.axes)
    # A surface has one axis fewer than its space, and a window thickens it.
    thinning = math.prod(axis.stride for axis in window.axes) ** (max(dims - 1, 1) / dims)
    if transposed:
        return round(rows * min(window.taps, thinning * max(axis.size for axis in window.axes)))
    return max(round(rows / thinning * max(-(-axis.size // axis.stride) for axis in window.axes)), 1)
