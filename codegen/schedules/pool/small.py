"""Pools with small windows: each lane holds a run of positions along the last axis, in either layout."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.emit.walk import label, walks
from convgen.codegen.planning.plan import Launch, Plan, Work
from convgen.codegen.planning.problem import PoolProblem, Task
from convgen.codegen.planning.target import Target
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import Arguments, cdiv
from convgen.codegen.schedules.depthwise.direct import slab_size
from convgen.codegen.schedules.schedule import Schedule
from convgen.codegen.specs.pooling import Pool
from convgen.codegen.specs.sizes import at_least
from convgen.codegen.specs.window import Window

_THREADS = 128
_REGISTERS = 110  # per thread; these kernels wait on memory, so many must be resident


@lru_cache(maxsize=1024)
def _kernel(pass_name: str, window: Window, pool: Pool) -> Kernel:
    if pass_name == "forward":
        return Kernel.of("pool", pool.kind, label(window), axes=walks(window, False), pool=pool)
    cropped = pool.kind == "sum" and any(axis.after is None for axis in window.axes)
    return Kernel.of("pool_grad", pool.kind, label(window), axes=walks(window, True), pool=pool, cropped=cropped)


def kernels(task: Task) -> Iterator[Kernel]:
    pool = task.pool
    assert pool is not None
    yield _kernel(task.pass_name, task.window, pool)
    if task.pass_name == "grad_input" and pool.selects:  # PyTorch's forward pass leaves indices
        yield _kernel(task.pass_name, task.window, replace(pool, returns_indices=True))


def pool_arguments(problem: PoolProblem, *counts: int) -> Arguments:
    """What every pooling kernel takes. Each calls the tensor that it reads x, and the one that it writes y."""
    sizes = problem.x.shape[2:]
    # Cells that negative padding cropped away stay out of a window that hangs over the end.
    limits = [
        at_least(size + min(after, 0), 0) if after < 0 else size
        for size, (_, after) in zip(sizes, problem.pads, strict=True)
    ]
    padded = [size + after for size, (_, after) in zip(sizes, problem.pads, strict=True)]
    return {
        **base.window_arguments(problem, *counts, math.prod(sizes), overhang=64),
        **base.strided("x", problem.source),
        **base.strided("y", problem.result),
        **(base.strided("choices", problem.choices) if problem.choices else {}),
        **({} if problem.transposed else base.per_axis("x_size_{}", limits)),
        **base.per_axis("whole_{}", sizes),
        **base.per_axis("limit_{}", limits),
        **base.per_axis("end_{}", padded if problem.pool.divisor == "padded" else limits),
        "choices_ptr": problem.choices or problem.extra,
        "CHANNELS": problem.x.shape[1],
        "CHANNELS_LAST": problem.result.channels_last,
    }


def plans(problem: PoolProblem, _: Target) -> Iterator[Plan]:
    pool, window, source, result = problem.pool, problem.window, problem.source, problem.result
    if problem.choices:
        pool = replace(pool, returns_indices=problem.choices.dtype == "int64")
    last, outer = window.axes[-1], len(window.axes) - 1
    read = [view for view in (source, problem.choices) if view]
    phases = math.prod(base.phases(problem)[:outer])
    rows = math.prod(result.shape[:2]) * math.prod(base.positions_per_phase(problem)[:outer])
    steps = window.taps / last.size / phases

    for count in (1, 2, 4, 8):
        # A run's length on the side that is written, and on the side that is read.
        length, span = (count * last.stride, count) if problem.transposed else (count, count * last.stride)
        cells = span + (last.extent - 1) // (last.stride if problem.transposed else 1)
        if result.channels_last:
            lanes, vector, whole = min(view.vector(1) for view in (*read, result)), 1, False
        else:
            size = source.shape[-1] + (0 if problem.transposed else min(problem.pads[-1][1], 0))
            lanes, vector = 1, math.gcd(span, size, *(view.vector(-1) for view in read))
            whole = length > 1 and result.vector(-1) % length == 0
            if count > 1 and not whole:
                continue  # a warp's stores would be scattered
        registers = (length + cells / 2) * (2 if pool.selects else 1) * max(source.itemsize // 4, 1)  # per lane
        if count > 1 and lanes * registers > _REGISTERS:
            continue
        while lanes > 1 and lanes * registers > _REGISTERS:
            lanes //= 2
        runs, block = (
            cdiv(result.shape[-1], length),
            _THREADS * (lanes if result.channels_last else 2 if vector < 4 else 1),
        )
        programs = cdiv(rows * runs, block) * phases
        updates = lanes * count * last.size * (4 if pool.selects else 1)
        loads = len(read) * (cells / vector * 6 + cells * lanes)
        instructions = 40 + 25 * outer + steps * (loads + updates + 15) + (1 if whole else length) * 8 + length * lanes
        loaded = rows * runs * phases * steps * cells
        work = Work(
            nbytes=base.traffic(problem),
            flops=problem.flops,
            issued_flops=round(2 * programs * block / lanes * steps * updates),
            unit=problem.sum_dtype,
            issue=instructions / (steps * updates),
            fed_bytes=round(loaded * sum(view.itemsize for view in read)),
            # L1 serves about half of what neighbouring windows share.
            l2_bytes=round(loaded * source.itemsize / 2 * (1 if source.channels_last == result.channels_last else 8)),
        )
        arguments = {
            **pool_arguments(problem, rows * runs),
            **base.per_axis("phases_{}", base.phases(problem)),
            "runs": runs,
            "PAD_W": problem.pads[-1][0],
            "SLAB": slab_size(result.shape[1], outer) if result.channels_last else 1,
            "RUN": length,
            "RUN_BITS": length.bit_length() - 1 if whole else 0,
            "VECTOR_BITS": vector.bit_length() - 1,
            "BLOCK": block,
        }
        main = Launch(
            _kernel(problem.pass_name, window, pool), programs, arguments, base.written(problem), work, role="main"
        )
        yield Plan("pool", (main,), {"RUN": length, "BLOCK": block})


_NEEDS = {"a window that fits a thread's registers": lambda task: task.pool.is_small(task.window)}
SCHEDULE = Schedule(plans, kernels, "pool", "pool", needs=_NEEDS)
