"""Forward and input gradient as an implicit GEMM through pointers: the schedule that takes every problem."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from convgen.codegen.epilogue import Epilogue
from convgen.codegen.kernel import Kernel
from convgen.codegen.plan import Launch, Plan, Work
from convgen.codegen.problem import Problem, Task
from convgen.codegen.schedules import base, operands
from convgen.codegen.schedules.base import Schedule, cdiv
from convgen.codegen.schedules.tiles import Tile, tiles
from convgen.codegen.target import Target
from convgen.codegen.walk import label, phase_taps, walks
from convgen.codegen.window import Window


@lru_cache(maxsize=1024)
def window_kernel(template: str, pass_name: str, window: Window, epilogue: Epilogue) -> Kernel:
    """The kernel of any template that walks the window towards a forward or input-gradient result."""
    backwards = pass_name == "grad_input"
    context = {"axes": walks(window, backwards), "flip": window.flip, "backwards": backwards, "epilogue": epilogue}
    return Kernel.of(template, pass_name, label(window, epilogue), **context)


def taps_by_phase(problem: Problem) -> Counter[int]:
    """How many phases have each number of taps."""
    if not problem.transposed:
        return Counter({problem.window.taps: 1})
    counts = Counter({1: 1})
    for axis, (before, _), size in zip(problem.window.axes, problem.pads, problem.x.shape[2:], strict=True):
        previous, counts = counts, Counter()
        for taps, number in previous.items():
            for more, times in phase_taps(axis, before, size).items():
                counts[taps * more] += number * times
    return counts


def kernels(task: Task) -> Iterator[Kernel]:
    if task.pass_name != "grad_weight":
        yield window_kernel("gemm", task.pass_name, task.window, task.epilogue)
        yield from operands.staging_kernels(task)


def plans(problem: Problem, target: Target) -> Iterator[Plan]:
    if problem.pass_name == "grad_weight":
        return
    for staged in operands.stagings(problem):
        yield from _staged_plans(staged, target)


def _staged_plans(staged: operands.Staged, target: Target) -> Iterator[Plan]:
    problem = staged.problem
    channels, columns = (view.shape[1] // problem.groups for view in (problem.source, problem.result))
    rows = problem.x.shape[0] * math.prod(base.positions_per_phase(problem))
    taps, phases = taps_by_phase(problem), math.prod(base.phases(problem))
    vectors = (problem.source.vector(1, channels), operands.weight_vector(problem))
    kernel = window_kernel("gemm", problem.pass_name, problem.window, problem.epilogue)
    arguments = {
        **base.window_arguments(problem, rows),
        **base.result_arguments(problem),
        **base.weight_arguments(problem),
        "row_count": rows,
    }
    for tile in tiles(problem, target, rows, columns, max(taps, default=1) * channels, vectors):
        blocks = cdiv(rows, tile.m) * cdiv(columns, tile.n) * problem.groups
        steps = sum(number * cdiv(count * channels, tile.k) for count, number in taps.items())
        work = Work(
            nbytes=base.traffic(problem),
            flops=problem.flops,
            issued_flops=blocks * steps * tile.flops,
            unit=problem.matrix_unit,
            trips=max(steps / phases, 1),
            issue=tile.issue(problem.matrix_unit, _instructions(problem, tile, vectors)),
            fed_bytes=blocks * steps * fed_bytes(problem, tile),
        )
        main = Launch(
            kernel, blocks * phases, arguments | tile.arguments, base.written(problem), work, tile.warps, tile.stages, "main"
        )
        name = "gemm_folded" if channels % tile.k and problem.window.taps > 1 else "gemm"
        yield Plan(name, (*staged.launches, main), {**tile.config, **staged.config})


def fed_bytes(problem: Problem, tile: Tile) -> int:
    """What one step asks of L2. Where neighbours in a tile are not neighbours in memory, each costs a whole sector."""
    weight = problem.weight
    source_cost = 1 if problem.source.channels_last or problem.source.shape[1] == problem.groups else 8
    weight_cost = 1 if 1 in weight.strides[:2] else 4
    return tile.k * weight.itemsize * (tile.m * source_cost + tile.n * weight_cost)


def _instructions(problem: Problem, tile: Tile, vectors: tuple[int, int]) -> float:
    """Per warp and step, besides arithmetic. Fitted to the machine code for sm_90."""
    axes = walks(problem.window, problem.transposed)
    per_cell = 3 * sum(axis.mode != "zeros" or (axis.bounded and axis.bit is None) for axis in axes)
    narrow = [3 * (vector * problem.x.itemsize < 4) for vector in vectors]
    loads = tile.loads(tile.m, vectors[0]) * (5 + per_cell + narrow[0]) + tile.loads(tile.n, vectors[1]) * (3 + narrow[1])
    return 30 + 8 * sum(axis.taps > 1 for axis in axes) + loads


SCHEDULE = Schedule(plans, kernels)
