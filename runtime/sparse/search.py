"""Finds each site's neighbours by binary search in sorted keys."""

import math
from functools import lru_cache
from itertools import product

import torch
from torch import Tensor

from convgen.codegen.schedules.sparse import building
from convgen.codegen.specs.window import Axis
from convgen.runtime.sparse import launching
from convgen.runtime.sparse.box import Box
from convgen.runtime.sparse.sites import Sites

Taps = tuple[int, ...] | range | None

# Entries that are looked for at a time. That bounds the temporaries, and on a CPU keeps them in its cache.
_AT_ONCE = {True: 2**18, False: 2**25}


def at_once(like: Tensor, entries: int) -> int:
    """How many things of that many entries to take at a time."""
    return max(_AT_ONCE[like.is_cpu] // max(entries, 1), 1)


def neighbours(x: Sites, y: Sites, axes: tuple[Axis, ...], taps: Taps = None) -> tuple[Tensor, Tensor | None]:
    """As int32 of (taps, y's sites): which of x's sites each tap meets, or -1. Both count in sorted order.

    `taps` picks and orders the window's, which otherwise run last axis fastest. A kernel also gives the sites' ranks.
    """
    window = math.prod(axis.size for axis in axes)
    shape = (window if taps is None else len(taps), len(y))
    if not (len(x) and len(y)):
        return torch.full(shape, -1, dtype=torch.int32, device=x.device), None
    box, numbers = _holding_every_window(x, y, axes), {**x.box.described("x"), **y.box.described("y")}
    box.check()  # on every backend, though a kernel could do without

    def on_torch() -> tuple[Tensor, Tensor | None]:
        every = _on_torch(x, y, axes, box)
        return every if taps is None else every.index_select(0, _on_device(taps, x.device)), None

    pads = (axis.before or 0 for axis in axes)
    if not (launching.kernels_serve(x.keys) and launching.fit_32_bits(*numbers.values(), *pads)):
        return on_torch()
    found, ranks = (torch.empty(one, dtype=torch.int32, device=x.device) for one in (shape, shape[1:]))
    keys = {"x_keys": x.keys, "y_keys": y.keys, "slots": _slots(taps, window, x.device)}
    launching.launch(building.search, (axes,), **keys, found=found, ranks=ranks, **numbers)
    ours: tuple[Tensor, Tensor | None] = found, ranks
    return launching.vouched(axes, x.device, ours, on_torch)


def is_centred(axes: tuple[Axis, ...]) -> bool:
    """Among the same sites, each tap then joins the pairs of the opposite one, the other way round."""
    return all(axis.stride == 1 and 2 * (axis.before or 0) == axis.extent - 1 for axis in axes)


@lru_cache(maxsize=256)
def _on_device(numbers: tuple[int, ...] | range, device: torch.device) -> Tensor:
    """Copying them there waits for the device, so it is done once."""
    return torch.tensor(numbers, dtype=torch.int32, device=device)


@lru_cache(maxsize=256)
def _slots(taps: Taps, window: int, device: torch.device) -> Tensor:
    """The table's tap for each of the window's, or -1."""
    places = {tap: place for place, tap in enumerate(range(window) if taps is None else taps)}
    return _on_device(tuple(places.get(tap, -1) for tap in range(window)), device)


def _corners(axes: tuple[Axis, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The scale and the shift that take a site of y to its window's first cell."""
    return (1, *(axis.stride for axis in axes)), (0, *(-(axis.before or 0) for axis in axes))


def _holding_every_window(x: Sites, y: Sites, axes: tuple[Axis, ...]) -> Box:
    """There a tap is a fixed step from key to key, and needs no test of bounds."""
    ends = zip(y.box.low, y.box.high, *_corners(axes), (1, *(axis.extent for axis in axes)), strict=True)
    windows = [(low * step + by, high * step + by + extent - 1) for low, high, step, by, extent in ends]
    return x.box.union(Box(*map(tuple, zip(*windows, strict=True))))


def _on_torch(x: Sites, y: Sites, axes: tuple[Axis, ...], box: Box) -> Tensor:
    taps, count, device = math.prod(axis.size for axis in axes), len(y), x.device
    keys = box.rekeyed(x.keys, x.box, (1,) * len(box.low), (0,) * len(box.low))
    # Without a dilation, a row of taps wants keys that follow each other, so one search serves all of it.
    width = axes[-1].size if axes[-1].dilation == 1 else 1
    steps = keys.new_zeros(())
    for axis, stride in zip(axes, box.strides[1:], strict=True):
        steps = steps[..., None] + torch.arange(axis.size, device=device) * (axis.dilation * stride * (axis.size > 1))
    mirrors = x is y and is_centred(axes)
    rows = taps // width
    searched = (rows + 1) // 2 if mirrors else rows
    table = torch.empty(taps, count, dtype=torch.int32, device=device)
    (scale, shift), row_steps = _corners(axes), steps.flatten()[::width]
    if mirrors:  # a window's first cell is then a fixed step from its site
        corners = keys + sum(by * stride for by, stride in zip(shift, box.strides, strict=True))
    else:
        corners = box.rekeyed(y.keys, y.box, scale, shift)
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
