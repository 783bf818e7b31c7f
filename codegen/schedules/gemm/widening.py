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
from convgen.codegen.schedules.helpers import partials, tallies
from convgen.codegen.schedules.helpers.splits import splits
from convgen.codegen.schedules.schedule import Schedule
from convgen.codegen.specs.window import Axis, Window

FEW = 8  # channels. With so many, loads are vectors in any schedule
_WARPS = 4
# A thread has one row or two. Only with two does Triton write their cells to shared memory as vectors.
_ROWS = (256, 128)
_MOST_CELLS = 640  # of a window. Its loads are unrolled
_MOST_SUMS = 128  # of a thread
_MOST_LOADS = 192  # of a thread with two rows. The assembler starts them early, and more would spill
_BUSY = 0.6  # the share of slots that can be used, since loads and stores, a third of the loop, issue more slowly


@dataclass(frozen=True)
class _Gathering:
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
    return groups in (None, 1) and few < FEW <= many and few * task.window.taps <= _MOST_CELLS


def _forms(task: Task) -> Iterator[tuple[Task, bool]]:
    """The tasks with few input channels that do its work, each with whether it is the task turned round."""
    if task.pass_name != "grad_input" and _is_narrow(task, 1):
        yield task, False
    can_turn = not task.window.has_modes and all(axis.stride == 1 for axis in task.window.axes)
    if task.pass_name != "forward" and can_turn and _is_narrow(task, 2):
        window = Window(tuple(map(_turned_axis, task.window.axes)), not task.window.flip)
        yield Task("forward" if task.pass_name == "grad_input" else "grad_weight", window, task.epilogue), True


def _turned_axis(axis: Axis) -> Axis:
    before, after = (None if pad is None else axis.extent - 1 - pad for pad in (axis.before, axis.after))
    return replace(axis, before=before, after=after)


def _turned(problem: ConvProblem, task: Task) -> ConvProblem:
    """With no stride, x is a convolution of y: by the mirrored weight, and with the rest of the window as padding."""
    pads = zip(problem.window.axes, problem.pads, strict=True)
    rest = tuple((axis.extent - 1 - before, axis.extent - 1 - after) for axis, (before, after) in pads)
    views = {"x": problem.y, "y": problem.x, "weight": problem.weight.swapped(0, 1)}
    return problem.replacing(pass_name=task.pass_name, window=task.window, pads=rest, **views)


def _kernel(task: Task) -> Kernel:
    if task.pass_name == "grad_weight":
        return pointers_weight.weight_kernel("widening_weight", task)
    return pointers.window_kernel("widening", task)


def kernels(task: Task) -> Iterator[Kernel]:
    for form, _ in _forms(task):
        yield _kernel(form)
        yield from [partials.REDUCE] if task.pass_name == "grad_weight" else tallies.kernels(task)


def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    for form, is_turned in _forms(problem.task):
        seen = _turned(problem, form) if is_turned else problem
        if seen.x.strides[-1] >= 2 * FEW:  # neighbouring threads would not share what they load
            continue
        for plan in (_weight_plans if form.pass_name == "grad_weight" else _window_plans)(seen, target):
            main = replace(plan.main, work=replace(plan.main.work, flops=problem.flops))
            # Turned round, the padding's zeros meet cells of x that no window has.
            zeros = is_turned and form.pass_name == "grad_weight"
            yield replace(plan, launches=(main, *plan.launches[1:]), multiplies_zeros=zeros)


