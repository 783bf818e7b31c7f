"""An input gradient under a padding mode: that of the padded input, with its padding added to the cells it copies."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import SCRATCH, Launch, Plan, Type, Work
from convgen.codegen.planning.problem import ConvProblem, Problem, Task, sum_dtype
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import View
from convgen.codegen.schedules.base import Arguments, cdiv, index_type, per_axis, power_of_two, strided
from convgen.codegen.schedules.helpers.copies import TILE, bare_axes
from convgen.codegen.schedules.schedule import Schedule
from convgen.codegen.specs.epilogue import PLAIN
from convgen.codegen.specs.padding import Pair
from convgen.codegen.specs.window import Window

P = TypeVar("P", bound=Problem)


def with_fold(inner: Schedule) -> Schedule:
    def kernels(task: Task) -> Iterator[Kernel]:
        yield _fold_kernel(modes_of(task.window))
        yield from inner.kernels(replace(task, window=without_modes(task.window)))

    def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
        padded = unfolded(problem)
        fold = _fold(padded.x, problem.x, modes_of(problem.window), copying_pads(problem))
        for plan in inner.plans(padded, target):
            yield replace(plan, launches=(*plan.launches, fold))

    # An epilogue would have to come after the fold.
    return Schedule(plans, kernels, reads_prefix=True, needs={"no epilogue": lambda task: task.epilogue == PLAIN})


def is_needed(task: Task) -> bool:
    return task.pass_name == "grad_input" and task.window.has_modes


def copying_pads(problem: Problem) -> tuple[Pair, ...]:
    """The padding that is not zeros."""
    axes = zip(problem.window.axes, problem.pads, strict=True)
    return tuple((0, 0) if axis.mode == "zeros" else pad for axis, pad in axes)


def pad_arguments(pads: tuple[Pair, ...]) -> Arguments:
    return per_axis("before_{}", (before for before, _ in pads)) | per_axis("after_{}", (after for _, after in pads))


def unfolded(problem: P) -> P:
    """The gradient of the input with the modes' padding around it."""
    x, modes = problem.x, modes_of(problem.window)
    rest = tuple(pad if mode == "zeros" else (0, 0) for pad, mode in zip(problem.pads, modes, strict=True))
    sizes = (size + sum(pad) - sum(kept) for size, pad, kept in zip(x.shape[2:], problem.pads, rest, strict=True))
    padded = View.dense(SCRATCH + "padded", (*x.shape[:2], *sizes), x.dtype, x.channels_last)
    return replace(problem, x=padded, window=without_modes(problem.window), pads=rest)


def _fold_kernel(modes: tuple[str, ...]) -> Kernel:
    return Kernel.of("fold", f"{len(modes)}d", axes=bare_axes(modes))


def _fold(padded: View, result: View, modes: tuple[str, ...], pads: tuple[Pair, ...]) -> Launch:
    batch, channels, *sizes = result.shape
    rows = batch * math.prod(sizes)
    block_c = min(power_of_two(channels), 128 if result.channels_last else 8)
    block_rows = min(TILE // 2 // block_c, 256)
    arguments: Arguments = {
        **strided("x", padded),
        **strided("y", result),
        **per_axis("size_{}", sizes),
        **pad_arguments(pads),
        "row_count": rows,
        "CHANNELS": channels,
        "BLOCK_ROWS": block_rows,
        "BLOCK_C": block_c,
        "SUM": Type(sum_dtype(result.dtype)),
        "INDEX": index_type(padded, result, 3 * max(padded.shape[2:])),
    }
    programs = cdiv(rows, block_rows) * cdiv(channels, block_c)
    return Launch(_fold_kernel(modes), programs, arguments, (result,), Work(padded.nbytes + result.nbytes))


def modes_of(window: Window) -> tuple[str, ...]:
    return tuple(axis.mode for axis in window.axes)


def without_modes(window: Window) -> Window:
    axes = (axis if axis.mode == "zeros" else replace(axis, before=0, after=0, mode="zeros") for axis in window.axes)
    return replace(window, axes=tuple(axes))
