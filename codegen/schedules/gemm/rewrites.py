"""Schedules with no template of their own: each restates a problem as one that other schedules run better."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import SCRATCH, Launch, Plan
from convgen.codegen.planning.problem import ConvProblem, Task
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import View
from convgen.codegen.schedules.base import cdiv
from convgen.codegen.schedules.helpers import copies, partials, staging
from convgen.codegen.schedules.helpers.copies import Embedding
from convgen.codegen.schedules.schedule import FUSIBLE, Schedule
from convgen.codegen.specs.window import Axis, Window

_POINT = Window((Axis(),))
_GROUPED_BELOW = 32  # channels per group
_NARROW_BELOW = 8  # input channels: fewer do not fill one load


def is_pointwise(window: Window) -> bool:
    return all(axis == Axis() for axis in window.axes)


def pointwise(inner: Schedule) -> Schedule:
    """1x1: with all positions on one axis, the convolution is a plain matrix product."""

    def kernels(task: Task) -> Iterator[Kernel]:
        yield from inner.kernels(replace(task, window=_POINT))

    def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
        weight = problem.weight.merged(2)
        views = {"x": problem.x, "y": problem.y, **problem.like_result, **problem.like_input}
        if weight and (views := _each(lambda view: view.merged(2), views)):
            views = views if problem.task.tells_samples_apart else _each(_batch_as_positions, views) or views
            for plan in inner.plans(problem.replacing(window=_POINT, pads=((0, 0),), weight=weight, **views), target):
                yield _named("matmul", plan)

    needs = {"a single tap, with no stride and no padding": lambda task: is_pointwise(task.window)}
    return Schedule(plans, kernels, "matmul", needs=needs, fuses=("prologue", "totals"))


def patches(inner: Schedule) -> Schedule:
    """A stride on the last axis: channels last, each `stride` cells are one cell with that many more channels.

    Where the stride equals the kernel, that is exact, and leaves a plain matrix product along the axis. Otherwise the
    weight is rounded out with zeros, which pays only for so few channels that loads would be narrow.
    """

    def restated(task: Task) -> tuple[Task, Embedding] | None:
        (*outer, last), (groups, channels, outs) = task.window.axes, task.channels
        plain = last.stride > 1 and last.dilation == 1 and last.mode == "zeros" and not task.window.flip
        # A transposed op's totals, and its operands that have no positions, belong to the true channels.
        by_channel = task.epilogue.planes or any(one.is_summed for one in task.epilogue.operands)
        if (
            not plain
            or last.before is None
            or groups not in (None, 1)
            or (task.pass_name == "grad_input" and by_channel)
        ):
            return None
        lead = -last.before % last.stride
        embedding = Embedding(lead=lead, trail=-(lead + last.size) % last.stride)
        if last.size == last.stride and (last.before, last.after) == (0, 0):
            axis = Axis()
        elif last.size > last.stride and (channels or 1) < _NARROW_BELOW:
            axis = Axis(cdiv(lead + last.size, last.stride), before=cdiv(last.before, last.stride), after=None)
        else:
            return None
        return Task(task.pass_name, Window((*outer, axis)), task.epilogue, (1, None, outs)), embedding

    def kernels(task: Task) -> Iterator[Kernel]:
        if found := restated(task):
            yield from (*inner.kernels(found[0]), *staging.staging_kernels(task), copies.SPREAD)

    def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
        found, stride = restated(problem.task), problem.window.axes[-1].stride
        if found is None or problem.x.shape[-1] % stride or problem.weight.merged(2) is None:
            return
        task, embedding = found
        x, before, after = problem.x, list[Launch](), list[Launch]()
        if _last_axis_as_channels(x, stride) is None:
            x, launch = copies.repack(x, SCRATCH + "cells")
            if not problem.transposed:
                before.append(launch)
            elif not problem.with_extra and (flat := x.merged(2)):
                after.append(copies.repack(flat.swapped(1, 2), problem.x.buffer)[1])
            else:
                return
        weight = _embedded_weight(problem, embedding, before)
        views = {"x": x, "weight": weight, **(problem.like_result if problem.transposed else {})}
        if not (wide := _each(lambda view: _last_axis_as_channels(view, stride), views)):
            return
        axis = task.window.axes[-1]
        spare = problem.y.shape[-1] + axis.size - 1 - wide["x"].shape[-1] - (axis.before or 0)
        if axis.after is not None and spare != axis.after:
            return
        pads = (*problem.pads[:-1], (axis.before or 0, spare))
        for plan in inner.plans(problem.replacing(window=task.window, pads=pads, **wide), target):
            yield _named("patches", _embedded(plan, problem, embedding), before, after)

    needs = {"one group, and a last stride that is the window's size or meets few channels": restated}
    return Schedule(plans, kernels, "patches", needs=needs, fuses=("totals",))


def grouped(inner: Schedule) -> Schedule:
    """Small groups: several as one wide group with a block-diagonal weight, so that tiles and loads are full."""

    def applies(task: Task) -> bool:
        groups, *channels = task.channels
        return groups != 1 and 1 not in channels and all(n is None or n < _GROUPED_BELOW for n in channels)

    def kernels(task: Task) -> Iterator[Kernel]:
        yield from (copies.SPREAD, *inner.kernels(replace(task, channels=(None, None, None))))

    def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
        if problem.weight.merged(2) is None:
            return
        width = max(problem.in_per_group, problem.out_per_group)
        for merge in [merge for merge in range(2, 64 // width + 1) if problem.groups % merge == 0][-3:]:
            embedding, before = Embedding(merge, problem.out_per_group), list[Launch]()
            wider = replace(
                problem, groups=problem.groups // merge, weight=_embedded_weight(problem, embedding, before)
            )
            for plan in inner.plans(wider, target):
                plan = replace(plan, config={**plan.config, "merge": merge})
                yield _named("grouped", _embedded(plan, problem, embedding), before)

    needs = {f"groups of 2 to {_GROUPED_BELOW - 1} channels": applies}
    return Schedule(plans, kernels, "grouped", reads_prefix=True, needs=needs, fuses=FUSIBLE)


def single_window(inner: Schedule) -> Schedule:
    """An axis with one output may have any stride. With the window's size as stride, its input gradient tries one tap
    per cell instead of all."""

    def restated(window: Window) -> Window:
        axes = (
            replace(axis, stride=axis.size)
            if axis.size >= 4 and axis.stride == axis.dilation == 1 and (axis.before, axis.after) == (0, 0)
            else axis
            for axis in window.axes
        )
        return replace(window, axes=tuple(axes))

    def has_one_output(problem: ConvProblem, _: Target) -> bool:
        axes = zip(restated(problem.window).axes, problem.window.axes, problem.y.shape[2:], strict=True)
        return all(new == old or outputs == 1 for new, old, outputs in axes)

    def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
        for plan in inner.plans(replace(problem, window=restated(problem.window)), target):
            yield replace(plan, config={**plan.config, "single_window": 1})

    return Schedule(
        plans,
        lambda task: inner.kernels(replace(task, window=restated(task.window))),
        "single_window",
        needs={
            "an input gradient": lambda task: task.pass_name == "grad_input",
            "a plain axis of 4 taps or more": lambda task: restated(task.window) != task.window,
        },
        problem_needs={"one output on such an axis": has_one_output},
        fuses=("prologue", "totals"),
    )


def _named(name: str, plan: Plan, before: Sequence[Launch] = (), after: Sequence[Launch] = ()) -> Plan:
    return replace(plan, schedule=name + "_tma" * (plan.schedule == "tma"), launches=(*before, *plan.launches, *after))


def _each(restate: Callable[[View], View | None], views: dict[str, View]) -> dict[str, View]:
    """All of them restated, or none."""
    found = {name: new for name, view in views.items() if (new := restate(view))}
    return found if len(found) == len(views) else {}


def _batch_as_positions(view: View) -> View | None:
    rows = view.swapped(0, 1).merged(1)
    fits = rows is not None and math.prod(view.shape[::2]) < 2**30
    return rows.reshaped((1, *rows.shape), (0, *rows.strides)) if rows and fits else None


def _last_axis_as_channels(view: View, size: int) -> View | None:
    (batch, channels, *outer, cells), (sample, channel, *steps, step) = view.shape, view.strides
    if (cells > 1 and step != channels) or (channels > 1 and channel != 1):
        return None
    return view.reshaped((batch, channels * size, *outer, cells // size), (sample, 1, *steps, step * size))


def _embedded_weight(problem: ConvProblem, embedding: Embedding, before: list[Launch]) -> View:
    """The restated problem's weight, dense and channels last. The launch that fills it is added to `before`."""
    weight = View.dense("weight", embedding.wide_shape(problem.weight), problem.dtype, channels_last=True)
    if weight == problem.weight:
        return weight
    weight = weight.renamed(SCRATCH + "wide")
    if problem.pass_name != "grad_weight":
        before.append(copies.spread(problem.weight, weight, embedding))
    return weight


def _embedded(plan: Plan, problem: ConvProblem, embedding: Embedding) -> Plan:
    """A restated problem's plan for the true one: with its needed arithmetic, and sums reduced into the true weight."""
    main = replace(plan.main, work=replace(plan.main.work, flops=problem.flops))
    launches = [main if launch is plan.main else launch for launch in plan.launches]
    if launches[-1].kernel == partials.REDUCE:
        launches[-1] = partials.reduce(main.writes[0], problem.weight, embedding)
    zeros = embedding.wide_shape(problem.weight) != problem.weight.shape and problem.pass_name != "grad_weight"
    return replace(plan, launches=tuple(launches), multiplies_zeros=zeros)
