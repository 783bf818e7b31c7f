"""The weight gradient as a split GEMM whose tiles arrive by TMA."""

import math
from collections.abc import Iterator
from functools import partial

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import Launch, Plan
from convgen.codegen.planning.problem import ConvProblem, Task
from convgen.codegen.planning.target import Target
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import cdiv
from convgen.codegen.schedules.gemm import descriptors, left_box, pointers_weight
from convgen.codegen.schedules.gemm.descriptors import Shape
from convgen.codegen.schedules.gemm.tiles import Tile, box_counts, summed_box, tiles
from convgen.codegen.schedules.gemm.tma import loop_instructions
from convgen.codegen.schedules.helpers import partials, staging
from convgen.codegen.schedules.helpers.splits import splits
from convgen.codegen.schedules.schedule import Schedule


def kernels(task: Task) -> Iterator[Kernel]:
    yield from (*staging.staging_kernels(task), _kernel(task), partials.REDUCE)


def _kernel(task: Task) -> Kernel:
    return pointers_weight.weight_kernel("tma_weight", task, **descriptors.options(task))


def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    for staged in staging.stagings(problem):
        yield from _staged_plans(staged, target)


def _staged_plans(staged: staging.Staged, target: Target) -> Iterator[Plan]:
    problem = staged.problem
    channels, columns, taps = problem.in_per_group, problem.out_per_group, problem.window.taps
    sources, y = descriptors.sources(problem), descriptors.cells(problem.y, problem.groups)
    if sources is None or y is None or problem.itemsize != 2:  # both tiles are transposed
        return
    sizes, kernel = y.view.shape[:-1], _kernel(problem.task)
    for tile, shape in _tilings(problem, target, sizes):
        steps, inward = math.prod(box_counts(sizes, shape)), shape[0] > 1
        row_blocks, column_blocks = cdiv(channels, tile.m) * taps, cdiv(columns, tile.n)
        blocks = row_blocks * column_blocks * problem.groups
        for split in splits(problem, target, blocks, steps, waves=(1, 2, 3, 4)):
            arguments = {
                **base.window_arguments(problem, split.sums),
                **base.per_axis("y_size_{}", sizes[1:]),
                **descriptors.size_arguments(problem),
                **tile.arguments,
                **pointers_weight.box_arguments(sizes, shape),
                **{name: cells.boxes(shape, tile.m, inward) for name, cells in sources.items()},
                "y_boxes": y.boxes(shape, tile.n, inward),
                "sums_ptr": split.sums,
                "boxes_per_split": split.steps,
                "IN": channels,
                "OUT": columns,
            }
            work = split.work(
                problem,
                blocks * steps * tile.flops,
                tile.issue("tensor", loop_instructions(problem) + 15),
                fed_bytes=sum(pointers_weight.factor_bytes(problem, row_blocks, column_blocks)),
                once=250 + pointers_weight.sums_instructions(tile),
            )
            main = Launch(kernel, blocks * split.count, arguments, (split.sums,), work, tile.warps, tile.stages, "main")
            launches = (*staged.launches, left_box.with_waits(main, tile, problem.itemsize, target), *split.finish)
            config = {**tile.config, **staged.config, "waves": split.waves}
            if steps <= descriptors.MAX_COORDINATE:
                # How much of a single stage's waiting other programs hide is a guess, so it has to win a race.
                yield Plan("tma", launches, config, needs_timing=tile.stages == 1)


def _tilings(problem: ConvProblem, target: Target, sizes: Shape) -> Iterator[tuple[Tile, Shape]]:
    """Each tile, with the box of positions that a step sums over."""
    # Past y's end a box of x can still hold real cells, and a NaN there would meet y's zeros.
    exact = problem.window.taps > 1 or any(pad != (0, 0) for pad in problem.pads)
    for tile in tiles(problem, target, problem.in_per_group, problem.out_per_group, math.prod(sizes), None):
        shape = descriptors.pinning(problem.task, sizes, partial(summed_box, cells=tile.k, exact=exact))
        if left_box.through_registers(target, shape, summed=True):
            yield from left_box.summed_tilings(tile, sizes, shape, exact)
        else:
            yield tile, shape


SCHEDULE = Schedule(
    plans,
    kernels,
    "tma_weight",
    reads_prefix=True,
    needs={"a weight gradient": lambda task: task.pass_name == "grad_weight", **descriptors.NEEDS},
    problem_needs=descriptors.PROBLEM_NEEDS,
)
