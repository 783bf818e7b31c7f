"""The weight gradient as a split implicit GEMM through pointers: the schedule that takes every problem."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.emit.walk import label, walks
from convgen.codegen.planning.plan import Launch, Plan
from convgen.codegen.planning.problem import ConvProblem, Task
from convgen.codegen.planning.target import Target
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import Arguments, cdiv
from convgen.codegen.schedules.gemm.pointers import GATHERING, may_take_thirds
from convgen.codegen.schedules.gemm.tiles import Tile, box_counts, summed_box, tiles
from convgen.codegen.schedules.helpers import partials, staging
from convgen.codegen.schedules.helpers.splits import splits
from convgen.codegen.schedules.schedule import Schedule


@lru_cache(maxsize=1024)
def weight_kernel(template: str, task: Task, **options: Any) -> Kernel:
    """The kernel of any template that walks the window towards a weight gradient."""
    context = {"axes": walks(task.window, False), "flip": task.window.flip, **base.input_context(task)}
    context |= {name: value for name, value in options.items() if value}
    return Kernel.of(template, label(task.window, prefix=task.prefix), **context)


def box_arguments(sizes: tuple[int, ...], shape: tuple[int, ...]) -> Arguments:
    counts = box_counts(sizes, shape)
    return {
        "BOX_BATCH": shape[0],
        **base.per_axis("BOX_{}", shape[1:]),
        **base.per_axis("boxes_{}", counts[1:]),
        "box_count": math.prod(counts),
        "RAGGED": any(size % side for size, side in zip(sizes, shape, strict=True)),
    }


def factor_bytes(problem: ConvProblem, row_blocks: int, column_blocks: int) -> tuple[int, int]:
    """What the tiles load of x, padding included, and of y."""
    positions = math.prod(problem.y.shape) // problem.y.shape[1] * problem.itemsize
    return positions * problem.window.taps * problem.x.shape[1] * column_blocks, positions * problem.y.shape[
        1
    ] * row_blocks


def sums_instructions(tile: Tile) -> float:
    """Per warp, to store a tile of partial sums."""
    return 3 * tile.sums


def kernels(task: Task) -> Iterator[Kernel]:
    yield from (weight_kernel("gemm_weight", task), partials.REDUCE, *staging.staging_kernels(task))
    if may_take_thirds(task):
        yield weight_kernel("gemm_weight", task, thirds=True)


def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    for staged in staging.stagings(problem):
        yield from _staged_plans(staged, target)


def _staged_plans(staged: staging.Staged, target: Target) -> Iterator[Plan]:
    problem = staged.problem
    x, y, channels, columns = problem.x, problem.y, problem.in_per_group, problem.out_per_group
    rows, sizes = problem.window.taps * channels, (y.shape[0], *y.shape[2:])
    x_first, y_first = (view.strides[-1] == 1 and not view.channels_last for view in (x, y))
    x_access, y_access = staging.position_access(problem, x, x_first), staging.position_access(problem, y, y_first)
    vectors = (x_access.vector, y_access.vector)
    tensors = {**base.strided("x", x), **base.strided("y", y), "IN": channels, "OUT": columns}
    tensors |= base.input_arguments(problem, target)
    for tile in tiles(problem, target, rows, columns, math.prod(sizes), vectors, may_take_thirds(problem.task)):
        kernel = weight_kernel("gemm_weight", problem.task, thirds=tile.thirds)
        if rows % 4 and tile.sums > 64:
            continue  # stored one by one, so many sums and their addresses would spill
        shape = summed_box(sizes, tile.k, rows=x_first or y_first)
        boxes, steps = box_arguments(sizes, shape), math.prod(box_counts(sizes, shape))
        blocks = cdiv(rows, tile.m) * cdiv(columns, tile.columns) * problem.groups
        issue = tile.issue(problem.matrix_unit, _instructions(problem, tile, vectors, shape, bool(boxes["RAGGED"])))
        issue += base.prologue_wait(problem)
        fed = factor_bytes(problem, cdiv(rows, tile.m), cdiv(columns, tile.columns))
        for split in splits(problem, target, blocks, steps, waves=(1, 2, 3, 4)):
            arguments = {
                **base.window_arguments(problem, split.sums, 2 * steps, overhang=tile.k),
                **tensors,
                **boxes,
                **tile.arguments,
                "X_CHANNELS_FIRST": x_first,
                "Y_CHANNELS_FIRST": y_first,
                "sums_ptr": split.sums,
                "boxes_per_split": split.steps,
            }
            work = split.work(
                problem,
                blocks * steps * tile.flops,
                issue,
                fed_bytes=sum(fed),
                l2_bytes=fed[0] * x_access.cost + fed[1] * y_access.cost,
                once=300 + 25 * tile.loads(tile.m, vectors[0]) + sums_instructions(tile),
            )
            main = Launch(kernel, blocks * split.count, arguments, (split.sums,), work, tile.warps, tile.stages, "main")
            name = "gemm_folded" if channels % tile.m and problem.window.taps > 1 else "gemm"
            config = {**tile.config, **staged.config, "waves": split.waves}
            yield Plan(name, (*staged.launches, main, *split.finish), config)


def _instructions(
    problem: ConvProblem, tile: Tile, vectors: tuple[int, int], shape: tuple[int, ...], ragged: bool
) -> float:
    """Per warp and step, besides arithmetic. Fitted to the machine code for sm_90."""
    axes = walks(problem.window, False)
    # A thread's loads share their tests on every axis along which the box has one cell.
    tests = sum(side > 1 and (axis.bounded or axis.mode != "zeros") for axis, side in zip(axes, shape[1:], strict=True))
    each: list[float] = [2 + 4 * ragged + 4 * (vector * problem.itemsize < 4) for vector in vectors]
    each[0] += 2 * tests + 3 * (tests > 0 and not ragged) + 7 * problem.task.prefix
    each[0] += vectors[0] * (base.prologue_instructions(problem) + 3 * base.prologue_tiles(problem))
    each[0] += 4 * sum(one > 1 for one in problem.window.factors)
    return (
        55 + 14 * len(axes) + tile.loads(tile.m, vectors[0]) * each[0] + tile.loads(tile.columns, vectors[1]) * each[1]
    )


_NEEDS = {"a weight gradient": lambda task: task.pass_name == "grad_weight", **GATHERING}
SCHEDULE = Schedule(plans, kernels, "gemm_weight", reads_prefix=True, needs=_NEEDS, fuses=("prologue", "upsample"))
