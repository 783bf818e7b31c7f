"""Launches that do a prologue before the sum or an epilogue after it, for kernels that do not do them on the way."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import SCRATCH, Launch, Plan, Work
from convgen.codegen.planning.problem import ConvProblem, Task
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import View
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import cdiv, power_of_two
from convgen.codegen.schedules.helpers import tallies
from convgen.codegen.schedules.helpers.copies import bare_axes
from convgen.codegen.schedules.schedule import Schedule, relaying
from convgen.codegen.specs.epilogue import PLAIN, Epilogue
from convgen.codegen.specs.window import Axis, Window

_TILE = 8192  # elements per program
_WARPS = 8


def prologue_apart(inner: Schedule) -> Schedule:
    """In a kernel's loop, a prologue runs once for each tap. A helper runs it once, and can repack as it does."""

    def kernels(task: Task) -> Iterator[Kernel]:
        assert task.prologue is not None
        yield from _kernels(Epilogue(formula=task.prologue.formula), len(task.window.axes), only_reads=False)
        yield from inner.kernels(replace(task, prologue=None, prologue_of_y=False))

    def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
        source: View = getattr(problem, problem.prologue_of)
        is_narrow = source.shape[1] == problem.groups  # multiply-adds take either layout
        entered = View.dense(SCRATCH + "entered", source.shape, source.dtype, source.channels_last or not is_narrow)
        before = ahead(problem, entered)
        for plan in inner.plans(problem.replacing(prologue=None, **{problem.prologue_of: entered}), target):
            yield replace(plan, launches=(*before, *plan.launches), config={**plan.config, "prologue_apart": 1})

    return relaying(plans, kernels)


def totals_apart(inner: Schedule) -> Schedule:
    """A helper reads the result for its moments. Any other epilogue with totals, it does whole."""

    def kernels(task: Task) -> Iterator[Kernel]:
        first, rest = _shared(task.epilogue)
        yield from _kernels(rest, len(task.window.axes), only_reads=bool(rest.moments))
        yield from (*tallies.kernels(task), *inner.kernels(replace(task, epilogue=first)))

    def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
        first, rest = _shared(problem.epilogue)
        after = behind(replace(problem, with_extra=False).replacing(epilogue=rest))
        for plan in inner.plans(problem.replacing(epilogue=first), target):
            yield replace(plan, launches=(*plan.launches, *after), config={**plan.config, "totals_apart": 1})

    return relaying(plans, kernels)


def ahead(problem: ConvProblem, entered: View) -> tuple[Launch, ...]:
    """Writes the prologue's value."""
    assert problem.prologue is not None
    source, epilogue = getattr(problem, problem.prologue_of), Epilogue(formula=problem.prologue.formula)
    return _launches(source, entered, epilogue, problem.prologue_operands, with_extra=False, dtype=problem.dtype)


def behind(problem: ConvProblem) -> tuple[Launch, ...]:
    """Does the epilogue in place, on a result that holds the sum."""
    result = problem.result
    return _launches(result, result, problem.epilogue, problem.operands, problem.with_extra, problem.dtype)


def _shared(epilogue: Epilogue) -> tuple[Epilogue, Epilogue]:
    """Between the convolution's kernel and the helper."""
    return (epilogue.without_moments, Epilogue(moments=epilogue.moments)) if epilogue.moments else (PLAIN, epilogue)


def _kernels(epilogue: Epilogue, dims: int, only_reads: bool) -> Iterator[Kernel]:
    yield from (_kernel(epilogue, rank, only_reads) for rank in {1, dims})


@lru_cache(maxsize=1024)
def _kernel(epilogue: Epilogue, dims: int, only_reads: bool) -> Kernel:
    by_sample = epilogue.tallies_samples or any(one.per == "sample" for one in epilogue.operands)
    flags = {name: True for name, holds in (("by_sample", by_sample), ("only_reads", only_reads)) if holds}
    axes = bare_axes(("zeros",) * dims)
    return Kernel.of("pointwise", f"{dims}d", *epilogue.words, axes=axes, epilogue=epilogue, **flags)


def _launches(
    source: View, result: View, epilogue: Epilogue, operands: tuple[View, ...], with_extra: bool, dtype: str
) -> tuple[Launch, ...]:
    """`dtype` is that of the convolution's factors."""
    views = [source, result, *operands]
    flat = [view.merged(2) if len(view.shape) > 1 else view for view in views]
    x, y, *others = filter(None, flat) if all(flat) else views
    batch, channels, *sizes = y.shape
    only_reads = source == result and epilogue.without_moments == PLAIN
    kernel = _kernel(epilogue, len(sizes), only_reads)
    # As a convolution of one tap, which has the same arguments.
    step = ConvProblem(
        pass_name="forward",
        window=Window((Axis(),) * len(sizes)),
        pads=((0, 0),) * len(sizes),
        x=replace(x, dtype=dtype),
        y=y,
        groups=1,
        weight=View.dense("weight", (1,) * len(y.shape), dtype),
        epilogue=epilogue,
        operands=tuple(others),
        with_extra=with_extra,
    )
    cells = _TILE // (2 if max(x.itemsize, y.itemsize) > 2 or step.like_result else 1) // (2 if x.itemsize > 4 else 1)
    has_channels_last = x.channels_last or y.channels_last
    block_n = min(power_of_two(channels), (64 if channels % 64 == 0 else 32) if has_channels_last else 8)
    positions, by_sample = math.prod(sizes), dict(kernel.context).get("by_sample")
    block_m = min(cells // block_n, 1024, max(power_of_two(positions), 16) if by_sample else 1024)
    tiles = batch * cdiv(positions, block_m) if by_sample else cdiv(batch * positions, block_m)
    arguments = {
        **base.window_arguments(step, tiles * block_m),
        **base.result_arguments(step),
        "x_ptr": x,
        "X_CHANNELS_FIRST": not x.channels_last,
        "tiles_per_sample": cdiv(positions, block_m),
        "BLOCK_M": block_m,
        "BLOCK_N": block_n,
        "HALVINGS": 0,
    }
    writes = () if only_reads else base.written(step)
    work = Work(sum(view.nbytes for view in (x, *others, *writes)))
    launch = Launch(kernel, tiles * cdiv(channels, block_n), arguments, writes, work, _WARPS)
    return tallies.tallied(step, launch, tiles)
