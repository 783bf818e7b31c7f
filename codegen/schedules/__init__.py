"""The ways to run a pass. A schedule is one template and one small module, listed here."""

from convgen.codegen.problem import Task
from convgen.codegen.schedules import banded, depthwise, gemm, gemm_weight, rewrites, rolling, tma
from convgen.codegen.schedules.base import Schedule, any_of

_POINTERS = any_of(gemm.SCHEDULE, gemm_weight.SCHEDULE)
_PRODUCTS = any_of(_POINTERS, tma.SCHEDULE)
_DIRECT = any_of(_PRODUCTS, depthwise.SCHEDULE)

# Where the model of time ties, the earlier schedule wins.
_ALL = any_of(
    rewrites.pointwise(_PRODUCTS),
    rewrites.patches(_PRODUCTS),
    rewrites.single_window(_DIRECT),
    _DIRECT,
    rewrites.grouped(_PRODUCTS),
    banded.SCHEDULE,
    rolling.SCHEDULE,
)
_WITH_PREFIX = any_of(_POINTERS, depthwise.SCHEDULE, rewrites.grouped(_POINTERS))


def for_task(task: Task) -> Schedule:
    return _WITH_PREFIX if task.prefix else _ALL
