"""Operands as tensor cores want them: as they lie where that is fast, and else repacked by a helper."""

from collections.abc import Iterator
from dataclasses import dataclass

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import SCRATCH, Config, Launch
from convgen.codegen.planning.problem import ConvProblem, Task
from convgen.codegen.planning.view import View
from convgen.codegen.schedules.helpers.copies import repack, repack_kernel
from convgen.codegen.specs.geometry import FACTORS_OF


@dataclass(frozen=True)
class Staged:
    """A problem on repacked operands, and the launches that make them."""

    problem: ConvProblem
    launches: tuple[Launch, ...]
    config: Config


def stagings(problem: ConvProblem) -> Iterator[Staged]:
    """As given, with one operand repacked, and with both. The model of time or the tuner picks."""
    # The weight is the cheaper to repack, so it goes first.
    first, second = sorted(FACTORS_OF[problem.pass_name], key=lambda name: name != "weight")
    staged = Staged(problem, (), {"repack": 0})
    yield staged
    for level, name in enumerate((first, second), start=1):
        if copy := packed_weight(problem) if name == "weight" else packed(getattr(problem, name), problem.groups):
            staged = Staged(staged.problem.replacing(**{name: copy[0]}), (*staged.launches, copy[1]), {"repack": level})
            yield staged
    # A load is only as wide as both of the tensors that it chooses from allow.
    if problem.prefix and (copy := packed(problem.prefix, problem.groups)):
        yield Staged(staged.problem.replacing(prefix=copy[0]), (*staged.launches, copy[1]), {"repack": 3})


def staging_kernels(task: Task) -> Iterator[Kernel]:
    yield repack_kernel(1)
    yield repack_kernel(len(task.window.axes))


@dataclass(frozen=True)
class Access:
    """How a tile of an operand loads."""

    vector: int  # elements per load
    cost: int = 1  # bytes moved for each byte wanted: a lone element costs a whole sector


def source_access(problem: ConvProblem) -> Access:
    """Of the activations that a forward or input-gradient pass gathers."""
    view, last = problem.source, problem.window.axes[-1]
    channels = view.shape[1] // problem.groups
    if view.channels_last:
        return Access(
            _channel_vector(problem, view), _sector_cost(view, channels if problem.groups > 1 else 8 * channels)
        )
    run = min(view.vector(-1), problem.result.vector(-1)) if last.stride == 1 else 1
    if run == 1:
        return Access(1, 1 if channels == 1 and view.strides[-1] == 1 else 8)
    return _along_rows(problem, view, run, shifted=True)


def weight_access(problem: ConvProblem) -> Access:
    weight, summed = problem.weight, summed_axis(problem)
    vectors = (weight.vector(0, problem.out_per_group), weight.vector(1))
    # Tensor cores transpose 16-bit tiles for free. Wider ones are transposed as they load, an element at a time.
    vector = max(vectors) if weight.itemsize == 2 else vectors[summed]
    return Access(vector, 1 if 1 in weight.strides[:2] else 4)


def position_access(problem: ConvProblem, view: View, channels_first: bool) -> Access:
    """Of x or y in a weight gradient, which sums over positions."""
    channels = view.shape[1] // problem.groups
    if channels_first:
        shifted = view is problem.x
        run = min(view.vector(-1), problem.y.vector(-1)) if not shifted or problem.window.axes[-1].stride == 1 else 1
        return _along_rows(problem, view, run, shifted, summed=True)
    if not view.channels_last:
        return Access(1, 1 if channels == 1 else 8)
    cost = _sector_cost(view, channels if problem.groups > 1 else 8 * channels)
    return Access(_channel_vector(problem, view) if view.itemsize == 2 else 1, cost)


def _channel_vector(problem: ConvProblem, view: View) -> int:
    parts = (view, problem.prefix) if problem.prefix and view is problem.x else (view,)
    return min(part.vector(1, view.shape[1] // problem.groups) for part in parts)


def _along_rows(problem: ConvProblem, view: View, run: int, shifted: bool, summed: bool = False) -> Access:
    """Along the last axis, where a tap or padding shifts a run off its alignment."""
    last = problem.window.axes[-1]
    aligned = not shifted or (last.size == last.upsample == 1 and problem.pads[-1] == (0, 0) and not problem.prefix)
    return Access(run if aligned and (summed or view.itemsize == 2) else 1)


def _sector_cost(view: View, run: int) -> int:
    return max(32 // (run * view.itemsize), 1)


def summed_axis(problem: ConvProblem) -> int:
    """The weight's channel axis that a forward or input-gradient pass sums over."""
    return 0 if problem.transposed else 1


def packed(view: View, groups: int) -> tuple[View, Launch] | None:
    """Activations with their channels last, unless they load as well as they lie."""
    return repack(view, f"{SCRATCH}packed_{view.buffer}") if _gains(view, 1, view.shape[1] // groups) else None


def packed_weight(problem: ConvProblem) -> tuple[View, Launch] | None:
    weight, summed = problem.weight, summed_axis(problem)
    runs = (problem.out_per_group, problem.in_per_group)
    # Tensor cores transpose 16-bit tiles for free. Wider ones must have the summed axis innermost.
    if weight.itemsize == 2 and weight.vector(1 - summed, runs[1 - summed]) == 8:
        return None
    if not _gains(weight, summed, runs[summed]):
        return None
    if summed == 1:
        return repack(weight, SCRATCH + "weight")
    return with_outputs_innermost(weight)


def with_outputs_innermost(weight: View, dtype: str | None = None) -> tuple[View, Launch]:
    packed, launch = repack(weight.swapped(0, 1), SCRATCH + "weight", dtype)
    return packed.swapped(0, 1), launch


def _gains(view: View, axis: int, run: int) -> bool:
    """Whether a dense copy with `axis` innermost would load better."""
    best = View.dense(view.buffer, (2, view.shape[axis], 1), view.dtype, channels_last=True).vector(1, run)
    return view.shape[axis] > 1 and (view.strides[axis] != 1 or view.vector(axis, run) < best)
