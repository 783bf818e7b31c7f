"""Implicit GEMM whose tiles arrive by TMA, in all three passes: no address and no mask in the loop."""

import math
from collections.abc import Iterator
from dataclasses import replace

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import Boxes, Config, Launch, Plan, Work
from convgen.codegen.planning.problem import ConvProblem, Task
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import VECTOR_BYTES, View
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import cdiv, power_of_two
from convgen.codegen.schedules.gemm import left_box, pointers, pointers_weight
from convgen.codegen.schedules.gemm.pointers import halvings, taps_by_phase, window_kernel
from convgen.codegen.schedules.gemm.pointers_weight import box_arguments, weight_kernel
from convgen.codegen.schedules.gemm.tiles import Tile, box, box_counts, summed_box, tiles
from convgen.codegen.schedules.helpers import partials, staging, tallies
from convgen.codegen.schedules.helpers.splits import splits
from convgen.codegen.schedules.schedule import Schedule

_MAX_DIMS = 3  # a descriptor has five axes
_LEAST_CHANNELS = 16  # per group; below that, folding taps into the sum wastes less
_MAX_COORDINATE = 2**30  # they are 32 bits wide


def kernels(task: Task) -> Iterator[Kernel]:
    yield from staging.staging_kernels(task)
    if task.pass_name == "grad_weight":
        yield from (weight_kernel("tma_weight", task), partials.REDUCE)
    else:
        yield from (window_kernel("tma", task), *tallies.kernels(task))


def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    for staged in staging.stagings(problem):
        yield from (_weight_plans if problem.pass_name == "grad_weight" else _window_plans)(staged, target)