def _gathering(problem: ConvProblem) -> _Gathering:
    x, last, before = problem.x, problem.window.axes[-1], problem.pads[-1][0]
    channels, vector = x.shape[1], 1
    is_contiguous = x.strides[-1] == channels and (channels == 1 or x.channels_last)
    if is_contiguous and x.aligned and last.dilation == 1 and last.mode == "zeros":
        starts = (last.stride * channels, x.shape[-1] * channels, x.strides[0], *x.strides[2:-1])
        vector = math.gcd(VECTOR_BYTES // x.itemsize, *starts)
    lead = -before * channels % vector
    run = cdiv(lead + last.size * channels, vector) * vector
    cells = problem.window.taps // last.size * run
    return _Gathering(vector, lead, run, cells, least_depth(x.itemsize) if cells <= 16 else 32)


def _arguments(problem: ConvProblem, gathering: _Gathering, tile: Tile, tiles: int, steps: int) -> Arguments:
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


def _shapes(problem: ConvProblem, target: Target, gathering: _Gathering, least: int) -> list[tuple[int, int]]:
    """The rows and columns of the tiles worth ranking."""
    widths = {min(max(power_of_two(problem.y.shape[1]), least), most) for most in (64, 128)}
    heights = _ROWS[2 * gathering.cells > _MOST_LOADS * gathering.vector :]
    return [shape for shape in product(heights, sorted(widths)) if target.only_tile in (None, shape)]


def _window_plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    gathering, (batch, columns, *sizes), size = _gathering(problem), problem.y.shape, problem.itemsize
    samples, rows = batch if problem.task.tiles_by_sample else 1, batch * math.prod(sizes)
    for height, width in _shapes(problem, target, gathering, 16):
        tile, tiles = Tile(height, width, gathering.depth, _WARPS, 1), samples * cdiv(rows // samples, height)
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
            issue=_issue(problem, instructions, flops),
            fed_bytes=(rows * blocks * gathering.cells + cdiv(tiles, steps) * math.prod(problem.weight.shape)) * size
            + base.operand_bytes(problem),
            l2_bytes=2 * blocks * problem.x.nbytes + base.operand_bytes(problem),
            once=100 + gathering.padded * width / 8,
        )
        arguments = {
            **base.window_arguments(problem, tiles * height, problem.x.span + 8 * _MOST_CELLS, overhang=height),
            **base.result_arguments(problem),
            **base.weight_arguments(problem),
            **_arguments(problem, gathering, tile, tiles, steps),
            "HALVINGS": pointers.halvings(problem, tile),
            "tiles_per_sample": tiles // samples,
        }
        main = Launch(_kernel(problem.task), programs, arguments, base.written(problem), work, _WARPS, 1, "main")
        yield Plan("widening", tallies.tallied(problem, main, tiles), tile.config)


def _weight_plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    gathering, y, size = _gathering(problem), problem.y, problem.itemsize
    rows, columns = math.prod(y.shape) // y.shape[1], y.shape[1]
    vector = max(y.vector(1), y.vector(-1)) if size == 2 else 1
    for height, width in _shapes(problem, target, gathering, 64):
        tile, tiles = Tile(height, width, gathering.depth, _WARPS, 1), cdiv(rows, height)
        loads = height * width / (32 * _WARPS * vector)  # of y, by a thread
        if width * gathering.padded / (32 * _WARPS) + loads * (2 + vector * size / 4) > _MOST_SUMS + 56:
            continue
        blocks, flops = cdiv(columns, width), 2 * height * width * gathering.padded
        instructions = gathering.instructions(problem, height) + loads * (6 if _is_flat(problem) else 25)
        for split in splits(problem, target, blocks, tiles, waves=(2, 4) if height > 128 else (3, 6)):
            counts = (split.sums, tiles * height, problem.x.span + 8 * _MOST_CELLS)
            arguments = {
                **base.window_arguments(problem, *counts, overhang=height),
                **base.strided("y", y),
                **_arguments(problem, gathering, tile, tiles, split.steps),
                "Y_CHANNELS_FIRST": not y.channels_last,
                "IN": problem.x.shape[1],
                "OUT": columns,
                "sums_ptr": split.sums,
            }
            work = split.work(
                problem,
                tiles * blocks * flops,
                _issue(problem, instructions, flops),
                fed_bytes=rows * blocks * gathering.cells * size + y.nbytes,
                l2_bytes=2 * blocks * problem.x.nbytes + y.nbytes,
                once=100 + gathering.padded * width / 12,
            )
            main = Launch(
                _kernel(problem.task), blocks * split.count, arguments, (split.sums,), work, _WARPS, 1, "main"
            )
            yield Plan("widening", (main, *split.finish), {**tile.config, "waves": split.waves})


def _issue(problem: ConvProblem, instructions: float, flops: int) -> float:
    return instructions / _BUSY / (flops / _WARPS / (1024 * TENSOR_UNITS[problem.matrix_unit]))


_NEED = f"one group, and a window of at most {_MOST_CELLS} cells over fewer than {FEW} channels"
SCHEDULE = Schedule(
    plans,
    kernels,
    "widening",
    needs={_NEED: lambda task: any(_forms(task))},
    problem_needs={"a 16-bit or 8-bit type, or TF32": lambda problem, _: problem.matrix_unit in TENSOR_UNITS},
    fuses=("totals",),
)
