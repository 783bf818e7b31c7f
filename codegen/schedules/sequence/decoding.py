"""A decoding step in one launch: a few tokens after a state, which it brings up to date in place."""

from collections.abc import Iterator

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import Launch, Plan, Work
from convgen.codegen.planning.problem import Task
from convgen.codegen.planning.sequence import SequenceProblem
from convgen.codegen.planning.target import Target
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import Arguments, cdiv
from convgen.codegen.schedules.schedule import Schedule
from convgen.codegen.schedules.sequence.runs import kernel_of, layer_arguments, with_pieces

_REGISTERS = 100  # per thread, for the weights and the state


def kernels(task: Task) -> Iterator[Kernel]:
    flags = {"ring": "state_positions" in task.sequence, "slots": "state_slots" in task.sequence}
    yield kernel_of("sequence_step", task, **flags)


def plans(problem: SequenceProblem, _: Target) -> Iterator[Plan]:
    state, weight, (batch, channels, length) = problem.state, problem.weight.swapped(0, 1), problem.y.shape
    assert state is not None
    columns, is_ring = state.shape[2], bool(problem.state_positions)
    read = problem.kept if is_ring else columns
    held = (read + problem.window.taps + 2) * (2 if problem.sum_dtype == "float64" else 1)
    # A thread's loads are vectors along the state's channels or its columns. Both at once would pass through shared
    # memory, and each load would wait for the one before.
    fitting = [one for one in (8, 4, 2) if one <= state.vector(1) and one * held <= _REGISTERS]
    lanes = next((one for one in fitting if 32 * one <= channels), 1)
    for warps in (one for one in (4, 1) if one == 1 or 32 * one * lanes <= channels):
        block = 32 * warps * lanes
        arguments: Arguments = {
            **layer_arguments(problem, length + 3 * columns),
            **with_pieces("x", problem.x),
            **with_pieces("y", problem.y),
            **with_pieces("weight", weight, weight.vector(2) if lanes == 1 else 1),
            **with_pieces("state", state, state.vector(2)),
            "slot_count": state.shape[0],
            "COLUMNS": columns,
            "FRESH": 0 if is_ring else min(length, columns),
            "BLOCK": block,
        }
        for name, view in (("slots", problem.state_slots), ("positions", problem.state_positions)):
            arguments |= {f"{name}_ptr": view, f"{name}_stride": view.strides[0]} if view else {}
        programs = batch * cdiv(channels, block)
        work = Work(
            nbytes=base.traffic(problem) - state.nbytes + batch * channels * 2 * read * state.itemsize,
            flops=problem.flops,
            issued_flops=2 * programs * block * length * problem.window.taps,
            unit=problem.sum_dtype,
            issue=1 + 20 / problem.window.taps,
            once=60 + 6 * lanes * held,
        )
        launch = Launch(next(kernels(problem.task)), programs, arguments, problem.results, work, warps, role="main")
        yield Plan("decoding", (launch,), {"BLOCK": block})


_NEEDS = {"a state": lambda task: "state" in task.sequence}
SCHEDULE = Schedule(plans, kernels, "decoding", family="sequence", needs=_NEEDS)
