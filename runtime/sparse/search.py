"""Finds each site's neighbours by binary search in sorted keys."""

import math
from itertools import product

import torch
from torch import Tensor

from convgen.codegen.specs.window import Axis
from convgen.runtime.sparse.box import Box
from convgen.runtime.sparse.sites import Sites

# Entries that are looked for at a time. That bounds the temporaries, and on a CPU keeps them in its cache.
_AT_ONCE = {True: 2**18, False: 2**25}


def at_once(like: Tensor, entries: int) -> int:
    """How many things of that many entries to take at a time."""
    return max(_AT_ONCE[like.is_cpu] // max(entries, 1), 1)


def neighbours(x: Sites, y: Sites, axes: tuple[Axis, ...]) -> Tensor:
    """As int32 of (taps, y's sites): which of x's sites each tap meets, or -1. Both count in sorted order."""
    taps, count, device = math.prod(axis.size for axis in axes), len(y), x.cells.device
    if not (len(x) and count):
        return torch.full((taps, count), -1, dtype=torch.int32, device=device)
    scale, shift = (1, *(axis.stride for axis in axes)), (0, *(-(axis.before or 0) for axis in axes))
    # In a box that holds every window whole, a tap is a fixed step from key to key, and needs no test of bounds.
    ends = zip(y.box.low, y.box.high, scale, shift, (1, *(axis.extent for axis in axes)), strict=True)
    windows = [(low * step + by, high * step + by + extent - 1) for low, high, step, by, extent in ends]
    box = x.box.union(Box(*map(tuple, zip(*windows, strict=True))))
    keys = box.keys(x.cells)
    # Without a dilation, a row of taps wants keys that follow each other, so one search serves all of it.
    width = axes[-1].size if axes[-1].dilation == 1 else 1
    steps = keys.new_zeros(())
    for axis, stride in zip(axes, box.strides[1:], strict=True):
        steps = steps[..., None] + torch.arange(axis.size, device=device) * (axis.dilation * stride * (axis.size > 1))
    # Among the same sites under a centred window, the second half of the taps mirrors the first.
    mirrors = x is y and all(axis.stride == 1 and 2 * (axis.before or 0) == axis.extent - 1 for axis in axes)
    rows = taps // width
    searched = (rows + 1) // 2 if mirrors else rows
    table = torch.empty(taps, count, dtype=torch.int32, device=device)
    corners, row_steps = box.keys(y.cells, scale, shift), steps.flatten()[::width]
    if math.prod(box.sizes) < 2**31 - width:  # narrow keys are faster to search
        keys, corners, row_steps = keys.int(), corners.int(), row_steps.int()
    by_rows = table.view(rows, width, count)
    has_middle = mirrors and rows % 2 == 1 and width == 3
    if has_middle:  # that row of taps can only meet the sites just before and after, so it needs no search
        sites, apart, middle = (
            torch.arange(count, dtype=torch.int32, device=device),
            keys.diff() != 1,
            by_rows[rows // 2],
        )
        middle.fill_(-1)[1] = sites
        middle[0, 1:], middle[2, :-1] = sites[:-1].masked_fill(apart, -1), sites[1:].masked_fill(apart, -1)
    _search(keys, corners, row_steps[: searched - has_middle], by_rows[: searched - has_middle])
    if mirrored := taps - searched * width:
        _reverse_into(table[-mirrored:], table[:mirrored], flipped=True)
    return table


def reverse(table: Tensor, count: int) -> Tensor:
    """The table from the other side, which has `count` sites. A tap never leads two sites to the same one."""
    return _reverse_into(table.new_empty(len(table), count), table, flipped=False)


def _reverse_into(result: Tensor, table: Tensor, flipped: bool) -> Tensor:
    taps, chunk = len(table), at_once(table, max(table.shape[1], result.shape[1]))
    sites = torch.arange(table.shape[1], dtype=table.dtype, device=table.device)
    for first in range(0, taps, chunk):
        places = table[first : first + chunk].long().add_(1)  # the first column takes what is absent
        part = table.new_full((len(places), result.shape[1] + 1), -1).scatter_(1, places, sites.expand_as(places))[
            :, 1:
        ]
        start = taps - first - len(part) if flipped else first
        result[start : start + len(part)] = part.flip(0) if flipped else part
    return result


def _search(keys: Tensor, corners: Tensor, row_steps: Tensor, table: Tensor) -> None:
    """Into `table` of (rows of taps, width, sites). A row's keys lie within `width` of its first tap's place."""
    width = table.shape[1]
    extended = torch.cat([keys, keys.new_full((width,), torch.iinfo(keys.dtype).max)])
    later = torch.arange(width, dtype=torch.int32, device=keys.device)[:, None]
    columns, rows = at_once(keys, width), at_once(keys, width * len(corners))
    for first, start in product(range(0, len(row_steps), rows), range(0, len(corners), columns)):
        wanted = corners[start : start + columns] + row_steps[first : first + rows, None]
        places = torch.searchsorted(keys, wanted, out_int32=True)[:, None] + later
        tap = extended.index_select(0, places.flatten()).view_as(places).sub_(wanted[:, None]).clamp_(max=width)
        # A key past the row lands in a spare tap.
        part = places.new_full((len(wanted), width + 1, wanted.shape[1]), -1).scatter_(1, tap.long(), places)
        table[first : first + rows, :, start : start + columns] = part[:, :width]
