"""The ways to run a pass. A schedule is one template and one small module, listed here."""

from convgen.codegen.planning.problem import Task
from convgen.codegen.schedules.base import Schedule, any_of
from convgen.codegen.schedules.depthwise import banded, direct, rolling
from convgen.codegen.schedules.gemm import pointers, pointers_weight, rewrites, shifted, tma
from convgen.codegen.schedules.helpers import around, turns
from convgen.codegen.schedules.pool import small, wide
from convgen.codegen.schedules.sparse import products, rows

_POINTERS = any_of(pointers.SCHEDULE, pointers_weight.SCHEDULE)
_PRODUCTS = any_of(_POINTERS, tma.SCHEDULE)
_DIRECT = any_of(_PRODUCTS, direct.SCHEDULE)

# Where the model of time ties, the earlier schedule wins.
_DENSE = any_of(
    rewrites.pointwise(_PRODUCTS),
    rewrites.patches(_PRODUCTS),
    rewrites.single_window(_DIRECT),
    _DIRECT,
    rewrites.grouped(_PRODUCTS),
    shifted.shifted(_PRODUCTS),
    banded.SCHEDULE,
    rolling.SCHEDULE,
)
_WITH_PREFIX = any_of(_POINTERS, direct.SCHEDULE, rewrites.grouped(_POINTERS))
_SPARSE = any_of(products.SCHEDULE, rows.SCHEDULE)
_POOLS = any_of(wide.SCHEDULE, small.SCHEDULE)


def for_task(task: Task) -> Schedule:
    """All that can run it, as one."""
    if task.sparse:
        return rows.POOL_SCHEDULE if task.pool else _SPARSE
    if task.pool:
        return _POOLS
    if task.pass_name == "grad_input" and task.window.has_modes:
        return turns.in_turns(around.with_fold(_DENSE))
    if task.pass_name != "grad_weight" and not task.prefix and shifted.applies(task):
        return turns.in_turns(_DENSE)
    return around.with_bias_sum(_WITH_PREFIX if task.prefix else _DENSE)
