"""Groups too small for a matrix product: plain multiply-adds, with runs of positions held in registers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.emit.walk import axis_names, label, walks
from convgen.codegen.planning.plan import Launch, Plan, Work
from convgen.codegen.planning.problem import ConvProblem, Task
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import View
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import cdiv, power_of_two
from convgen.codegen.schedules.gemm.pointers import GATHERING
from convgen.codegen.schedules.helpers import partials, staging, tallies
from convgen.codegen.schedules.helpers.splits import splits
from convgen.codegen.schedules.schedule import FUSIBLE, Schedule
from convgen.codegen.specs.window import Window

MAX_GROUP = 16  # channels on one side of a group that has a single one on the other
BUSY_TAPS = 25  # a smaller window is bound by memory, not by its instructions
_MAX_UNROLLED = 64  # taps along the run; more would make the source's compile time grow with the window
_MAX_HELD = 49  # taps whose sums a weight gradient holds across two axes
_REGISTERS = 160  # per thread for sums, weights and cells; addresses need the rest
_MOST_LOADS = 128  # in a step of several runs. The compiler's time grows with their square
THREADS = 128
_MOST_EXACT = 1024  # products of int8 whose sum float32 always holds


@dataclass(frozen=True)
class Run:
    """Positions `spacing` apart on one axis. The r-th and its tap t read cell `r * hop + t` of those `pitch` apart."""

    index: int
    name: str
    taps: int
    spacing: int
    pitch: int
    hop: int
    reach: int  # backwards, how many cells before the run's own it reads
    phases: int  # backwards, the stride: a run is a multiple of it

    def cells(self, length: int) -> int:
        return length // self.phases + self.reach if self.phases > 1 else (length - 1) * self.hop + self.taps


@lru_cache(maxsize=1024)
def choose_run(window: Window, backwards: bool) -> Run | None:
    """Along the last axis but one if it has taps, which leaves the last to the lanes in channels-first memory."""
    dims = len(window.axes)
    order = sorted(range(dims), key=lambda index: (window.axes[index].size == 1, index != dims - 2, -index))
    return next(filter(None, (run_along(window, index, backwards) for index in order)), None)


def run_along(window: Window, index: int, backwards: bool) -> Run | None:
    axis, name = window.axes[index], axis_names(len(window.axes))[index]
    if max(axis.size, axis.stride) > _MAX_UNROLLED or (backwards and min(axis.stride, axis.dilation) > 1):
        return None
    if backwards:
        reach = (axis.size - 1) // axis.stride
        return Run(index, name, axis.size, axis.dilation, axis.dilation, 1, reach, axis.stride)
    shared = math.gcd(axis.stride, axis.dilation)
    return Run(index, name, axis.size, axis.dilation // shared, axis.dilation, axis.stride // shared, 0, 1)


def is_depthwise(task: Task) -> bool:
    """Whether each group has, or may have, a single channel on one side and few on the other."""
    _, *channels = task.channels
    return (None in channels or 1 in channels) and all(count is None or count <= MAX_GROUP for count in channels)


def _across(window: Window, run: Run) -> str | None:
    """The last axis, if a weight gradient can hold its taps as well."""
    last = window.axes[-1]
    fits = run.index != len(window.axes) - 1 and last.size > 1 and last.size * run.taps <= _MAX_HELD
    return "w" if fits else None


@lru_cache(maxsize=1024)
def _kernel(task: Task, run: Run) -> Kernel:
    window, backwards = task.window, task.pass_name == "grad_input"
    context = {"axes": walks(window, backwards), "flip": window.flip, "run": run, **base.input_context(task)}
    if task.pass_name == "grad_weight":
        return Kernel.of("depthwise_weight", label(window, prefix=task.prefix), **context, across=_across(window, run))
    words = (task.pass_name, label(window, task.epilogue, task.prefix))
    return Kernel.of("depthwise", *words, **context, backwards=backwards, epilogue=task.epilogue)


def _run_of(task: Task) -> Run | None:
    return choose_run(task.window, task.pass_name == "grad_input")


def kernels(task: Task) -> Iterator[Kernel]:
    if run := _run_of(task):
        yield from (_kernel(task, run), partials.REDUCE, *tallies.kernels(task))
        yield from staging.staging_kernels(task)


def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    run = _run_of(problem.task)
    assert run is not None
    if problem.pass_name == "grad_weight":
        yield from _weight_plans(problem, target, run)
        return
    yield from _window_plans(staging.Staged(problem, (), {"repack": 0}), target, run)
    if problem.result.channels_last and problem.weight.strides[0] != 1:
        # Lanes are channels, so the weight must have them innermost to load as vectors. Widening it then is free.
        weight, launch = staging.with_outputs_innermost(problem.weight, problem.sum_dtype)
        yield from _window_plans(staging.Staged(replace(problem, weight=weight), (launch,), {"repack": 1}), target, run)


def _lengths(problem: ConvProblem, run: Run, channels_last: bool) -> list[int]:
    """Runs worth trying. Along the contiguous axis, any but the shortest would scatter a warp's accesses."""
    if run.taps == 1 or (not channels_last and run.index == len(problem.window.axes) - 1):
        return [run.phases]
    lengths = {cdiv(length, run.phases) * run.phases for length in (1, 2, 4, 7, 8, 14, 16)}
    return sorted(length for length in lengths if length * run.taps <= 512 * run.phases)


