"""The plans that find sites and build tables. They do not race, and each serves every count of sites.

So their views have no true lengths. A table's `found` is given as (sites, taps), and lies tap after tap.
"""

import math
from collections.abc import Iterable
from functools import cache

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.emit.walk import axis_names
from convgen.codegen.planning.plan import SCRATCH, Given, Launch, Plan, RowsOf, Work
from convgen.codegen.planning.sparse import TILE
from convgen.codegen.planning.view import View
from convgen.codegen.schedules.base import Arguments, cdiv, per_axis, power_of_two
from convgen.codegen.schedules.helpers.copies import bare_axes
from convgen.codegen.specs.window import Axis

RANK_BITS = 31
SURVEYED = 4096  # sites for each two numbers that the host reads
_BLOCK = 1024
_ORDERS: Arguments = {f"has_{name}_order": Given(f"has_{name}_order") for name in "xy"}


def for_window(axes: tuple[Axis, ...], transposed: bool) -> list[Plan]:
    """Those that a layer may launch on new sites from int64 coordinates, for compiling them ahead."""
    sites = [make(1 + len(axes), "int64") for make in (keys, survey)]
    forms = [make(math.prod(axis.size for axis in axes)) for make in (reverse, ranks, tiles, pairs)]
    return [*sites, reach(axes, transposed), search(axes), *forms]


def keys(axes: int, dtype: str) -> Plan:
    """`axes` counts the batch's too."""
    arguments = {**_pointers(dtype, "coords low high"), "rows": RowsOf("coords"), "AXES": axes, "BLOCK": _BLOCK}
    return _plan(Kernel.of("sparse_keys"), RowsOf("coords", _BLOCK), arguments, _pointers("int64", "keys"))


def survey(axes: int, dtype: str) -> Plan:
    arguments = {**_pointers(dtype, "low high"), **_pointers("int64", "keys order"), "rows": RowsOf("keys")}
    arguments |= {"AXES": axes, "BLOCK": SURVEYED}
    return _plan(Kernel.of("sparse_survey"), RowsOf("keys", SURVEYED), arguments, _pointers("int64", "facts"), 8)


