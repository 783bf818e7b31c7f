"""A NaN or an infinity reaches exactly the results whose window holds it, but for what the manual allows."""

import itertools
import math
import random
from dataclasses import replace

import pytest
import torch

import convgen
from convgen.codegen import planner
from convgen.codegen.specs.geometry import FACTORS_OF, RESULT_OF
from convgen.codegen.specs.ops import PASSES
from convgen.codegen.step import Step
from convgen.runtime.base.tensors import allocate
from convgen.runtime.gpu import device
from convgen.runtime.gpu.launcher import Launcher
from convgen.runtime.tuning import trial
from convgen.tools import samples
from tests import cases, random_specs
from tests.support import DEVICE, assert_close

# These put zeros into the weight.
SPREADING = ("banded", "rolling", "grouped", "patches")


def spoiled(tensor, rng, value):
    """With that value in two cells, mostly at the borders; and with 1 there and 0 elsewhere."""
    marks = torch.zeros_like(tensor)
    for _ in range(2):
        marks[tuple(rng.choice((0, size - 1, rng.randrange(size))) for size in tensor.shape)] = 1
    return tensor.clone().masked_fill_(marks > 0, value), marks


def convolution(step, seed):
    """With no epilogue and positive values, so that a result is positive exactly where a marked cell reaches it."""
    step = replace(step, spec=replace(step.spec, bias=False, residual=False, activation=None))
    case = cases.of_step(step, seed)
    return step, case.with_tensors(**{name: cases.positive(one) / 4 for name, one in case.tensors.items()})


def assert_reach(got, must, may, clean, what):
    spoilt = ~got.isfinite()
    assert not (must & ~spoilt).any(), f"it misses a result: {what}"
    assert not (spoilt & ~may).any(), f"it reaches too far: {what}"
    assert_close(got.masked_fill(spoilt, 0), clean.masked_fill(spoilt, 0), what)


def allowed(case, source, marks, name, must):
    """A zero of padding may be multiplied or skipped, so a channel of the weight's gradient may be reached whole."""
    if case.coords is None and name == "weight" and source == ("x" if case.op == "conv_transpose" else "grad"):
        return marks.transpose(0, 1).flatten(1).any(1).reshape(-1, *[1] * (must.ndim - 1))
    return must


def reaches(case, grad, source, marks):
    """Per result that depends on `source`, where its marked cells go."""
    marked = case.expected(marks) if source == "grad" else case.with_tensors(**{source: marks}).expected(grad)
    return {name: one > 0 for name, one in marked.items() if name != {"grad": "result"}.get(source, source)}


def check_convolution(kind, seed, is_sparse):
    rng, (_, case) = random.Random(seed), convolution(random_specs.draw(seed, kind), seed)
    case = cases.made_sparse(case, 0.4) if is_sparse else cases.in_odd_layouts(case, rng)
    grad = cases.positive(case.refer(case.tensors)).to(case.tensors["x"].dtype) / 4
    if not grad.numel():
        return
    clean = case.expected(grad)
    for source in ("x", "grad"):
        bad, marks = spoiled(grad if source == "grad" else case.tensors[source], rng, rng.choice((math.nan, math.inf)))
        got, _ = (
            case.outcome(lambda _, bad=bad: bad)
            if source == "grad"
            else case.with_tensors(x=bad).outcome(lambda _: grad)
        )
        reached = reaches(case, grad, source, marks)
        for name, one in got.items():
            must = reached.get(name, torch.zeros_like(one, dtype=torch.bool))
            assert_reach(
                one, must, allowed(case, source, marks, name, must), clean[name], f"{source} to {name} of {case}"
            )


