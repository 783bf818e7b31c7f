"""From many channels to few: the taps of the last two axes become columns, so that each cell is loaded once.

That is a last layer's forward pass, and a first layer's input gradient. `emit/lines.py` has the terms.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.emit.walk import walks
from convgen.codegen.planning.plan import Launch, Plan, Work
from convgen.codegen.planning.problem import ConvProblem, Task
from convgen.codegen.planning.target import TENSOR_UNITS, Target
from convgen.codegen.planning.view import VECTOR_BYTES, View
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import cdiv, power_of_two
from convgen.codegen.schedules.gemm import pointers
from convgen.codegen.schedules.gemm.tiles import Tile, least_depth
from convgen.codegen.schedules.gemm.widening import FEW
from convgen.codegen.schedules.helpers import staging
from convgen.codegen.schedules.schedule import Schedule
from convgen.codegen.specs.window import Axis, Window

_LEAST_WIDE = 16  # channels
_MOST_COLUMNS = 64  # for one tap on h
_LEAST_COLUMNS = 16  # of a product
_MOST_HALO = 24
_MOST_SUMS = {16: 164, 32: 128}  # of a thread, by a warp's rows. Past 128 a few spill, but 16 rows are the fewest
_MOST_PRODUCTS = 48  # in a step, which is unrolled


@dataclass(frozen=True)
class _Reach:
    """On one of the last two axes."""

    halo: int  # cells that come before the first one that finishes a position
    count: int  # cells that finish positions
    first: int
    early: int  # by how much positions lag behind the stride's multiples


def _reach(problem: ConvProblem, index: int) -> _Reach:
    axis, before, size = problem.window.axes[index], problem.pads[index][0], problem.result.shape[index]
    lead, halo = before if problem.transposed else axis.extent - 1 - before, (axis.extent - 1) // axis.stride
    return _Reach(halo, cdiv(lead % axis.stride + size, axis.stride), lead // axis.stride - halo, lead % axis.stride)


def _with_lines(task: Task) -> Task:
    axes = task.window.axes
    return task if len(axes) > 1 else replace(task, window=replace(task.window, axes=(Axis(), *axes)))


def _suits(task: Task) -> bool:
    groups, *ends = task.channels
    many, few = ends[:: -1 if task.pass_name == "grad_input" else 1]
    is_narrow = groups in (None, 1) and (few or 1) < FEW and (many or _LEAST_WIDE) >= _LEAST_WIDE
    return is_narrow and task.pass_name != "grad_weight" and task.window.sizes[-1] * (few or 1) <= _MOST_COLUMNS


def _spreads(task: Task) -> bool:
    *_, down, across = _with_lines(task).window.axes
    is_steady = task.pass_name == "grad_input" or down.stride == across.stride == 1
    is_short = across.extent - 1 <= _MOST_HALO * across.stride and max(down.size, down.stride, across.stride) <= 16
    return is_steady and is_short and down.dilation == 1 and 1 in (across.stride, across.dilation)


def kernels(task: Task) -> Iterator[Kernel]:
    yield from (pointers.window_kernel("narrowing", _with_lines(task)), *staging.staging_kernels(task))


def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    name, source = "y" if problem.transposed else "x", problem.source
    before, config = tuple[Launch, ...](), {"repack": 0}
    if packed := staging.packed(source, 1):
        problem, before, config = problem.replacing(**{name: packed[0]}), (packed[1],), {"repack": 1}
    if staging.source_access(problem).vector * source.itemsize < VECTOR_BYTES // 2:
        return
    problem = problem if len(problem.window.axes) > 1 else _in_two_axes(problem)
    for tile in _tiles(problem, target):
        for waves in (1, 2, 4):
            yield Plan(
                "narrowing", (*before, _launch(problem, target, tile, waves)), {**tile.config, **config, "waves": waves}
            )


def _in_two_axes(problem: ConvProblem) -> ConvProblem:
    """The samples become the lines, unless they have operands of their own."""

    def restated(view: View, moves: bool = not problem.task.tells_samples_apart) -> View:
        shape, strides = ((n[0], n[1], unit, n[2]) for n, unit in ((view.shape, 1), (view.strides, 0)))
        return view.reshaped(shape, strides).swapped(0, 2 * moves)

    views = {"x": problem.x, "y": problem.y, **problem.like_result, **problem.like_input}
    views = {name: restated(view) for name, view in views.items()} | {"weight": restated(problem.weight, False)}
    window = Window((Axis(), *problem.window.axes), problem.window.flip)
    return problem.replacing(window=window, pads=((0, 0), *problem.pads), **views)


def _taps(problem: ConvProblem, columns: int) -> int:
    """On h, as they are multiplied: in twos, but for an odd one that has the columns for a product of its own."""
    down = problem.window.axes[-2]
    taps = max(down.size, down.stride)
    return taps if columns >= _LEAST_COLUMNS else taps + taps % 2


def _pieces(problem: ConvProblem, depth: int) -> int:
    """The tiles of x that a step loads."""
    outer = walks(problem.window, problem.transposed)[:-2]
    return math.prod(walk.taps for walk in outer) * cdiv(problem.source.shape[1], depth)


def _tiles(problem: ConvProblem, target: Target) -> Iterator[Tile]:
    """`n` is the columns of one tap on h."""
    size, channels = problem.itemsize, problem.source.shape[1]
    columns = max(power_of_two(problem.window.sizes[-1] * problem.result.shape[1]), 8)
    depth = max(math.gcd(channels, 128 // size), least_depth(size))
    pieces, taps = _pieces(problem, depth), _taps(problem, columns)
    for rows, warps in ((128, 4), (128, 8), (64, 4)):
        if target.only_tile not in (None, (rows, columns)) or pieces * cdiv(taps, 2) > _MOST_PRODUCTS:
            continue
        # In tensor memory, each piece's products get sums of their own.
        if problem.matrix_unit in TENSOR_UNITS and pieces * taps * rows * columns > target.most_sums:
            continue
        # A prologue leaves all of a step's tiles in registers.
        held = (taps * columns + pieces * depth * size / 4 * bool(problem.prologue)) * rows / (32 * warps)
        room = target.shared_bytes - 4096 - taps * columns * pieces * depth * size - 4 * rows * columns
        stage = pieces * rows * depth * (size + 4 * base.prologue_tiles(problem))
        stages = max(min((room - target.shared_bytes // 2) // stage, 4), min(room // stage, 3))
        if held <= _MOST_SUMS[rows // warps] and stages >= 2:
            yield Tile(rows, columns, depth, warps, 2 if target.amd else stages)


def _launch(problem: ConvProblem, target: Target, tile: Tile, waves: int) -> Launch:
    source, result, across = problem.source, problem.result, problem.window.axes[-1]
    down, along = _reach(problem, -2), _reach(problem, -1)
    batch, pieces, taps = result.shape[0], _pieces(problem, tile.k), _taps(problem, tile.n)
    samples, phases = batch if problem.task.tiles_by_sample else 1, math.prod(base.phases(problem)[:-2])
    slots, lines = along.halo + along.count, batch * math.prod(base.positions_per_phase(problem)[:-2])
    tiles = samples * cdiv(lines // samples * slots - along.halo, tile.m - along.halo)
    # Each cut between programs loads the window's height again.
    length = cdiv(down.count, max(waves * target.multiprocessors * 8 // tile.warps // (tiles * phases), 1))
    segments, steps = cdiv(down.count, length), length + down.halo
    programs, flops = tiles * segments * phases, 2 * taps * pieces * tile.m * tile.n * tile.k

    block_c = power_of_two(result.shape[1])
    finished = block_c * tile.m * math.prod(axis.stride for axis in problem.window.axes[-2:]) / (32 * tile.warps)
    loads = pieces * tile.loads(tile.m, VECTOR_BYTES // source.itemsize)
    instructions = 100 + 8 * loads + 1.5 * taps * tile.sums + taps * pieces * tile.m * tile.k / tile.warps / 100
    instructions += finished * (2 * cdiv(across.size, across.stride) + 8 + base.epilogue_instructions(problem))
    instructions += pieces * tile.loads(tile.m, 1) * base.prologue_instructions(problem)
    # Only the rows and lines that lie in x, or fold into it, are loaded.
    sides = zip(problem.window.axes[-2:], (down.count + down.halo, slots), source.shape[-2:], strict=True)
    cells = math.prod(whole if axis.mode != "zeros" else min(size, whole) for axis, whole, size in sides)
    again = (1 + (tiles - samples) * along.halo / (lines * slots)) * (
        1 + (segments - 1) * down.halo / (down.count + down.halo)
    )
    loaded = cells * lines * phases * again * pieces // cdiv(source.shape[1], tile.k) * source.shape[1]
    work = Work(
        nbytes=base.traffic(problem),
        flops=problem.flops,
        issued_flops=programs * steps * flops,
        unit=problem.matrix_unit,
        trips=steps,
        # A step waits for its products before it adds them up.
        issue=0.5 + instructions / (flops / tile.warps / (1024 * TENSOR_UNITS[problem.matrix_unit])),
        fed_bytes=round(loaded * source.itemsize + programs * problem.weight.nbytes / phases)
        + base.operand_bytes(problem),
        once=400 + 8 * taps * pieces * tile.n * tile.k / (32 * tile.warps),
    )
    arguments = {
        **base.window_arguments(problem, (tiles + 1) * tile.m, overhang=tile.m + 2 * steps),
        **base.result_arguments(problem),
        **base.weight_arguments(problem),
        **base.input_arguments(problem, target),
        **tile.arguments,
        "BLOCK_C": block_c,
        "PAIRED": taps // 2 * 2,
        "slots": slots,
        "segments": segments,
        "length": length,
        "tiles_per_sample": tiles // samples,
        "first_h": down.first,
        "first_w": along.first,
        "early_h": down.early + down.halo * problem.window.axes[-2].stride,
        "early_w": along.early,
    }
    kernel = pointers.window_kernel("narrowing", problem.task)
    return Launch(kernel, programs, arguments, base.written(problem), work, tile.warps, tile.stages, "main")


SCHEDULE = Schedule(
    plans,
    kernels,
    "narrowing",
    reads_prefix=True,
    needs={
        f"one group that gives fewer than {FEW} channels from {_LEAST_WIDE} or more": _suits,
        "a short window with no dilation down its lines, and in a forward pass no stride": _spreads,
        "a prefix only on one of three axes or more": lambda task: not task.prefix or len(task.window.axes) > 2,
        **pointers.GATHERING,
    },
    problem_needs={"a 16-bit or 8-bit type, or TF32": lambda problem, _: problem.matrix_unit in TENSOR_UNITS},
    fuses=("prologue",),
)
