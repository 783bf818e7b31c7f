"""The sites that a window reaches from other sites."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from convgen.codegen.schedules.base import per_axis
from convgen.codegen.schedules.sparse import building
from convgen.codegen.specs.window import Axis
from convgen.runtime.sparse import launching
from convgen.runtime.sparse.box import NO_KEY, Box
from convgen.runtime.sparse.sites import Sites

# Candidates per site, and in all. Past those, duplicates are dropped before the next axis multiplies them.
_AT_ONCE, _AT_ONCE_BY_KERNEL = 16, 2**24


def reached(sites: Sites, axes: tuple[Axis, ...], transposed: bool, shape: tuple[int, ...] | None) -> Sites:
    """Every output whose window holds one of `sites`; or transposed, every cell in their windows.

    Each axis has its padding `before`. With a `shape`, only what lies within it. The result is sorted, and made once.
    """
    return sites.derived(("reached", axes, transposed, shape), lambda: _reached(sites, axes, transposed, shape))


def union(parts: list[Sites]) -> Sites:
    box = parts[0].box
    for part in parts[1:]:
        box = box.union(part.box)
    return Sites(torch.cat([box.keys(part.cells) for part in parts]).unique(), box)


def _reached(sites: Sites, axes: tuple[Axis, ...], transposed: bool, shape: tuple[int, ...] | None) -> Sites:
    """A window is a product of its axes, so sites spread along a few axes at a time."""
    by_kernel = bool(len(sites)) and launching.kernels_serve(sites.keys)
    for group in _groups(axes, transposed, max(by_kernel and _AT_ONCE_BY_KERNEL // len(sites), _AT_ONCE)):
        low, high = list(sites.box.low), list(sites.box.high)
        for index in group:
            first, last = _ends(axes[index - 1], low[index], high[index], transposed)
            low[index], high[index] = (max(first, 0), min(last, shape[index - 1] - 1)) if shape else (first, last)
        box = Box(tuple(low), tuple(high))
        if not (len(sites) and all(box.sizes)):
            return Sites(sites.cells.new_empty(len(low), 0), Box((0,) * len(low), (0,) * len(low)))
        own = tuple(axis if index in group else Axis() for index, axis in enumerate(axes, start=1))
        sites = Sites(_spread(sites, own, group, transposed, box, by_kernel), box)
    return sites


def _spread(
    sites: Sites, axes: tuple[Axis, ...], group: list[int], transposed: bool, box: Box, by_kernel: bool
) -> Tensor:
    """The sorted keys. One NO_KEY is always among the candidates, so that dropping it takes no look at the values."""

    def on_torch() -> tuple[Tensor]:
        return (_keys(sites, axes, group, transposed, box).unique()[:-1],)

    keys = _keys_by_kernel(sites, axes, transposed, box) if by_kernel else None
    if keys is None:
        return on_torch()[0]
    ours: tuple[Tensor] = (keys.unique()[:-1],)
    return launching.vouched((axes, transposed), sites.device, ours, on_torch)[0]


def _keys(sites: Sites, axes: tuple[Axis, ...], group: list[int], transposed: bool, box: Box) -> Tensor:
    """In `box`, of all that each site reaches along that group of axes."""
    cells = sites.cells
    keys = box.keys(cells, tuple(int(index not in group) for index in range(len(cells))))[:, None]
    valid = torch.ones_like(keys, dtype=torch.bool)
    for index in group:
        ends = box.low[index], box.high[index]
        found, exists = _candidates(axes[index - 1], cells[index, :, None], *ends, transposed)
        keys = (keys[:, :, None] + (found * box.strides[index])[:, None, :]).flatten(1)
        valid = (valid[:, :, None] & exists[:, None, :]).flatten(1)
    return torch.cat([keys.masked_fill_(~valid, NO_KEY).flatten(), keys.new_full((1,), NO_KEY)])


def _keys_by_kernel(sites: Sites, axes: tuple[Axis, ...], transposed: bool, box: Box) -> Tensor | None:
    """The same in one launch, unless a number is too large for it."""
    box.check()
    counts = [_count(axis, transposed, size) for axis, size in zip(axes, box.sizes[1:], strict=True)]
    numbers = {**sites.box.described("x"), **box.described("y"), "candidates": math.prod(counts)}
    entries = len(sites) * math.prod(counts) + 1
    if not launching.fit_32_bits(*numbers.values(), 2 * entries, *(axis.before or 0 for axis in axes)):
        return None
    keys, along = sites.keys.new_empty(entries), per_axis("count_{}", counts)
    launching.launch(building.reach, (axes, transposed), x_keys=sites.keys, reached=keys, **numbers, **along)
    return keys


def _count(axis: Axis, transposed: bool, outputs: int = 2**31) -> int:
    """How many cells on this axis a site may reach."""
    return axis.size if transposed or axis.dilation > 1 else min(-(-axis.size // axis.stride), outputs)


def _groups(axes: tuple[Axis, ...], transposed: bool, most: int) -> Iterator[list[int]]:
    """Of the cells' axes, where the batch is axis 0."""
    group, count = list[int](), 1
    for index, axis in enumerate(axes, start=1):
        each = _count(axis, transposed)
        if count > 1 and each > 1 and count * each > most:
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
    count = _count(axis, False, high - low + 1)
    found = ((cells + before) // axis.stride).clamp(max=high) - taps[:count]
    return found, (found >= low) & (found * axis.stride > cells + (before - axis.size))
