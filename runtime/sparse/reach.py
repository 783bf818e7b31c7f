"""The sites that a window reaches from other sites."""

from collections.abc import Iterator

import torch
from torch import Tensor

from convgen.codegen.specs.window import Axis
from convgen.runtime.sparse.box import NO_KEY, Box
from convgen.runtime.sparse.sites import Sites

_AT_ONCE = 16  # candidates per site. Past that, duplicates are dropped before the next axis multiplies them


def reached(sites: Sites, axes: tuple[Axis, ...], transposed: bool, shape: tuple[int, ...] | None) -> Sites:
    """Every output whose window holds one of `sites`; or transposed, every cell in their windows.

    Each axis has its padding `before`. With a `shape`, only what lies within it. The result is sorted, and made once.
    """
    return sites.derived(("reached", axes, transposed, shape), lambda: _reached(sites, axes, transposed, shape))


def union(parts: list[Sites]) -> Sites:
    box = parts[0].box
    for part in parts[1:]:
        box = box.union(part.box)
    return Sites(box.cells(torch.cat([box.keys(part.cells) for part in parts]).unique()), box)


def _reached(sites: Sites, axes: tuple[Axis, ...], transposed: bool, shape: tuple[int, ...] | None) -> Sites:
    """A window is a product of its axes, so sites spread along a few axes at a time."""
    cells, box = sites.cells, sites.box
    for group in _groups(axes, transposed):
        low, high = list(box.low), list(box.high)
        for index in group:
            first, last = _ends(axes[index - 1], low[index], high[index], transposed)
            low[index], high[index] = (max(first, 0), min(last, shape[index - 1] - 1)) if shape else (first, last)
        box = Box(tuple(low), tuple(high))
        if not (cells.shape[1] and all(box.sizes)):
            return Sites(cells.new_empty(len(cells), 0), Box((0,) * len(cells), (0,) * len(cells)))
        keys = box.keys(cells, tuple(int(index not in group) for index in range(len(cells))))[:, None]
        valid = torch.ones_like(keys, dtype=torch.bool)
        for index in group:
            found, exists = _candidates(axes[index - 1], cells[index, :, None], low[index], high[index], transposed)
            keys = (keys[:, :, None] + (found * box.strides[index])[:, None, :]).flatten(1)
            valid = (valid[:, :, None] & exists[:, None, :]).flatten(1)
        # One NO_KEY is always there, so that dropping it takes no look at the values.
        cells = box.cells(
            torch.cat([keys.masked_fill_(~valid, NO_KEY).flatten(), keys.new_full((1,), NO_KEY)]).unique()[:-1]
        )
    return Sites(cells, box)


def _groups(axes: tuple[Axis, ...], transposed: bool) -> Iterator[list[int]]:
    """Of the cells' axes, where the batch is axis 0."""
    group, count = list[int](), 1
    for index, axis in enumerate(axes, start=1):
        each = axis.size if transposed or axis.dilation > 1 else -(-axis.size // axis.stride)
        if count > 1 and each > 1 and count * each > _AT_ONCE:
            yield group
            group, count = [], 1
        group, count = [*group, index], count * each
    yield group


def _ends(axis: Axis, low: int, high: int, transposed: bool) -> tuple[int, int]:
    before = axis.before or 0
    if transposed:
        return low * axis.stride - before, high * axis.stride - before + axis.extent - 1
    return -(-(low + before - axis.extent + 1) // axis.stride), (high + before) // axis.stride


def _candidates(axis: Axis, cells: Tensor, low: int, high: int, transposed: bool) -> tuple[Tensor, Tensor]:
    """On one axis, for cells of (rows, 1): what each may reach, and whether it does."""
    before, taps = axis.before or 0, torch.arange(axis.size, device=cells.device)
    if transposed:
        found = cells * axis.stride + (taps * axis.dilation - before)
        return found, (found >= low) & (found <= high)
    if axis.dilation > 1:
        starts = cells + (before - taps * axis.dilation)
        found = starts // axis.stride
        return found, (found * axis.stride == starts) & (found >= low) & (found <= high)
    count = min(-(-axis.size // axis.stride), high - low + 1)
    found = ((cells + before) // axis.stride).clamp(max=high) - taps[:count]
    return found, (found >= low) & (found * axis.stride > cells + (before - axis.size))
