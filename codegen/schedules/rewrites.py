"""Schedules with no template of their own: each restates a problem as one that other schedules run better."""

import math
from collections.abc import Iterator
from dataclasses import replace

from convgen.codegen.kernel import Kernel
from convgen.codegen.plan import SCRATCH, Launch, Plan
from convgen.codegen.problem import Problem, Task
from convgen.codegen.schedules import helpers, operands
from convgen.codegen.schedules.base import Schedule
from convgen.codegen.target import Target
from convgen.codegen.view import View
from convgen.codegen.window import Axis, Window

_POINT = Window((Axis(),))
_GROUPED_BELOW = 32  # channels per group


def is_pointwise(window: Window) -> bool:
    return all(axis == Axis() for axis in window.axes)


def pointwise(inner: Schedule) -> Schedule:
    """1x1: with all positions on one axis, the convolution is a plain matrix product."""

    def kernels(task: Task) -> Iterator[Kernel]:
        if is_pointwise(task.window):
            yield from inner.kernels(replace(task, window=_POINT))

    def plans(problem: Problem, target: Target) -> Iterator[Plan]:
        if not is_pointwise(problem.window):
            return
        views = [view.merged(2) for view in (problem.x, problem.weight, problem.y, problem.residual or problem.y)]
        if x := views[0] if None not in views else None:
            _, weight, y, residual = (view for view in views if view)
            joined = [_batch_as_positions(view) for view in (x, y, residual)]
            if None not in joined:
                x, y, residual = (view for view in joined if view)
            flat = replace(problem, window=_POINT, pads=((0, 0),), x=x, weight=weight, y=y)
            for plan in inner.plans(replace(flat, residual=problem.residual and residual), target):
                yield _named("matmul", plan)

    return Schedule(plans, kernels)


def patches(inner: Schedule) -> Schedule:
    """Stride equal to kernel: in channels-last memory, the last axis's taps are just more channels."""

    def restated(task: Task) -> Task | None:
        *outer, last = task.window.axes
        tiled = last.size == last.stride > 1 and last.dilation == 1 and (last.before, last.after) == (0, 0)
        plain = task.pass_name != "grad_input" or not task.epilogue.bias  # a bias belongs to the true channels
        if not (tiled and plain and task.channels[0] in (None, 1)) or task.window.flip:
            return None
        return Task(task.pass_name, Window((*outer, Axis())), task.epilogue, (1, None, task.channels[2]))

    def kernels(task: Task) -> Iterator[Kernel]:
        if wider := restated(task):
            yield from (*inner.kernels(wider), *operands.staging_kernels(task))

    def plans(problem: Problem, target: Target) -> Iterator[Plan]:
        task, size = restated(problem.task), problem.window.sizes[-1]
        # An input gradient must also write the cells after the last window.
        if task is None or (problem.transposed and problem.x.shape[-1] != size * problem.y.shape[-1]):
            return
        staged, launches = _channels_last(problem)
        x, weight = (_last_axis_as_channels(view, size) for view in (staged.x, _weight_or_sums(staged)))
        residual = _last_axis_as_channels(staged.residual, size) if staged.residual and staged.transposed else staged.residual
        if x and weight and (residual or not staged.residual):
            wider = replace(staged, window=task.window, x=x, weight=weight, residual=residual)
            for plan in inner.plans(wider, target):
                yield _named("patches", _reducing_into(plan, problem), launches)

    return Schedule(plans, kernels)


