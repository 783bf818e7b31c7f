"""Every schedule. Each says what it supports, so a new one needs only its line here."""

from convgen.codegen.planning.problem import ConvProblem, Problem, Task
from convgen.codegen.planning.target import Target
from convgen.codegen.schedules.depthwise import banded, direct, rolling, sliding, stacked
from convgen.codegen.schedules.gemm import (
    edges,
    narrowing,
    pointers,
    pointers_weight,
    rewrites,
    shifted,
    tma,
    tma_weight,
    widening,
)
from convgen.codegen.schedules.helpers import epilogue_grad, folding, pointwise, turns, upsampling
from convgen.codegen.schedules.pool import small, wide
from convgen.codegen.schedules.schedule import Schedule, any_of, relaying
from convgen.codegen.schedules.sequence import decoding, runs
from convgen.codegen.schedules.sparse import products, rows, stem
from convgen.codegen.specs.epilogue import PLAIN

_PRODUCTS = (pointers.SCHEDULE, pointers_weight.SCHEDULE, tma.SCHEDULE, tma_weight.SCHEDULE)
_SHIFTED = shifted.shifted(any_of(*_PRODUCTS))

# Where the model of time ties, the earlier one wins.
SCHEDULES = (
    rewrites.pointwise(any_of(*_PRODUCTS)),
    rewrites.patches(any_of(*_PRODUCTS)),
    rewrites.single_window(any_of(*_PRODUCTS, direct.SCHEDULE)),
    *_PRODUCTS,
    direct.SCHEDULE,
    sliding.SCHEDULE,
    rewrites.grouped(any_of(*_PRODUCTS)),
    widening.SCHEDULE,
    narrowing.SCHEDULE,
    _SHIFTED,
    banded.SCHEDULE,
    stacked.SCHEDULE,
    rolling.SCHEDULE,
    runs.SCHEDULE,
    decoding.SCHEDULE,
    wide.SCHEDULE,
    small.SCHEDULE,
    products.SCHEDULE,
    rows.SCHEDULE,
    stem.SCHEDULE,
    rows.POOL_SCHEDULE,
)


def for_task(task: Task) -> Schedule:
    """All of them as one, with the helpers that the task needs or may do better with."""
    ways = [_BY_TASK]
    if task.window.upsamples:
        pools = any_of(wide.SCHEDULE, small.SCHEDULE)
        ways += [upsampling.summed_taps(_BY_TASK), upsampling.pooled_gradient(_BY_TASK, pools)]
    found = any_of(*ways)
    is_refolded = task.pass_name == "grad_input" and (task.window.has_modes or task.window.upsamples)
    if not task.sparse and (task.epilogue.planes or (is_refolded and task.epilogue != PLAIN)):
        found = any_of(found, pointwise.totals_apart(found))
    return any_of(found, pointwise.prologue_apart(found)) if task.prologue else found


def _around_any(task: Task) -> Schedule:
    """Turns go where scratch can be large."""
    every = any_of(*SCHEDULES)
    if folding.is_needed(task):
        return any_of(turns.in_turns(folding.with_fold(every)), edges.SCHEDULE)
    if task.pass_name == "grad_weight":
        return epilogue_grad.with_bias_sum(every)
    return turns.in_turns(every) if _SHIFTED.takes(task) else every


_BY_TASK = relaying(
    lambda problem, target: _around_any(problem.task).plans(problem, target),
    lambda task: _around_any(task).kernels(task),
)


def ruled_out(problem: Problem, target: Target) -> dict[str, str]:
    """The schedules of the problem's family that do not support it, each with its reason."""
    if isinstance(problem, ConvProblem):  # helpers do these for any schedule
        problem = problem.replacing(prologue=None, epilogue=problem.epilogue.without_moments)
    seen = folding.unfolded(problem) if folding.is_needed(problem.task) else problem
    asked = {one.name: one.supports(seen, target) for one in SCHEDULES if one.family == problem.task.family}
    return {name: answer.why_not for name, answer in asked.items() if answer.why_not}
