"""Keeps a TMA box that is a product's left operand from being overwritten while an H100's tensor cores read it.

Triton leaves a left operand in shared memory only if it comes from a load through nothing but transposes. A reshape
sends it through registers, unless it only drops leading axes of size 1. In a pipelined loop, the next step then
refills those registers before the wait for the last product. So such a loop takes a box that is one line of cells, or
has a single stage, which waits for each product.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from convgen.codegen.planning.plan import Launch
from convgen.codegen.planning.target import TENSOR_UNITS, Target
from convgen.codegen.schedules.base import cdiv
from convgen.codegen.schedules.gemm.tiles import Tile, box_counts

Shape = tuple[int, ...]

ON_THE_RIGHT = 64  # from this many columns on, the tma template computes the transpose, with the weight on the left
_OVERHANG = 1.35  # the most that a line may multiply the work by
_LEAST_DEPTH, _MOST_STAGES = 16, 8
_COPY_SLOTS = 800  # clocks from asking for a box to having it; assumed, not measured
_REGISTERS, _BESIDES_SUMS = 65_536, 64  # of a multiprocessor; of a thread


def through_registers(target: Target, shape: Shape, summed: bool = False) -> bool:
    """For a box of positions. A weight gradient's (`summed`) may lie along the batch, whose axis then goes last."""
    cells = math.prod(shape)
    # Later GPUs never give a running product registers, and earlier ones run none in the background.
    return target.name == "sm_90" and shape[-1] != cells and not (summed and shape[0] == cells)


def row_tilings(tile: Tile, sizes: Shape, shape: Shape) -> Iterator[tuple[Tile, Shape]]:
    """What can stand in for a tile whose rows are the box `shape`."""
    line = (*(1,) * (len(sizes) - 1), tile.m)
    if _cells(sizes, line) <= _OVERHANG * _cells(sizes, shape):
        yield tile, line
    yield replace(tile, stages=1), shape


def summed_tilings(tile: Tile, sizes: Shape, shape: Shape, exact: bool) -> Iterator[tuple[Tile, Shape]]:
    """What can stand in for a tile that sums over the box `shape`. With `exact`, only the batch may be overhung."""
    ones, depth = (1,) * (len(sizes) - 1), tile.k
    most = _OVERHANG * _cells(sizes, shape)
    while depth >= _LEAST_DEPTH:
        lines = [(depth, *ones)] if exact and sizes[-1] % depth else [(*ones, depth), (depth, *ones)]
        line = min(lines, key=lambda line: _cells(sizes, line))
        if _cells(sizes, line) <= most:
            # More stages keep as many bytes on their way.
            yield replace(tile, k=depth, stages=min(tile.stages * tile.k // depth, _MOST_STAGES)), line
            most = _cells(sizes, line) - 1  # a shorter line has to waste less
        depth //= 2
    yield replace(tile, stages=1), shape


def with_waits(launch: Launch, tile: Tile, itemsize: int, target: Target) -> Launch:
    """A single stage waits for each copy, and only other programs on its multiprocessor can work meanwhile."""
    if tile.stages > 1:
        return launch
    resident = min(
        cdiv(launch.programs, target.multiprocessors),
        target.shared_bytes // ((tile.m + tile.n) * tile.k * itemsize),
        _REGISTERS // (tile.m * tile.n + 32 * tile.warps * _BESIDES_SUMS),
    )
    product_slots = tile.flops / (4096 * TENSOR_UNITS[launch.work.unit])
    waits = (1 + _COPY_SLOTS / product_slots) / resident
    return replace(launch, work=replace(launch.work, issue=launch.work.issue + waits))


def _cells(sizes: Shape, shape: Shape) -> int:
    return math.prod(box_counts(sizes, shape)) * math.prod(shape)
