"""A sparse convolution's passes on tensor cores, with rows found through a neighbour table."""

import math
from collections.abc import Iterator
from dataclasses import replace

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import SCRATCH, Launch, Plan, RowsOf, Work
from convgen.codegen.planning.problem import Task
from convgen.codegen.planning.sparse import TILE, SparseConvProblem
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import View
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import Arguments, cdiv, power_of_two
from convgen.codegen.schedules.gemm.tiles import Tile, tiles
from convgen.codegen.schedules.helpers import copies, partials, staging, tallies
from convgen.codegen.schedules.schedule import Schedule
from convgen.codegen.schedules.sparse import tables

_WEIGHT_KERNEL = Kernel.of("sparse_gemm_weight")
_SPLIT_KERNEL = Kernel.of("sparse_gemm", "split", splits_taps=True)
_LEAST_TRIPS = 4  # of a split's loop
_FINISHED_ROWS = 32


def kernels(task: Task) -> Iterator[Kernel]:
    if task.pass_name == "grad_weight":
        yield from (_WEIGHT_KERNEL, partials.REDUCE)
    else:
        yield from (
            tables.epilogue_kernel("sparse_gemm", task.epilogue),
            _SPLIT_KERNEL,
            tables.epilogue_kernel("sparse_finish", task.epilogue),
            copies.repack_kernel(1),
            *tallies.kernels(task),
        )


def plans(problem: SparseConvProblem, target: Target) -> Iterator[Plan]:
    if problem.pass_name == "grad_weight":
        yield from _weight_plans(problem, target)
        return
    yield from _product_plans(problem, target, ())
    if packed := staging.packed_weight(problem):
        yield from _product_plans(replace(problem, weight=packed[0]), target, (packed[1],))