def grouped(inner: Schedule) -> Schedule:
    """Small groups: several as one wide group with a block-diagonal weight, so that tiles and loads are full."""

    def applies(task: Task) -> bool:
        groups, *channels = task.channels
        return groups != 1 and 1 not in channels and all(n is None or n < _GROUPED_BELOW for n in channels)

    def kernels(task: Task) -> Iterator[Kernel]:
        if applies(task):
            yield from (helpers.SPREAD, *inner.kernels(replace(task, channels=(None, None, None))))

    def plans(problem: Problem, target: Target) -> Iterator[Plan]:
        if not applies(problem.task) or problem.weight.merged(2) is None:
            return
        width, (out, per_group, *taps) = max(problem.in_per_group, problem.out_per_group), problem.weight.shape
        divisors = [merge for merge in range(2, 64 // width + 1) if problem.groups % merge == 0]
        for merge in divisors[-3:]:
            weight = View.dense(SCRATCH + "spread", (out, merge * per_group, *taps), problem.dtype, channels_last=True)
            spread = helpers.spread(problem.weight, weight, problem.out_per_group, merge)
            for plan in inner.plans(replace(problem, groups=problem.groups // merge, weight=weight), target):
                main = replace(plan.main, work=replace(plan.main.work, flops=problem.flops))
                launches = tuple(main if launch is plan.main else launch for launch in plan.launches)
                plan = _reducing_into(Plan(plan.schedule, launches, {**plan.config, "merge": merge}), problem, merge)
                yield _named("grouped", plan, () if problem.pass_name == "grad_weight" else (spread,))

    return Schedule(plans, kernels)


def single_window(inner: Schedule) -> Schedule:
    """An axis with one output may have any stride. With the window's size as stride, its input gradient tries one tap
    per cell instead of all."""

    def restated(task: Task) -> Window | None:
        axes = tuple(
            replace(axis, stride=axis.size)
            if axis.size >= 4 and axis.stride == axis.dilation == 1 and (axis.before, axis.after) == (0, 0)
            else axis
            for axis in task.window.axes
        )
        return replace(task.window, axes=axes) if task.pass_name == "grad_input" and axes != task.window.axes else None

    def kernels(task: Task) -> Iterator[Kernel]:
        if window := restated(task):
            yield from inner.kernels(replace(task, window=window))

    def plans(problem: Problem, target: Target) -> Iterator[Plan]:
        if window := restated(problem.task):
            axes = zip(window.axes, problem.window.axes, problem.y.shape[2:], strict=True)
            if all(new == old or outputs == 1 for new, old, outputs in axes):
                for plan in inner.plans(replace(problem, window=window), target):
                    yield replace(plan, config={**plan.config, "single_window": 1})

    return Schedule(plans, kernels)


def _named(name: str, plan: Plan, before: tuple[Launch, ...] = ()) -> Plan:
    return Plan(name + "_tma" * (plan.schedule == "tma"), (*before, *plan.launches), plan.config)


def _batch_as_positions(view: View) -> View | None:
    rows = view.swapped(0, 1).merged(1)
    fits = rows is not None and math.prod(view.shape[::2]) < 2**30
    return rows.reshaped((1, *rows.shape), (0, *rows.strides)) if rows and fits else None


def _last_axis_as_channels(view: View, size: int) -> View | None:
    (batch, channels, *outer, cells), (sample, channel, *steps, step) = view.shape, view.strides
    if step != channels or (channels > 1 and channel != 1):
        return None
    return view.reshaped((batch, channels * size, *outer, cells // size), (sample, 1, *steps, step * size))


def _channels_last(problem: Problem) -> tuple[Problem, tuple[Launch, ...]]:
    """With x and the weight repacked, where they are read and their last axis does not continue their channels."""
    launches = []
    for name in {"forward": ("x", "weight"), "grad_input": ("weight",), "grad_weight": ("x",)}[problem.pass_name]:
        view: View = getattr(problem, name)
        if _last_axis_as_channels(view, 1) is None:
            copy, launch = helpers.repack(view, f"{SCRATCH}patch_{name}")
            problem = replace(problem, x=copy) if name == "x" else replace(problem, weight=copy)
            launches.append(launch)
    return problem, tuple(launches)


def _weight_or_sums(problem: Problem) -> View:
    """A weight gradient is summed densely, channels last. Unless the result lies so, that happens in scratch."""
    weight = problem.weight
    dense = View.dense("weight", weight.shape, weight.dtype, channels_last=True)
    return dense.renamed(SCRATCH + "weight") if problem.pass_name == "grad_weight" and weight != dense else weight


def _reducing_into(plan: Plan, problem: Problem, merge: int = 1) -> Plan:
    """A restated weight gradient's plan, with its partial sums reduced into the true weight."""
    if plan.launches[-1].kernel != helpers.REDUCE:
        return plan
    reduce = helpers.reduce(plan.main.writes[0], problem.weight, problem.out_per_group, merge)
    return replace(plan, launches=(*plan.launches[:-1], reduce))