def _window_plans(staged: staging.Staged, target: Target) -> Iterator[Plan]:
    problem = staged.problem
    channels, columns = (view.shape[1] // problem.groups for view in (problem.source, problem.result))
    summed, flat = staging.summed_axis(problem), problem.weight.merged(2)
    if flat is None:
        return
    # Tensor cores transpose 16-bit tiles only.
    inner = summed if flat.strides[summed] == 1 or flat.itemsize > 2 else 1 - summed
    weight = _descriptor(flat, (2, 1 - inner, inner), (problem.out_per_group, problem.in_per_group)[inner])
    x = _channels_last(problem.source, channels)
    if x is None or weight is None:
        return

    sizes = (problem.x.shape[0], *base.positions_per_phase(problem))
    taps, phases = taps_by_phase(problem), math.prod(base.phases(problem))
    kernel = window_kernel("tma", problem.task)
    shared = {**base.window_arguments(problem, overhang=256), **base.result_arguments(problem)}
    for tile, shape in _window_tilings(problem, target, sizes, columns, channels):
        if problem.groups > 1 and channels % tile.k:
            continue  # the last box would reach into the next group
        if shape[0] > 1 and problem.task.tiles_by_sample:
            continue
        if problem.totals and tile.m * tile.n > 64 * 32 * tile.warps:
            continue  # its sums are transposed, and tallying so many of them would spill
        blocks = math.prod(box_counts(sizes, shape)) * cdiv(columns, tile.n) * problem.groups
        steps = sum(number * count for count, number in taps.items()) * cdiv(channels, tile.k)
        arguments = {
            **shared,
            **tile.arguments,
            **box_arguments(sizes, shape),
            "x_boxes": Boxes(x, (*shape, tile.k)),
            "weight_boxes": Boxes(weight, (1, tile.n, tile.k) if inner == summed else (1, tile.k, tile.n)),
            "WEIGHT_IN_LAST": inner == summed,
            "HALVINGS": halvings(problem, tile),
        }
        work = Work(
            nbytes=base.traffic(problem),
            flops=problem.flops,
            issued_flops=blocks * steps * tile.flops,
            unit=problem.matrix_unit,
            trips=max(steps / phases, 1),
            issue=tile.issue(problem.matrix_unit, _instructions(problem)),
            fed_bytes=sum(pointers.factor_bytes(problem, math.prod(box_counts(sizes, shape)), cdiv(columns, tile.n)))
            + base.operand_bytes(problem),
            once=250 + pointers.store_instructions(problem, tile),
        )
        main = Launch(kernel, blocks * phases, arguments, base.written(problem), work, tile.warps, tile.stages, "main")
        main, *merging = tallies.tallied(problem, main, math.prod(box_counts(sizes, shape)) * phases)
        yield _plan(staged, target, tile, main, tuple(merging), {})


def _window_tilings(
    problem: ConvProblem, target: Target, sizes: tuple[int, ...], columns: int, channels: int
) -> Iterator[tuple[Tile, tuple[int, ...]]]:
    """Each tile, with the box of positions that fills its rows."""
    for tile in tiles(problem, target, math.prod(sizes), max(columns, left_box.ON_THE_RIGHT), channels, None):
        # A batch of one keeps the box within a sample, if that has the cells.
        shape = box(
            (1, *sizes[1:]) if problem.task.tiles_by_sample else sizes, tile.m, rows=not problem.result.channels_last
        )
        unsafe = left_box.through_registers(target, shape)
        if tile.n > max(power_of_two(columns), 16):
            # Empty columns pay only where they move the box to the right.
            if unsafe and tile.n == left_box.ON_THE_RIGHT:
                yield tile, shape
        elif unsafe and tile.n < left_box.ON_THE_RIGHT:
            yield from left_box.row_tilings(tile, sizes, shape)
        else:
            yield tile, shape


def _weight_plans(staged: staging.Staged, target: Target) -> Iterator[Plan]:
    problem = staged.problem
    channels, columns = problem.in_per_group, problem.out_per_group
    x, y = _channels_last(problem.x, channels), _channels_last(problem.y, columns)
    if x is None or y is None or x.itemsize > 2:  # both tiles are transposed
        return
    sizes, kernel = y.shape[:-1], weight_kernel("tma_weight", problem.task)
    for tile, shape in _weight_tilings(problem, target, sizes):
        steps = math.prod(box_counts(sizes, shape))
        blocks = cdiv(channels, tile.m) * problem.window.taps * cdiv(columns, tile.n) * problem.groups
        for split in splits(problem, target, blocks, steps, waves=(1, 2, 3, 4)):
            arguments = {
                **base.window_arguments(problem, split.sums),
                **base.per_axis("y_size_{}", sizes[1:]),
                **tile.arguments,
                **box_arguments(sizes, shape),
                "x_boxes": _batch_inward(Boxes(x, (*shape, tile.m))),
                "y_boxes": _batch_inward(Boxes(y, (*shape, tile.n))),
                "sums_ptr": split.sums,
                "boxes_per_split": split.steps,
                "IN": channels,
                "OUT": columns,
            }
            work = split.work(
                problem,
                blocks * steps * tile.flops,
                tile.issue("tensor", _instructions(problem) + 15),
                fed_bytes=sum(
                    pointers_weight.factor_bytes(
                        problem, cdiv(channels, tile.m) * problem.window.taps, cdiv(columns, tile.n)
                    )
                ),
                once=250 + pointers_weight.sums_instructions(tile),
            )
            main = Launch(kernel, blocks * split.count, arguments, (split.sums,), work, tile.warps, tile.stages, "main")
            if steps <= _MAX_COORDINATE:
                yield _plan(staged, target, tile, main, split.finish, {"waves": split.waves})


def _weight_tilings(
    problem: ConvProblem, target: Target, sizes: tuple[int, ...]
) -> Iterator[tuple[Tile, tuple[int, ...]]]:
    """Each tile, with the box of positions that a step sums over."""
    # Past y's end a box of x can still hold real cells, and a NaN there would meet y's zeros.
    exact = problem.window.taps > 1 or any(pad != (0, 0) for pad in problem.pads)
    for tile in tiles(problem, target, problem.in_per_group, problem.out_per_group, math.prod(sizes), None):
        shape = summed_box(sizes, tile.k, exact=exact)
        if left_box.through_registers(target, shape, summed=True):
            yield from left_box.summed_tilings(tile, sizes, shape, exact)
        else:
            yield tile, shape


def _plan(
    staged: staging.Staged, target: Target, tile: Tile, main: Launch, after: tuple[Launch, ...], config: Config
) -> Plan:
    launches = (*staged.launches, left_box.with_waits(main, tile, staged.problem.itemsize, target), *after)
    # How much of a single stage's waiting other programs hide is a guess, so it has to win a race.
    return Plan("tma", launches, {**tile.config, **staged.config, **config}, needs_timing=tile.stages == 1)


def _channels_last(view: View, per_group: int) -> View | None:
    return _descriptor(view, (0, *range(2, len(view.shape)), 1), per_group)


def _descriptor(view: View, order: tuple[int, ...], per_group: int) -> View | None:
    """The view with its axes in `order`, if TMA can read it so: aligned, contiguous at the end, and not broadcast."""
    if view.vector(order[-1], per_group) * view.itemsize != VECTOR_BYTES or view.span * view.itemsize >= 2**40:
        return None
    shape = tuple(view.shape[axis] for axis in order)
    strides = tuple(view.strides[axis] if view.shape[axis] > 1 else view.span for axis in order)
    return View(view.buffer, shape, strides, view.dtype) if view.span >= math.prod(shape) and all(strides) else None


def _batch_inward(boxes: Boxes) -> Boxes:
    """With the batch next to the channels, if a box spans samples."""
    view = boxes.view
    if boxes.box[0] == 1:
        return boxes
    shape, strides, sides = ((*n[1:-1], n[0], n[-1]) for n in (view.shape, view.strides, boxes.box))
    return Boxes(replace(view, shape=shape, strides=strides), sides)


def _instructions(problem: ConvProblem) -> float:
    """Per warp and step, besides arithmetic. Fitted to the machine code for sm_90."""
    return 70 + 8 * len(problem.window.axes)


def _is_wide(task: Task) -> bool:
    _, ins, outs = task.channels
    in_boxes = {"forward": [ins], "grad_input": [outs], "grad_weight": [ins, outs]}[task.pass_name]
    return all(count is None or count >= _LEAST_CHANNELS for count in in_boxes)


SCHEDULE = Schedule(
    plans,
    kernels,
    "tma",
    needs={
        f"at most {_MAX_DIMS} axes": lambda task: len(task.window.axes) <= _MAX_DIMS,
        "a stride of 1": lambda task: task.pass_name == "grad_input" or all(a.stride == 1 for a in task.window.axes),
        f"{_LEAST_CHANNELS} channels per group": _is_wide,
        "padding with zeros": lambda task: not task.window.has_modes,
    },
    problem_needs={
        "a GPU with TMA": lambda _, target: target.tma,
        "a 16-bit type or TF32": lambda problem, _: problem.matrix_unit in ("tensor", "tf32"),
        "shorter axes": lambda problem, _: max(problem.x.shape[0], *base.reaches(problem, 256)) <= _MAX_COORDINATE,
    },
    fuses=("totals",),
)
