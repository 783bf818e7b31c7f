"""From few channels to many: a thread gathers its position's whole window, and the weight stays in the program.

That is a first layer's forward pass and weight gradient. Turned round, it is also a last layer's backward pass.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import Launch, Plan, Work
from convgen.codegen.planning.problem import ConvProblem, Task
from convgen.codegen.planning.target import TENSOR_UNITS, Target
from convgen.codegen.planning.view import VECTOR_BYTES
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import Arguments, cdiv, power_of_two
from convgen.codegen.schedules.gemm import pointers, pointers_weight
from convgen.codegen.schedules.gemm.tiles import Tile, copies_of_sums, least_depth
from convgen.codegen.schedules.helpers import folding, partials, tallies
from convgen.codegen.schedules.helpers.splits import splits
from convgen.codegen.schedules.schedule import AT_MOST_32_BITS, Schedule
from convgen.codegen.specs.window import Axis, Window

FEW = 8  # channels. With so many, loads are vectors in any schedule
WARPS = 4
# A thread has one row or two. Only with two does Triton write their cells to shared memory as vectors.
_ROWS = (256, 128)
MOST_CELLS = 640  # of a window. Its loads are unrolled
_MOST_SUMS = 128  # of a thread
_MOST_LOADS = 192  # of a thread with two rows. The assembler starts them early, and more would spill
_MOST_MULTIPLY_ADDS = 2048  # of a thread in a step, off the tensor cores. With more, their factors spill
_PER_MULTIPLY_ADD = 1.12  # instructions, with the loads of its factors from shared memory
_BUSY = 0.6  # the share of slots that can be used, since loads and stores, a third of the loop, issue more slowly


@dataclass(frozen=True)
class Gathering:
    """How a window's cells are loaded. `emit/windows.py` has the terms."""

    vector: int
    lead: int
    run: int
    cells: int  # of a whole window, rounded out
    depth: int  # of a part

    @property
    def padded(self) -> int:
        return cdiv(self.cells, self.depth) * self.depth

    def instructions(self, problem: ConvProblem, rows: int) -> float:
        """Per warp and tile, to find the rows and bring their windows to the tensor cores. Fitted to sm_90."""
        passing = 0.5 + 0.5 * (self.vector == 1) if rows > 128 else 1.8
        return rows / 128 * (30 * len(problem.window.axes) + 3.5 * self.cells / self.vector + passing * self.padded)


def _is_narrow(task: Task, end: int) -> bool:
    """`end` is 1 for the input's channels, and 2 for the output's."""
    groups, few, many = task.channels[0], task.channels[end] or 1, task.channels[3 - end] or FEW
    return groups in (None, 1) and few < FEW <= many and few * task.window.taps <= MOST_CELLS


def _forms(task: Task) -> Iterator[tuple[Task, bool]]:
    """The tasks with few input channels that do its work, each with whether it is the task turned round."""
    if task.pass_name != "grad_input" and _is_narrow(task, 1):
        yield task, False
    if can_turn(task) and not folding.is_needed(task):
        yield turned_task(task), True


def can_turn(task: Task) -> bool:
    return task.pass_name != "forward" and all(axis.stride == 1 for axis in task.window.axes) and _is_narrow(task, 2)


def turned_task(task: Task) -> Task:
    """Its result is x with the padding that repeats cells."""
    window = Window(tuple(map(_turned_axis, folding.without_modes(task.window).axes)), not task.window.flip)
    return Task("forward" if task.pass_name == "grad_input" else "grad_weight", window, task.epilogue)


def _turned_axis(axis: Axis) -> Axis:
    before, after = (None if pad is None else axis.extent - 1 - pad for pad in (axis.before, axis.after))
    return replace(axis, before=before, after=after)


def turned(problem: ConvProblem) -> ConvProblem:
    """With no stride, x is a convolution of y: by the mirrored weight, and with the rest of the window as padding."""
    task, pads = turned_task(problem.task), zip(problem.window.axes, folding.unfolded(problem).pads, strict=True)
    rest = tuple((axis.extent - 1 - before, axis.extent - 1 - after) for axis, (before, after) in pads)
    views = {"x": problem.y, "y": problem.x, "weight": problem.weight.swapped(0, 1)}
    return problem.replacing(pass_name=task.pass_name, window=task.window, pads=rest, **views)


def _kernel(task: Task, given: Task | None = None) -> Kernel:
    """`given` is the task before it was turned round."""
    if task.pass_name == "grad_weight":
        y_modes = given and given.window.has_modes and folding.modes_of(given.window)
        return pointers_weight.weight_kernel("widening_weight", task, y_modes=y_modes)
    return pointers.window_kernel("widening", task)


