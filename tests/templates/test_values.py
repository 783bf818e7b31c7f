"""Every schedule and config gives the reference's values, whichever the heuristic would pick, on poisoned memory."""

import random
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from convgen import Spec
from convgen.codegen import planner
from convgen.codegen.planning import cost
from convgen.codegen.planning.target import INTERPRETER
from convgen.codegen.specs.geometry import RESULT_OF
from convgen.codegen.specs.ops import PASSES
from convgen.codegen.step import Step
from convgen.runtime.base.tensors import allocate
from convgen.runtime.gpu import device, launcher
from convgen.runtime.gpu.launcher import Launcher
from convgen.runtime.tuning import trial
from convgen.tools import reference, samples
from tests import random_specs
from tests.covering import FUSED
from tests.support import DEVICE, assert_close

pytestmark = pytest.mark.usefixtures("checked")


def expected(step, pass_name, operands):
    """From the reference's result, or its gradient with the plan's other operands."""
    options, (source, result) = samples.options(step.spec), ("y", "x") if step.spec.transposed else ("x", "y")
    given = {name: value.double() for name, value in operands.items()}
    if pass_name == "forward":
        own = {name: given.pop(f"operand{index}") for index, (name, _) in enumerate(step.spec.operands)}
        own = {name: one.view(-1, *[1] * step.spec.dims) if one.ndim == 1 else one for name, one in own.items()}
        return reference.evaluate(step.spec.op, given.pop(source), **given, operands=own, **options)
    options = {key: value for key, value in options.items() if key not in ("activation", "epilogue")}
    name = source if pass_name == "grad_input" else "weight"
    given[name] = torch.zeros(step.geometry.shape_of(name), dtype=torch.float64, device=DEVICE, requires_grad=True)
    value = reference.evaluate(step.spec.op, given[source], given["weight"], **options)
    return torch.autograd.grad(value, given[name], given[result])[0]


def run(problem, plan, operands):
    written = {view.buffer: view for view in (problem.result, problem.extra, *plan.scratch.values()) if view}
    poisoned = {name: allocate(view, DEVICE).fill_(torch.nan) for name, view in written.items()}
    Launcher(plan)(operands | poisoned)
    if problem.pass_name == "grad_weight" and problem.extra:
        assert_close(poisoned["extra"], operands["y"].double().transpose(0, 1).flatten(1).sum(1), "the bias's gradient")
    return poisoned[RESULT_OF[problem.pass_name]]


def plans_by_schedule(problem):
    found = defaultdict(list)
    for plan in planner.plans(problem, device.device_for(DEVICE).target):
        found[plan.schedule, "single_window" in plan.config or plan.config.get("shifts", 0) > 1].append(plan)
    return found


def check_plans(step, choose, passes=PASSES):
    for pass_name in passes:
        problem = step.problem(pass_name)
        operands = trial.random_operands(samples.call(step, DEVICE), problem)
        wanted = expected(step, pass_name, operands)
        for plan in choose(problem):
            got = run(problem, plan, operands)
            what = f"{pass_name} by {plan.schedule} {plan.config} of {step.spec.table()}"
            assert_close(got, wanted, what, tf32=problem.tf32 and DEVICE.type == "cuda")