def check_schedules(step, seed):
    """Each that a race could choose."""
    rng, (step, case) = random.Random(seed), convolution(step, seed)
    grad = cases.positive(case.refer(case.tensors)).to(case.tensors["x"].dtype) / 4
    clean, given = case.expected(grad), case.tensors | {"grad": grad}
    roles = (
        {"x": "grad", "y": "x", "weight": "weight"}
        if step.spec.transposed
        else {"x": "x", "y": "grad", "weight": "weight"}
    )
    for pass_name in PASSES:
        problem = step.problem(pass_name)
        name = {"grad": "result"}.get(role := roles[RESULT_OF[problem.pass_name]], role)
        source = rng.choice([roles[one] for one in FACTORS_OF[problem.pass_name] if one != "weight"])
        bad, marks = spoiled(given[source], rng, rng.choice((math.nan, math.inf)))
        must, operands = (
            reaches(case, grad, source, marks)[name],
            trial.random_operands(samples.call(step, DEVICE), problem),
        )
        for buffer, operand in operands.items():
            operand.copy_((given | {source: bad})[roles[buffer]])
        plans = planner.plans(problem, device.device_for(DEVICE).target)
        slowest_first = sorted(plans, key=lambda plan: -plan.main.programs * plan.main.work.trips)
        for schedule, plan in {plan.schedule: plan for plan in slowest_first}.items():
            got, may = allocate(problem.result, DEVICE), allowed(case, source, marks, name, must)
            Launcher(plan)(operands | {problem.result.buffer: got})
            if schedule.startswith(SPREADING) or (schedule.startswith("shifted") and name == "weight"):
                samples_hit = marks.flatten(1).any(1).reshape(-1, *[1] * (marks.ndim - 1))
                may = torch.ones_like(must) if name == "weight" else samples_hit
            assert_reach(got, must, may, clean[name], f"{source} to {name} by {schedule} {plan.config} of {case}")


def check_pool(op, seed, is_sparse):
    rng, case = random.Random(seed), cases.of_step(random_specs.draw(seed, op), seed)
    case = cases.made_sparse(case, 0.4) if is_sparse else cases.in_odd_layouts(case, rng)
    if not samples.result(case.refer(case.tensors)).numel():
        return
    infinity = -math.inf if op == "min_pool" else math.inf  # the other one stands for no site in the reference
    for value in (math.nan, infinity):
        case.with_tensors(x=spoiled(case.tensors["x"], rng, value)[0]).check()
        case.check(lambda result, value=value: spoiled(torch.randn_like(result), rng, value)[0])


def sweep(kind, seed, backend):
    is_sparse = seed % 2 == 1 and not kind.startswith(("adaptive", "max_unpool"))
    torch.manual_seed(seed)
    if kind in random_specs.POOLS:
        check_pool(kind, seed, is_sparse)
    elif is_sparse or backend == "torch":
        check_convolution(kind, seed, is_sparse)
    else:
        check_schedules(random_specs.draw(seed, kind), seed)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", random_specs.KINDS + random_specs.POOLS)
def test_on_pytorchs_operators(kind, seed):
    with convgen.backend("torch"):
        sweep(kind, seed, "torch")


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", ["dense", "depthwise", "few", "sum_pool", "max_unpool"])
def test_on_generated_kernels(kind, seed):
    sweep(kind, seed, "triton")


GAPS = [((3, 3), 4), ((1, 7), 2), ((2, 1), 3), ((1, 2, 1), 2)]  # a window, and a stride that leaves cells out
ENDS = [(3, 16, 1), (16, 3, 1), (16, 16, 1), (8, 8, 8)]  # channels in, out, and groups


@pytest.mark.parametrize(
    ("op", "gap", "ends"),
    [
        pytest.param(*one, marks=[pytest.mark.long] * (index > 0))
        for index, one in enumerate(itertools.product(("conv", "conv_transpose"), GAPS, ENDS))
    ],
)
def test_cells_that_no_window_holds_stay_clean(op, gap, ends):
    (window, stride), (ins, outs, groups) = gap, ends
    keys = {"kernel_size": window, "stride": stride, "out_channels": outs, "groups": groups, "layout": "channels_last"}
    sizes = [2 * stride + size if op == "conv" else 3 for size in window]
    check_schedules(Step(convgen.Spec(op, dims=len(window), dtype="float16", **keys), (2, ins, *sizes)), seed=1)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2, 62))
@pytest.mark.parametrize("kind", random_specs.KINDS + random_specs.POOLS)
def test_many_more_on_pytorchs_operators(kind, seed):
    with convgen.backend("torch"):
        sweep(kind, seed, "torch")


@pytest.mark.long
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("kind", random_specs.KINDS + random_specs.POOLS)
def test_many_more_on_generated_kernels(kind, seed):
    sweep(kind, seed, "triton")
