"""What a pass needs besides its product, as helper launches around any other schedule's."""

from collections.abc import Iterator
from dataclasses import replace

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import SCRATCH, Launch, Plan
from convgen.codegen.planning.problem import ConvProblem, Task
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import View
from convgen.codegen.schedules.base import Schedule
from convgen.codegen.schedules.helpers import helpers
from convgen.codegen.specs.window import Window


def with_bias_sum(inner: Schedule) -> Schedule:
    """A weight gradient that also owes the bias's, where its own kernel does not sum that on the way."""

    def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
        bias_sum: tuple[Launch, ...] = ()
        if problem.pass_name == "grad_weight" and problem.extra:
            bias_sum = helpers.epilogue_grad(problem.y, None, None, problem.extra, target).launches
        for plan in inner.plans(problem, target):
            if bias_sum and not any(view.buffer == "extra" for launch in plan.launches for view in launch.writes):
                plan = replace(plan, launches=(*bias_sum, *plan.launches))
            yield plan

    return Schedule(plans, inner.kernels)


def with_fold(inner: Schedule) -> Schedule:
    """Under a padding mode: the gradient of the padded input, then its padding added to the cells that it copies."""

    def kernels(task: Task) -> Iterator[Kernel]:
        yield helpers.fold_kernel(_modes(task.window))
        yield from inner.kernels(replace(task, window=_without_modes(task.window)))

    def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
        x, modes = problem.x, _modes(problem.window)
        folded = [pad if mode != "zeros" else (0, 0) for pad, mode in zip(problem.pads, modes, strict=True)]
        rest = tuple(pad if mode == "zeros" else (0, 0) for pad, mode in zip(problem.pads, modes, strict=True))
        shape = (*x.shape[:2], *(size + sum(pad) for size, pad in zip(x.shape[2:], folded, strict=True)))
        padded = View.dense(SCRATCH + "padded", shape, x.dtype, x.channels_last)
        fold = helpers.fold(padded, x, modes, tuple(folded))
        for plan in inner.plans(replace(problem, x=padded, window=_without_modes(problem.window), pads=rest), target):
            yield replace(plan, launches=(*plan.launches, fold))

    return Schedule(plans, kernels)


def _modes(window: Window) -> tuple[str, ...]:
    return tuple(axis.mode for axis in window.axes)


def _without_modes(window: Window) -> Window:
    axes = (axis if axis.mode == "zeros" else replace(axis, before=0, after=0, mode="zeros") for axis in window.axes)
    return replace(window, axes=tuple(axes))
