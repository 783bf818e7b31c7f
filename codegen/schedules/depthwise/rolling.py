"""The banded product in two axes, on tensors as they lie: a warp per channel, and rows that roll through registers."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import Config, Launch, Plan, Work
from convgen.codegen.planning.problem import ConvProblem, Task
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import View
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import Arguments, cdiv, power_of_two
from convgen.codegen.schedules.depthwise import banded
from convgen.codegen.schedules.gemm.pointers import window_kernel
from convgen.codegen.schedules.gemm.pointers_weight import weight_kernel
from convgen.codegen.schedules.helpers import partials
from convgen.codegen.schedules.schedule import Schedule
from convgen.codegen.specs.window import Window

_CHANNELS = 8  # per program: one channels-last load's worth, and a warp for each
_LEAST_TAPS = 49  # fewer are quicker as multiply-adds
# One warp's products do not reach the peak that the model assumes. Below this, its lead over multiply-adds is too small
# to trust without a timing.
_SURE_TAPS = 169
_MOST_ROWS = 31  # of taps, each of which holds sums in registers
_REGISTERS = 165  # of a thread's 255, for the rows that it holds
_MOST_CELLS = 128  # that a chunk reads


def _restated(task: Task) -> Window:
    """The window with its longer axis last, since the band lies along that one."""
    return replace(task.window, axes=tuple(sorted(task.window.axes, key=lambda axis: axis.size)))


def kernels(task: Task) -> Iterator[Kernel]:
    task = replace(task, window=_restated(task))
    if task.pass_name == "grad_weight":
        yield from (weight_kernel("rolling_weight", task), partials.REDUCE)
    else:
        yield from (window_kernel("rolling", task), banded.BAND)


def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    window, weight = _restated(problem.task), problem.weight
    if window != problem.window:
        views = {"x": problem.x, "weight": weight, "y": problem.y, **problem.like_result}
        turned = {name: view.swapped(2, 3) for name, view in views.items()}
        problem = problem.replacing(window=window, pads=problem.pads[::-1], **turned)
    if problem.pass_name == "grad_weight":
        yield from _weight_plans(problem, target, weight)
    else:
        yield from _window_plans(problem, target)


def _segments(rows: int) -> list[tuple[int, int]]:
    """Ways to cut the rows between programs, as (count, rows of each). Each cut loads a window's height again."""
    lengths = {cdiv(rows, 2**cuts) for cuts in range(rows.bit_length())}
    return [(cdiv(rows, length), length) for length in sorted(lengths, reverse=True) if length >= min(rows, 14)]


def _window_plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    source, result = problem.source, problem.result
    (batch, channels, rows, positions), down, chunk = result.shape, problem.window.sizes[0], 16
    lead, cells = _reach(problem, chunk)
    depth, chunks = max(power_of_two(cells), 16), cdiv(positions, chunk)
    kernel = window_kernel("rolling", problem.task)
    band = banded.band_launch(problem, chunk, lead, depth, down * depth)
    for width, (segments, length) in itertools.product((16, 8), _segments(rows)):
        loaded, stored = _Tile(source, depth * width), _Tile(result, chunk * width)
        shared = _CHANNELS * source.itemsize * (down * chunk * depth + 2 * depth * width)  # the bands stay there
        extras = stored.registers * (1 + len(problem.like_result) + (not problem.epilogue.only_adds))
        spare = _REGISTERS - down * width // 2 - loaded.registers - extras
        if spare < 0 or shared > target.shared_bytes:
            continue
        holds = depth <= 32 and down * (4 if depth == 16 else 10) <= spare + 25
        programs = channels // _CHANNELS * cdiv(batch * chunks, width) * segments
        steps = min(length + down - 1, source.shape[2]) + 2
        flops = 2 * _CHANNELS * down * chunk * width * depth
        fed = steps * cells * width * loaded.cost + down * chunk * depth + length * chunk * width * stored.cost
        slots = loaded.slots + stored.slots + down * depth * (not holds) + 300 / steps
        work = Work(
            nbytes=base.traffic(problem) + band.work.nbytes,
            flops=problem.flops,
            issued_flops=programs * steps * flops,
            unit="tensor",
            trips=steps,
            issue=slots / (flops / _CHANNELS / 1024),
            fed_bytes=programs * _CHANNELS * source.itemsize * (steps * cells * width + down * chunk * depth),
            l2_bytes=programs * _CHANNELS * source.itemsize * fed,
        )
        config = {"BLOCK_M": chunk, "BLOCK_N": width, "BLOCK_K": depth}
        arguments: Arguments = {
            **base.window_arguments(problem, batch * chunks + width, *band.writes, overhang=2 * depth),
            **base.result_arguments(problem),
            **_walk(batch * chunks, chunks, segments, length, lead, cells),
            **config,
            "band_ptr": band.writes[0],
            "HOLDS_BANDS": holds,
        }
        main = Launch(kernel, programs, arguments, base.written(problem), work, _CHANNELS, 1, "main")
        yield _plan(problem, (band, main), {**config, "waves": segments})


