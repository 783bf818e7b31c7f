"""Middling depthwise windows by multiply-adds: a thread keeps its weights, and its run slides down the lines.

So a cell is loaded and widened once, where the direct schedule does that for each line of taps.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import Launch, Plan, Work
from convgen.codegen.planning.problem import ConvProblem, Task
from convgen.codegen.planning.target import Target
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import cdiv
from convgen.codegen.schedules.depthwise import direct
from convgen.codegen.schedules.depthwise.direct import BUSY_TAPS, THREADS, Run
from convgen.codegen.schedules.gemm.pointers import window_kernel
from convgen.codegen.schedules.helpers import staging
from convgen.codegen.schedules.schedule import AT_MOST_32_BITS, Schedule

_MOST_TAPS = 125  # which leave a thread the registers for a run
_REGISTERS = 222  # of a thread's 255, for weights, sums, cells and operands
_RESIDENT = 2  # programs on a multiprocessor, with so many registers


def _run(task: Task) -> Run | None:
    return direct.run_along(task.window, len(task.window.axes) - 1, task.pass_name == "grad_input")


def _slides(task: Task) -> bool:
    axes = task.window.axes
    if len(axes) < 2 or (task.pass_name == "grad_input" and any(axis.stride > 1 for axis in axes)):
        return False
    return axes[-2].size > 1 and axes[-2].stride == axes[-2].dilation == 1 and _run(task) is not None


def _tail(task: Task) -> int:
    """The last lines of the result, whose sums are complete once those before them are."""
    axis = task.window.axes[-2]
    if axis.mode != "zeros" or axis.after is None:
        return 0
    return min(max(axis.after if task.pass_name == "forward" else axis.size - 1 - axis.after, 0), axis.size - 1)


def _kernel(task: Task) -> Kernel:
    return window_kernel("sliding", task, run=_run(task), tail=_tail(task))


def kernels(task: Task) -> Iterator[Kernel]:
    yield from (_kernel(task), *staging.staging_kernels(task))


def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
    run, before = _run(problem.task), tuple[Launch, ...]()
    assert run is not None
    if problem.weight.strides[0] != 1:  # lanes are channels, so each would else load from a sector of its own
        weight, repack = staging.with_outputs_innermost(problem.weight, problem.sum_dtype)
        problem, before = replace(problem, weight=weight), (repack,)
    vector = direct.channel_vector(problem, problem.source, problem.result, *problem.like_result.values())
    for lanes, length in product((4, 2, 1), (2, 4, 7, 8)):
        if lanes > vector or _registers(problem, run, lanes, length) > _REGISTERS:
            continue
        launches = {waves: _launch(problem, target, run, lanes, length, waves) for waves in (4, 2, 1)}
        for waves in {main.programs: waves for waves, main in launches.items()}.values():
            yield Plan("sliding", (*before, launches[waves]), {"RUN": length, "BLOCK": lanes * THREADS, "waves": waves})


def _cells(problem: ConvProblem, run: Run, length: int) -> int:
    """That a lane loads in a step."""
    return run.cells(length) * math.prod(problem.window.sizes[:-2])


def _registers(problem: ConvProblem, run: Run, lanes: int, length: int) -> float:
    """The assembler starts loads early, so about half of a step's cells wait in registers."""
    held = problem.window.taps + problem.window.sizes[-2] * length + len(problem.named_operands)
    held += length * (len(problem.like_result) + (not problem.epilogue.only_adds))
    cell = lanes * 2 if problem.prologue else max(lanes * problem.itemsize / 4, 1)
    return lanes * held + _cells(problem, run, length) * cell / 2


def _launch(problem: ConvProblem, target: Target, run: Run, lanes: int, length: int, waves: int) -> Launch:
    source, result, window = problem.source, problem.result, problem.window
    (*others, height, _), runs = result.shape, direct.run_count(problem, run, length)
    lane_count = math.prod(others) * runs
    blocks = cdiv(lane_count, lanes * THREADS)
    # Each cut between programs loads the window's height again.
    lines = cdiv(height, max(waves * _RESIDENT * target.multiprocessors // blocks, 1))
    segments = cdiv(height, lines)
    steps = sum(_steps(problem, top, min(top + lines, height)) for top in range(0, height, lines))
    cells, multiply_adds = _cells(problem, run, length), lanes * length * window.taps
    rest = 20 + cells * (direct.load_instructions(source, lanes, lanes) + direct.on_the_way(problem, lanes))
    rest += length * (5 + lanes * (0.5 + base.epilogue_instructions(problem)))
    work = Work(
        nbytes=base.traffic(problem),
        flops=problem.flops,
        issued_flops=2 * blocks * THREADS * steps * multiply_adds,
        unit=problem.sum_dtype,
        issue=1 + rest / multiply_adds,
        fed_bytes=lane_count * (steps * cells * source.itemsize + segments * window.taps * problem.weight.itemsize)
        + base.operand_bytes(problem),
        once=150 + 2 * window.taps + (lanes + 4) * length * _tail(problem.task),
    )
    arguments = {
        **base.window_arguments(problem, blocks * lanes * THREADS, overhang=2 * length + lines),
        **base.result_arguments(problem),
        **base.weight_arguments(problem),
        **base.input_arguments(problem, target),
        "X_STEP": source.strides[-1] // source.unit(1),
        "Y_STEP": result.strides[-1] // result.unit(1),
        "runs": runs,
        "segments": segments,
        "length": lines,
        "RUN": length,
        "BLOCK": lanes * THREADS,
    }
    return Launch(_kernel(problem.task), blocks * segments, arguments, base.written(problem), work, role="main")


def _steps(problem: ConvProblem, top: int, bottom: int) -> int:
    """The lines of cells that those of the result from `top` to `bottom` need. Zeros are not among them."""
    axis, before = problem.window.axes[-2], problem.pads[-2][0]
    lag = before if problem.transposed else axis.size - 1 - before
    first, end = top + lag - axis.size + 1, bottom + lag
    if axis.mode == "zeros":
        first = max(first, min(top + lag, 0))
        end = min(max(problem.source.shape[-2], top + lag, end - _tail(problem.task)), end)
    return max(end - first, 1)


SCHEDULE = Schedule(
    plans,
    kernels,
    "sliding",
    needs={
        "a forward pass or an input gradient": lambda task: task.pass_name != "grad_weight",
        "1 channel per group": lambda task: all(count in (1, None) for count in task.channels[1:]),
        f"{BUSY_TAPS} to {_MOST_TAPS} taps": lambda task: BUSY_TAPS <= task.window.taps <= _MOST_TAPS,
        "taps down the lines with no stride or dilation, and in an input gradient no stride at all": _slides,
        **direct.STEADY_PROLOGUE,
    },
    problem_needs={
        "channels last": lambda problem, _: problem.source.channels_last and problem.result.channels_last,
        **AT_MOST_32_BITS,
    },
    fuses=("prologue",),
)
