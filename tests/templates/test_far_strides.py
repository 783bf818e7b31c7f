"""Each axis of each tensor in turn reaches past 2^31 elements, by a stride that itself fits 32 bits.

Triton passes such a stride as int32, so its product with an index is right only if the index has 64 bits.
"""

import os
from dataclasses import replace

import pytest

from convgen.codegen import planner
from convgen.codegen.planning.target import TARGETS
from tests import covering, memory_checker
from tests.covering import AROUND, COVER, FUSED, POOLS, SEQUENCES, layer

pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="the checker needs the interpreter")
WHOLE = {"residual": True, "epilogue": FUSED["epilogue"], "operands": FUSED["operands"]}


def far(view, axis):
    """Any 32-bit part of an index then wraps below zero, as soon as it reaches 2."""
    return view.reshaped(view.shape, (*view.strides[:axis], 2**30, *view.strides[axis + 1 :]))


def stretched(problem):
    """Results are dense, so only an axis that can be their outermost counts."""
    for view in problem.views:
        axes = range(len(view.shape))
        if view == problem.result:
            axes = (0,) if view.buffer == "weight" else (0, 2) if view.channels_last else (0, 1)
        elif view in problem.results:
            continue
        for axis in (axis for axis in axes if view.shape[axis] > 2 and view.strides[axis]):
            what = f"axis {axis} of {view.buffer} in {problem.pass_name}"
            yield what, problem.replacing(**{view.buffer: far(view, axis)})


def kinds(problem, schedule):
    """A launch for each kernel and each set of its flags, with the fewest programs."""
    plans = (plan for plan in planner.plans(problem, TARGETS["sm_90"]) if schedule in (None, plan.schedule))
    launches = sorted((launch for plan in plans for launch in plan.launches), key=lambda launch: -launch.programs)
    wide = (launch for launch in launches if any(view.span > 2**31 for view in launch.views()))
    return {(one.kernel, *(name for name, flag in one.arguments.items() if flag is True)): one for one in wide}.values()


def check(step, schedule, passes=None):
    step, faults, count = replace(step, shape=(max(step.shape[0], 3), *step.shape[1:])), [], 0
    for problem in (one for name in passes or step.spec.passes for one in step.problems(name)):
        for what, far_problem in stretched(problem):
            for launch in kinds(far_problem, schedule):
                count += 1
                try:
                    memory_checker.run_on_meta(launch)
                except memory_checker.Fault as fault:
                    faults.append(f"{what}: {fault}")
    assert count and not faults, "\n".join(faults)


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize(
    ("schedule", "step", "name"),
    [
        ("narrowing", layer((3, 16, 3, 9), 3, 3, "channels_first"), "forward"),
        ("widening", layer((3, 3, 3, 5), 16, 3, "channels_first"), "forward"),
        ("banded", layer((8, 1, 3, 16), 1, (1, 7), "channels_first", padding=0, residual=True), "forward"),
        ("banded", layer((8, 1, 3, 16), 1, (1, 7), "channels_first", padding=0), "grad_weight"),
        ("sequence", covering.sequence((3, 2, 2), recompute=True), "forward"),
    ],
)
def test_indices_that_count_only_within_a_tile(schedule, step, name):
    check(step, schedule, [name])


FORMS = {
    "first": ("channels_first", {}),
    "last": ("channels_last", {}),
    "an epilogue": ("channels_first", WHOLE),
    "a gate": ("channels_last", AROUND["a gate"]),
    "a norm": ("channels_first", AROUND["a norm"]),
}


@pytest.mark.long
@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize(("layout", "fused"), FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(("schedule", "step"), COVER, ids=[schedule for schedule, _ in COVER])
def test_convolutions(schedule, step, fused, layout):
    layout = "channels_last" if schedule == "sliding" else layout  # it takes no other
    cleared = {"prologue": None, "operands": ()} if fused else {}
    check(replace(step, spec=replace(step.spec, **cleared | fused, layout=layout)), schedule)


@pytest.mark.long
@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize("step", POOLS + SEQUENCES, ids=lambda step: step.spec.op)
def test_pools_and_sequences(step, layout):
    check(replace(step, spec=replace(step.spec, layout=layout)), None)
