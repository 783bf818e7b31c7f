"""Pools that PyTorch has no operator for: one axis after another, mostly through a table of each window's cells."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from convgen.codegen.specs.geometry import Geometry
from convgen.codegen.specs.pooling import Pool
from convgen.codegen.specs.window import covered_size
from convgen.runtime.base.tensors import is_known, widened
from convgen.runtime.torch_backend import inductor, norms
from convgen.runtime.torch_backend.choices import window_starts

_TABLE_TAPS = 32  # on one axis. Past that, a table of every window's cells would dwarf the tensor
_NO_CELL = 2**52  # above any index, and exact as a float. A size in its place would tie a graph to that size


def summed(geometry: Geometry, pool: Pool, x: Tensor) -> Tensor:
    total = widened(x)
    for dim in range(len(geometry.window.axes)):
        if _slides(geometry, pool, dim):
            total, count = _sliding_sums(geometry, dim, total.movedim(dim + 2, -1)), _counts(geometry, pool, dim, x)
        else:
            cells, count = _table(geometry, pool, dim, x)
            total = _windows(total, dim + 2, cells, 0).sum(-1)
        total = (total / count if isinstance(pool.divisor, str) else total).movedim(-1, dim + 2)
    return (total if isinstance(pool.divisor, str) else total / pool.divisor).to(x.dtype)


def spread(geometry: Geometry, pool: Pool, y: Tensor) -> Tensor:
    grad = widened(y) if isinstance(pool.divisor, str) else widened(y) / pool.divisor
    for dim, size in enumerate(geometry.x[2:]):
        slides = _slides(geometry, pool, dim)
        cells, count = (None, _counts(geometry, pool, dim, y)) if slides else _table(geometry, pool, dim, y)
        shares = grad.movedim(dim + 2, -1) / (count if isinstance(pool.divisor, str) else 1)
        if cells is None:
            grad = _sliding_shares(geometry, dim, shares)
        else:
            shares = shares[..., None].expand(*shares.shape, cells.shape[1]).flatten(-2)
            grad = shares.new_zeros(*shares.shape[:-1], size + 1).index_add(-1, cells.flatten(), shares)[..., :size]
        grad = grad.movedim(-1, dim + 2)
    return grad.to(y.dtype)


def norm(geometry: Geometry, pool: Pool, x: Tensor, power: float) -> Tensor:
    """An Lp pool. Along the first axis it sums scaled powers, and each later one brings its sums to a common scale."""
    tables = [_table(geometry, pool, dim, x) for dim in range(len(geometry.window.axes))]
    total, peaks = None, norms.precise(x)
    for dim, (cells, _) in enumerate(tables[1:], start=3):  # a NaN that no window holds must not be raised
        is_held = cells.new_zeros(x.shape[dim] + 1, dtype=torch.bool).index_fill(0, cells.flatten(), 1)[:-1]
        peaks = peaks.where(is_held.reshape(-1, *[1] * (x.ndim - 1 - dim)), 1)
    for dim, (cells, count) in enumerate(tables, start=2):
        taps, cells = cells.shape[1], _looped(geometry, dim, cells)
        windows = _windows(peaks, dim, cells, norms.absent(power))
        peaks = norms.peaks(windows, -1, power)
        if total is None:
            terms = norms.raised(windows / norms.scale(peaks), power)
        else:  # only a run of zeros has a factor above 1, and its derivatives need that to be finite
            factors = (norms.scale(windows) / norms.scale(peaks)) ** power
            terms = factors.clamp(max=torch.finfo(factors.dtype).max ** 0.5) * _windows(total, dim, cells, 0)
        total = terms.sum(-1) * taps / count if isinstance(pool.divisor, str) else terms.sum(-1)
        total, peaks = total.movedim(-1, dim), peaks.squeeze(-1).movedim(-1, dim)
    assert total is not None
    return norms.unscaled(total, peaks, power)


def largest(geometry: Geometry, pool: Pool, x: Tensor) -> Tensor:
    for dim in range(len(geometry.window.axes)):
        x = _windows(x, dim + 2, _table(geometry, pool, dim, x)[0], -math.inf).amax(-1).movedim(-1, dim + 2)
    return x


def argmax(geometry: Geometry, pool: Pool, best: Tensor) -> Tensor:
    """From the last axis to the first, which keeps the first of equals and the last NaN in flat order.

    It compares indices itself, since Inductor's `argmax` does not keep PyTorch's order.
    """
    count = math.prod(best.shape[2:])
    index = torch.arange(count, device=best.device).reshape(best.shape[2:]).expand(best.shape)
    for dim in reversed(range(len(geometry.window.axes))):
        cells = _looped(geometry, dim + 2, _table(geometry, pool, dim, best)[0])
        values, places = _windows(best, dim + 2, cells, -math.inf), _windows(index, dim + 2, cells, _NO_CELL)
        best = values.amax(-1)
        first = places.masked_fill(values != best[..., None], _NO_CELL).amin(-1)
        last_nan = places.masked_fill(~values.isnan(), 0).amax(-1)
        best, index = best.movedim(-1, dim + 2), last_nan.where(best.isnan(), first).movedim(-1, dim + 2)
    return index.masked_fill(index == _NO_CELL, -1)


def _table(geometry: Geometry, pool: Pool, dim: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Per output and tap on one axis, the cell, or the axis's size for none; and per output, what counts."""
    size, outputs, axis = geometry.x[dim + 2], geometry.y[dim + 2], geometry.window.axes[dim]
    after = geometry.pads[dim][1]
    if pool.adaptive:
        output = torch.arange(outputs, device=like.device)[:, None]
        cells = output * size // outputs + torch.arange((size - 1) // outputs + 2, device=like.device)
        real = cells * outputs < (output + 1) * size
    else:
        cells = (
            window_starts(geometry, dim, like).reshape(-1, 1)
            + torch.arange(axis.size, device=like.device) * axis.dilation
        )
        real = (cells >= 0) & (cells < size + min(after, 0))
    counted = cells < size + after if pool.divisor == "padded" else real
    return cells.masked_fill(~real, size), counted.sum(1).clamp(min=1)


