"""Every schedule. Each says what it supports, so a new one needs only its line here."""

from convgen.codegen.planning.problem import Problem, Task
from convgen.codegen.planning.target import Target
from convgen.codegen.schedules.depthwise import banded, direct, rolling
from convgen.codegen.schedules.gemm import pointers, pointers_weight, rewrites, shifted, tma
from convgen.codegen.schedules.helpers import epilogue_grad, folding, turns
from convgen.codegen.schedules.pool import small, wide
from convgen.codegen.schedules.schedule import Schedule, any_of
from convgen.codegen.schedules.sparse import products, rows

_PRODUCTS = (pointers.SCHEDULE, pointers_weight.SCHEDULE, tma.SCHEDULE)
_SHIFTED = shifted.shifted(any_of(*_PRODUCTS))

# Where the model of time ties, the earlier one wins.
SCHEDULES = (
    rewrites.pointwise(any_of(*_PRODUCTS)),
    rewrites.patches(any_of(*_PRODUCTS)),
    rewrites.single_window(any_of(*_PRODUCTS, direct.SCHEDULE)),
    *_PRODUCTS,
    direct.SCHEDULE,
    rewrites.grouped(any_of(*_PRODUCTS)),
    _SHIFTED,
    banded.SCHEDULE,
    rolling.SCHEDULE,
    wide.SCHEDULE,
    small.SCHEDULE,
    products.SCHEDULE,
    rows.SCHEDULE,
    rows.POOL_SCHEDULE,
)


def for_task(task: Task) -> Schedule:
    """All of them as one, with the helpers that the task needs around any. Turns go where scratch can be large."""
    every = any_of(*SCHEDULES)
    if folding.is_needed(task):
        return turns.in_turns(folding.with_fold(every))
    if task.pass_name == "grad_weight":
        return epilogue_grad.with_bias_sum(every)
    return turns.in_turns(every) if _SHIFTED.takes(task) else every


def ruled_out(problem: Problem, target: Target) -> dict[str, str]:
    """The schedules of the problem's family that do not support it, each with its reason."""
    seen = folding.unfolded(problem) if folding.is_needed(problem.task) else problem
    asked = {one.name: one.supports(seen, target) for one in SCHEDULES if one.family == problem.task.family}
    return {name: answer.why_not for name, answer in asked.items() if answer.why_not}