def reach(axes: tuple[Axis, ...], transposed: bool) -> Plan:
    dims = len(axes)
    kernel = Kernel.of("sparse_reach", f"{dims}d", "transposed" * transposed, axes=_bare(dims), transposed=transposed)
    arguments = {**_pointers("int64", "x_keys"), **_window(axes), **_boxes(dims), "BLOCK": _BLOCK // 2}
    arguments |= _given(["candidates", *(f"count_{a}" for a in axis_names(dims))])
    arguments |= {"rows": RowsOf("x_keys"), "entries": RowsOf("reached")}
    return _plan(kernel, RowsOf("reached", _BLOCK // 2), arguments, _pointers("int64", "reached"))


def search(axes: tuple[Axis, ...]) -> Plan:
    dims, width = len(axes), axes[-1].size if axes[-1].dilation == 1 else 1
    along = [*(axis.size for axis in axes[:-1]), axes[-1].size // width]
    lines = math.prod(along)
    # A search is a chain of loads, so a program takes few sites, and many programs hide each other's waits.
    block_lines = min((4, 2, 1), key=lambda block: (cdiv(lines, block) * block / lines > 1.35, -block))
    block = _BLOCK // 2 // block_lines
    arguments = {**_pointers("int64", "x_keys y_keys"), **_pointers("int32", "slots"), **_window(axes), **_boxes(dims)}
    arguments |= per_axis("lines_{}", along) | per_axis("later_{}", (math.prod(along[a + 1 :]) for a in range(dims)))
    # The kernel adds up its lines' bits. Lines that share one only make the order a little worse.
    per_bit = (
        1 if lines * width <= RANK_BITS else width * cdiv(lines, RANK_BITS) if lines > 1 else cdiv(width, RANK_BITS)
    )
    arguments |= {"lines": lines, "width": width, "per_bit": per_bit}
    arguments |= {"rows": RowsOf("y_keys"), "x_rows": RowsOf("x_keys"), "BLOCK": block, "BLOCK_LINES": block_lines}
    kernel = Kernel.of("sparse_search", f"{dims}d", axes=_bare(dims))
    return _plan(kernel, RowsOf("y_keys", block), arguments, _pointers("int32", "found ranks"), 8)


def reverse(taps: int) -> Plan:
    arguments = _of_table(taps, BLOCK=_BLOCK) | _given(["x_rows", "lie_apart"])
    return _plan(Kernel.of("sparse_reverse"), RowsOf("found", _BLOCK, taps), arguments, _pointers("int32", "reversed"))


def ranks(taps: int) -> Plan:
    arguments = _of_table(taps, BLOCK=_BLOCK // 2, per_bit=cdiv(taps, RANK_BITS))
    return _plan(Kernel.of("sparse_ranks"), RowsOf("found", _BLOCK // 2), arguments, _pointers("int32", "ranks"))


def tiles(taps: int) -> Plan:
    arguments = _of_table(taps, TILE=TILE, BLOCK_TAPS=min(max(power_of_two(taps), 8), 16))
    arguments |= _pointers("int64", "by_taps x_order y_order") | _ORDERS | _given(["has_by_taps"])
    written = _pointers("int32", "targets neighbours taps mirrored counts")
    return _plan(Kernel.of("sparse_tiles"), RowsOf("found", TILE), arguments, written)


def pairs(taps: int) -> Plan:
    grid, shares = RowsOf("found", 2 * _BLOCK, taps), View.dense(SCRATCH + "shares", (1,), "int32")
    arguments = _of_table(taps, BLOCK=2 * _BLOCK, BLOCK_SHARES=256) | {"shares_ptr": shares}
    counting = Kernel.of("sparse_pairs", "count", counts=True)
    first = Launch(counting, 1, arguments, (shares,), Work(0), 8, grid=grid, spans={shares.buffer: grid})
    arguments = arguments | _pointers("int64", "x_order y_order") | _ORDERS
    listing = _plan(Kernel.of("sparse_pairs", counts=False), grid, arguments, _pointers("int32", "pairs counts"), 8)
    return Plan(listing.schedule, (first, *listing.launches))


def _plan(kernel: Kernel, grid: RowsOf, arguments: Arguments, written: Arguments, warps: int = 4) -> Plan:
    writes = tuple(view for view in written.values() if isinstance(view, View))
    return Plan(kernel.template, (Launch(kernel, 1, arguments | written, writes, Work(0), warps, grid=grid),))


def _pointers(dtype: str, buffers: str) -> Arguments:
    return {f"{name}_ptr": View.dense(name, (1,), dtype) for name in buffers.split()}


def _given(names: Iterable[str]) -> Arguments:
    return {name: Given(name) for name in names}


def _of_table(taps: int, **numbers: int) -> Arguments:
    return {**_pointers("int32", "found"), "rows": RowsOf("found"), "taps": taps, **numbers}


def _bare(dims: int) -> tuple[object, ...]:
    return bare_axes(("zeros",) * dims)


def _window(axes: tuple[Axis, ...]) -> Arguments:
    numbers = {"size": "size", "stride": "stride", "dilation": "dilation", "pad": "before"}
    parts = (per_axis(name + "_{}", (getattr(axis, field) or 0 for axis in axes)) for name, field in numbers.items())
    return {name: number for part in parts for name, number in part.items()}


@cache
def box_names(box: str, dims: int) -> list[str]:
    """Of the numbers that describe a box to a kernel: where it starts on each axis, and then its sizes."""
    return [f"{box}_{what}_{a}" for what in ("low", "size") for a in ("n", *axis_names(dims))]


def _boxes(dims: int) -> Arguments:
    return _given([*box_names("x", dims), *box_names("y", dims)])