def _looped(geometry: Geometry, dim: int, cells: Tensor) -> Tensor:
    """For Inductor, with enough taps that meet no cell for it to keep a loop. It then compiles several times faster."""
    if len(geometry.pads) == 1 or not inductor.may_get(cells) or not is_known(cells.shape[1:]):
        return cells
    spare = max(inductor.LOOPED_TERMS - cells.shape[1], 0)
    return torch.cat([cells, cells.new_full((cells.shape[0], spare), geometry.x[dim])], 1)


def _windows(x: Tensor, dim: int, cells: Tensor, missing: float) -> Tensor:
    """With `dim` moved to the end, and split there into outputs and taps."""
    extended = F.pad(x.movedim(dim, -1), (0, 1), value=missing)
    return torch.unflatten(extended.index_select(-1, cells.flatten()), -1, cells.shape)


def _slides(geometry: Geometry, pool: Pool, dim: int) -> bool:
    """Whether a padded copy of the axis is smaller than its table. PyTorch's own average can then slide over it."""
    axis, outputs = geometry.window.axes[dim], geometry.y[dim + 2]
    known = is_known(geometry.x + geometry.pads[dim]) and geometry.x[0] > 0
    return known and not pool.adaptive and axis.size > _TABLE_TAPS and covered_size(outputs, axis) < outputs * axis.size


def _counts(geometry: Geometry, pool: Pool, dim: int, like: Tensor) -> Tensor:
    """As `_table`'s."""
    axis, size, after = geometry.window.axes[dim], geometry.x[dim + 2], geometry.pads[dim][1]
    starts = window_starts(geometry, dim, like).flatten()

    def taps_below(cell: int) -> Tensor:
        return (-((starts - cell) // axis.dilation)).clamp(0, axis.size)

    counted = taps_below(size + after) if pool.divisor == "padded" else taps_below(size + min(after, 0)) - taps_below(0)
    return counted.clamp(min=1)


def _grid(geometry: Geometry, dim: int) -> tuple[int, int, int]:
    """The padded axis as rows of `dilation` cells, so that a window is a column's run: the rows, the stride from row to
    row, and the stride that is left for the flattened sums."""
    axis = geometry.window.axes[dim]
    rows = -(-covered_size(geometry.y[dim + 2], axis) // axis.dilation)
    return (rows, axis.stride, 1) if axis.dilation == 1 else (rows, 1, axis.stride)


def _sliding_sums(geometry: Geometry, dim: int, x: Tensor) -> Tensor:
    """Along the last axis of `x`."""
    axis, (before, after), (rows, down, across) = geometry.window.axes[dim], geometry.pads[dim], _grid(geometry, dim)
    real = x[..., : max(x.shape[-1] + min(after, 0), 0)]
    grid = _as_planes(_shifted(real, before, rows * axis.dilation), rows, axis.dilation)
    sums = _as_lines(F.avg_pool2d(grid, (axis.size, 1), (down, 1), divisor_override=1), x)
    return sums[..., ::across][..., : geometry.y[dim + 2]]


def _sliding_shares(geometry: Geometry, dim: int, y: Tensor) -> Tensor:
    """The adjoint of `_sliding_sums`."""
    axis, (before, after), (rows, down, across) = geometry.window.axes[dim], geometry.pads[dim], _grid(geometry, dim)
    size, windows = geometry.x[dim + 2], (rows - axis.size) // down + 1
    spaced = _shifted(F.pad(y[..., None], (0, across - 1)).flatten(-2), 0, windows * axis.dilation)
    sums = _as_planes(spaced, windows, axis.dilation)
    like, window = sums.new_empty(len(sums), 1, rows, axis.dilation), ((axis.size, 1), (down, 1), (0, 0))
    grid = torch.ops.aten.avg_pool2d_backward(sums, like, *window, False, True, 1)
    return _shifted(_shifted(_as_lines(grid, y), -before, max(size + min(after, 0), 0)), 0, size)


def _as_planes(lines: Tensor, rows: int, columns: int) -> Tensor:
    """In float64 where there is any: PyTorch's average adds one cell after another, which a long float32 sum shows."""
    planes = lines.reshape(math.prod(lines.shape[:-1]), 1, rows, columns)
    return planes if lines.is_mps else planes.double()


def _as_lines(planes: Tensor, like: Tensor) -> Tensor:
    return planes.reshape(*like.shape[:-1], math.prod(planes.shape[1:])).to(like.dtype)


def _shifted(x: Tensor, by: int, size: int) -> Tensor:
    """`size` cells of the last axis, where x's first lands at `by` and zeros fill the rest."""
    lead = min(max(by, 0), size)
    kept = x[..., max(-by, 0) :][..., : size - lead]
    return F.pad(kept, (lead, size - lead - kept.shape[-1]))
