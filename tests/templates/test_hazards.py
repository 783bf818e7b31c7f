"""No plan for an H100 overwrites a register that a running product uses. Values alone could pass by luck."""

import functools
import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import convgen
from convgen.codegen import planner
from convgen.codegen.planning import cost
from convgen.codegen.planning.target import INTERPRETER, TARGETS, TENSOR_UNITS
from convgen.codegen.specs import specfile
from convgen.codegen.specs.ops import PASSES
from convgen.codegen.step import steps
from convgen.runtime.tuning import cache as stored
from convgen.runtime.tuning.entries import Candidate, Entry
from convgen.tools import hazards
from tests import random_specs, scripted
from tests.support import WORKLOADS, assert_close, tensor
from tests.templates.test_compiling import assert_compile, layer

H100 = TARGETS["sm_90"]
NARROW = layer((64, 128, 56, 56), 32, 3)
RESNEXT = layer((64, 128, 56, 56), 128, 3, groups=32)
SMALL_BATCH = layer((32, 128, 28, 28), 128, 3)
EVERY_WORKLOAD = [
    pytest.param(spec, id=f"{path.stem}-{spec.name}")
    for path in sorted(WORKLOADS.parent.glob("*.toml"))
    for spec in specfile.load(path)
]

read = functools.cache(hazards.read)


def offenders(compiler, plans):
    """All must compile. The schedule, config and first bad instruction of each plan that has one."""
    plans = list(plans)
    return [
        (plan.schedule, plan.config, found[0])
        for plan, binaries in zip(plans, assert_compile(compiler, plans, H100), strict=True)
        # Only a product on tensor cores can run in the background, and only a main launch has one.
        if plan.main.work.unit in TENSOR_UNITS and (found := read(binaries[plan.launches.index(plan.main)].code))
    ]


def tma_plans(step, pass_name, target=H100):
    plans = planner.plans(step.problem(pass_name), target)
    return [plan for plan in plans if plan.main.kernel.template.startswith("tma")]


def form(plan):
    """Why the plan's box of positions is safe."""
    if plan.main.kernel.template == "tma" and plan.config["BLOCK_N"] >= 64:
        return "on the right"
    if set(plan.main.arguments["x_boxes"].box[:-2]) == {1}:
        return "line"
    return "one stage" if plan.main.stages == 1 else None


def best_of_each_form(step, pass_name):
    slowest_first = sorted(tma_plans(step, pass_name), key=lambda plan: -cost.plan_seconds(plan, H100))
    return {form(plan): plan for plan in slowest_first}


def test_the_check_fails_on_a_box_that_is_reshaped_in_a_pipelined_loop(compiler):
    """Should a Triton mend this, the rule in schedules/left_box.py is no longer needed there."""
    plan = best_of_each_form(NARROW, "forward")["one stage"]
    assert offenders(compiler, [replace(plan, launches=(replace(plan.main, stages=3),))])


@pytest.mark.parametrize("step", [NARROW, RESNEXT], ids=["128 to 32", "resnext"])
def test_the_first_choice_for_a_narrow_layer_has_no_hazard(compiler, step):
    assert offenders(compiler, [planner.candidates(step.problem("forward"), H100)[0]]) == []


@pytest.mark.parametrize(
    ("step", "pass_name", "forms"),
    [(NARROW, "forward", {"on the right", "line", "one stage"}), (SMALL_BATCH, "grad_weight", {"line", "one stage"})],
    ids=["forward", "grad_weight"],
)
def test_each_form_of_box_has_no_hazard(compiler, step, pass_name, forms):
    plans = best_of_each_form(step, pass_name)
    assert plans.keys() == forms
    assert offenders(compiler, plans.values()) == []


def test_every_tma_plan_has_one_of_those_forms():
    drawn = [random_specs.draw(seed, dtypes=("float16", "float32")) for seed in range(60)]
    layers = [NARROW, RESNEXT, SMALL_BATCH, *drawn]
    plans = [plan for step, name in itertools.product(layers, PASSES) for plan in tma_plans(step, name)]
    assert {form(plan) for plan in plans} == {"on the right", "line", "one stage"}
    assert all(plan.needs_timing == (plan.main.stages == 1 or "persistent" in plan.config) for plan in plans)


@pytest.mark.parametrize(
    ("step", "pass_name"), [(NARROW, "forward"), (RESNEXT, "forward"), (SMALL_BATCH, "grad_weight")]
)
def test_a_choice_that_was_tuned_without_the_rule_brings_no_hazard_back(step, pass_name):
    unsafe = [plan for plan in tma_plans(step, pass_name, replace(H100, name="sm_100")) if not form(plan)]
    alike = [planner.plan_like(step.problem(pass_name), H100, plan.schedule, plan.config) for plan in unsafe]
    assert unsafe and all(plan is None or form(plan) for plan in alike)


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("tuning", ["on", "off"])
@pytest.mark.parametrize("backend_name", ["auto", "triton"])
def test_a_call_passes_over_a_stored_winner_that_has_a_hazard(monkeypatch, backend_name, tuning):
    step, device = layer((2, 16, 4, 8), 24, 2, dtype="float16", padding=0), scripted.install(monkeypatch, INTERPRETER)
    monkeypatch.setenv("CONVGEN_TUNE", tuning)
    problem = replace(step, tf32=False).problem("forward")
    unsafe = next(plan for plan in tma_plans(step, "forward", replace(INTERPRETER, name="sm_100")) if not form(plan))
    safe = planner.candidates(problem, INTERPRETER)[0]
    x, weight = (tensor(*shape, dtype=torch.float16, channels_last=True) for shape in (step.shape, (24, 16, 2, 2)))

    def call_after_a_win_of(plan):
        winner, key = Candidate(plan.schedule, dict(plan.config), 1.0), stored.Keys(problem, INTERPRETER.name).bucket
        stored.write(Entry(key, "a narrow layer", device.model, (winner,), 1.0, 9.0, list(step.shape)))
        scripted.forget()
        with convgen.backend(backend_name), convgen.trace() as calls:
            assert_close(convgen.conv(x, weight), F.conv2d(x.double(), weight.double()))
        return calls[0]

    assert call_after_a_win_of(safe).choice == "cache"  # so such an entry is found
    record = call_after_a_win_of(unsafe)
    assert record.choice != "cache" and (record.schedule, record.config) != (unsafe.schedule, unsafe.config)


def test_a_single_stage_is_charged_for_its_waits():
    plan = best_of_each_form(NARROW, "forward")["one stage"]
    tile = {key: value for key, value in plan.config.items() if key != "stages"}
    others = tma_plans(NARROW, "forward", replace(H100, name="sm_100"))
    pipelined = next(other for other in others if tile.items() <= other.config.items())
    assert cost.plan_seconds(plan, H100) > cost.plan_seconds(pipelined, H100)


@pytest.mark.long
@pytest.mark.parametrize("spec", EVERY_WORKLOAD)
def test_every_candidate_of_any_workload_compiles_with_no_hazard(compiler, spec):
    problems = [step.problem(name) for step in steps(spec) for name in spec.passes]
    assert offenders(compiler, [plan for problem in problems for plan in planner.candidates(problem, H100)]) == []


@pytest.mark.long
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", random_specs.KINDS)
def test_no_template_has_a_hazard_on_a_random_spec(compiler, kind, seed):
    step = random_specs.draw(seed, kind, dtypes=("bfloat16", "float32"))
    plans = (plan for name in PASSES for plan in planner.plans(step.problem(name), H100))
    assert offenders(compiler, {(plan.main.kernel, plan.main.stages == 1): plan for plan in plans}.values()) == []
