"""Forward and input gradient as an implicit GEMM through pointers: the schedule that takes every problem."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.emit.walk import label, phase_taps, walks
from convgen.codegen.planning.plan import Launch, Plan, Work
from convgen.codegen.planning.problem import ConvProblem, Task
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import VECTOR_BYTES
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import cdiv
from convgen.codegen.schedules.gemm.tiles import Tile, tiles
from convgen.codegen.schedules.helpers import staging, tallies
from convgen.codegen.schedules.schedule import FUSIBLE, Schedule


@lru_cache(maxsize=1024)
def window_kernel(template: str, task: Task, **options: Any) -> Kernel:
    """The kernel of any template that walks the window towards a forward or input-gradient result."""
    window, epilogue, backwards = task.window, task.epilogue, task.pass_name == "grad_input"
    context = {"axes": walks(window, backwards), "flip": window.flip, "backwards": backwards, "epilogue": epilogue}
    context |= base.input_context(task) | ({"by_sample": True} if task.tiles_by_sample else {})
    context |= {name: value for name, value in options.items() if value}
    return Kernel.of(template, task.pass_name, label(window, epilogue, task.prefix), **context)


def taps_by_phase(problem: ConvProblem) -> Counter[int]:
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


def factor_bytes(problem: ConvProblem, row_blocks: int, column_blocks: int) -> tuple[int, int]:
    """What a product's tiles load of the activations, padding included, and of the weight. Blocks are one phase's."""
    taps = sum(count * number for count, number in taps_by_phase(problem).items())
    rows, channels = problem.x.shape[0] * math.prod(base.positions_per_phase(problem)), problem.source.shape[1]
    depth, columns = taps * channels * problem.itemsize, problem.result.shape[1] // problem.groups
    return rows * depth * column_blocks, row_blocks * depth * columns


def kernels(task: Task) -> Iterator[Kernel]:
    yield from (window_kernel("gemm", task), *staging.staging_kernels(task), *tallies.kernels(task))
    if may_take_thirds(task):
        yield window_kernel("gemm", task, thirds=True)


def may_take_thirds(task: Task) -> bool:
    """Whether its columns may be a multiple of 48. A prologue's sums are transposed, and fill only at 64."""
    columns = task.channels[1 if task.pass_name == "grad_input" else 2]
    return not task.prologue and (columns or 48) % 48 == 0


def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    for staged in staging.stagings(problem):
        yield from _staged_plans(staged, target)


