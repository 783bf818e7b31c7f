"""A large window with few channels at one end: some axes' taps become channels there, so that tiles and loads are full.

The convolution is then two in a row: a product with the other axes' taps, and a shift, which only copies or adds.
Towards the narrow end, the product comes first and the shift adds up its channels. From there, the shift makes them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import SCRATCH, Launch, Plan, Work
from convgen.codegen.planning.problem import ConvProblem, Task
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import View, dense_strides
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import cdiv, power_of_two
from convgen.codegen.schedules.gemm import rewrites
from convgen.codegen.schedules.gemm.pointers import window_kernel
from convgen.codegen.schedules.helpers import copies, partials, staging
from convgen.codegen.schedules.schedule import WIDE_FACTORS, Schedule
from convgen.codegen.specs.epilogue import PLAIN
from convgen.codegen.specs.geometry import RESULT_OF
from convgen.codegen.specs.window import Axis, Window

_LOAD = 8  # channels. The narrow end has fewer
_LEAST_WIDE = 16  # channels at the other end
_LEAST_TAPS = 10  # a smaller window is bound by memory as it is
_MOST_CHANNELS = 64  # that the taps may become
_TILE_BYTES = 2**14


@dataclass(frozen=True)
class _Split:
    """One way to share a task's window between the shift and the product."""

    task: Task
    end: str  # "x" or "y", whichever has few channels
    count: int  # of the axes that the shift takes

    @property
    def taken(self) -> range:
        """Those whose taps lie beside the narrow end's channels in a channels-last weight."""
        dims = len(self.task.window.axes)
        return range(self.count) if self.end == "y" else range(dims - self.count, dims)

    @property
    def taps(self) -> int:
        return math.prod(self.task.window.sizes[index] for index in self.taken)

    @property
    def adds(self) -> bool:
        """Whether the shift comes last."""
        return RESULT_OF[self.task.pass_name] == self.end

    def product_pads(self, index: int) -> bool:
        """A padding mode belongs to whichever reads x."""
        return index not in self.taken or (self.end == "y" and self.task.window.axes[index].mode != "zeros")

    @property
    def shift(self) -> Task:
        def share(index: int, axis: Axis) -> Axis:
            unpadded = Axis(axis.size, dilation=axis.dilation) if index in self.taken else Axis()
            return unpadded if self.product_pads(index) else axis

        window = Window(tuple(share(*pair) for pair in enumerate(self.task.window.axes)), self.task.window.flip)
        pass_name = "forward" if self.adds == (self.end == "y") else "grad_input"
        return Task(pass_name, window, self.task.epilogue if self.adds else PLAIN)

    @property
    def product(self) -> Task:
        def share(index: int, axis: Axis) -> Axis:
            padded = replace(axis, size=1, dilation=1) if index in self.taken else axis
            return padded if self.product_pads(index) else Axis()

        window = Window(tuple(share(*pair) for pair in enumerate(self.task.window.axes)), self.task.window.flip)
        return Task(self.task.pass_name, window, PLAIN if self.adds else self.task.epilogue, (1, None, None))

    @property
    def kernel(self) -> Kernel:
        return window_kernel("shift_sum" if self.adds else "shift_copy", self.shift)


def _splits(task: Task) -> Iterator[_Split]:
    (groups, ins, outs), axes = task.channels, task.window.axes
    for end, few, many in (("x", ins, outs), ("y", outs, ins)):
        suits = (few or 1) < _LOAD and (many or _LEAST_WIDE) >= _LEAST_WIDE
        if suits and groups in (None, 1) and task.window.taps >= _LEAST_TAPS:
            for count in range(1, len(axes) + 1):
                split, newest = _Split(task, end, count), axes[count - 1 if end == "y" else -count]
                if newest.stride > 1 or (few or 1) * split.taps > _MOST_CHANNELS:
                    break
                if newest.size > 1:
                    yield split


def shifted(products: Schedule) -> Schedule:
    def inner(split: _Split) -> Schedule:
        return rewrites.pointwise(products) if rewrites.is_pointwise(split.product.window) else products

    def kernels(task: Task) -> Iterator[Kernel]:
        for split in _splits(task):
            yield from (split.kernel, copies.SPREAD, *staging.staging_kernels(task))
            yield from inner(split).kernels(split.product)

    def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
        weight = problem.weight
        usual = (View.dense(weight.buffer, weight.shape, weight.dtype, last) for last in (False, True))
        if problem.pass_name == "grad_weight" and weight not in usual:  # it can write only those
            return
        for split in _splits(problem.task):
            yield from _plans(problem, split, inner(split), target)

    need = f"one group, {_LEAST_TAPS} taps or more, no stride, and under {_LOAD} channels at one end only"
    return Schedule(
        plans, kernels, "shifted", needs={need: lambda task: any(_splits(task))}, problem_needs=WIDE_FACTORS
    )


