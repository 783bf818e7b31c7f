"""Passes with an upsampled input, as passes without one."""

import math
from collections.abc import Iterator
from dataclasses import replace

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning import cost
from convgen.codegen.planning.plan import SCRATCH, Launch, Plan, Type, Work
from convgen.codegen.planning.problem import ConvProblem, PoolProblem, Task, sum_dtype
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import View
from convgen.codegen.schedules.base import Arguments, cdiv, index_type, per_axis
from convgen.codegen.schedules.helpers.copies import bare_axes
from convgen.codegen.schedules.schedule import WIDE_FACTORS, Schedule
from convgen.codegen.specs.epilogue import PLAIN
from convgen.codegen.specs.pooling import Pool
from convgen.codegen.specs.window import Axis, Window

_TRANSPOSED = {"forward": "grad_input", "grad_input": "forward", "grad_weight": "grad_weight"}
_MOST_SUMMED = 64  # taps in one sum, which is unrolled
_BLOCK = 512
_SUM = Pool("sum")


def summed_taps(inner: Schedule) -> Schedule:
    """Taps that meet copies of one cell are added first. What is left is a transposed convolution with a stride.

    After a 2x upsampling, a 3x3 window is then four 2x2 windows.
    """

    def applies(task: Task) -> bool:
        axes = task.window.axes
        plain = all(axis.stride == 1 and 1 in (axis.dilation, axis.upsample) for axis in axes)
        return plain and not task.window.has_modes and math.prod(task.window.factors) <= _MOST_SUMMED

    def restated(task: Task) -> Task:
        groups, ins, outs = task.channels
        return Task(_TRANSPOSED[task.pass_name], _transposed(task.window), task.epilogue, (groups, outs, ins))

    def kernels(task: Task) -> Iterator[Kernel]:
        yield from (_kernel(len(task.window.axes)), *inner.kernels(restated(task)))

    def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
        task, backwards = restated(problem.task), problem.pass_name == "grad_weight"
        # The input's channels stay innermost, as in a channels-last weight, so nothing is transposed.
        shape = (problem.out_per_group, problem.x.shape[1], *task.window.sizes)
        dtype = problem.sum_dtype if backwards else problem.dtype
        summed = View.dense(SCRATCH + "summed", shape, dtype, channels_last=True).swapped(0, 1)
        launch = _sum_taps(problem, summed, backwards)
        pads = tuple((axis.before or 0, axis.after or 0) for axis in task.window.axes)
        turned = replace(
            problem, pass_name=task.pass_name, window=task.window, pads=pads, x=problem.y, y=problem.x, weight=summed
        )
        for plan in inner.plans(turned, target):
            launches = (*plan.launches, launch) if backwards else (launch, *plan.launches)
            yield replace(plan, launches=launches, config={**plan.config, "summed_taps": 1})

    needs = {"no stride, padding mode or dilation": applies}
    return Schedule(
        plans, kernels, "summed_taps", needs=needs, problem_needs=WIDE_FACTORS, fuses=("upsample", "totals")
    )


def pooled_gradient(inner: Schedule, pools: Schedule) -> Schedule:
    """Any input gradient: that of the larger tensor, with the copies of each cell added up."""

    def pool(task: Task) -> Task:
        axes = tuple(Axis(factor, factor) for factor in task.window.factors)
        return Task("forward", Window(axes), PLAIN, pool=_SUM)

    def kernels(task: Task) -> Iterator[Kernel]:
        window, _ = task.window.upsampled((1,) * (len(task.window.axes) + 2))
        yield from (*pools.kernels(pool(task)), *inner.kernels(replace(task, window=window)))

    def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
        x, (window, shape) = problem.x, problem.window.upsampled(problem.x.shape)
        larger, pads = View.dense(SCRATCH + "upsampled", shape, x.dtype, x.channels_last), ((0, 0),) * len(window.axes)
        adding = PoolProblem(pass_name="forward", window=pool(problem.task).window, pads=pads, x=larger, y=x, pool=_SUM)
        best = min(pools.plans(adding, target), key=lambda plan: cost.plan_seconds(plan, target))
        after = [replace(launch, role="helper") for launch in best.launches]
        for plan in inner.plans(replace(problem, window=window, x=larger), target):
            yield replace(plan, launches=(*plan.launches, *after))

    needs = {"a plain input gradient": lambda task: task.pass_name == "grad_input" and task.epilogue == PLAIN}
    return Schedule(plans, kernels, "pooled_gradient", needs=needs, fuses=("upsample",))


def _transposed(window: Window) -> Window:
    """Of the convolution that takes the result's cells to the input's."""

    def axis(one: Axis) -> Axis:
        before, after = (one.extent - 1 - (cells or 0) for cells in (one.before, one.after))
        return Axis(one.size + one.upsample - 1, one.upsample, one.dilation, before, after)

    return Window(tuple(map(axis, window.axes)))


def _kernel(dims: int) -> Kernel:
    return Kernel.of("sum_taps", f"{dims}d", axes=bare_axes(("zeros",) * dims))


def _sum_taps(problem: ConvProblem, summed: View, backwards: bool) -> Launch:
    """From the weight to the `summed` one, or from that one's gradient to the weight's."""
    weight, window, factors = problem.weight, problem.window, problem.window.factors
    ins, outs = problem.in_per_group, problem.out_per_group
    own = (weight, (outs * weight.strides[0], *weight.strides[:2]))
    other = (summed, (ins * summed.strides[0], summed.strides[1], summed.strides[0]))
    (x, _), (y, _) = ends = (other, own) if backwards else (own, other)
    # A transposed convolution meets its taps in the reverse order, which a flip undoes.
    firsts = [(0 if backwards else 1 - axis.upsample) if window.flip else axis.size - 1 for axis in window.axes]
    arguments: Arguments = {
        "x_ptr": x,
        "y_ptr": y,
        **per_axis("TAPS_{}", y.shape[2:]),
        **per_axis("X_TAPS_{}", x.shape[2:]),
        **per_axis("FIRST_{}", firsts),
        **per_axis("BOX_{}", factors),
        **per_axis("BOX_STEP_{}", (math.prod(factors[index + 1 :]) for index in range(len(factors)))),
        "BOX": math.prod(factors),
        "DIRECTION": 1 if window.flip else -1,
        "GROUPS": problem.groups,
        "IN": ins,
        "OUT": outs,
        "BLOCK": _BLOCK,
        "SUM": Type(sum_dtype(weight.dtype)),
        "INDEX": index_type(weight, summed),
    }
    for end, (view, strides) in zip("XY", ends, strict=True):
        arguments |= {
            f"{end}_STRIDE_{name}": stride for name, stride in zip(("GROUP", "OUT", "IN"), strides, strict=True)
        }
        arguments |= per_axis(end + "_STRIDE_{}", view.strides[2:])
    return Launch(_kernel(len(factors)), cdiv(math.prod(y.shape), _BLOCK), arguments, (y,), Work(x.nbytes + y.nbytes))
