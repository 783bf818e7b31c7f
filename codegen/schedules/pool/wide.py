"""Pools with large, adaptive or global windows, where threads and programs share a window, and max_unpool."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.emit.walk import label, walks
from convgen.codegen.planning.plan import SCRATCH, Launch, Plan, Work
from convgen.codegen.planning.problem import PoolProblem, Task
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import View
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import cdiv, power_of_two
from convgen.codegen.schedules.pool.small import pool_arguments
from convgen.codegen.schedules.schedule import Schedule
from convgen.codegen.specs.pooling import Pool
from convgen.codegen.specs.window import Axis, Window

_TILE = 1024  # elements that a program takes at a time
_MOST_SPLITS = 64
_POINT = Window((Axis(),))
_CLEAR = Kernel.of("clear")


@lru_cache(maxsize=1024)
def _kernel(pass_name: str, window: Window, pool: Pool, whole: bool) -> Kernel:
    axes = walks(_POINT if whole else window, False)
    if pool.kind == "unpool":
        return Kernel.of("unpool", pass_name, f"{len(axes)}d", axes=axes, backwards=pass_name != "forward")
    pool = replace(pool, returns_indices=False, adaptive=pool.adaptive and not whole)  # all of these use indices
    words = (pool.kind, "global" if whole else f"adaptive_{len(axes)}d" if pool.adaptive else label(window))
    if pass_name == "forward":
        return Kernel.of("pool_wide", *words, axes=axes, pool=pool, whole=whole)
    return Kernel.of("pool_global_grad" if whole else "pool_wide_grad", *words, axes=axes, pool=pool)


def _combine_kernel(pool: Pool) -> Kernel:
    return Kernel.of("pool_combine", pool.kind, pool=Pool(pool.kind))


def kernels(task: Task) -> Iterator[Kernel]:
    pass_name, window, pool = task.pass_name, task.window, task.pool
    assert pool is not None
    if pool.kind == "unpool":
        yield from (_kernel(pass_name, window, pool, False), _CLEAR)
        return
    yield from (_kernel(pass_name, window, pool, True), _combine_kernel(pool))
    if not pool.is_small(window):
        yield _kernel(pass_name, window, pool, False)


def plans(problem: PoolProblem, target: Target) -> Iterator[Plan]:
    if problem.pool.kind == "unpool":
        yield _unpool(problem)
    elif flat := _as_global(problem):
        yield from [_global_grad(flat, problem)] if problem.transposed else _forward(flat, problem, target, whole=True)
    else:
        yield from [_grad(problem)] if problem.transposed else _forward(problem, problem, target, whole=False)


def _as_global(problem: PoolProblem) -> PoolProblem | None:
    """With all positions on one axis, if a single window holds just them and choices are flat indices."""
    x, y, choices = problem.x.merged(2), problem.y.merged(2), problem.choices or problem.extra
    exact = problem.window.sizes == problem.x.shape[2:] and all(pad == (0, 0) for pad in problem.pads)
    plain = problem.pool.adaptive or (exact and all(axis.dilation == 1 for axis in problem.window.axes))
    if x is None or y is None or y.shape[2] > 1 or not plain or (choices and choices.dtype != "int64"):
        return None
    flat = replace(
        problem, window=_POINT, pads=((0, 0),), x=x, y=y, choices=problem.choices and problem.choices.merged(2)
    )
    return replace(flat, pool=replace(problem.pool, returns_indices=True))


def _reaches(problem: PoolProblem) -> list[int]:
    """Per axis, the most cells that a window has, or backwards the most windows that span a cell."""
    axes = zip(problem.window.axes, problem.source.shape[2:], problem.result.shape[2:], strict=True)
    if problem.pool.adaptive:
        return [min(cdiv(read, written) + (read % written > 0), read) for _, read, written in axes]
    return [min(cdiv(axis.extent, axis.stride) if problem.transposed else axis.size, read) for axis, read, _ in axes]


def _products(problem: PoolProblem) -> list[int]:
    """An adaptive window's bounds come from a product of the two sizes."""
    pairs = zip(problem.x.shape[2:], problem.y.shape[2:], strict=True)
    return [4 * cells * (outputs + 2) for cells, outputs in pairs] if problem.pool.adaptive else []