def _weight_plans(problem: ConvProblem, target: Target, weight: View) -> Iterator[Plan]:
    """`weight` has its axes in the caller's order."""
    x, y, (down, across) = problem.x, problem.y, problem.window.sizes
    (batch, channels, rows, positions), width = y.shape, 16
    kernel = weight_kernel("rolling_weight", problem.task)
    for chunk, (segments, length) in itertools.product((16, 8), _segments(rows)):
        lead, cells = _reach(problem, chunk)
        depth, chunks = max(power_of_two(cells), 16), cdiv(positions, chunk)
        tiles = _Tile(x, depth * width), _Tile(y, chunk * width)
        if down * (depth * chunk // 32 + chunk // 4) + sum(tile.registers for tile in tiles) > _REGISTERS + 30:
            continue
        blocks, per_split = cdiv(batch * chunks, width), channels // _CHANNELS * segments
        flops = 2 * _CHANNELS * down * depth * chunk * width
        for each in {cdiv(blocks, max(waves * target.multiprocessors // per_split, 1)) for waves in (1, 2, 3, 4)}:
            splits = cdiv(blocks, each) * segments
            sums = partials.partial_sums(splits, weight.shape, problem.dtype)
            bias_sums, bias_finish = partials.bias_sums(splits, problem.extra)
            programs, steps = (
                channels // _CHANNELS * splits,
                each * (length + (down - 1 if segments > 1 else down // 2)),
            )
            slots = sum(tile.slots for tile in tiles) + down * chunk / 2 + 80 * down / steps
            fed = width * (cells * tiles[0].cost + chunk * tiles[1].cost)
            work = Work(
                nbytes=x.nbytes + y.nbytes + sums.nbytes,
                flops=problem.flops,
                issued_flops=programs * steps * flops,
                unit="tensor",
                trips=steps,
                issue=slots / (flops / _CHANNELS / 1024),
                fed_bytes=programs * steps * _CHANNELS * x.itemsize * width * (cells + chunk),
                l2_bytes=programs * steps * _CHANNELS * x.itemsize * fed,
            )
            config = {"BLOCK_M": depth, "BLOCK_N": chunk, "BLOCK_K": width}
            arguments: Arguments = {
                **base.window_arguments(problem, batch * chunks + each * width, sums, overhang=2 * depth),
                **base.strided("x", x),
                **base.strided("y", y),
                **_walk(batch * chunks, chunks, segments, length, lead, cells),
                **base.per_axis("TAP_STEP_{}", (across, 1) if weight.shape == problem.weight.shape else (1, down)),
                **config,
                "sums_ptr": sums,
                "bias_sums_ptr": bias_sums,
                "blocks_per_split": each,
                "TAP_BLOCK": power_of_two(across),
            }
            writes = (sums, bias_sums) if bias_sums else (sums,)
            main = Launch(kernel, programs, arguments, writes, work, _CHANNELS, 1, "main")
            launches = (main, partials.reduce(sums, weight), *bias_finish)
            yield _plan(problem, launches, {**config, "waves": splits})


@dataclass(frozen=True)
class _Tile:
    """A row of `view` on its way between memory and the tensor cores, with `cells` for each channel."""

    view: View
    cells: int

    @property
    def _vector(self) -> int:
        return max(self.view.vector(1), self.view.vector(-1))

    @property
    def registers(self) -> float:
        """Per thread: the values twice, and an address for each access."""
        return self.cells / 32 * (1 + 2 / self._vector)

    @property
    def slots(self) -> float:
        """Per warp. Each element passes through shared memory, which serves one of four schedulers at a time."""
        return 20 + self.cells / 32 * (4.5 + 6 / self._vector)

    @property
    def cost(self) -> int:
        """Bytes moved for each byte wanted: a program takes half of a sector, or a lone element."""
        return 2 if 1 in (self.view.strides[1], self.view.strides[-1]) else 16


def _reach(problem: ConvProblem, chunk: int) -> tuple[int, int]:
    """With the cells rounded up to whole loads."""
    (lead, cells), run = banded.reach(problem, chunk), problem.source.vector(-1)
    return lead, cdiv(cells, run) * run


def _plan(problem: ConvProblem, launches: tuple[Launch, ...], config: Config) -> Plan:
    return Plan("rolling", launches, config, multiplies_zeros=True, needs_timing=problem.window.taps < _SURE_TAPS)


def _walk(columns: int, chunks: int, segments: int, length: int, lead: int, cells: int) -> Arguments:
    counts = {"column_count": columns, "chunks": chunks, "segments": segments, "segment_rows": length}
    return {**counts, "LEAD": lead, "CELLS": cells, "BLOCK_C": _CHANNELS}


SCHEDULE = Schedule(
    plans,
    kernels,
    "rolling",
    needs={
        "1 channel per group": lambda task: all(count in (1, None) for count in task.channels[1:]),
        f"a multiple of {_CHANNELS} channels": lambda task: (task.channels[0] or _CHANNELS) % _CHANNELS == 0,
        f"2 axes with {_LEAST_TAPS} taps": lambda task: len(task.window.axes) == 2 and task.window.taps >= _LEAST_TAPS,
        "no stride, dilation or padding mode": lambda task: all(map(banded.is_plain, task.window.axes)),
        f"at most {_MOST_ROWS} taps on one axis": lambda task: min(task.window.sizes) <= _MOST_ROWS,
        f"under {_MOST_CELLS} on the other": lambda task: max(task.window.sizes) < _MOST_CELLS,
    },
    problem_needs={
        "a 16-bit type": lambda problem, _: problem.matrix_unit == "tensor",
        "an NVIDIA GPU": lambda _, target: not target.amd,
    },
)
