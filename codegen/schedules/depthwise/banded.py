"""Wide depthwise windows on tensor cores: the taps along the last axis as a banded matrix."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import SCRATCH, Launch, Plan, Work
from convgen.codegen.planning.problem import ConvProblem, Task
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import View
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import cdiv, power_of_two
from convgen.codegen.schedules.depthwise.direct import NARROW_GROUPS
from convgen.codegen.schedules.gemm.pointers import window_kernel
from convgen.codegen.schedules.gemm.pointers_weight import box_arguments, weight_kernel
from convgen.codegen.schedules.gemm.tiles import Tile, box_counts, summed_box
from convgen.codegen.schedules.helpers import copies, partials, staging
from convgen.codegen.schedules.helpers.splits import splits
from convgen.codegen.schedules.schedule import Schedule
from convgen.codegen.specs.window import Axis

_LEAST_TAPS = 5  # along the last axis; a narrower band is nearly all zeros
_MOST_ROWS = 256
BAND = Kernel.of("band")


def kernels(task: Task) -> Iterator[Kernel]:
    yield from staging.staging_kernels(task)
    if task.pass_name == "grad_weight":
        yield from (weight_kernel("banded_weight", task), partials.REDUCE)
    else:
        yield from (window_kernel("banded", task), BAND)


def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    return on_planes(_weight_plans if problem.pass_name == "grad_weight" else _window_plans, problem, target)


def on_planes(
    planar: Callable[[ConvProblem, Target], Iterator[Plan]], problem: ConvProblem, target: Target
) -> Iterator[Plan]:
    """The plans of a banded product, which takes tensors with their channels first."""
    if staged := _channels_first(problem):
        inner, before, after = staged
        for plan in planar(inner, target):
            yield replace(plan, launches=(*before, *plan.launches, *after), multiplies_zeros=True)


def _channels_first(problem: ConvProblem) -> tuple[ConvProblem, list[Launch], list[Launch]] | None:
    """The problem on channels-first tensors, with the helpers that take channels-last ones there and back."""
    before, after, result = [], [], problem.result
    for name in ("x", "y"):
        view: View = getattr(problem, name)
        if not view.channels_last:
            continue
        flat, planar = view.merged(2), View.dense(f"{SCRATCH}planar_{name}", view.shape, view.dtype)
        if flat is None or (problem.with_extra and view == result):
            return None
        if view == result:
            after.append(copies.repack(planar, view.buffer)[1])
        else:
            # A result that is itself repacked is free until then, which halves the scratch.
            has_room = planar.span <= result.span and planar.dtype == result.dtype
            if result.channels_last and problem.pass_name != "grad_weight" and has_room:
                planar = planar.renamed(result.buffer)
            before.append(copies.repack(flat.swapped(1, 2), planar.buffer)[1])
        problem = problem.replacing(**{name: planar})
    return problem, before, after


def reach(problem: ConvProblem, chunk: int) -> tuple[int, int]:
    """How far before its start a chunk of positions reads, rounded out to keep loads aligned, and how many cells."""
    source, result = (problem.y, problem.x) if problem.transposed else (problem.x, problem.y)
    taps, before, run = problem.window.sizes[-1], problem.pads[-1][0], source.vector(-1)
    lead = taps - 1 - before if problem.transposed else before
    cells = chunk + taps - 1
    if result.shape[-1] <= chunk and lead >= 0:  # one chunk, so no need to read the padding
        return 0, max(min(cells - lead, source.shape[-1]), 1)
    aligned = cdiv(lead, run) * run
    return aligned, cells + aligned - lead


def _chunks(size: int) -> list[int]:
    return [chunk for chunk in (16, 32, 64) if chunk <= max(power_of_two(size), 16)]


def _tile(problem: ConvProblem, target: Target, m: int, n: int, k: int, steps: int) -> Tile | None:
    stages = min(
        (target.shared_bytes - 8192) // 2 // ((m + n) * k * problem.itemsize), 2 if target.amd else 3, steps + 1
    )
    return Tile(m, n, k, 4, stages) if stages >= 2 else None


def _window_plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    source, result, window = problem.source, problem.result, problem.window
    if _rows_of_taps(problem.weight) is None:
        return
    kernel = window_kernel("banded", problem.task)
    tensors = base.result_arguments(problem) | base.strided("x", source, in_units=False)
    vector, lines = source.vector(-1), window.taps // window.sizes[-1] * (source.shape[1] // problem.groups)
    for chunk, m, k in itertools.product(_chunks(result.shape[-1]), (256, 128, 64), (64, 32, 16)):
        lead, cells = reach(problem, chunk)
        chunks, cells = cdiv(result.shape[-1], chunk), cdiv(cells, vector) * vector
        rows, steps = result.shape[0] * math.prod(result.shape[2:-1]) * chunks, cdiv(lines * cells, k)
        tile = _tile(problem, target, m, chunk, k, steps)
        if (
            tile is None
            or m > max(power_of_two(rows), 64)
            or m * chunk > 8192
            or tile.loads(m, vector) * 3 + m * chunk / 128 > 140
        ):
            continue
        band = band_launch(problem, chunk, lead, cells, steps * k)
        programs = cdiv(rows, m) * result.shape[1]
        instructions = 95 + tile.loads(m, vector) * (6 + 3 * (vector * source.itemsize < 4))
        once = 200 + 25 * tile.loads(m, vector) + m * chunk / 128 * 3
        work = Work(
            nbytes=base.traffic(problem) + band.work.nbytes,
            flops=problem.flops,
            issued_flops=programs * steps * tile.flops,
            unit=problem.matrix_unit,
            trips=steps,
            issue=tile.issue(problem.matrix_unit, instructions + once / steps),
            fed_bytes=programs * steps * k * source.itemsize * (chunk + m),
            l2_bytes=programs * steps * k * source.itemsize * (chunk + m * (1 if source.strides[-1] == 1 else 8)),
        )
        arguments = {
            **base.window_arguments(problem, rows, *band.writes, overhang=4 * _MOST_ROWS),
            **tensors,
            **tile.arguments,
            "band_ptr": band.writes[0],
            "row_count": rows,
            "chunks": chunks,
            "steps": steps,
            "ONE_CHUNK": chunks == 1,
            "LEAD": lead,
            "CELLS": cells,
            "DEPTH": steps * k,
        }
        main = Launch(kernel, programs, arguments, base.written(problem), work, tile.warps, tile.stages, "main")
        yield Plan("banded", (band, main), tile.config)


def _rows_of_taps(weight: View) -> View | None:
    """The first tap of each row along the last axis, if one stride leads from row to row."""
    return weight.reshaped(weight.shape[:-1], weight.strides[:-1]).merged(2)


def band_launch(problem: ConvProblem, chunk: int, lead: int, cells: int, depth: int) -> Launch:
    """Writes each channel's banded matrix, so that both operands of the product arrive by asynchronous copies."""
    weight, before = problem.weight, problem.pads[-1][0]
    rows = _rows_of_taps(weight)
    assert rows is not None
    channels, summed = problem.result.shape[1], staging.summed_axis(problem)
    band = View.dense(SCRATCH + "band", (channels, chunk, depth), problem.dtype)
    arguments: base.Arguments = {
        "weight_ptr": weight,
        "band_ptr": band,
        "GROUPS": problem.groups,
        "IN": problem.source.shape[1] // problem.groups,
        "OUT": channels // problem.groups,
        "ROWS": rows.shape[2],
        "ROW": problem.window.sizes[-1],
        "STRIDE_IN": weight.strides[summed],
        "STRIDE_OUT": weight.strides[1 - summed],
        "STRIDE_ROW": rows.strides[2],
        "STRIDE_TAP": weight.strides[-1],
        "BACKWARDS": problem.transposed,
        "FLIP": problem.window.flip,
        "SHIFT": before + lead if problem.transposed else before - lead,
        "CELLS": cells,
        "DEPTH": depth,
        "CHUNK": chunk,
        "BLOCK": 1024,
        "INDEX": base.index_type(weight, band),
    }
    return Launch(BAND, cdiv(band.span, 1024), arguments, (band,), Work(band.nbytes))