def _tile(view: View, lanes: int, taps: int, most_taps: int) -> tuple[int, int]:
    """Lanes and taps of a tile. Channels last, lanes take at least a sector of channels."""
    block_taps = min(power_of_two(taps), most_taps, _TILE // (16 if view.channels_last else 1))
    return min(_TILE // block_taps, max(power_of_two(lanes), 16)), block_taps


def _forward(problem: PoolProblem, original: PoolProblem, target: Target, whole: bool) -> Iterator[Plan]:
    x, y, pool = problem.x, problem.y, original.pool
    reaches = [x.shape[2]] if whole else _reaches(problem)
    lanes, taps = math.prod(y.shape), math.prod(reaches)
    channels_last = x.channels_last if whole else y.channels_last
    seen = set()
    for most_taps in (1, 8, 64, 1024):
        block, block_taps = _tile(x, lanes, taps, most_taps)
        blocks, all_steps = cdiv(lanes, block), cdiv(taps, block_taps)
        # A split of fewer than eight steps does not repay the launch that combines them.
        steps = max(cdiv(all_steps, min(max(4 * target.multiprocessors // blocks, 1), _MOST_SPLITS)), min(8, all_steps))
        splits = cdiv(all_steps, steps)
        if block_taps in seen:
            continue
        seen.add(block_taps)

        arguments = pool_arguments(problem, lanes * splits, splits * steps * block_taps, *_products(problem))
        arguments |= base.per_axis("reach_{}", reaches)
        arguments |= {"lane_count": lanes, "splits": splits, "steps": steps, "BLOCK": block, "BLOCK_TAPS": block_taps}
        arguments["CHANNELS_LAST"] = channels_last
        writes, finish = base.written(problem), list[Launch]()
        if splits > 1:
            parts = View.dense(SCRATCH + "parts", (splits, lanes), problem.sum_dtype)
            part_choices = View.dense(SCRATCH + "part_choices", (splits, lanes), "int64") if pool.selects else None
            combined = {
                "parts_ptr": parts,
                "part_choices_ptr": part_choices,
                "BLOCK": 32,
                "BLOCK_SPLITS": power_of_two(splits),
            }
            finish.append(
                Launch(_combine_kernel(pool), cdiv(lanes, 32), arguments | combined, writes, Work(parts.nbytes))
            )
            arguments = arguments | {"y_ptr": parts, "choices_ptr": part_choices}
            writes = (parts, part_choices) if part_choices else (parts,)

        slots = blocks * splits * steps * block * block_taps
        # Channels first, threads along a window's taps read neighbouring cells, and threads along lanes do not.
        scatter = 1 if channels_last else max(min(reaches[-1], 16) / block_taps, 1)
        work = Work(
            nbytes=base.traffic(problem),
            flops=original.flops,
            issued_flops=2 * slots,
            unit=problem.sum_dtype,
            issue=4 + 6 * pool.selects + (block_taps.bit_length() * 3 + 10 * len(reaches)) / steps,
            fed_bytes=slots * x.itemsize,
            l2_bytes=round(slots * x.itemsize * scatter / 2),  # L1 serves the other half
        )
        kernel = _kernel("forward", original.window, pool, whole)
        main = Launch(kernel, blocks * splits, arguments, writes, work, role="main")
        yield Plan("pool_global" if whole else "pool_wide", (main, *finish), {"BLOCK": block, "BLOCK_TAPS": block_taps})


def _grad(problem: PoolProblem) -> Plan:
    reaches, lanes = _reaches(problem), math.prod(problem.x.shape)
    block = _TILE if problem.x.channels_last else _TILE // 4
    arguments = pool_arguments(problem, math.prod(reaches), *_products(problem)) | base.per_axis("reach_{}", reaches)
    arguments |= {"steps": math.prod(reaches), "BLOCK": block}
    work = Work(base.traffic(problem), problem.flops, 2 * lanes * math.prod(reaches), problem.sum_dtype, issue=10)
    kernel = _kernel("grad_input", problem.window, problem.pool, False)
    main = Launch(kernel, cdiv(lanes, block), arguments, (problem.x,), work, role="main")
    return Plan("pool_wide", (main,), {"BLOCK": block})


def _global_grad(problem: PoolProblem, original: PoolProblem) -> Plan:
    x = problem.x
    lanes = math.prod(x.shape[:2])
    block, block_taps = _tile(x, lanes, x.shape[2], 16 if x.channels_last else _TILE)
    block *= 4 if lanes >= 64 * block else 1  # more stores per thread, to repay finding its place
    arguments = pool_arguments(problem)
    arguments |= base.strided("choices", problem.choices, in_units=False) if problem.choices else {}
    arguments |= {"BLOCK": block, "BLOCK_TAPS": block_taps}
    programs = cdiv(lanes, block) * cdiv(x.shape[2], block_taps)
    work = Work(base.traffic(problem), original.flops, programs * block * block_taps, problem.sum_dtype)
    kernel = _kernel("grad_input", original.window, original.pool, True)
    main = Launch(kernel, programs, arguments, (x,), work, role="main")
    return Plan("pool_global", (main,), {"BLOCK": block, "BLOCK_TAPS": block_taps})


def _unpool(problem: PoolProblem) -> Plan:
    small, large, choices = problem.x, problem.y, problem.choices
    assert choices is not None
    index = base.index_type(*problem.views, math.prod(small.shape), math.prod(large.shape))
    arguments: base.Arguments = {"batch": small.shape[0], "CHANNELS": small.shape[1], "INDEX": index, "BLOCK": 512}
    for name, view in (("small", small), ("large", large), ("choices", choices)):
        arguments |= base.strided(name, view, in_units=False)
    arguments["CHANNELS_LAST"] = small.channels_last
    kernel, work = (
        _kernel(problem.pass_name, problem.window, problem.pool, False),
        Work(2 * small.nbytes + choices.nbytes),
    )
    main = Launch(kernel, cdiv(math.prod(small.shape), 512), arguments, (problem.result,), work, role="main")
    if problem.transposed:
        return Plan("unpool", (main,))
    zeros: base.Arguments = {"y_ptr": large, "count": large.span, "BLOCK": 2 * _TILE, "INDEX": index}
    return Plan("unpool", (Launch(_CLEAR, cdiv(large.span, 2 * _TILE), zeros, (large,), Work(large.nbytes)), main))


_NEEDS = {"a large or global window": lambda one, _: _as_global(one) or not one.pool.is_small(one.window)}
SCHEDULE = Schedule(plans, kernels, "pool_wide", "pool", problem_needs=_NEEDS)