def one_of_each_schedule(kind, seed):
    def choose(problem):
        for plans in plans_by_schedule(problem).values():
            quick = sorted(plans, key=lambda plan: plan.main.programs * plan.main.work.trips)
            yield rng.choice(quick[: len(quick) // 2 + 1])

    rng = random.Random(seed)
    check_plans(random_specs.draw(seed, kind), choose)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", random_specs.KINDS)
def test_each_schedule_that_applies_to_a_random_spec(kind, seed):
    one_of_each_schedule(kind, seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2, 100))
@pytest.mark.parametrize("kind", random_specs.KINDS)
def test_each_schedule_on_many_more_specs(kind, seed):
    one_of_each_schedule(kind, seed)


def layer(shape, out, kernel, layout="channels_last", **keys):
    keys = {"dtype": "float16", "padding": "same", **keys}
    return Step(Spec(dims=len(shape) - 2, out_channels=out, kernel_size=kernel, layout=layout, **keys), shape)


# Ragged in positions, in both channel counts and in depth, and large enough for the largest tile of their schedule.
RAGGED = {
    "gemm": layer((1, 136, 137), 136, 2, bias=True, activation="silu"),
    "gemm, channels first": layer((2, 40, 6, 12), 136, (1, 2), "channels_first", dtype="float32"),
    "gemm, skipping taps": layer((2, 32, 3, 12, 12), 16, (3, 1, 1)),
    "tma, boxes along the batch": layer((64, 16, 3, 2), 24, 2),
    "matmul": layer((3, 24, 6, 10), 40, 1, "channels_first", residual=True),
    "patches": layer((2, 3, 9, 18), 24, (3, 7), stride=2, padding=(1, 3)),
    "grouped": layer((2, 32, 7, 5), 16, (2, 3), groups=8),
    "depthwise": layer((2, 24, 17, 3), 24, (3, 2), groups=24, bias=True),
    "depthwise, strided": layer((1, 8, 19, 4), 8, (3, 2), groups=8, stride=2),
    "shifted, few inputs": layer((2, 3, 7, 10), 24, (3, 4), padding_mode="reflect", bias=True),
    "shifted, few outputs": layer((2, 24, 7, 10), 3, (4, 3), "channels_first", bias=True, activation="silu"),
    "banded": layer((9, 1, 5, 76), 1, (2, 13), "channels_first", bias=True),
    "rolling": layer((9, 8, 3, 18), 8, (5, 10), groups=8, bias=True),
}


@pytest.mark.parametrize("name", RAGGED)
def test_every_candidate_on_a_ragged_shape(name):
    def choose(problem):
        """Those of the layer's own schedule, which on so small a layer may not be among the tuner's."""
        schedule = name.partition(",")[0]
        is_rare = schedule in ("banded", "rolling", "shifted")
        own = plans_by_schedule(problem)[schedule, False] if is_rare else []
        assert own or not is_rare or device.device_for(DEVICE).target.amd
        return own[:: -(-len(own) // 3)] if own else planner.candidates(problem, device.device_for(DEVICE).target)

    check_plans(RAGGED[name], choose)


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
@pytest.mark.parametrize("name", RAGGED)
def test_each_schedule_with_operands_of_every_kind(name, op):
    def choose(problem):
        return [min(plans, key=lambda plan: plan.main.programs) for plans in plans_by_schedule(problem).values()]

    keys = {"op": op, "padding_mode": "zeros"} if op == "conv_transpose" else {}
    check_plans(replace(RAGGED[name], spec=replace(RAGGED[name].spec, **keys, **FUSED)), choose, ["forward"])


@pytest.mark.parametrize(
    ("step", "pass_name", "box", "config"),
    [
        (layer((2, 32, 2, 56), 48, 2, groups=2, bias=True), "forward", (1, 1, 64), {"BLOCK_N": 32}),
        (layer((2, 32, 4, 8), 48, 2, groups=2, bias=True), "forward", (2, 4, 8), {"BLOCK_N": 64}),
        (layer((2, 48, 4, 8), 32, 2, groups=2), "grad_input", (2, 4, 8), {"BLOCK_N": 64}),
        (layer((2, 16, 4, 8), 24, 2), "forward", (2, 4, 8), {"stages": 1}),
        (layer((2, 16, 4, 8), 24, 2), "grad_weight", (4, 8, 2), {"stages": 1}),
        (layer((30, 16, 2, 2), 24, 2), "grad_weight", (1, 1, 32), {"BLOCK_K": 32}),
        (layer((2, 16, 4, 16), 24, 2), "grad_weight", (1, 1, 16), {"BLOCK_K": 16}),
    ],
)
def test_each_tile_that_stands_in_for_one_with_a_register_hazard(step, pass_name, box, config):
    def choose(problem):
        if problem.pass_name == pass_name:
            plans = (plan for plan in planner.plans(problem, INTERPRETER) if plan.schedule == "tma")
            alike = [plan for plan in plans if config.items() <= plan.config.items()]
            yield [plan for plan in alike if plan.main.arguments["x_boxes"].box[:-1] == box][-1]

    check_plans(step, choose)


@pytest.mark.parametrize("groups", [1, 8])
def test_a_prefix_with_the_two_loads_that_amd_needs(groups):
    step = layer((2, 8, 4, 5), 8, 3, groups=groups, padding=(2, 1), prefix=1)
    for pass_name in ("forward", "grad_weight"):
        problem = step.problem(pass_name)
        plan = planner.candidates(problem, replace(device.device_for(DEVICE).target, name="gfx942"))[0]
        assert plan.main.arguments["TWO_LOADS"]
        assert trial.Trial(samples.call(step, DEVICE), problem).error(Launcher(plan)) <= 1


@pytest.mark.long
@pytest.mark.parametrize("name", RAGGED)
def test_every_config_on_a_ragged_shape(name):
    check_plans(RAGGED[name], lambda problem: planner.plans(problem, device.device_for(DEVICE).target))


@pytest.mark.parametrize(
    "name",
    [
        "gemm, channels first",
        "tma, boxes along the batch",
        "patches",
        "grouped",
        "depthwise",
        "banded",
        "rolling",
        "shifted, few inputs",
        "shifted, few outputs",
    ],
)
@pytest.mark.parametrize("pass_name", ["forward", "grad_weight"])
def test_nan_stays_in_its_window_unless_the_plan_says_otherwise_and_always_in_its_sample(name, pass_name):
    step = RAGGED[name]
    problem = step.problem(pass_name)
    operands = trial.random_operands(samples.call(step, DEVICE), problem)
    operands["x"][(0, -1, *[-1] * step.spec.dims)] = torch.nan
    wanted = expected(step, pass_name, operands).isnan()
    for plan, *_ in plans_by_schedule(problem).values():
        got = run(problem, plan, operands).isnan()
        assert (got >= wanted).all() and (plan.multiplies_zeros or torch.equal(got, wanted)), plan.schedule
        assert pass_name == "grad_weight" or not got[1:].any()


@pytest.mark.parametrize("padding", [[(9, 8), 3], [(-2, 0), "causal"]])
def test_rolling_in_segments_with_any_padding(padding):
    step = layer((1, 8, 38, 5), 8, 7, groups=8, padding=padding, flip=True)
    check_plans(
        step, lambda problem: [max(plans_by_schedule(problem)["rolling", False], key=lambda p: p.main.programs)]
    )


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize(
    ("shape", "out", "groups", "cut"),
    [((6, 5, 5, 5), 2, 1, "xy"), ((1, 48, 4, 5), 2, 1, "xweight"), ((1, 12, 5, 4), 6, 6, "xyweight")],
)
def test_an_input_gradient_in_turns(monkeypatch, layout, shape, out, groups, cut):
    monkeypatch.setattr(cost, "SCRATCH_FLOOR", 0)
    step = layer(shape, out, 3, layout, groups=groups, padding_mode=("reflect", "replicate"))
    problem = step.problem("grad_input")
    operands = trial.random_operands(samples.call(step, DEVICE), problem)
    plans = {plan.schedule: plan for found in plans_by_schedule(problem).values() for plan in found if plan.parts}
    assert plans
    for plan in plans.values():
        assert "".join(dict.fromkeys(part.whole for part in plan.parts)) == cut
        assert_close(run(problem, plan, operands), expected(step, "grad_input", operands), plan.schedule)


@pytest.mark.parametrize(("layout", "batch"), [("channels_last", 1), ("channels_first", 17), ("channels_last", 2)])
def test_no_turn_writes_its_part_as_if_it_were_the_whole(monkeypatch, layout, batch):
    monkeypatch.setattr(cost, "SCRATCH_FLOOR", 0)
    step = layer((batch, 16, 6, 8), 7, (9, 2), layout, stride=(1, 2), padding=(4, 0))
    problem = step.problem("grad_input")
    operands = trial.random_operands(samples.call(step, DEVICE), problem)
    plans = {(plan.schedule, bool(plan.parts)): plan for found in plans_by_schedule(problem).values() for plan in found}
    assert ("patches", False) in plans
    for name, plan in plans.items():
        assert_close(run(problem, plan, operands), expected(step, "grad_input", operands), name)


@pytest.mark.parametrize(("op", "channels", "out"), [("conv", 16, 3), ("conv_transpose", 16, 2), ("conv", 3, 16)])
def test_shifted_sums_in_turns_with_an_epilogue(monkeypatch, op, channels, out):
    monkeypatch.setattr(cost, "SCRATCH_FLOOR", 0)
    step = layer((12, channels, 5, 4), out, (5, 3), op=op, bias=True, residual=True, activation="relu")
    ran = []

    def choose(problem):
        found = [plan for plan in plans_by_schedule(problem)["shifted", False] if plan.parts][:1]
        ran.extend(found)
        return found

    check_plans(step, choose)
    assert ran


def test_shifted_sums_are_not_rounded_before_they_cancel():
    step = layer((1, 16, 40), 1, 10, padding=0)
    problem = step.problem("forward")
    operands = trial.random_operands(samples.call(step, DEVICE), problem)
    operands["x"].fill_(1000)
    operands["weight"].copy_(torch.tensor([8.0, -8] * 4 + [8, -7.5]))  # each tap alone passes float16's range
    assert (run(problem, plans_by_schedule(problem)["shifted", False][0], operands) == 8000).all()


def test_a_split_weight_gradient_repeats_bit_for_bit():
    step = layer((8, 16, 200), 16, 3, dtype="float32")
    problem = step.problem("grad_weight")
    plan = max(planner.plans(problem, device.device_for(DEVICE).target), key=lambda plan: plan.main.writes[0].span)
    operands = trial.random_operands(samples.call(step, DEVICE), problem)
    assert plan.main.writes[0].shape[0] > 1 and "atomic_" not in plan.main.kernel.render()
    assert torch.equal(run(problem, plan, operands), run(problem, plan, operands))


@pytest.mark.parametrize("pass_name", PASSES)
def test_the_depthwise_kernels_widen_bfloat16_by_its_bits(monkeypatch, pass_name):
    # Elsewhere the interpreter gets float32 copies, which would leave that branch unrun.
    monkeypatch.setattr(launcher, "_Interpreted", launcher._Bound)
    step = layer((2, 8, 9, 3), 8, 3, groups=8, dtype="bfloat16")
    problem = step.problem(pass_name)
    operands = trial.random_operands(samples.call(step, DEVICE), problem)
    plan = plans_by_schedule(problem)["depthwise", False][0]
    assert_close(run(problem, plan, operands), expected(step, pass_name, operands))


@pytest.mark.parametrize("seed", range(48))
def test_pytorchs_side_of_the_race_is_right_in_every_pass(seed):
    step = random_specs.draw(seed, dims=1 + seed % 6, dtypes=["float64"])
    call = samples.call(step, DEVICE)
    for pass_name in PASSES:
        problem = step.problem(pass_name)
        operands = trial.random_operands(call, problem)
        got = call.on_torch(problem.pass_name, operands, problem.epilogue, with_extra=False)[0]
        assert_close(got, expected(step, pass_name, operands))


def test_a_tma_kernel_that_is_warm_runs_as_a_new_threads_first_work():
    step = RAGGED["tma, boxes along the batch"]
    problem = step.problem("forward")
    operands, plans = trial.random_operands(samples.call(step, DEVICE), problem), plans_by_schedule(problem)
    launch = Launcher((plans["tma", False] or plans["gemm_folded", False])[0])
    first, second = (allocate(problem.result, DEVICE).zero_() for _ in range(2))

    def into(result):
        with device.device_for(DEVICE).guard():
            launch(operands | {"y": result})

    into(first)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(into, second).result()
    assert first.any() and torch.equal(first, second)