def kernels(task: Task) -> Iterator[Kernel]:
    for form, is_turned in _forms(task):
        yield _kernel(form, task if is_turned else None)
        yield from [partials.REDUCE] if task.pass_name == "grad_weight" else tallies.kernels(task)


def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    for form, is_turned in _forms(problem.task):
        seen, is_weight = turned(problem) if is_turned else problem, form.pass_name == "grad_weight"
        if seen.x.strides[-1] >= 2 * FEW:  # neighbouring threads would not share what they load
            continue
        if is_weight and problem.matrix_unit not in TENSOR_UNITS:  # a thread would hold its factors for a whole tile
            continue
        given = problem if is_turned and problem.window.has_modes else None
        for plan in _weight_plans(seen, target, given) if is_weight else _window_plans(seen, target):
            main = replace(plan.main, work=replace(plan.main.work, flops=problem.flops))
            # Turned round, the padding's zeros meet cells of x that no window has.
            yield replace(plan, launches=(main, *plan.launches[1:]), multiplies_zeros=is_turned and is_weight)


def gathering_of(problem: ConvProblem) -> Gathering:
    x, last, before = problem.x, problem.window.axes[-1], problem.pads[-1][0]
    channels, vector = x.shape[1], 1
    is_contiguous = x.strides[-1] == channels and (channels == 1 or x.channels_last)
    if is_contiguous and x.aligned and last.dilation == 1 and last.mode == "zeros":
        starts = (last.stride * channels, x.shape[-1] * channels, x.strides[0], *x.strides[2:-1])
        vector = math.gcd(VECTOR_BYTES // x.itemsize, *starts)
    lead = -before * channels % vector
    run = cdiv(lead + last.size * channels, vector) * vector
    cells = problem.window.taps // last.size * run
    return Gathering(vector, lead, run, cells, least_depth(x.itemsize) if cells <= 16 else 32)


def arguments_of(problem: ConvProblem, gathering: Gathering, tile: Tile, tiles: int, steps: int) -> Arguments:
    x, vector = problem.x, gathering.vector
    return {
        **base.strided("x", x, in_units=False),
        "x_stride_n": x.strides[0] // vector,
        **base.per_axis("x_stride_{}", (stride // vector for stride in x.strides[2:])),
        **tile.arguments,
        "X_STEP": x.strides[-1],
        "VECTOR": vector,
        "LEAD": gathering.lead,
        "RUN": gathering.run,
        "FLAT": _is_flat(problem),
        "row_count": math.prod(problem.y.shape[2:]) * (1 if problem.task.tiles_by_sample else x.shape[0]),
        "tiles": tiles,
        "steps": steps,
    }


def _is_flat(problem: ConvProblem) -> bool:
    """Whether the last axis's stride leads through all positions that a tile can span."""
    if problem.task.tells_samples_apart and not problem.task.tiles_by_sample:
        return False
    named = problem.like_result.items()
    views = [problem.y, *(view for name, view in named if problem.epilogue.operand(name).per != "sample")]
    spanned = (view.merged(2) if problem.task.tiles_by_sample else view.swapped(0, 1).merged(1) for view in views)
    return all(flat and flat.strides[-1] == view.strides[-1] for flat, view in zip(spanned, views, strict=True))


def _shapes(problem: ConvProblem, target: Target, gathering: Gathering, least: int) -> list[tuple[int, int]]:
    """The rows and columns of the tiles worth ranking."""
    widths = {
        min(max(power_of_two(problem.y.shape[1]), least), most)
        for most in ((64, 128) if problem.matrix_unit in TENSOR_UNITS else (32, 64))
    }
    heights = _ROWS[2 * gathering.cells > _MOST_LOADS * gathering.vector :]
    shapes = (shape for shape in product(heights, sorted(widths)) if target.only_tile in (None, shape))
    return [(m, n) for m, n in shapes if not _is_too_long(problem, 2 * m * n * gathering.padded)]


def _window_plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    gathering, (batch, columns, *sizes), size = gathering_of(problem), problem.y.shape, problem.itemsize
    samples, rows = batch if problem.task.tiles_by_sample else 1, batch * math.prod(sizes)
    for height, width in _shapes(problem, target, gathering, 16):
        tile, tiles = Tile(height, width, gathering.depth, WARPS, 1), samples * cdiv(rows // samples, height)
        shared = (gathering.padded * width + height * max(tile.k, 2 * width)) * size
        is_plain = size == 2 and _is_flat(problem) and not (problem.like_result or problem.totals)
        if shared > target.shared_bytes or tile.sums * copies_of_sums(problem) * (2 - is_plain) > _MOST_SUMS:
            continue
        blocks, resident = cdiv(columns, width), min(target.shared_bytes // shared, 2 if tile.sums > 64 else 3)
        steps = cdiv(tiles * blocks, target.multiprocessors * resident)
        programs, flops = cdiv(tiles, steps) * blocks, 2 * height * width * gathering.padded
        instructions = gathering.instructions(problem, height) + tile.sums * (1.5 + base.epilogue_instructions(problem))
        if not (problem.y.channels_last and _is_flat(problem)):
            instructions += pointers.store_instructions(problem, tile)
        work = Work(
            nbytes=base.traffic(problem),
            issued_flops=tiles * blocks * flops,
            unit=problem.matrix_unit,
            trips=steps,
            issue=issue_load(problem, instructions, flops),
            fed_bytes=(rows * blocks * gathering.cells + cdiv(tiles, steps) * math.prod(problem.weight.shape)) * size
            + base.operand_bytes(problem),
            l2_bytes=2 * blocks * problem.x.nbytes + base.operand_bytes(problem),
            once=100 + gathering.padded * width / 8,
        )
        arguments = {
            **base.window_arguments(problem, tiles * height, problem.x.span + 8 * MOST_CELLS, overhang=height),
            **base.result_arguments(problem),
            **base.weight_arguments(problem),
            **arguments_of(problem, gathering, tile, tiles, steps),
            "HALVINGS": pointers.halvings(problem, tile),
            "tiles_per_sample": tiles // samples,
        }
        main = Launch(_kernel(problem.task), programs, arguments, base.written(problem), work, WARPS, 1, "main")
        yield Plan("widening", tallies.tallied(problem, main, tiles), tile.config)


def _weight_plans(problem: ConvProblem, target: Target, given: ConvProblem | None) -> Iterator[Plan]:
    """`given` is the problem before it was turned round, if its padding repeats cells of what is now y."""
    gathering, y, size = gathering_of(problem), problem.y, problem.itemsize
    batch, columns, *sizes = (folding.unfolded(given).x if given else y).shape
    rows, is_flat = batch * math.prod(sizes), _is_flat(problem) and not given
    vector = max(y.vector(1), 1 if given else y.vector(-1))
    padding = folding.pad_arguments(folding.copying_pads(given)) if given else {}
    for height, width in _shapes(problem, target, gathering, 64):
        tile, tiles = Tile(height, width, gathering.depth, WARPS, 1), cdiv(rows, height)
        loads = height * width / (32 * WARPS * vector)  # of y, by a thread
        if width * gathering.padded / (32 * WARPS) + loads * (2 + vector * size / 4) > _MOST_SUMS + 56:
            continue
        blocks, flops = cdiv(columns, width), 2 * height * width * gathering.padded
        instructions = gathering.instructions(problem, height) + loads * (6 if is_flat else 25)
        for split in splits(problem, target, blocks, tiles, waves=(2, 4) if height > 128 else (3, 6)):
            counts = (split.sums, tiles * height, problem.x.span + 8 * MOST_CELLS)
            arguments = {
                **base.window_arguments(problem, *counts, overhang=height),
                **base.strided("y", y),
                **arguments_of(problem, gathering, tile, tiles, split.steps),
                **base.per_axis("padded_size_{}", sizes),
                **padding,
                "row_count": rows,
                "Y_CHANNELS_FIRST": not y.channels_last,
                "IN": problem.x.shape[1],
                "OUT": columns,
                "sums_ptr": split.sums,
            }
            work = split.work(
                problem,
                tiles * blocks * flops,
                issue_load(problem, instructions, flops),
                fed_bytes=rows * blocks * gathering.cells * size + rows * columns * size,
                l2_bytes=2 * blocks * problem.x.nbytes + y.nbytes,
                once=100 + gathering.padded * width / 12,
            )
            kernel = _kernel(problem.task, given.task if given else None)
            main = Launch(kernel, blocks * split.count, arguments, (split.sums,), work, WARPS, 1, "main")
            yield Plan("widening", (main, *split.finish), {**tile.config, "waves": split.waves})


def issue_load(problem: ConvProblem, instructions: float, flops: int) -> float:
    if problem.matrix_unit not in TENSOR_UNITS:
        return _PER_MULTIPLY_ADD + instructions / (flops / WARPS / 64)
    return instructions / _BUSY / (flops / WARPS / (1024 * TENSOR_UNITS[problem.matrix_unit]))


def _is_too_long(problem: ConvProblem, flops: int) -> bool:
    """Off the tensor cores, a step's products are unrolled into one instruction for each multiply-add."""
    return problem.matrix_unit not in TENSOR_UNITS and flops / WARPS / 64 > _MOST_MULTIPLY_ADDS


_NEED = f"one group, and a window of at most {MOST_CELLS} cells over fewer than {FEW} channels"
SCHEDULE = Schedule(
    plans,
    kernels,
    "widening",
    needs={_NEED: lambda task: any(_forms(task))},
    problem_needs=AT_MOST_32_BITS,
    fuses=("totals",),
)
