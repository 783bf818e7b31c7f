"""A forward pass or input gradient that needs too much scratch, as equal parts that use it one after another."""

from collections.abc import Iterator
from dataclasses import replace

from convgen.codegen.planning import cost
from convgen.codegen.planning.plan import Part, Plan
from convgen.codegen.planning.problem import ConvProblem
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import VECTOR_BYTES, View
from convgen.codegen.schedules.base import cdiv
from convgen.codegen.schedules.schedule import Schedule, relaying

_MOST_TURNS = 16  # each has launches of its own


def in_turns(inner: Schedule) -> Schedule:
    def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
        whole = list(inner.plans(problem, target))
        yield from whole
        if (problem.x.buffer, problem.y.buffer) != ("x", "y"):  # scratch has no parts
            return
        if target.only_tile:  # the cut must be the one that was tuned, which all tiles decided
            whole = list(inner.plans(problem, replace(target, only_tile=None)))
        least = cdiv(max((plan.scratch_bytes for plan in whole), default=0), cost.scratch_room(problem))
        if least < 2 or problem.with_extra or not (turns := _cut(problem, least)):
            return
        # Fewer channels may suit another kernel, which a package built for the op would lack.
        packaged, parts = set(inner.kernels(problem.task)), tuple(part for turn in turns for part in turn)
        for alike in zip(*(inner.plans(_on_parts(problem, turn), target) for turn in turns), strict=True):
            launches = tuple(launch for plan in alike for launch in plan.launches)
            if all(launch.kernel in packaged for launch in launches):
                yield replace(alike[0], launches=launches, parts=parts, config={**alike[0].config, "turns": len(turns)})

    return relaying(plans, inner.kernels)


def _cut(problem: ConvProblem, least: int) -> list[list[Part]]:
    """Each turn's parts. Samples are cut where they divide, since no work is then repeated; else x's channels."""
    (batch, channels, *_), groups = problem.x.shape, problem.groups
    by_channel = (groups, {"x": 1, "y": 1, "weight": 0}) if groups > 1 else (channels, {"x": 1, "weight": 1})
    by_sample = (batch, dict.fromkeys(("x", "y", *problem.like_result), 0))
    views = {"x": problem.x, "weight": problem.weight, "y": problem.y, **problem.like_result}
    # A part of the channels is not dense, as schedules take a result to be. Only the fold writes with any strides.
    is_separable = problem.transposed and problem.window.has_modes
    for count, axes in (by_sample, by_channel) if is_separable else (by_sample,):
        if turns := next((n for n in range(least, _MOST_TURNS + 1) if count % n == 0), None):
            return [[_part(views[name], axes[name], turn, turns) for name in axes] for turn in range(turns)]
    return []


def _on_parts(problem: ConvProblem, parts: list[Part]) -> ConvProblem:
    smaller = problem.replacing(**{part.whole: part.view for part in parts})  # buffers are named as their fields
    return replace(smaller, groups=smaller.x.shape[1] // smaller.in_per_group)


def _part(whole: View, axis: int, turn: int, turns: int) -> Part:
    size = whole.shape[axis] // turns
    step = size * whole.strides[axis]
    shape = (*whole.shape[:axis], size, *whole.shape[axis + 1 :])
    # All parts count as the worst aligned, so that they share their plans and binaries.
    aligned = whole.aligned and step * whole.itemsize % VECTOR_BYTES == 0
    return Part(
        View.of(f"{whole.buffer}_{turn}", shape, whole.strides, whole.dtype, aligned), whole.buffer, turn * step
    )
