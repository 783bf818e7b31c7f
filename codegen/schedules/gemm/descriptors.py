"""Tensors as TMA descriptors see them, and what both TMA schedules need of a problem."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from convgen.codegen.emit.walk import axis_names
from convgen.codegen.planning.plan import Boxes
from convgen.codegen.planning.problem import ConvProblem, Task
from convgen.codegen.planning.target import TENSOR_UNITS, Target
from convgen.codegen.planning.view import VECTOR_BYTES, View
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import Arguments, cdiv
from convgen.codegen.specs.window import Axis

Shape = tuple[int, ...]

MAX_COORDINATE = 2**30  # they are 32 bits wide
_MAX_AXES = 5
_LEAST_CHANNELS = 16  # per group; below that, folding taps into the sum wastes less


@dataclass(frozen=True)
class Cells:
    """Activations with their channels last. A split axis is two: the multiples of its stride, and the rest."""

    view: View
    is_split: tuple[bool, ...]  # for each spatial axis. The last one's rest counts in channels

    def boxes(self, shape: Shape, channels: int, batch_inward: bool = False) -> Boxes:
        """`shape` has a side for the batch and for each spatial axis."""
        outer = zip(shape[1:-1], self.is_split, strict=False)
        sides = (shape[0], *(one for side, split in outer for one in (side, 1)[: 1 + split]), shape[-1], channels)
        view = self.view
        if batch_inward:
            sizes, strides, sides = ((*n[1:-1], n[0], n[-1]) for n in (view.shape, view.strides, sides))
            view = replace(view, shape=sizes, strides=strides)
        return Boxes(view, sides)


def cells(view: View, groups: int, steps: Sequence[int] = (), split: Sequence[bool] = ()) -> Cells | None:
    """For boxes whose cells lie `steps` apart. Unless an axis is `split`, they start only at its step's multiples."""
    (batch, channels, *sizes), (sample, channel, *strides) = view.shape, view.strides
    steps, split = steps or [1] * len(sizes), split or [False] * len(sizes)
    axes, last = [(batch, sample)], (channels, channel)
    for index, (size, stride, step) in enumerate(zip(sizes, strides, steps, strict=True)):
        if split[index] and size % step:  # the cells past the end would be the next line's, and not zeros
            return None
        axes.append((cdiv(size, step), stride * step))
        if split[index] and index < len(sizes) - 1:
            axes.append((step, stride))
        elif split[index] and stride != channels:
            return None
        elif split[index]:
            last = (channels * step, channel)
    seen = view.reshaped(*zip(*axes, last, strict=True))
    found = len(seen.shape) <= _MAX_AXES and descriptor(seen, channels // groups)
    return Cells(found, tuple(split)) if found else None


def descriptor(view: View, per_group: int) -> View | None:
    """If TMA can take it as it is: aligned, contiguous at the end, and not broadcast."""
    if view.vector(-1, per_group) * view.itemsize != VECTOR_BYTES or view.span * view.itemsize >= 2**40:
        return None
    strides = tuple(stride if size > 1 else view.span for size, stride in zip(view.shape, view.strides, strict=True))
    return replace(view, strides=strides) if view.span >= math.prod(view.shape) and all(strides) else None


def sources(problem: ConvProblem) -> dict[str, Cells] | None:
    """The activations that the window slides over, by their arguments' names."""
    axes = () if problem.transposed else problem.window.axes
    layout = ([axis.stride for axis in axes], list(map(_is_split, axes)))
    views = {"x_boxes": problem.source} | ({"prefix_boxes": problem.prefix} if problem.prefix else {})
    found = {name: one for name, view in views.items() if (one := cells(view, problem.groups, *layout))}
    return found if len(found) == len(views) else None


def size_arguments(problem: ConvProblem) -> Arguments:
    """What a kernel needs to fold a cell, or to tell the prefix from x."""
    prefix = base.per_axis("prefix_size_{}", problem.prefix.shape[2:]) if problem.prefix else {}
    return base.per_axis("x_size_{}", problem.source.shape[2:]) | prefix


def options(task: Task) -> dict[str, Any]:
    """For a kernel's context."""
    axes = list(zip(axis_names(len(task.window.axes)), task.window.axes, pinned(task), strict=True))
    forwards = task.pass_name != "grad_input"
    return {
        "split": tuple(name for name, axis, _ in axes if forwards and _is_split(axis)),
        "strided": forwards and any(axis.stride > 1 for _, axis, _ in axes),
        "pinned": tuple(name for name, _, holds in axes if holds),
    }


def pinned(task: Task) -> list[bool]:
    """The axes on which a box has one cell, so that all of it folds alike, or lies in one tensor."""
    return [axis.mode != "zeros" or (task.prefix and not index) for index, axis in enumerate(task.window.axes)]


def pinning(task: Task, sizes: Shape, choose: Callable[[Shape], Shape]) -> Shape:
    """The box that `choose` gives for the axes that are free to have more than one cell."""
    fixed = [False, *pinned(task)]
    free = iter(choose(tuple(size for size, is_fixed in zip(sizes, fixed, strict=True) if not is_fixed)))
    return tuple(1 if is_fixed else next(free) for is_fixed in fixed)


def _is_split(axis: Axis) -> bool:
    return axis.stride > 1 and (axis.size, axis.before, axis.mode) != (1, 0, "zeros")


def _has_few_axes(task: Task) -> bool:
    axes = task.window.axes
    return 2 + len(axes) + sum(map(_is_split, axes[:-1])) * (task.pass_name != "grad_input") <= _MAX_AXES


def _is_wide(task: Task) -> bool:
    _, ins, outs = task.channels
    in_boxes = {"forward": [ins], "grad_input": [outs], "grad_weight": [ins, outs]}[task.pass_name]
    return all(count is None or count >= _LEAST_CHANNELS for count in in_boxes)


NEEDS: dict[str, Callable[[Task], object]] = {
    "at most 3 axes, of which each strided one but the last counts twice": _has_few_axes,
    f"{_LEAST_CHANNELS} channels per group": _is_wide,
    "no padding mode and no prefix on the last axis": lambda task: not pinned(task)[-1],
    "no stride beside a prefix": lambda task: not task.prefix or task.window.axes[0].stride == 1,
}
PROBLEM_NEEDS: dict[str, Callable[[Any, Target], object]] = {
    "a GPU with TMA": lambda _, target: target.tma,
    "a 16-bit or 8-bit type, or TF32": lambda problem, _: problem.matrix_unit in TENSOR_UNITS,
    "shorter axes": lambda problem, _: max(problem.x.shape[0], *base.reaches(problem, 256)) <= MAX_COORDINATE,
}
