"""The banded product for tall windows: several lines of y side by side, so that they share their loads of x."""

import statistics
from collections.abc import Iterator
from itertools import product

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import Launch, Plan, Work
from convgen.codegen.planning.problem import ConvProblem, Task
from convgen.codegen.planning.target import Target
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import cdiv, power_of_two
from convgen.codegen.schedules.depthwise import banded
from convgen.codegen.schedules.gemm.pointers import window_kernel
from convgen.codegen.schedules.gemm.pointers_weight import weight_kernel
from convgen.codegen.schedules.gemm.tiles import Tile
from convgen.codegen.schedules.helpers import partials, staging
from convgen.codegen.schedules.schedule import Schedule

_NAME = "banded_stacked"
_LEAST_TAPS = 11  # on each axis. With fewer, the lines that a stack adds outweigh those that it shares
_CHUNKS = (16, 32)
_TILES = ((256, 128, 8), (128, 128, 8), (128, 64, 4))  # rows, columns and warps
_REGISTERS = 180  # of a thread, for its sums and its loads' addresses
_SAMPLED = 16  # tiles, to estimate how many steps they leave out


def kernels(task: Task) -> Iterator[Kernel]:
    yield from staging.staging_kernels(task)
    if task.pass_name == "grad_weight":
        yield from (weight_kernel("stacked_weight", task), partials.REDUCE)
    else:
        yield from (window_kernel("stacked", task), banded.BAND)


def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    return banded.on_planes(_weight_plans if problem.pass_name == "grad_weight" else _window_plans, problem, target)


