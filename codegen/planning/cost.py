"""The model of time. It ranks plans, and is never a measurement."""

import math
from dataclasses import dataclass

from convgen.codegen.planning.plan import Boxes, Launch, Plan
from convgen.codegen.planning.problem import Problem
from convgen.codegen.planning.target import Target


@dataclass(frozen=True)
class Model:
    """Its constants, which `make fit` fits to a GPU's times. Until then they are assumptions."""

    launch_seconds: float = 2e-6
    descriptor_seconds: float = 0.1e-6  # the host encodes each per launch, so small problems do better without
    # At 64 bytes per clock each, the multiprocessors can take five times as much from L2 as the memory delivers.
    feed_over_bandwidth: float = 5
    # Limits never overlap perfectly. This share of the ones that do not bind also breaks ties.
    exposed: float = 0.2
    # Past this issue load, the tensor cores begin to wait for the instructions around them.
    roomy_issue: float = 0.4
    crowding: float = 0.8
    lonely: float = (
        1.1  # with few warps on a multiprocessor, nothing runs while they wait at a barrier or finish a tile
    )


MODEL = Model()
RESIDENT_WARPS = 8
SCRATCH_FLOOR = 64 * 2**20
_RAGGED = 0.75  # the balance below which a last wave leaves most multiprocessors idle


def launch_seconds(launch: Launch, target: Target, issue: float) -> float:
    """The larger of arithmetic and memory time, given the hot loop's issue load."""
    seconds = max(_arithmetic(launch, target) * max(1, issue), launch.work.nbytes / target.bandwidth)
    return seconds + MODEL.launch_seconds


def plan_seconds(plan: Plan, target: Target, model: Model = MODEL) -> float:
    """With the issue load estimated, since no binary exists yet, and with L2 as a further limit."""
    total = 0.0
    for launch in plan.launches:
        work, arithmetic = launch.work, _arithmetic(launch, target)
        feed = work.fed_bytes / (target.bandwidth * model.feed_over_bandwidth * balance(launch.programs, target))
        crowded = max(min(work.issue, 1) - model.roomy_issue, 0) * (work.unit in ("tensor", "tf32"))
        crowding = 1 + model.crowding * crowded
        if launch.programs * launch.warps <= target.multiprocessors * RESIDENT_WARPS / 2:
            crowding *= model.lonely
        elif balance(launch.programs, target) < _RAGGED:
            crowding *= math.sqrt(model.lonely)  # it ends that way
        limits = (arithmetic * crowding, arithmetic * work.issue, work.nbytes / target.bandwidth, feed)
        total += max(limits) + model.exposed * (sum(limits) - max(limits)) + model.launch_seconds
        total += model.descriptor_seconds * sum(isinstance(value, Boxes) for value in launch.arguments.values())
    return total


def roofline_seconds(problem: Problem, plan: Plan, target: Target) -> float:
    """The tensors' bytes over the bandwidth, or the needed arithmetic over the peak of the unit that does it."""
    return max(own_bytes(problem) / target.bandwidth, problem.flops / target.peak(plan.main.work.unit))


def own_bytes(problem: Problem) -> int:
    """What any implementation of the pass has to read and write."""
    return sum(view.nbytes for view in problem.views if view != problem.extra and view.dtype != "uint8")


def scratch_room(problem: Problem) -> int:
    """The bytes of scratch that a plan may use."""
    return max(own_bytes(problem), SCRATCH_FLOOR)


def balance(programs: int, target: Target) -> float:
    """The share of multiprocessors at work, after a ragged last wave."""
    return programs / (target.multiprocessors * math.ceil(programs / target.multiprocessors))


def _arithmetic(launch: Launch, target: Target) -> float:
    work = launch.work
    fill = work.trips / (work.trips + launch.stages - 1)
    return work.issued_flops / (target.peak(work.unit) * balance(launch.programs, target) * fill)
