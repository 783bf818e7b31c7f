"""A sparse convolution with a handful of input channels, such as a network's first.

A helper pads each site's channels to one vector. A step of the product then takes many taps, each with one load.
"""

from collections.abc import Iterator
from dataclasses import replace

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import SCRATCH, Launch, Plan, RowsOf, Type, Work
from convgen.codegen.planning.problem import Task
from convgen.codegen.planning.sparse import SparseConvProblem, capacity
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import View
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import Arguments, cdiv, power_of_two
from convgen.codegen.schedules.gemm.tiles import Tile
from convgen.codegen.schedules.helpers import copies, partials, staging, tallies
from convgen.codegen.schedules.helpers.splits import splits
from convgen.codegen.schedules.schedule import Schedule
from convgen.codegen.schedules.sparse import tables

_PACK_KERNEL, _WEIGHT_KERNEL = Kernel.of("sparse_pack"), Kernel.of("sparse_stem_weight")
_MOST_CHANNELS, _LEAST_TAPS = 8, 9
_PACKED_ROWS = 256


def suits(groups: int | None, channels: int | None) -> bool:
    """Counts that are not known may suit."""
    return groups in (None, 1) and (channels or 1) <= _MOST_CHANNELS


def kernels(task: Task) -> Iterator[Kernel]:
    yield _PACK_KERNEL
    if task.pass_name == "grad_weight":
        yield from (_WEIGHT_KERNEL, partials.REDUCE)
    else:
        yield from (tables.epilogue_kernel("sparse_stem", task.epilogue), copies.repack_kernel(1))
        yield from tallies.kernels(task)


def plans(problem: SparseConvProblem, target: Target) -> Iterator[Plan]:
    (x_rows, channels), (rows, outs) = problem.x.shape, problem.y.shape
    pack = max(power_of_two(channels), 4)
    packed = View.dense(SCRATCH + "packed", (x_rows, pack), problem.dtype)
    shared: Arguments = {
        **tables.common(problem, {"found": (problem.taps, rows)}),
        "x_order_ptr": View.dense("x_order", (x_rows,), "int64"),
        "y_order_ptr": View.dense("y_order", (rows,), "int64"),
        "x_ptr": packed,
        "y_ptr": problem.y,
        "rows": RowsOf("y"),
        "GROUPS": 1,
        "IN": channels,
        "OUT": outs,
        "PACK": pack,
    }
    if capacity(x_rows) * pack >= base.INDEX_LIMIT // 32:  # later calls may have more rows
        shared["INDEX"] = Type("int64")
    arguments = shared | {"x_ptr": problem.x, "packed_ptr": packed, "rows": RowsOf("x"), "BLOCK_M": _PACKED_ROWS}
    sizes = {"grid": RowsOf("x", _PACKED_ROWS), "spans": {packed.buffer: RowsOf("x", 1, pack)}}
    work = Work(problem.x.nbytes + packed.nbytes + 8 * x_rows)
    packing = Launch(_PACK_KERNEL, cdiv(x_rows, _PACKED_ROWS), arguments, (packed,), work, **sizes)  # type: ignore[arg-type]
    own = _weight_plans if problem.pass_name == "grad_weight" else _forward_plans
    for plan in own(problem, target, shared, pack):
        yield replace(plan, launches=(packing, *plan.launches))


def _forward_plans(problem: SparseConvProblem, target: Target, shared: Arguments, pack: int) -> Iterator[Plan]:
    before: tuple[Launch, ...] = ()
    (rows, outs), kernel = problem.y.shape, tables.epilogue_kernel("sparse_stem", problem.epilogue)
    if problem.weight.strides[0] != 1 and outs > 1:
        weight, launch = staging.with_outputs_innermost(problem.weight)
        problem, before = replace(problem, weight=weight), (launch,)
    shared = {**base.weight_arguments(problem), **base.epilogue_arguments(problem), **shared}
    shared["W_STRIDE_TAP"] = problem.weight.strides[2]
    for tile in _tiles(problem, target, ((128, 32), (128, 64), (64, 64))):
        blocks, trips = cdiv(outs, tile.n), cdiv(problem.taps * pack, tile.k)
        work = _work(problem, tile, cdiv(rows, tile.m) * blocks * trips, trips, pack, problem.y.nbytes)
        main = Launch(
            kernel, 1, {**shared, **tile.arguments}, base.written(problem), work, tile.warps, tile.stages, "main"
        )
        yield Plan("sparse_stem", (*before, *tables.over_rows(problem, main, tile.m, blocks)), tile.config)


def _weight_plans(problem: SparseConvProblem, target: Target, shared: Arguments, pack: int) -> Iterator[Plan]:
    rows, outs = problem.y.shape
    for tile in _tiles(problem, target, ((128, 32), (128, 64), (64, 64))):
        blocks = cdiv(problem.taps * pack, tile.m) * cdiv(outs, tile.n)
        for split in splits(problem, target, blocks, cdiv(capacity(rows), tile.k), waves=(4, 8)):
            work = _work(
                problem, tile, blocks * cdiv(rows, tile.k), split.steps, pack, problem.y.nbytes + split.sums.nbytes
            )
            arguments = {**shared, **tile.arguments, "sums_ptr": split.sums, "steps": RowsOf("y", split.count * tile.k)}
            main = Launch(
                _WEIGHT_KERNEL, blocks * split.count, arguments, (split.sums,), work, tile.warps, tile.stages, "main"
            )
            yield Plan("sparse_stem", (main, *split.finish), {**tile.config, "waves": split.waves})


def _tiles(problem: SparseConvProblem, target: Target, shapes: tuple[tuple[int, int], ...]) -> Iterator[Tile]:
    """Their gathered operand passes through registers, which a second stage could overwrite too early."""
    columns = min(max(power_of_two(problem.y.shape[1]), 16), 64)
    for rows, depth in shapes:
        if target.only_tile in (None, (rows, columns)):
            yield Tile(rows, columns, depth * 2 // problem.itemsize, 4, 1)


def _work(problem: SparseConvProblem, tile: Tile, steps: int, trips: int, pack: int, nbytes: int) -> Work:
    entries = tile.m * tile.k // pack
    table = 4 * problem.taps * problem.y.shape[0]
    fed = steps * (4 * entries + problem.itemsize * tile.k * (tile.m + tile.n))
    return Work(
        nbytes=nbytes + table + problem.x.nbytes,
        flops=problem.flops,
        issued_flops=steps * tile.flops,
        unit=problem.matrix_unit,
        trips=trips,
        issue=tile.issue(problem.matrix_unit, 40 + 12 * entries / (32 * tile.warps) + 8 * tile.loads(tile.n, 4)),
        fed_bytes=fed,
        # Sites that follow each other share most of their neighbours, which L1 then has.
        l2_bytes=fed - steps * problem.itemsize * tile.k * tile.m * 7 // 8,
    )


_NEEDS = {
    f"one group of at most {_MOST_CHANNELS} input channels": lambda task: suits(*task.channels[:2]),
    f"at least {_LEAST_TAPS} taps": lambda task: task.window.taps >= _LEAST_TAPS,
    "a forward pass or a weight gradient": lambda task: task.pass_name != "grad_input",
}
_PROBLEM_NEEDS = {"factors of 32 bits or fewer": lambda problem, _: problem.itemsize <= 4}
SCHEDULE = Schedule(
    plans, kernels, "sparse_stem", "sparse convolution", needs=_NEEDS, problem_needs=_PROBLEM_NEEDS, fuses=("totals",)
)