def _weight_plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    x, y, window = problem.x, problem.y, problem.window
    kernel, pairs = weight_kernel("banded_weight", problem.task), math.prod(problem.weight.shape[:2])
    tensors = {
        **base.strided("x", x, in_units=False),
        **base.strided("y", y, in_units=False),
        "IN": problem.in_per_group,
        "OUT": problem.out_per_group,
    }
    outer_taps, tap_block = window.taps // window.sizes[-1], power_of_two(window.sizes[-1])
    # Both tiles are transposed, which costs wider types a load per element.
    vectors = [view.vector(-1) if view.itemsize == 2 else 1 for view in (x, y)]
    for chunk in _chunks(y.shape[-1]):
        lead, cells = reach(problem, chunk)
        depth, sizes = max(power_of_two(cells), 16), (y.shape[0], *y.shape[2:-1], cdiv(y.shape[-1], chunk))
        for m in (256, 128, 64):
            if (
                not depth <= m <= max(depth * power_of_two(outer_taps), 64)
                or max(m, m // depth * tap_block) * chunk > 8192
            ):
                continue
            for k in (64, 32, 16):
                shape = summed_box(sizes, k)
                steps, blocks = math.prod(box_counts(sizes, shape)), pairs * cdiv(outer_taps, m // depth)
                tile = _tile(problem, target, m, chunk, k, steps)
                if tile is None or (loads := tile.loads(m, vectors[0]) + tile.loads(chunk, vectors[1])) > 40:
                    continue
                for split in splits(problem, target, blocks, steps, waves=(2, 4)):
                    bias_sums, bias_finish = partials.bias_sums(split.count, problem.extra)
                    writes = (split.sums, bias_sums) if bias_sums else (split.sums,)
                    arguments = {
                        **base.window_arguments(problem, split.sums, 2 * steps, overhang=k * chunk + _MOST_ROWS),
                        **tensors,
                        **tile.arguments,
                        **box_arguments(sizes, shape),
                        "BOX_W": shape[-1] * chunk,
                        "sums_ptr": split.sums,
                        "bias_sums_ptr": bias_sums,
                        "boxes_per_split": split.steps,
                        "LEAD": lead,
                        "DEPTH": depth,
                        "TAP_BLOCK": tap_block,
                    }
                    work = split.work(
                        problem,
                        blocks * steps * tile.flops,
                        tile.issue(problem.matrix_unit, 70 + loads * 8 + 600 / split.steps),
                        fed_bytes=blocks * steps * k * (m + chunk) * x.itemsize,
                    )
                    main = Launch(
                        kernel, blocks * split.count, arguments, writes, work, tile.warps, tile.stages, "main"
                    )
                    yield Plan("banded", (main, *split.finish, *bias_finish), {**tile.config, "waves": split.waves})


def is_plain(axis: Axis) -> bool:
    """Whether its taps can form a band."""
    return axis.stride == axis.dilation == 1 and axis.mode == "zeros" and axis.before is not None


SCHEDULE = Schedule(
    plans,
    kernels,
    "banded",
    needs={
        **NARROW_GROUPS,
        f"{_LEAST_TAPS} taps on the last axis": lambda task: task.window.sizes[-1] >= _LEAST_TAPS,
        "no stride, dilation or padding mode there": lambda task: is_plain(task.window.axes[-1]),
        "a stride of 1": lambda task: task.pass_name != "grad_input" or all(a.stride == 1 for a in task.window.axes),
    },
    problem_needs={"a 16-bit type or TF32": lambda problem, _: problem.matrix_unit in ("tensor", "tf32")},
)
