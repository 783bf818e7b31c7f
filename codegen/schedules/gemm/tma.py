"""Forward and input gradient as an implicit GEMM whose tiles arrive by TMA: no address and no mask in the loop."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.emit.walk import walks
from convgen.codegen.planning.plan import Boxes, Config, Launch, Plan, Work
from convgen.codegen.planning.problem import ConvProblem, Task
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import VECTOR_BYTES
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import Arguments, cdiv, power_of_two
from convgen.codegen.schedules.gemm import descriptors, left_box, pointers
from convgen.codegen.schedules.gemm.descriptors import Shape
from convgen.codegen.schedules.gemm.pointers_weight import box_arguments
from convgen.codegen.schedules.gemm.tiles import Tile, box, box_counts, least_depth, tiles
from convgen.codegen.schedules.helpers import staging, tallies
from convgen.codegen.schedules.schedule import Schedule

_MOST_STAGES = 8


def kernels(task: Task) -> Iterator[Kernel]:
    yield from (*staging.staging_kernels(task), *tallies.kernels(task), *(_kernel(task, way) for way in _ways(task)))


def _ways(task: Task) -> list[Config]:
    """To store through pointers, to store by TMA, and to do that in programs that stay for many tiles."""
    # Only loops of one length can be flattened, and only those that have no branch.
    is_even = not (task.prefix or any(walk.ragged for walk in walks(task.window, task.pass_name == "grad_input")))
    ways: list[Config] = [{}, {"tma_store": 1}, {"tma_store": 1, "persistent": 1}]
    return ways[: 2 + is_even]


def _kernel(task: Task, way: Config) -> Kernel:
    return pointers.window_kernel("tma", task, **descriptors.options(task), **dict.fromkeys(way, True))


def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    for staged in staging.stagings(problem):
        yield from _staged_plans(staged, target)


def _staged_plans(staged: staging.Staged, target: Target) -> Iterator[Plan]:
    problem = staged.problem
    channels, columns = (view.shape[1] // problem.groups for view in (problem.source, problem.result))
    summed, flat = staging.summed_axis(problem), problem.weight.merged(2)
    if flat is None:
        return
    # Tensor cores transpose 16-bit tiles only.
    inner = summed if flat.strides[summed] == 1 or flat.itemsize != 2 else 1 - summed
    by_tap = flat.swapped(0, 2).swapped(1, 2) if inner else flat.swapped(0, 2)
    weight = descriptors.descriptor(by_tap, (problem.out_per_group, problem.in_per_group)[inner])
    sources = descriptors.sources(problem)
    if sources is None or weight is None:
        return

    sizes = (problem.x.shape[0], *base.positions_per_phase(problem))
    shared = {**base.window_arguments(problem, overhang=256), **base.result_arguments(problem)}
    shared |= descriptors.size_arguments(problem)
    for tile, shape in _tilings(problem, target, sizes, columns, channels):
        if (problem.groups > 1 or sources["x_boxes"].is_split[-1]) and channels % tile.k:
            continue  # the last box would reach into the next group, or the next cell
        if shape[0] > 1 and problem.task.tiles_by_sample:
            continue
        if problem.totals and tile.sums > 64:
            continue  # its sums are transposed, and tallying so many of them would spill
        arguments = {
            **shared,
            **tile.arguments,
            **box_arguments(sizes, shape),
            **{name: cells.boxes(shape, tile.k) for name, cells in sources.items()},
            "weight_boxes": Boxes(weight, (1, tile.n, tile.k) if inner == summed else (1, tile.k, tile.n)),
            "WEIGHT_IN_LAST": inner == summed,
        }
        for way in _ways(problem.task):
            if main := _launch(problem, target, tile, shape, way, arguments):
                main, *merging = tallies.tallied(
                    problem, main, _row_blocks(problem, shape) * math.prod(base.phases(problem))
                )
                launches = (*staged.launches, left_box.with_waits(main, tile, problem.itemsize, target), *merging)
                # How much waiting a single stage has, and how much a persistent loop hides, are guesses.
                is_guessed = tile.stages == 1 or "persistent" in way
                yield Plan("tma", launches, {**tile.config, **staged.config, **way}, needs_timing=is_guessed)


def _launch(
    problem: ConvProblem, target: Target, tile: Tile, shape: Shape, way: Config, arguments: Arguments
) -> Launch | None:
    channels, columns = (view.shape[1] // problem.groups for view in (problem.source, problem.result))
    storing = _box_stores(problem, tile, shape) if way else {"HALVINGS": pointers.halvings(problem, tile)}
    if storing is None:
        return None
    rows, phases = _row_blocks(problem, shape), math.prod(base.phases(problem))
    blocks = rows * cdiv(columns, tile.n) * problem.groups
    steps = sum(number * count for count, number in pointers.taps_by_phase(problem).items()) * cdiv(channels, tile.k)
    programs, stages = blocks * phases, tile.stages
    if "persistent" in way:
        programs, stages = _staying(problem, target, tile)
        if programs >= blocks * phases or stages < 3 or tile.n < left_box.ON_THE_RIGHT:
            return None
    each = cdiv(blocks * phases, programs)
    as_computed = replace(tile, m=tile.n, n=tile.m) if tile.n >= left_box.ON_THE_RIGHT else tile
    finishing = (
        tile.sums * (1 + base.epilogue_instructions(problem)) if way else pointers.store_instructions(problem, tile)
    )
    work = Work(
        nbytes=base.traffic(problem),
        flops=problem.flops,
        issued_flops=blocks * steps * tile.flops,
        unit=problem.matrix_unit,
        trips=max(steps / phases, 1) * each,
        issue=as_computed.issue(problem.matrix_unit, loop_instructions(problem) + 30 * (each > 1)),
        fed_bytes=sum(pointers.factor_bytes(problem, rows, cdiv(columns, tile.n))) + base.operand_bytes(problem),
        once=150 + each * (100 + finishing),
        tiles=blocks * phases / programs,
    )
    arguments = {**arguments, **storing, "tiles": blocks * phases}
    return Launch(
        _kernel(problem.task, way), programs, arguments, base.written(problem), work, tile.warps, stages, "main"
    )


def _row_blocks(problem: ConvProblem, shape: Shape) -> int:
    return math.prod(box_counts((problem.x.shape[0], *base.positions_per_phase(problem)), shape))


def _box_stores(problem: ConvProblem, tile: Tile, shape: Shape) -> Arguments | None:
    """Through a stride, each phase of an input gradient is one rest of a split axis."""
    result, groups = problem.result, problem.groups
    steps = [axis.stride if problem.transposed else 1 for axis in problem.window.axes]
    if (groups > 1 or steps[-1] > 1) and result.shape[1] // groups % tile.n:
        return None  # the last box would reach into the next group, or the next cell
    # With no addresses to hold, only whole tiles crowd the registers: those of operands, and a second result.
    is_crowded = problem.like_result or problem.totals or len(base.written(problem)) > 1
    halvings = pointers.halvings(problem, tile) if is_crowded else 0
    stores: Arguments = {"HALVINGS": halvings, "preactivation_boxes": None}
    for name, view in zip(("y_boxes", "preactivation_boxes"), base.written(problem), strict=False):
        cells = descriptors.cells(view, groups, steps, [step > 1 for step in steps])
        if cells is None or (tile.n >> halvings) * view.itemsize < VECTOR_BYTES:
            return None
        stores[name] = cells.boxes(shape, tile.n >> halvings)
    return stores


def _staying(problem: ConvProblem, target: Target, tile: Tile) -> tuple[int, int]:
    """The programs and stages of a persistent loop. Its result has shared memory of its own, beside the stages'."""
    resident = 8 // tile.warps
    held = sum(view.itemsize for view in (*base.written(problem), *problem.like_result.values())) * tile.m * tile.n
    sums = 4 * tile.m * tile.n  # they pass through it to meet an operand, or to be tallied
    held = max(held, sums * bool(problem.like_result)) + sums * bool(problem.totals)
    room = (target.shared_bytes - 4096) // resident - held
    return resident * target.multiprocessors, min(room // ((tile.m + tile.n) * tile.k * problem.itemsize), tile.stages)


def _tilings(
    problem: ConvProblem, target: Target, sizes: Shape, columns: int, channels: int
) -> Iterator[tuple[Tile, Shape]]:
    """Each tile, with the box of positions that fills its rows."""
    # A batch of one keeps the box within a sample, if that has the cells.
    within = (1, *sizes[1:]) if problem.task.tiles_by_sample else sizes
    found = tiles(problem, target, math.prod(sizes), max(columns, left_box.ON_THE_RIGHT), channels, None)
    for tile in (one for deepest in found for one in _depths(deepest, channels, problem.itemsize)):
        choose = partial(box, cells=tile.m, rows=not problem.result.channels_last)
        shape = descriptors.pinning(problem.task, within, choose)
        unsafe = left_box.through_registers(target, shape)
        if tile.n > max(power_of_two(columns), 16):
            # Empty columns pay only where they move the box to the right.
            if unsafe and tile.n == left_box.ON_THE_RIGHT:
                yield tile, shape
        elif unsafe and tile.n < left_box.ON_THE_RIGHT:
            yield from left_box.row_tilings(tile, sizes, shape)
        else:
            yield tile, shape


def _depths(tile: Tile, channels: int, itemsize: int) -> Iterator[Tile]:
    """The tile, and a shallower one if that leaves no step partly empty, as at 48 or 96 channels."""
    yield tile
    depth = math.gcd(tile.k, channels)
    if least_depth(itemsize) <= depth < tile.k:
        yield replace(tile, k=depth, stages=min(tile.stages * tile.k // depth, _MOST_STAGES))


def loop_instructions(problem: ConvProblem) -> float:
    """Per warp and step, besides arithmetic. Fitted to the machine code for sm_90."""
    options = descriptors.options(problem.task)
    return 70 + 8 * len(problem.window.axes) + 4 * len(options["split"]) + 6 * len(options["pinned"])


SCHEDULE = Schedule(
    plans,
    kernels,
    "tma",
    reads_prefix=True,
    needs={"a forward pass or an input gradient": lambda task: task.pass_name != "grad_weight", **descriptors.NEEDS},
    problem_needs=descriptors.PROBLEM_NEEDS,
    fuses=("totals",),
)
