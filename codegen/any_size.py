"""Plans that serve every size, for code that runs without the planner. Their numbers are formulas in the sizes."""

import math
from bisect import bisect_left
from collections.abc import Iterator

from convgen.codegen import planner
from convgen.codegen.emit.walk import axis_names
from convgen.codegen.errors import SpecError
from convgen.codegen.planning import cost
from convgen.codegen.planning.plan import Plan, Type
from convgen.codegen.planning.problem import Problem
from convgen.codegen.planning.target import Target
from convgen.codegen.schedules import base
from convgen.codegen.specs import geometry
from convgen.codegen.specs.sizes import Size
from convgen.codegen.specs.spec import Spec

# Where these ask about a size, the answer for a large one gives a plan that is right for all. Others rely on alignment,
# or on a least size. tests/public/tools/test_standalone.py holds them to that.
_SCHEDULES = {"gemm", "gemm_folded", "depthwise", "pool", "pool_wide", "pool_global"}
_TEMPLATES = {"gemm", "gemm_weight", "depthwise", "depthwise_weight", "repack", "reduce", "fold", "merge", "pointwise"}
_TEMPLATES |= {"epilogue_grad", "sum_taps", "pool", "pool_grad", "pool_wide", "pool_wide_grad", "pool_global_grad"}
_POSITIONS = 4000  # of the example's samples
_BUSY_LANES = 2**20  # with so many, a pool does not split its windows


def names(spec: Spec) -> list[str]:
    """Of the input's axes."""
    return ["n", "c", *axis_names(spec.dims)]


def shape(spec: Spec) -> tuple[int, ...]:
    """A convolution's channels cannot vary, and `output_size` fixes a transposed one's spatial sizes."""
    channels = spec.in_channels or Size.named("c", 67)
    batch = Size.named("n", 33 + (_BUSY_LANES // (spec.in_channels or 67) if spec.pool else 0))
    if spec.transposed and spec.output_size:
        return (batch, channels, *spec.shapes[0][2:])
    return (batch, channels, *map(Size.named, axis_names(spec.dims), _ample(spec)))


def _ample(spec: Spec) -> list[int]:
    side, outputs = math.ceil(_POSITIONS ** (1 / spec.dims)), spec.output_size or (1,) * spec.dims
    pads = [sum(map(abs, pad)) if isinstance(pad, tuple) else 0 for pad in spec.padding]
    axes = zip(spec.window.axes, pads, outputs, strict=True)
    return [side + 2 * (axis.extent + axis.stride + pad + count) + 1 for axis, pad, count in axes]


def least_sizes(spec: Spec) -> tuple[int, ...]:
    """For each spatial axis, the size from which on every input fits."""
    if spec.transposed and spec.output_size:
        return tuple(spec.shapes[0][2:])
    ample = _ample(spec)

    def fits(index: int, first: int) -> bool:
        """Padding can depend on the remainder by the stride."""
        try:
            for size in range(first, first + spec.window.axes[index].stride):
                geometry.resolve(spec, (1, spec.in_channels or 1, *ample[:index], size, *ample[index + 1 :]))
        except SpecError:
            return False
        return True

    return tuple(
        bisect_left(range(size), True, lo=1, key=lambda first: fits(index, first)) for index, size in enumerate(ample)
    )


def plans(problem: Problem, target: Target) -> Iterator[Plan]:
    """For a problem on `shape`. Their index types are those of the examples: see `reaches`."""
    for one in planner.plans(problem, target):
        templates = {launch.kernel.template for launch in one.launches}
        if one.schedule in _SCHEDULES and templates <= _TEMPLATES and not one.parts:
            yield one


def plan(problem: Problem, target: Target) -> Plan:
    """The best of those, by the model of time."""
    found = min(plans(problem, target), key=lambda one: cost.plan_seconds(one, target), default=None)
    if found is None:
        raise SpecError("none of its kernels serves every size. Use a built package that imports convgen.")
    return found


def reaches(plan: Plan) -> list[int]:
    """The numbers that decide its index types. Constants count only if they are large."""
    types = (launch.arguments["INDEX"] for launch in plan.launches)
    numbers = (number for one in types if isinstance(one, Type) for number in one.holds)
    return [one for one in dict.fromkeys(numbers) if isinstance(one, Size) or one > base.INDEX_LIMIT // 2]
