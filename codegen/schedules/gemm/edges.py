"""A last layer's input gradient under a padding mode, with no padded copy. `emit/edges.py` has the terms.

`widening` writes it as if the padding were zeros. A second launch then writes the few cells again that have copies.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import Launch, Plan, Work
from convgen.codegen.planning.problem import ConvProblem, Task
from convgen.codegen.planning.target import Target
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import cdiv
from convgen.codegen.schedules.gemm import pointers, widening
from convgen.codegen.schedules.gemm.tiles import Tile
from convgen.codegen.schedules.helpers import folding
from convgen.codegen.schedules.schedule import Schedule
from convgen.codegen.specs.epilogue import PLAIN
from convgen.codegen.specs.window import Window

_ROWS = 128
_MOST_AXES = 3  # with a mode. The kernel lists every region
_SURE_COPIES = 16  # of a corner. One program takes them in turn, and the model of time does not see that wait


@dataclass(frozen=True)
class _Edge:
    lows: int
    highs: int
    inner: int
    copies: int  # of a cell on the edge at most, with itself


def _edges(problem: ConvProblem) -> list[_Edge]:
    found = []
    pads = folding.copying_pads(problem)
    for axis, (before, after), size in zip(problem.window.axes, pads, problem.x.shape[2:], strict=True):
        ends = {"replicate": (min(before, 1), min(after, 1)), "circular": (after, before)}
        lows, highs = ends.get(axis.mode, (before, after))
        found.append(_Edge(lows, highs, size - lows - highs, 1 + max(before, after) if axis.mode == "replicate" else 2))
    return found


def _has_plain_edges(problem: ConvProblem, _: Target) -> bool:
    """Whether no cell has copies at both ends of an axis."""
    axes = zip(problem.window.axes, _edges(problem), strict=True)
    return all(min(edge.lows, edge.highs, edge.inner - 2 * (axis.mode == "reflect")) >= 0 for axis, edge in axes)


def _regions(problem: ConvProblem) -> list[tuple[int, int]]:
    """Of each that has copies: its number of cells, and how many gradients each adds up."""
    regions = [(problem.x.shape[0], 1)]
    for edge in _edges(problem):
        choices = product(regions, [(edge.inner, 1), (edge.lows + edge.highs, edge.copies)])
        regions = [(rows * cells, copies * more) for (rows, copies), (cells, more) in choices]
    return [(rows, copies) for rows, copies in regions[1:] if rows]


def _with_zeros(window: Window) -> Window:
    return replace(window, axes=tuple(replace(axis, mode="zeros") for axis in window.axes))


def _kernel(task: Task) -> Kernel:
    return pointers.window_kernel("widening_edges", widening.turned_task(task), y_modes=folding.modes_of(task.window))


def kernels(task: Task) -> Iterator[Kernel]:
    yield from (*widening.SCHEDULE.kernels(replace(task, window=_with_zeros(task.window))), _kernel(task))


def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    regions = _regions(problem)
    for plan in widening.SCHEDULE.plans(replace(problem, window=_with_zeros(problem.window)), target):
        again = [_launch(problem, plan.config["BLOCK_N"], regions)] if regions else []
        waits = any(copies > _SURE_COPIES for _, copies in regions)
        yield Plan("widening", (*plan.launches, *again), {**plan.config, "edges": 1}, needs_timing=waits)


def _launch(given: ConvProblem, width: int, regions: list[tuple[int, int]]) -> Launch:
    problem, edges = widening.turned(given), _edges(given)
    gathering, y = widening.gathering_of(problem), problem.y
    tile, blocks = Tile(_ROWS, width, gathering.depth, widening.WARPS, 1), cdiv(y.shape[1], width)
    tiles = sum(cdiv(rows, tile.m) for rows, _ in regions)
    steps, flops = sum(cdiv(rows, tile.m) * copies for rows, copies in regions), 2 * tile.m * width * gathering.padded
    loaded = blocks * sum(rows * copies for rows, copies in regions) * gathering.cells
    work = Work(
        nbytes=sum(rows for rows, _ in regions) * y.shape[1] * y.itemsize,
        issued_flops=steps * blocks * flops,
        unit=problem.matrix_unit,
        trips=steps / tiles,
        issue=widening.issue_load(problem, gathering.instructions(problem, tile.m), flops),
        fed_bytes=loaded * problem.itemsize + tiles * problem.weight.nbytes,
        l2_bytes=2 * loaded // problem.window.sizes[-1] * problem.itemsize + tiles * problem.weight.nbytes,
        once=300 + gathering.padded * width / 8 + 2 * pointers.store_instructions(problem, tile),
    )
    counts = (folding.unfolded(given).x, problem.x.span + 8 * widening.MOST_CELLS)
    arguments = {
        **base.window_arguments(problem, *counts, overhang=tile.m),
        **base.result_arguments(problem),
        **base.weight_arguments(problem),
        **widening.arguments_of(problem, gathering, tile, tiles, 1),
        **folding.pad_arguments(folding.copying_pads(given)),
        **base.per_axis("lows_{}", (edge.lows for edge in edges)),
        **base.per_axis("highs_{}", (edge.highs for edge in edges)),
        "HALVINGS": pointers.halvings(problem, tile),
    }
    return Launch(_kernel(given.task), tiles * blocks, arguments, (y,), work, tile.warps)


def _suits(task: Task) -> bool:
    return widening.can_turn(task) and sum(axis.mode != "zeros" for axis in task.window.axes) <= _MOST_AXES


SCHEDULE = Schedule(
    plans,
    kernels,
    needs={"a last layer with no stride": _suits, "no epilogue": lambda task: task.epilogue == PLAIN},
    problem_needs={"axes longer than their padding": _has_plain_edges},
)