def _plans(problem: ConvProblem, split: _Split, inner: Schedule, target: Target) -> Iterator[Plan]:
    between = _between(problem, split)
    # Partial sums are never rounded to 16 bits: they may be far larger than their total.
    stored = replace(between, dtype=problem.sum_dtype) if split.adds else between
    shift = _shift(_step(problem, split, stored, is_product=False), split)
    weight = _weight(problem, split, between.shape[1])
    before, after = ((), (shift,)) if split.adds else ((shift,), ())
    for plan in inner.plans(replace(_step(problem, split, between, is_product=True), weight=weight.view), target):
        if split.adds and "tma_store" in plan.config:  # a descriptor has its type
            continue
        work = replace(
            plan.main.work, flops=problem.flops, nbytes=plan.main.work.nbytes + stored.nbytes - between.nbytes
        )
        main = replace(_storing(plan.main, stored) if split.adds else plan.main, work=work)
        launches = [main if launch is plan.main else launch for launch in plan.launches]
        if launches[-1].kernel == partials.REDUCE:
            launches[-1] = partials.reduce(main.writes[0], weight.rows, weight.embedding)
        yield Plan(
            "shifted" + "_tma" * plan.schedule.endswith("tma"),
            (*weight.before, *before, *launches, *after, *weight.after),
            {**plan.config, "shifts": split.count},
            # Shifted copies of y have zeros where x still has cells.
            multiplies_zeros=problem.pass_name == "grad_weight" and split.end == "y",
            needs_timing=plan.needs_timing,
        )


def _storing(launch: Launch, result: View) -> Launch:
    """With its result in another type, which a kernel takes from the pointer."""
    view = replace(launch.writes[0], dtype=result.dtype)
    return replace(launch, arguments={**launch.arguments, "y_ptr": view}, writes=(view,))


def _between(problem: ConvProblem, split: _Split) -> View:
    """The tensor between the two steps. A shift adds up planes, and a product reads whole loads of channels."""
    narrow, wide = (problem.x, problem.y) if split.end == "x" else (problem.y, problem.x)
    sizes = list(narrow.shape[2:])
    for index in split.taken:
        sizes[index] = wide.shape[2 + index] + sum(problem.pads[index]) * split.product_pads(index)
    channels = narrow.shape[1] * split.taps
    shape = (narrow.shape[0], channels if split.adds else cdiv(channels, _LOAD) * _LOAD, *sizes)
    return View.dense(SCRATCH + "shifted", shape, problem.dtype, channels_last=not split.adds)


def _step(problem: ConvProblem, split: _Split, between: View, is_product: bool) -> ConvProblem:
    """The product or the shift as a problem of its own. Only the one that comes last has the epilogue."""
    task = split.product if is_product else split.shift
    pads = tuple(pad if split.product_pads(index) == is_product else (0, 0) for index, pad in enumerate(problem.pads))
    step = problem.replacing(pass_name=task.pass_name, window=task.window, pads=pads, epilogue=task.epilogue)
    if is_product == split.adds or problem.pass_name == "grad_weight":
        step = replace(step, with_extra=False)
    return step.replacing(**{"x" if is_product == (split.end == "x") else "y": between})


def _shift(step: ConvProblem, split: _Split) -> Launch:
    result, few = step.result, getattr(step, split.end).shape[1]
    rows, block_c = result.shape[0] * math.prod(result.shape[2:]), power_of_two(result.shape[1])
    # A thread gets whole rows, so that each of its channels' taps is a constant.
    block_rows = min(256 if block_c <= (2 if split.adds else 8) else 128, _TILE_BYTES // (block_c * result.itemsize))
    arguments = {
        **base.window_arguments(step, rows, overhang=block_rows),
        **base.result_arguments(step),
        "TAPS": split.taps,
        "TAP_STEP": few if split.end == "x" else 1,
        "CHANNEL_STEP": 1 if split.end == "x" else split.taps,
        "BLOCK_ROWS": block_rows,
        "BLOCK_C": block_c,
    }
    fed_bytes = rows * few * split.taps * step.source.itemsize + base.operand_bytes(step)
    work = Work(base.traffic(step) - step.weight.nbytes, fed_bytes=fed_bytes, l2_bytes=step.source.nbytes)
    return Launch(split.kernel, cdiv(rows, block_rows), arguments, base.written(step), work)


@dataclass(frozen=True)
class _Weight:
    view: View  # the product's
    rows: View  # the true one, channels last, in rows that end where the product's has zeros
    embedding: copies.Embedding
    before: tuple[Launch, ...] = ()
    after: tuple[Launch, ...] = ()


def _weight(problem: ConvProblem, split: _Split, channels: int) -> _Weight:
    """For a product with `channels` at its narrow end."""
    true, launches = problem.weight, []
    (outs, ins, *_), taps, window = true.shape, problem.window.taps, split.product.window
    if true != _dense(true, true.shape):
        true, launch = copies.repack(true, SCRATCH + "taps")
        launches.append(launch)
    if split.end == "y":
        shape, rows = (channels, ins), _dense(true, (1, ins, outs * taps))
        embedding = copies.Embedding(trail=(channels - outs * split.taps) * window.taps)
    else:
        shape, rows = (outs, channels), _dense(true, (outs * window.taps, 1, ins * split.taps))
        embedding = copies.Embedding(trail=channels - ins * split.taps)
    view = _dense(true, (*shape, *window.sizes))
    if embedding.trail:
        view = View.dense(SCRATCH + "wide", view.shape, view.dtype, channels_last=True)
        launches.append(copies.spread(rows, view, embedding))
    if problem.pass_name != "grad_weight":
        return _Weight(view, rows, embedding, before=tuple(launches))
    _, unpack = copies.repack(_dense(true, (outs, ins, taps)).swapped(1, 2), problem.weight.buffer)
    return _Weight(view, rows, embedding, after=() if true == problem.weight else (unpack,))


def _dense(view: View, shape: tuple[int, ...]) -> View:
    """The same memory as a dense channels-last tensor of another shape."""
    return view.reshaped(shape, dense_strides(shape, channels_last=True))
