"""Operands as tensor cores want them: as they lie where that is fast, and else repacked by a helper."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from convgen.codegen.kernel import Kernel
from convgen.codegen.plan import Config, Launch
from convgen.codegen.problem import Problem, Task
from convgen.codegen.schedules.helpers import repack, repack_kernel
from convgen.codegen.view import View


@dataclass(frozen=True)
class Staged:
    """A problem on repacked operands, and the launches that make them."""

    problem: Problem
    launches: tuple[Launch, ...]
    config: Config


def stagings(problem: Problem) -> Iterator[Staged]:
    """As given, with the weight repacked, and with the activations too. The model of time or the tuner picks."""
    staged = Staged(problem, (), {"repack": 0})
    yield staged
    if problem.pass_name != "grad_weight" and (packed := _packed_weight(problem)):
        staged = Staged(replace(problem, weight=packed[0]), (packed[1],), {"repack": 1})
        yield staged
    inner, launches = staged.problem, staged.launches
    for name in {"forward": ["x"], "grad_input": ["y"], "grad_weight": ["x", "y"]}[problem.pass_name]:
        view: View = getattr(inner, name)
        run = view.shape[1] // problem.groups
        if _gains(view, 1, run):
            copy, launch = repack(view, name)
            inner, launches = replace(inner, x=copy) if name == "x" else replace(inner, y=copy), (*launches, launch)
    if launches != staged.launches:
        yield Staged(inner, launches, {"repack": len(launches)})


def staging_kernels(task: Task) -> Iterator[Kernel]:
    yield repack_kernel(1)
    yield repack_kernel(len(task.window.axes))


def weight_vector(problem: Problem) -> int:
    """The weights that one load takes, along whichever channel axis is contiguous."""
    weight = problem.weight
    return max(weight.vector(0, problem.out_per_group), weight.vector(1))


def summed_axis(problem: Problem) -> int:
    """The weight's channel axis that a forward or input-gradient pass sums over."""
    return 0 if problem.transposed else 1


def _packed_weight(problem: Problem) -> tuple[View, Launch] | None:
    weight, summed = problem.weight, summed_axis(problem)
    runs = (problem.out_per_group, problem.in_per_group)
    # Tensor cores transpose 16-bit tiles for free. Wider ones must have the summed axis innermost.
    if weight.itemsize == 2 and not _gains(weight, 1 - summed, runs[1 - summed]) and weight.strides[1 - summed] == 1:
        return None
    if not _gains(weight, summed, runs[summed]):
        return None
    if summed == 1:
        return repack(weight, "weight")
    packed, launch = repack(_swap_channels(weight), "weight")
    return _swap_channels(packed), launch


def _gains(view: View, axis: int, run: int) -> bool:
    """Whether a dense copy with `axis` innermost would load better."""
    best = View.dense(view.buffer, (2, view.shape[axis], 1), view.dtype, channels_last=True).vector(1, run)
    return view.shape[axis] > 1 and (view.strides[axis] != 1 or view.vector(axis, run) < best)


def _swap_channels(weight: View) -> View:
    (out, in_, *taps), (out_stride, in_stride, *tap_strides) = weight.shape, weight.strides
    return weight.reshaped((in_, out, *taps), (in_stride, out_stride, *tap_strides))
