"""The ways to run a pass. A schedule is one template and one small module, listed here."""

from convgen.codegen.problem import Task
from convgen.codegen.schedules import (
    around,
    banded,
    depthwise,
    gemm,
    gemm_weight,
    pool,
    pool_wide,
    rewrites,
    rolling,
    shifted,
    sparse_direct,
    sparse_gemm,
    tma,
    turns,
)
from convgen.codegen.schedules.base import Schedule, any_of

_POINTERS = any_of(gemm.SCHEDULE, gemm_weight.SCHEDULE)
_PRODUCTS = any_of(_POINTERS, tma.SCHEDULE)
_DIRECT = any_of(_PRODUCTS, depthwise.SCHEDULE)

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
_WITH_PREFIX = any_of(_POINTERS, depthwise.SCHEDULE, rewrites.grouped(_POINTERS))
_SPARSE = any_of(sparse_gemm.SCHEDULE, sparse_direct.SCHEDULE)
_POOLS = any_of(pool_wide.SCHEDULE, pool.SCHEDULE)


def for_task(task: Task) -> Schedule:
    """All that can run it, as one."""
    if task.sparse:
        return sparse_direct.POOL_SCHEDULE if task.pool else _SPARSE
    if task.pool:
        return _POOLS
    if task.pass_name == "grad_input" and task.window.has_modes:
        return turns.in_turns(around.with_fold(_DENSE))
    if task.pass_name != "grad_weight" and not task.prefix and shifted.applies(task):
        return turns.in_turns(_DENSE)
    return around.with_bias_sum(_WITH_PREFIX if task.prefix else _DENSE)
