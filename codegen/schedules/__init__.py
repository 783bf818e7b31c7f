"""The ways to run a pass. A schedule is one template and one small module, listed here."""

from convgen.codegen.schedules import banded, depthwise, gemm, gemm_weight, rewrites, rolling, tma
from convgen.codegen.schedules.base import any_of

_PRODUCTS = any_of(gemm.SCHEDULE, gemm_weight.SCHEDULE, tma.SCHEDULE)
_DIRECT = any_of(_PRODUCTS, depthwise.SCHEDULE)

# Where the model of time ties, the earlier schedule wins.
ALL = any_of(
    rewrites.pointwise(_PRODUCTS),
    rewrites.patches(_PRODUCTS),
    rewrites.single_window(_DIRECT),
    _DIRECT,
    rewrites.grouped(_PRODUCTS),
    banded.SCHEDULE,
    rolling.SCHEDULE,
)
