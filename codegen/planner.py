"""From a problem to its plans, best guess first."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import chain

from convgen.codegen import cost
from convgen.codegen.errors import SpecError
from convgen.codegen.kernel import Kernel
from convgen.codegen.plan import MAX_PROGRAMS, SCRATCH, Config, Launch, Plan
from convgen.codegen.pooling import Pool
from convgen.codegen.problem import ConvProblem, PoolProblem, Problem, Task
from convgen.codegen.schedules import for_task, helpers, pool, pool_wide, sparse_direct, sparse_gemm
from convgen.codegen.sparse import SparseConvProblem, SparsePoolProblem
from convgen.codegen.target import Target
from convgen.codegen.view import View
from convgen.codegen.window import Window

MAX_CANDIDATES = 8
SCRATCH_FLOOR = 64 * 2**20  # a plan may use this much scratch, or as much as the pass's own tensors
_VARIETY = 1.15
_HOPELESS = 3  # times the best guess


@lru_cache(maxsize=256)
def candidates(problem: Problem, target: Target) -> tuple[Plan, ...]:
    """What the tuner times. The first is the heuristic's choice."""
    every, room = list(plans(problem, target)), _room(problem)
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
            route = (plan.schedule, plan.config.get("repack"))
            chosen[kind] = (seconds * _VARIETY ** places[route], plan)
            places[route] += 1
    order = sorted(chosen.values(), key=lambda pair: (pair[1] is not first[1], pair[0]))
    return tuple(plan for _, plan in order[:MAX_CANDIDATES])


def plan_like(problem: Problem, target: Target, schedule: str, config: Config) -> Plan | None:
    """The plan with this config, which was chosen on a similar problem. Failing that, one that splits otherwise."""
    narrowed = replace(target, only_tile=(config.get("BLOCK_M", 0), config.get("BLOCK_N", 0)))
    kind, similar = _kind(schedule, config), []
    for plan in plans(problem, narrowed):
        if _kind(plan.schedule, plan.config) == kind:
            if plan.config == config and plan.scratch_bytes <= _room(problem):
                return plan
            similar.append(plan)
    # More scratch than that is allowed only where no plan does with less.
    similar = [plan for plan in similar if plan.scratch_bytes <= _room(problem) or plan in candidates(problem, target)]
    return min(similar, key=lambda plan: _rank(plan, target), default=None)


def _kind(schedule: str, config: Config) -> tuple[object, ...]:
    return (schedule, *sorted(item for item in config.items() if item[0] != "waves"))


def _room(problem: Problem) -> int:
    return max(cost.own_bytes(problem), SCRATCH_FLOOR)


def _rank(plan: Plan, target: Target) -> float:
    """A plan that can spread a NaN must be worth it."""
    return cost.plan_seconds(plan, target) + cost.LAUNCH_SECONDS * plan.multiplies_zeros


def plans(problem: Problem, target: Target) -> Iterator[Plan]:
    """Every plan of every schedule that applies."""
    if isinstance(problem, SparsePoolProblem):
        found = chain(sparse_direct.pool_plans(problem))
    elif isinstance(problem, PoolProblem):
        found = chain(pool_wide.plans(problem, target), pool.plans(problem))
    else:
        assert isinstance(problem, ConvProblem)
        found = chain(_conv_plans(problem, target))
    return (plan for plan in found if all(launch.programs <= MAX_PROGRAMS for launch in plan.launches))


def _conv_plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    if problem.tf32 and not target.tf32:
        problem = replace(problem, tf32=False)
    if isinstance(problem, SparseConvProblem):
        yield from (*sparse_gemm.plans(problem, target), *sparse_direct.plans(problem, target))
        return
    if problem.transposed and problem.window.has_modes:
        yield from _folded_plans(problem, target)
        return
    bias_sum: tuple[Launch, ...] = ()
    if problem.pass_name == "grad_weight" and problem.extra:
        bias_sum = helpers.epilogue_grad(problem.y, None, None, problem.extra, target).launches
    for plan in for_task(problem.task).plans(problem, target):
        if problem.prefix:
            main = replace(plan.main, arguments={**plan.main.arguments, "TWO_LOADS": target.amd})
            plan = replace(plan, launches=tuple(main if one is plan.main else one for one in plan.launches))
        if bias_sum and not any(view.buffer == "extra" for launch in plan.launches for view in launch.writes):
            plan = replace(plan, launches=(*bias_sum, *plan.launches))
        yield plan


def kernels(task: Task) -> Iterator[Kernel]:
    """Every kernel that a plan for this task can launch, whatever the shapes, strides, dtype and target."""
    if task.pass_name == "grad_input" and task.window.has_modes:
        yield helpers.fold_kernel(_modes(task.window))
        task = replace(task, window=_without_modes(task.window))
    yield from for_task(task).kernels(task)


def sparse_kernels(task: Task, kind: Pool | None) -> Iterator[Kernel]:
    if kind:
        yield sparse_direct.pool_kernel(task.pass_name, kind)
    else:
        yield from (*sparse_gemm.kernels(task), *sparse_direct.kernels(task))


def pool_kernels(pass_name: str, window: Window, kind: Pool) -> Iterator[Kernel]:
    yield from pool_wide.kernels(pass_name, window, kind)
    if kind.is_small(window):
        yield from pool.kernels(pass_name, window, kind)


def _folded_plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    """Under a padding mode: the gradient of the padded input, then its padding added to the cells that it copies."""
    x, modes = problem.x, _modes(problem.window)
    folded = [pad if mode != "zeros" else (0, 0) for pad, mode in zip(problem.pads, modes, strict=True)]
    rest = tuple(pad if mode == "zeros" else (0, 0) for pad, mode in zip(problem.pads, modes, strict=True))
    shape = (*x.shape[:2], *(size + sum(pad) for size, pad in zip(x.shape[2:], folded, strict=True)))
    padded = View.dense(SCRATCH + "padded", shape, x.dtype, x.channels_last)
    fold = helpers.fold(padded, x, modes, tuple(folded))
    for plan in plans(replace(problem, x=padded, window=_without_modes(problem.window), pads=rest), target):
        yield replace(plan, launches=(*plan.launches, fold))


def _modes(window: Window) -> tuple[str, ...]:
    return tuple(axis.mode for axis in window.axes)


def _without_modes(window: Window) -> Window:
    axes = (axis if axis.mode == "zeros" else replace(axis, before=0, after=0, mode="zeros") for axis in window.axes)
    return replace(window, axes=tuple(axes))