def _tiles(target: Target, vectors: tuple[int, int], depths: tuple[int, ...]) -> Iterator[Tile]:
    """Each at the greatest depth at which a thread can keep the addresses of its loads."""
    for m, n, warps in _TILES:
        for k in depths if target.only_tile in (None, (m, n)) else ():
            stages = min((target.shared_bytes - 8192) // (2 * (m + n) * k), 2 if target.amd else 3)
            tile = Tile(m, n, k, warps, stages)
            if stages >= 2 and tile.sums + 4 * _loads(tile, vectors) <= _REGISTERS:
                yield tile
                break


def _loads(tile: Tile, vectors: tuple[int, int]) -> float:
    return tile.loads(tile.m, vectors[0]) + tile.loads(tile.n, vectors[1])


def _window_plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    source, (batch, channels, height, width) = problem.source, problem.result.shape
    vector, taps = source.vector(-1), problem.window.sizes[0]
    for chunk in _CHUNKS[: 1 + (width > _CHUNKS[0])]:
        lead, cells = banded.reach(problem, chunk)
        chunks, cells = cdiv(width, chunk), cdiv(cells, vector) * vector
        band = banded.band_launch(problem, chunk, lead, cells, taps * cells)
        vectors = (vector, min(cells & -cells, 8))
        for tile in _tiles(target, vectors, (64, 32)):
            rows = cdiv(height, tile.n // chunk) * batch * chunks
            if tile.m > max(power_of_two(rows), 128):
                continue
            programs = cdiv(rows, tile.m) * channels
            steps = _mean_steps(problem, tile, tile.n // chunk, batch * chunks, cells)
            work = Work(
                nbytes=base.traffic(problem) + band.work.nbytes,
                flops=problem.flops,
                issued_flops=round(programs * steps * tile.flops),
                unit="tensor",
                trips=steps,
                issue=tile.issue("tensor", 80 + 7 * _loads(tile, vectors)),
                fed_bytes=round(programs * steps * tile.k * (tile.m + tile.n) * source.itemsize),
                once=300 + 60 * tile.loads(tile.m, vector) + tile.sums * (4 + base.epilogue_instructions(problem)),
            )
            arguments = {
                **base.window_arguments(problem, rows, *band.writes, overhang=4 * tile.m),
                **base.result_arguments(problem),
                **base.strided("x", source, in_units=False),
                **tile.arguments,
                "band_ptr": band.writes[0],
                "row_count": rows,
                "chunks": chunks,
                "ONE_CHUNK": chunks == 1,
                "CHUNK": chunk,
                "LEAD": lead,
                "CELLS": cells,
                "DEPTH": taps * cells,
            }
            kernel = window_kernel("stacked", problem.task)
            main = Launch(kernel, programs, arguments, base.written(problem), work, tile.warps, tile.stages, "main")
            yield Plan(_NAME, (band, main), {**tile.config, "CHUNK": chunk})


def _mean_steps(problem: ConvProblem, tile: Tile, stack: int, per_stack: int, cells: int) -> float:
    """Of a tile, which leaves out the lines that are padding for all its rows."""
    taps, before, size = problem.window.sizes[0], problem.pads[0][0], problem.source.shape[2]
    lead, rows = taps - 1 - before if problem.transposed else before, cdiv(problem.result.shape[2], stack) * per_stack

    def steps(first_row: int) -> int:
        top, bottom = (row // per_stack * stack - lead for row in (first_row, min(first_row + tile.m, rows) - 1))
        lines = min(size - top, taps - 1 + stack) - max(-bottom, 0)
        return max(cdiv(lines * cells, tile.k), 1)

    return statistics.fmean(map(steps, range(0, rows, tile.m * cdiv(rows, tile.m * _SAMPLED))))


def _weight_plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    x, y, (taps, across) = problem.x, problem.y, problem.window.sizes
    (batch, channels, height, width), vectors = y.shape, (x.vector(-1), y.vector(-1))
    depths = tuple(k for k in (64, 32, 16) if k <= max(power_of_two(batch), 16))
    for chunk, tile in product(_CHUNKS[: 1 + (width > _CHUNKS[0])], _tiles(target, vectors, depths)):
        lead, cells = banded.reach(problem, chunk)
        depth, tap_block, stack = max(power_of_two(cells), 16), power_of_two(across), tile.n // chunk
        lines, chunks = tile.m // depth, cdiv(width, chunk)
        # The shear takes all sums through shared memory.
        if not lines or tile.sums > 64 or tap_block > 2 * depth or 4 * tile.m * tile.n >= target.shared_bytes:
            continue
        per_stack = cdiv(batch, tile.k) * chunks
        tops = range(-problem.pads[0][0], taps - 1 + stack - problem.pads[0][0], lines)
        ends = ((max(stack - lines - top, 0) // stack, cdiv(min(x.shape[2] - top, height), stack)) for top in tops)
        steps = channels * per_stack * sum(max(end - begin, 0) for begin, end in ends)
        splits = min(cdiv(2 * target.multiprocessors, channels * len(tops)), cdiv(height, stack) * per_stack)
        programs = splits * channels * len(tops)
        sums = partials.partial_sums(splits * stack, problem.weight.shape, x.dtype)
        work = Work(
            nbytes=x.nbytes + y.nbytes + sums.nbytes,
            flops=problem.flops,
            issued_flops=steps * tile.flops,
            unit="tensor",
            trips=max(steps / programs, 1),
            issue=tile.issue("tensor", 80 + 5 * _loads(tile, vectors)),
            fed_bytes=steps * tile.k * (tile.m + tile.n) * x.itemsize,
            once=400 + 12 * tile.sums * max(tap_block / depth, 1),
        )
        past_the_batch = (view.span + tile.k * view.strides[0] for view in (x, y))
        arguments = {
            **base.window_arguments(problem, sums, 2 * steps, *past_the_batch, overhang=tile.m),
            **base.strided("x", x, in_units=False),
            **base.strided("y", y, in_units=False),
            **tile.arguments,
            "sums_ptr": sums,
            "splits": splits,
            "per_stack": per_stack,
            "chunks": chunks,
            "RAGGED": batch % tile.k != 0,
            "CHUNK": chunk,
            "LEAD": lead,
            "DEPTH": depth,
            "TAP_BLOCK": tap_block,
        }
        kernel = weight_kernel("stacked_weight", problem.task)
        main = Launch(kernel, programs, arguments, (sums,), work, tile.warps, tile.stages, "main")
        yield Plan(_NAME, (main, partials.reduce(sums, problem.weight)), {**tile.config, "CHUNK": chunk})


def _is_large(task: Task) -> bool:
    return len(task.window.axes) == 2 and min(task.window.sizes) >= _LEAST_TAPS


SCHEDULE = Schedule(
    plans,
    kernels,
    _NAME,
    needs={
        "1 channel per group": lambda task: all(count in (1, None) for count in task.channels[1:]),
        f"2 axes with {_LEAST_TAPS} taps each": _is_large,
        "no stride, dilation or padding mode": lambda task: all(map(banded.is_plain, task.window.axes)),
    },
    problem_needs={"a 16-bit type": lambda problem, _: problem.matrix_unit == "tensor"},
)