def run_count(problem: ConvProblem, run: Run, length: int) -> int:
    size = (problem.x if problem.transposed else problem.y).shape[run.index + 2]
    return cdiv(size + problem.pads[run.index][0] % run.phases, length * run.spacing) * run.spacing


def channel_vector(problem: ConvProblem, *views: View) -> int:
    """Channels per load. A group with several channels on one side breaks the other side's contiguity."""
    views += (problem.prefix,) if problem.prefix else ()
    return min(view.vector(1) for view in views) if problem.weight.shape[:2] == (problem.groups, 1) else 1


def load_instructions(view: View, lanes: int, vector: int) -> float:
    """To load and widen one cell for each of a thread's lanes, under a mask."""
    return lanes / min(vector, lanes) * 5 + lanes * {1: 2, 2: 1}.get(view.itemsize, 0)


def on_the_way(problem: ConvProblem, lanes: int) -> float:
    """The instructions that the prologue and the upsampling add to each such load."""
    return lanes * base.prologue_instructions(problem) + 6 * problem.window.upsamples


def _window_plans(staged: staging.Staged, target: Target, run: Run) -> Iterator[Plan]:
    problem = staged.problem
    source, result = problem.source, problem.result
    channels, summed = result.shape[1], source.shape[1] // problem.groups
    vector = channel_vector(problem, source, result, *problem.like_result.values())
    weight_vector = min(vector, problem.weight.vector(0))
    others = [index for index in range(len(problem.window.axes)) if index != run.index]
    phases = math.prod(base.phases(problem)[index] for index in others)
    positions = problem.x.shape[0] * math.prod(base.positions_per_phase(problem)[index] for index in others)
    steps = summed * math.prod(problem.window.axes[index].size for index in others)  # of all phases together
    slab = slab_size(channels, len(others)) if result.channels_last else 1
    if problem.totals and result.channels_last:  # a tile's sides are powers of two
        slab = math.gcd(channels, 64)
        if slab < min(channels, 8):
            return
    kernel = _kernel(problem.task, run)
    tensors = {
        **base.result_arguments(problem),
        **base.weight_arguments(problem),
        **base.input_arguments(problem, target),
    }
    scatter = 1 if source.channels_last == result.channels_last or source.shape[1] == 1 else 8

    for length in _lengths(problem, run, result.channels_last):
        runs, cells = run_count(problem, run, length), run.cells(length)
        for lanes in (8, 4, 2, 1):
            if lanes > max(vector, 2) or _registers(problem, lanes, length + run.taps, cells) > _REGISTERS:
                continue
            block, places = lanes * THREADS, positions // result.shape[0] * runs
            together = min(power_of_two(places), block // slab) if problem.totals else 1
            places = cdiv(places, together) * together
            lane_count = result.shape[0] * places * channels
            multiply_adds = lanes * length * run.taps / run.phases
            loads = cells * (load_instructions(source, lanes, vector) + on_the_way(problem, lanes))
            loads += run.taps * (
                load_instructions(problem.weight, lanes, weight_vector) - 3 * lanes / min(weight_vector, lanes)
            )
            # Finding the lanes' positions and storing their results happen once, however short the loop.
            once = (60 + 25 * len(others)) * lanes / min(vector, lanes) + length * load_instructions(
                result, lanes, vector
            )
            once += lanes * problem.epilogue.planes * (3 * length + 12)
            programs = cdiv(lane_count, block)
            reread = 1 + (steps / summed - 1) * min(slab / block * 4, 1) if len(others) < 2 else steps / summed / 3
            gathered = run.taps * (16 if result.channels_last and problem.weight.strides[0] != 1 else 0)
            work = Work(
                nbytes=base.traffic(problem),
                flops=problem.flops,
                issued_flops=round(2 * programs * THREADS * steps * multiply_adds),
                unit=problem.sum_dtype,
                issue=1 + (loads + 15 + once * phases / steps) / multiply_adds,
                fed_bytes=lane_count * steps * (cells * source.itemsize + run.taps * problem.weight.itemsize)
                + base.operand_bytes(problem),
                l2_bytes=round(
                    lane_count * summed * source.itemsize * (cells * reread * scatter + gathered * steps / 16)
                ),
            )
            arguments = {
                **base.window_arguments(problem, lane_count, overhang=2 * length),
                **tensors,
                "runs": runs,
                "SLAB": slab,
                "RUN": length,
                "BLOCK": block,
                **({"places": places, "PLACES": together, "phase_count": phases} if problem.totals else {}),
            }
            main = Launch(kernel, programs * phases, arguments, base.written(problem), work, role="main")
            launches = (
                *staged.launches,
                *tallies.tallied(problem, main, result.shape[0] * places // together * phases),
            )
            yield Plan("depthwise", launches, {"RUN": length, "BLOCK": block, **staged.config})


def slab_size(channels: int, other_axes: int) -> int:
    """Channels that lanes take before the next position: few, so that neighbouring positions share a program's L1."""
    if not other_axes:
        return channels
    unit = math.gcd(channels, 16)
    fitting = [count for count in range(unit, 65, unit) if channels % count == 0 and count >= 32]
    return max(fitting, default=channels)


def _registers(problem: ConvProblem, lanes: int, held: int, cells: int) -> float:
    """Per thread. The assembler starts loads early, so cells wait in registers, two to each if they have 16 bits."""
    itemsize = max(problem.itemsize, 2)
    held += 2 * problem.epilogue.planes
    if problem.prologue:  # its cells wait widened, beside its operands
        held, cells = held + len(problem.prologue_operands) + 4, cells * (2 if itemsize == 2 else 1)
    return lanes * (held * max(itemsize // 4, 1) + cells * (1 / 3 if itemsize == 2 else itemsize / 4))


def _widths(problem: ConvProblem, run: Run, channels_first: bool) -> list[int]:
    """How many runs of a weight gradient may lie side by side. Channels first, neighbouring threads have those."""
    last = problem.window.axes[-1]
    can_share = _across(problem.window, run) and last.stride == last.dilation == 1 and not channels_first
    if not can_share or (problem.window.taps < BUSY_TAPS and not problem.prologue):
        return [1]
    return [width for width in (1, 2, 4, 7) if problem.y.shape[-1] % width == 0]


def _weight_plans(problem: ConvProblem, target: Target, run: Run) -> Iterator[Plan]:
    x, y, window = problem.x, problem.y, problem.window
    pairs, vector = math.prod(problem.weight.shape[:2]), channel_vector(problem, x, y)
    across = window.axes[-1].size if _across(window, run) else 1
    held, channels_first = run.taps * across, not (x.channels_last or y.channels_last)
    kernel = _kernel(problem.task, run)
    tensors = {**base.strided("x", x), **base.strided("y", y), "IN": problem.in_per_group, "OUT": problem.out_per_group}
    tensors |= base.input_arguments(problem, target)
    scatter = 1 if x.channels_last == y.channels_last or x.shape[1] == 1 else 4

    for length, width in product(_lengths(problem, run, not channels_first), _widths(problem, run, channels_first)):
        counts, cells, columns = list(y.shape[2:]), run.cells(length), across + width - 1
        counts[-1] //= width
        counts[run.index] = run_count(problem, run, length)
        ragged, places = counts[run.index] * length != y.shape[run.index + 2], y.shape[0] * math.prod(counts)
        read = cells * columns + length * width  # cells and gradients, in a step
        if length * held > 512 or (width > 1 and (ragged or length < 4 or read > _MOST_LOADS)):
            continue
        for lanes in (8, 4, 2, 1):
            if lanes > vector or _registers(problem, lanes, held + length * width, cells * min(across, 2)) > _REGISTERS:
                continue
            block_c = 1 if channels_first else _pair_block(pairs, lanes)
            block_p = lanes * THREADS // block_c
            steps, blocks = cdiv(places, block_p), cdiv(pairs, block_c) * window.taps // held
            multiply_adds = lanes * length * width * held
            loads = read * load_instructions(x, lanes, vector) + 25 * len(window.axes)
            loads += cells * columns * on_the_way(problem, lanes)
            loads -= 2 * (read - cells - length)  # neighbouring columns share an address
            # The binary logarithm of how many taps are added up at once. The last group is filled out with repeats.
            each, most = (8, 16) if channels_first else (4, min(16, 32 // lanes))
            finishes = [cdiv(held, 1 << bits) * ((lanes * each << bits) + 100) for bits in range(most.bit_length())]
            together = finishes.index(min(finishes))
            for split in splits(problem, target, blocks, steps, waves=(3, 6, 12)):
                bias_sums, bias_finish = partials.bias_sums(split.count, problem.extra)
                writes = (split.sums, bias_sums) if bias_sums else (split.sums,)
                arguments = {
                    **base.window_arguments(
                        problem, split.sums, split.count * split.steps * block_p, overhang=2 * length
                    ),
                    **tensors,
                    **base.per_axis("blocks_{}", counts),
                    "sums_ptr": split.sums,
                    "bias_sums_ptr": bias_sums,
                    "steps": split.steps,
                    "CHANNELS_FIRST": channels_first,
                    "RUN": length,
                    "COLUMNS": width,
                    "TAP_STEP": x.strides[-1] * window.axes[-1].dilation,
                    "Y_STEP": y.strides[-1] * (width > 1),
                    "RAGGED": ragged,
                    "BLOCK_P": block_p,
                    "BLOCK_C": block_c,
                    "TOGETHER": together,
                }
                trips = blocks * split.count * split.steps
                work = Work(
                    nbytes=x.nbytes + y.nbytes + split.sums.nbytes,
                    flops=problem.flops,
                    issued_flops=2 * trips * THREADS * multiply_adds,
                    unit=problem.sum_dtype,
                    issue=1 + ragged + (loads + finishes[together] / split.steps) / multiply_adds,
                    fed_bytes=pairs * window.taps // held * places * read * x.itemsize,
                    l2_bytes=trips * block_p * block_c * width * (cells + length) * x.itemsize * scatter,
                )
                main = Launch(kernel, blocks * split.count, arguments, writes, work, role="main")
                config = {"RUN": length, "BLOCK_P": block_p, "BLOCK_C": block_c, "waves": split.waves}
                config |= {"COLUMNS": width} if width > 1 else {}
                yield Plan("depthwise", (main, *split.finish, *bias_finish), config)


def _pair_block(pairs: int, lanes: int) -> int:
    """As wide as wastes little, and at least a sector."""
    options = [width for width in (64, 32, 16) if lanes <= width <= max(power_of_two(pairs), 16)]
    best = min(options, key=lambda width: round(cdiv(pairs, width) * width / pairs * 8))
    return min(best, max(power_of_two(pairs), lanes))


def _adds_exactly(problem: ConvProblem, _: Target) -> bool:
    return problem.dtype != "int8" or problem.window.taps * problem.source.shape[1] // problem.groups <= _MOST_EXACT


def _has_steady_prologue(task: Task) -> bool:
    return not task.prologue or all(one.is_summed for one in task.prologue.operands)


NARROW_GROUPS = {f"groups with 1 channel on one side, and at most {MAX_GROUP} on the other": is_depthwise}
_NEEDS = {**NARROW_GROUPS, f"an axis of at most {_MAX_UNROLLED} taps, not both strided and dilated": _run_of}
STEADY_PROLOGUE = {**GATHERING, "a prologue that is the same at every position": _has_steady_prologue}
_NEEDS |= STEADY_PROLOGUE
_EXACT = {f"at most {_MOST_EXACT} int8 products in a sum": _adds_exactly}
SCHEDULE = Schedule(plans, kernels, "depthwise", reads_prefix=True, needs=_NEEDS, problem_needs=_EXACT, fuses=FUSIBLE)