def _product_plans(problem: SparseConvProblem, target: Target, before: tuple[Launch, ...]) -> Iterator[Plan]:
    channels, columns = (view.shape[1] // problem.groups for view in (problem.source, problem.result))
    rows, weight = problem.result.shape[0], staging.weight_access(problem)
    vectors = (problem.source.vector(1, channels), weight.vector)
    kernel, shared = (
        tables.epilogue_kernel("sparse_gemm", problem.epilogue),
        tables.product_arguments(problem),
    )
    fitting = (
        tile for tile in tiles(problem, target, TILE, columns, problem.taps * channels, vectors) if _fits(tile, problem)
    )
    # A step within one tap loads a neighbour for each row. One that spans taps loads one for each element.
    deepest = math.gcd(channels, 128) if channels % 16 == 0 else 32
    for tile in dict.fromkeys(replace(one, k=min(one.k, deepest)) for one in fitting):
        blocks, folded = cdiv(columns, tile.n) * problem.groups, channels % tile.k != 0
        trips = max(problem.visited_taps * channels / tile.k, 1)
        steps = cdiv(rows, tile.m) * blocks * trips
        loads = tile.loads(tile.m, vectors[0]) * (12 if folded else 7) + tile.loads(tile.n, vectors[1]) * (
            3 + 3 * folded
        )
        work = Work(
            nbytes=base.traffic(problem) + round(4 * rows * problem.visited_taps),
            flops=problem.flops,
            issued_flops=round(steps * tile.flops),
            unit=problem.matrix_unit,
            trips=trips,
            issue=tile.issue(problem.matrix_unit, 60 + loads),
            fed_bytes=round(steps * tile.k * problem.itemsize * (tile.m + tile.n)),
            l2_bytes=round(steps * tile.k * problem.itemsize * (tile.m + tile.n * weight.cost)),
        )
        arguments, config = {**shared, **tile.arguments}, {**tile.config, "repack": len(before)}
        main = Launch(kernel, 1, arguments, base.written(problem), work, tile.warps, _stages(tile), "main")
        yield Plan("sparse_gemm", (*before, *tables.over_rows(problem, main, tile.m, blocks)), config)
        programs = cdiv(rows, tile.m) * blocks
        counts = {
            min(waves * target.multiprocessors // programs, int(trips) // _LEAST_TRIPS): waves for waves in (2, 1)
        }
        for count, waves in counts.items():
            if count > 1:
                launches = (*before, *_in_splits(problem, main, tile, blocks, count))
                yield Plan("sparse_split", launches, {**config, "waves": waves})


def _in_splits(problem: SparseConvProblem, whole: Launch, tile: Tile, blocks: int, count: int) -> tuple[Launch, ...]:
    """Few rows fill few multiprocessors. So `count` programs share a tile's taps, and another launch adds them up."""
    (rows, channels), result = problem.result.shape, problem.result.buffer
    sums = View.dense(SCRATCH + "sums", (rows, count * channels), problem.sum_dtype)
    shared: Arguments = {**whole.arguments, "sums_ptr": sums, "splits": count}
    first = replace(
        whole,
        kernel=_SPLIT_KERNEL,
        programs=cdiv(rows, tile.m) * blocks * count,
        arguments=shared,
        writes=(sums,),
        work=replace(whole.work, nbytes=whole.work.nbytes + sums.nbytes, trips=whole.work.trips / count),
        grid=RowsOf(result, tile.m, blocks * count),
        spans={sums.buffer: RowsOf(result, 1, count * channels)},
    )
    block_c = min(power_of_two(channels), 64)
    arguments = {**shared, "BLOCK_M": _FINISHED_ROWS, "BLOCK_C": block_c}
    kernel, work = tables.epilogue_kernel("sparse_finish", problem.epilogue), Work(sums.nbytes + problem.result.nbytes)
    finish = Launch(kernel, 1, arguments, whole.writes, work)
    return first, *tables.over_rows(problem, finish, _FINISHED_ROWS, cdiv(channels, block_c))


def _weight_plans(problem: SparseConvProblem, target: Target) -> Iterator[Plan]:
    channels, outs, itemsize = problem.in_per_group, problem.out_per_group, problem.itemsize
    # Tensor cores transpose 16-bit tiles for free. Wider ones are transposed as they load, an element at a time.
    vectors = (problem.y.vector(1, outs), problem.x.vector(1, channels)) if itemsize == 2 else (1, 1)
    for tile in (one for one in tiles(problem, target, outs, channels, TILE, vectors) if _fits(one, problem)):
        per_tap = cdiv(outs, tile.m) * cdiv(channels, tile.n) * problem.groups
        loads = 6 * (tile.loads(tile.m, vectors[0]) + tile.loads(tile.n, vectors[1]))
        for split, shared in tables.pair_splits(problem, target, per_tap * problem.taps, tile.k):
            steps = per_tap * (problem.pairs / tile.k + problem.taps / 2)
            fed_bytes = round(steps * tile.k * itemsize * (tile.m + tile.n))
            work = split.work(
                problem, round(steps * tile.flops), tile.issue(problem.matrix_unit, 50 + loads), fed_bytes
            )
            programs, arguments = per_tap * problem.taps * split.count, {**shared, **tile.arguments}
            main = Launch(_WEIGHT_KERNEL, programs, arguments, (split.sums,), work, tile.warps, _stages(tile), "main")
            yield Plan("sparse_gemm", (main, *split.finish), {**tile.config, "waves": split.waves})


def _fits(tile: Tile, problem: SparseConvProblem) -> bool:
    """A thread has room for 128 sums only if it stores them as vectors, with little to do first."""
    columns = problem.in_per_group if problem.pass_name != "forward" else problem.out_per_group
    summed = problem.source.shape[1] // problem.groups
    plain = problem.epilogue.only_adds and not problem.like_result and columns % 8 == summed % 16 == 0
    return tile.m <= TILE and tile.m * tile.n <= (128 if plain else 64) * 32 * tile.warps


def _stages(tile: Tile) -> int:
    """Triton shares the stages between the table's loads and those that depend on them."""
    return 2 * tile.stages - 1


SCHEDULE = Schedule(plans, kernels, "sparse_gemm", "sparse convolution", fuses=("totals",))
