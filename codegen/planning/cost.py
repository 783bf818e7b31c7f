"""The model of time. It ranks plans, and is never a measurement."""

import math
from dataclasses import dataclass

from convgen.codegen.planning.plan import Launch, Plan
from convgen.codegen.planning.problem import Problem
from convgen.codegen.planning.target import TENSOR_UNITS, Target


@dataclass(frozen=True)
class Model:
    """Its constants, which `make fit` fits to a GPU's times. Until then they are assumptions."""

    launch_seconds: float = 2e-6
    descriptor_seconds: float = 1.9e-6  # of the host, which encodes each one again for every launch
    feed_over_bandwidth: float = 8 / 3  # L2's rate over the memory's: 8 TB/s on an H100
    # Limits never overlap perfectly. This share of the ones that do not bind also breaks ties.
    exposed: float = 0.2
    # Past this issue load, the tensor cores begin to wait for the instructions around them.
    roomy_issue: float = 0.4
    crowding: float = 0.8
    # With few warps on a multiprocessor, nothing runs while they wait at a barrier or finish a tile.
    lonely: float = 1.1


MODEL = Model()
RESIDENT_WARPS = 8
SCRATCH_FLOOR = 64 * 2**20
_RAGGED = 0.75  # the balance below which a last wave leaves most multiprocessors idle


def launch_seconds(launch: Launch, target: Target, issue: float, instructions: float = 0) -> float:
    """Its slowest limit on the device, given the hot loop's issue load and the whole launch's warp instructions."""
    limits = (
        _arithmetic(launch, target) * max(1, issue),
        _issuing(launch, target, instructions),
        launch.work.nbytes / target.bandwidth,
        _feed(launch, target, MODEL),
    )
    return max(limits) + MODEL.launch_seconds


def host_seconds(plan: Plan, model: Model = MODEL) -> float:
    """The host works while the device does, so this counts only where it is the longer of the two."""
    return sum(model.launch_seconds + model.descriptor_seconds * launch.descriptors for launch in plan.launches)


def plan_seconds(plan: Plan, target: Target, model: Model = MODEL) -> float:
    """With instructions estimated, since no binary exists yet."""
    total = 0.0
    for launch in plan.launches:
        work, arithmetic = launch.work, _arithmetic(launch, target)
        crowded = max(min(work.issue, 1) - model.roomy_issue, 0) * (work.unit in TENSOR_UNITS)
        crowding = 1 + model.crowding * crowded
        if launch.programs * launch.warps <= target.multiprocessors * RESIDENT_WARPS / 2:
            crowding *= model.lonely
        elif balance(launch.tiles, target) < _RAGGED:
            crowding *= math.sqrt(model.lonely)  # it ends that way
        issuing = arithmetic * work.issue + _issuing(launch, target, launch.programs * launch.warps * work.once)
        limits = (arithmetic * crowding, issuing, work.nbytes / target.bandwidth, _feed(launch, target, model))
        total += max(limits) + model.exposed * (sum(limits) - max(limits)) + model.launch_seconds
    return max(total, host_seconds(plan, model))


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
    return work.issued_flops / (target.peak(work.unit) * balance(launch.tiles, target) * fill)


def _issuing(launch: Launch, target: Target, instructions: float) -> float:
    """A warp instruction takes the slot of 32 multiply-adds."""
    return instructions * 64 / (target.plain_flops * balance(launch.tiles, target))


def _feed(launch: Launch, target: Target, model: Model) -> float:
    sent = launch.fed_bytes if launch.work.l2_bytes is None else launch.work.l2_bytes
    # A multiprocessor's own port takes about twice its share, so those of a ragged last wave catch up.
    return sent / (target.bandwidth * model.feed_over_bandwidth * min(2 * balance(launch.tiles, target), 1))
