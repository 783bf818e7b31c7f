"""Sparse passes with no matrix product: convolutions with small groups, and pools."""

import math
from collections.abc import Iterator
from dataclasses import replace

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import Launch, Plan, Work
from convgen.codegen.planning.problem import Task
from convgen.codegen.planning.sparse import TILE, SparseConvProblem, SparsePoolProblem, SparseProblem
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import View
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import Arguments, cdiv, power_of_two
from convgen.codegen.schedules.helpers import copies, partials, staging, tallies
from convgen.codegen.schedules.schedule import Schedule
from convgen.codegen.schedules.sparse import tables

_WEIGHT_KERNEL = Kernel.of("sparse_depthwise_weight")
_MOST_ENTRIES = 16  # of one group's weight at one tap


def _is_small(task: Task) -> bool:
    return math.prod(count or 1 for count in task.channels[1:]) <= _MOST_ENTRIES


def kernels(task: Task) -> Iterator[Kernel]:
    if task.pass_name == "grad_weight":
        yield from (_WEIGHT_KERNEL, partials.REDUCE)
    else:
        yield from (
            tables.epilogue_kernel("sparse_depthwise", task.epilogue),
            copies.repack_kernel(1),
            *tallies.kernels(task),
        )


def plans(problem: SparseConvProblem, target: Target) -> Iterator[Plan]:
    if problem.pass_name == "grad_weight":
        yield from _weight_plans(problem, target)
        return
    before: tuple[Launch, ...] = ()
    if problem.weight.strides[0] != 1 and problem.groups > 1:  # lanes are channels, which must load as vectors
        weight, launch = staging.with_outputs_innermost(problem.weight)
        problem, before = replace(problem, weight=weight), (launch,)
    kernel = tables.epilogue_kernel("sparse_depthwise", problem.epilogue)
    for launches, config in _row_launches(problem, kernel, tables.product_arguments(problem)):
        yield Plan("sparse_depthwise", (*before, *launches), config)


def _pool_kernel(task: Task) -> Kernel:
    assert task.pool is not None
    kind = "mean" if isinstance(task.pool.divisor, str) else task.pool.kind
    return Kernel.of("sparse_pool", kind, task.pass_name, kind=kind, backwards=task.pass_name == "grad_input")


def _pool_plans(problem: SparsePoolProblem, _: Target) -> Iterator[Plan]:
    arguments: Arguments = {**tables.tile_arguments(problem), "CHANNELS": problem.x.shape[1]}
    if problem.pool.selects:
        arguments["choices_ptr"] = problem.choices or problem.extra
    elif isinstance(problem.pool.divisor, str):
        arguments["present_ptr"] = View.dense("present", problem.y.shape[:1], "int32")
    else:
        arguments["DIVISOR"] = problem.pool.divisor
    for launches, config in _row_launches(problem, _pool_kernel(problem.task), arguments):
        yield Plan("sparse_pool", launches, config)


def _blocks(channels: int, itemsize: int) -> Iterator[tuple[int, int]]:
    """Rows and channels of a program of 128 threads, each with one to four loads in flight."""
    widths = [width for width in (128, 64, 32, 16, 8, 4, 2, 1) if min(32, channels) <= width <= power_of_two(channels)]
    width = min(widths, key=lambda width: round(cdiv(channels, width) * width / channels * 8))
    for rows in dict.fromkeys(min(size // max(itemsize, 4) // width, TILE) for size in (16384, 8192, 4096)):
        yield rows, width


def _row_launches(
    problem: SparseProblem, kernel: Kernel, shared: Arguments
) -> Iterator[tuple[tuple[Launch, ...], dict[str, int]]]:
    rows, channels = problem.result.shape
    for block_m, block_c in _blocks(channels, problem.itemsize):
        config, blocks = {"BLOCK_M": block_m, "BLOCK_C": block_c}, cdiv(channels, block_c)
        visited = rows * problem.visited_taps * blocks * block_c
        work = _work(problem, visited, block_m * block_c, problem.pairs * problem.source.shape[1])
        main = Launch(kernel, 1, {**shared, **config}, base.written(problem), work, role="main")
        yield tables.over_rows(problem, main, block_m, blocks), config


def _weight_plans(problem: SparseConvProblem, target: Target) -> Iterator[Plan]:
    entries = math.prod(problem.weight.shape[:2])
    for block_p, block_c in _blocks(entries, problem.itemsize):
        config, blocks = {"BLOCK_P": block_p, "BLOCK_C": block_c}, cdiv(entries, block_c)
        work = _work(problem, problem.pairs * blocks * block_c, block_p * block_c, 2 * problem.pairs * entries)
        for split, shared in tables.pair_splits(problem, target, blocks * problem.taps, block_p):
            programs = blocks * problem.taps * split.count
            main = Launch(_WEIGHT_KERNEL, programs, {**shared, **config}, (split.sums,), work, role="main")
            yield Plan("sparse_depthwise", (main, *split.finish), {**config, "waves": split.waves})


def _work(problem: SparseProblem, operations: float, block: int, loaded: float) -> Work:
    return Work(
        nbytes=base.traffic(problem) + round(4 * problem.pairs),
        flops=problem.flops,
        issued_flops=max(round(2 * operations), problem.flops),
        unit=problem.sum_dtype,
        issue=3 + 30 * 128 / block,
        fed_bytes=round(loaded * problem.itemsize),
    )


_NEEDS = {f"at most {_MOST_ENTRIES} weights per group and tap": _is_small}
SCHEDULE = Schedule(plans, kernels, "sparse_depthwise", "sparse convolution", needs=_NEEDS, fuses=("totals",))
POOL_SCHEDULE = Schedule(_pool_plans, lambda task: [_pool_kernel(task)], "sparse_pool", "sparse pool")