def _staged_plans(staged: staging.Staged, target: Target) -> Iterator[Plan]:
    problem = staged.problem
    channels, columns = (view.shape[1] // problem.groups for view in (problem.source, problem.result))
    samples = problem.x.shape[0] if problem.task.tiles_by_sample else 1  # that have tiles of their own
    rows = problem.x.shape[0] * math.prod(base.positions_per_phase(problem)) // samples
    taps, phases = taps_by_phase(problem), math.prod(base.phases(problem))
    depth = max(taps, default=1) * channels
    source, weight = staging.source_access(problem), staging.weight_access(problem)
    shared = {
        **base.window_arguments(problem, rows * samples, overhang=256),
        **base.result_arguments(problem),
        **base.weight_arguments(problem),
        **base.input_arguments(problem, target),
    }
    for tile in tiles(
        problem, target, rows, columns, depth, (source.vector, weight.vector), may_take_thirds(problem.task)
    ):
        kernel = window_kernel("gemm", problem.task, thirds=tile.thirds)
        row_blocks = samples * cdiv(rows, tile.m)
        blocks = row_blocks * cdiv(columns, tile.columns) * problem.groups
        steps = sum(number * cdiv(count * channels, tile.k) for count, number in taps.items()) * _kept(problem, tile)
        fed = [side * _kept(problem, tile) for side in factor_bytes(problem, row_blocks, cdiv(columns, tile.columns))]
        work = Work(
            nbytes=base.traffic(problem),
            flops=problem.flops,
            issued_flops=round(blocks * steps * tile.flops),
            unit=problem.matrix_unit,
            trips=max(steps / phases, 1),
            issue=tile.issue(problem.matrix_unit, _instructions(problem, tile, source.vector, weight.vector))
            + base.prologue_wait(problem),
            fed_bytes=round(sum(fed)) + base.operand_bytes(problem),
            l2_bytes=round(fed[0] * source.cost + fed[1] * weight.cost) + base.operand_bytes(problem),
            once=_once(problem, tile, source.vector),
        )
        arguments = {**shared, **tile.arguments, "HALVINGS": halvings(problem, tile), "steps": cdiv(depth, tile.k)}
        arguments["tiles_per_sample"] = cdiv(rows, tile.m)
        main = Launch(kernel, blocks * phases, arguments, base.written(problem), work, tile.warps, tile.stages, "main")
        name = "gemm_folded" if channels % tile.k and problem.window.taps > 1 else "gemm"
        launches = (*staged.launches, *tallies.tallied(problem, main, row_blocks * phases))
        yield Plan(name, launches, {**tile.config, **staged.config})


def halvings(problem: ConvProblem, tile: Tile) -> int:
    """How often the epilogue halves the tile, so that a thread finishes few enough sums at a time."""
    result, others = problem.result, problem.like_result.values()
    columns = result.shape[1] // problem.groups
    vectorised = min(view.vector(1, columns) for view in (result, *others)) * result.itemsize == VECTOR_BYTES
    plain = problem.epilogue.only_adds and not others
    at_once = 128 if vectorised and plain and result.itemsize == 2 else 32 if vectorised else 16
    per_thread = tile.m * tile.n // (32 * tile.warps)
    return min(max(per_thread // at_once, 1 + tile.thirds), tile.n // 8).bit_length() - 1


def _kept(problem: ConvProblem, tile: Tile) -> float:
    """The share of steps left, at most, after tiles skip the first axis's taps that fall on padding."""
    walk = walks(problem.window, problem.transposed)[0]
    size, count = problem.source.shape[2] + (problem.prefix.shape[2] if problem.prefix else 0), problem.result.shape[2]
    if not walk.skips or count > 4096:
        return 1
    origin = problem.pads[0][0] * (1 if problem.transposed else -1)
    cells = (
        position * walk.step + origin + tap * walk.tap_step for position in range(count) for tap in range(walk.taps)
    )
    skipped = sum(not 0 <= cell < size for cell in cells) / (count * walk.taps)
    # A tile that straddles two positions, or a step that straddles two taps, skips less.
    whole = max(1 - 2 * tile.m / math.prod(problem.result.shape[3:]), 0)
    aligned = problem.window.taps // walk.taps * (problem.source.shape[1] // problem.groups) % tile.k == 0
    return 1 - skipped * whole * aligned


def store_instructions(problem: ConvProblem, tile: Tile) -> float:
    """Per warp, to take a tile through the epilogue and store it through pointers. Fitted to the code for sm_90."""
    result, sums = problem.result, tile.sums
    vector = max(result.vector(1, result.shape[1] // problem.groups), result.vector(-1))
    return sums * (1 + base.epilogue_instructions(problem) + (8 + 5 * len(problem.window.axes)) / vector)


def _once(problem: ConvProblem, tile: Tile, source_vector: int) -> float:
    """Per warp, outside the loop: a thread finds each of its rows by division, and tests each of their taps."""
    axes = walks(problem.window, problem.transposed)
    each_row = 12 * len(axes) + 3 * sum(axis.taps for axis in axes if axis.bit is not None) + 4 * tile.stages
    return 200 + tile.loads(tile.m, source_vector) * each_row + store_instructions(problem, tile)


def _instructions(problem: ConvProblem, tile: Tile, source_vector: int, weight_vector: int) -> float:
    """Per warp and step, besides arithmetic. Fitted to the machine code for sm_90."""
    axes, itemsize = walks(problem.window, problem.transposed), problem.itemsize
    mapped = sum(axis.mode != "zeros" or (axis.bounded and axis.bit is None) for axis in axes)
    mapped += 2 * problem.task.prefix + sum(factor > 1 for factor in problem.window.factors)
    masked = any(axis.bit is not None for axis in axes)
    # Loads of two bytes pass through registers. Those of four only miss the fastest path, which breaks ties.
    narrow = [{1: 3, 2: 3, 4: 0.15}.get(vector * itemsize, 0) for vector in (source_vector, weight_vector)]
    loads = tile.loads(tile.m, source_vector) * (2 + 4 * masked + 3.5 * mapped + narrow[0])
    loads += tile.loads(tile.columns, weight_vector) * (2.5 + narrow[1])
    loads += tile.loads(tile.m, 1) * (base.prologue_instructions(problem) + 3 * base.prologue_tiles(problem))
    return (60 if masked or mapped else 48) + 10 * sum(axis.taps > 1 for axis in axes) + loads


# What a kernel that gathers x can do to it on the way.
GATHERING = {
    "no prologue beside a prefix": lambda task: not (task.prologue and task.prefix),
    "the prologue and the upsampling on the tensor that it gathers": lambda task: (
        not (task.prologue_of_y or (task.window.upsamples and task.pass_name == "grad_input"))
    ),
}
_NEEDS = {"a forward pass or an input gradient": lambda task: task.pass_name != "grad_weight", **GATHERING}
SCHEDULE = Schedule(plans, kernels, "gemm", reads_prefix=True, needs=_NEEDS, fuses=FUSIBLE)
