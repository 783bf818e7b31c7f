"""From a problem to its plans, best guess first."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.errors import SpecError
from convgen.codegen.planning import cost
from convgen.codegen.planning.plan import MAX_PROGRAMS, Config, Plan
from convgen.codegen.planning.problem import Problem, Task
from convgen.codegen.planning.target import Target
from convgen.codegen.schedules.registry import for_task

MAX_CANDIDATES = 8
_VARIETY = 1.15
# The keys of a config that add helpers, or choose another kernel.
_ROUTES = ("repack", "prologue_apart", "totals_apart", "summed_taps", "tma_store", "persistent", "thirds")
_HOPELESS = 3  # times the best guess


@lru_cache(maxsize=256)
def candidates(problem: Problem, target: Target) -> tuple[Plan, ...]:
    """What the tuner times. The first is the heuristic's choice."""
    if not target.multiplies(problem.dtype):
        raise SpecError(
            f'{target.name} has no {problem.dtype} instructions that convgen can use. Use the "auto" backend, '
            "which widens it there, or another dtype."
        )
    every, room = list(plans(problem, target)), cost.scratch_room(problem)
    frugal = [plan for plan in every if plan.scratch_bytes <= room] or every
    ranked = sorted(((_rank(plan, target), plan) for plan in frugal), key=lambda pair: pair[0])
    if not ranked:
        raise SpecError(
            f"a result of {problem.result.shape} needs more programs than a GPU can launch. Split the input."
        )
    first = next((pair for pair in ranked if not pair[1].needs_timing), ranked[0])
    chosen: dict[tuple[object, ...], tuple[float, Plan]] = {}
    places: Counter[object] = Counter()
    for seconds, plan in ranked:
        # Of plans that differ only in how far they split, the model's pick stands for all.
        kind = _kind(plan.schedule, plan.config)
        if kind not in chosen and seconds <= _HOPELESS * first[0]:
            # The model is least sure between routes, so each further config of one counts as a little slower.
            route = (plan.schedule, *map(plan.config.get, _ROUTES))
            chosen[kind] = (seconds * _VARIETY ** places[route], plan)
            places[route] += 1
    order = sorted(chosen.values(), key=lambda pair: (pair[1] is not first[1], pair[0]))
    return tuple(plan for _, plan in order[:MAX_CANDIDATES])


def plan_like(problem: Problem, target: Target, schedule: str, config: Config) -> Plan | None:
    """The plan with this config, which was chosen on a similar problem. Failing that, one that splits otherwise."""
    narrowed = replace(target, only_tile=(config.get("BLOCK_M", 0), config.get("BLOCK_N", 0)))
    kind, similar, room = _kind(schedule, config), [], cost.scratch_room(problem)
    for plan in plans(problem, narrowed):
        if _kind(plan.schedule, plan.config) == kind:
            if plan.config == config and plan.scratch_bytes <= room:
                return plan
            similar.append(plan)
    # More scratch than that is allowed only where no plan does with less.
    similar = [plan for plan in similar if plan.scratch_bytes <= room or plan in candidates(problem, target)]
    return min(similar, key=lambda plan: _rank(plan, target), default=None)


def _kind(schedule: str, config: Config) -> tuple[object, ...]:
    return (schedule, *sorted(item for item in config.items() if item[0] not in ("waves", "turns")))


def _rank(plan: Plan, target: Target) -> float:
    """A plan that can spread a NaN must be worth it."""
    return cost.plan_seconds(plan, target) + cost.MODEL.launch_seconds * plan.multiplies_zeros


def plans(problem: Problem, target: Target) -> Iterator[Plan]:
    """Every plan of every schedule that applies."""
    if problem.tf32 and not target.tf32:
        problem = replace(problem, tf32=False)
    found = for_task(problem.task).plans(problem, target) if target.multiplies(problem.dtype) else ()
    return (plan for plan in found if all(launch.programs <= MAX_PROGRAMS for launch in plan.launches))


def kernels(task: Task) -> Iterable[Kernel]:
    """Every kernel that a plan for this task can launch, whatever the shapes, strides, dtype and target."""
    return for_task(task).kernels(task)
