"""The planner's rules, on plans alone."""

import pytest

from convgen import Spec
from convgen.codegen import planner, step
from convgen.codegen.planning import cost
from convgen.codegen.planning.target import TARGETS, describe
from convgen.codegen.schedules import registry
from convgen.codegen.specs import specfile
from convgen.codegen.specs.ops import PASSES
from convgen.codegen.step import Step, steps
from tests import random_specs
from tests.support import WORKLOADS

H100 = TARGETS["sm_90"]
LAYERS = {
    spec.name: steps(spec)[0]
    for path in (WORKLOADS, WORKLOADS.with_name("more_workloads.toml"))
    for spec in specfile.load(path, ["dense_*", "thin_*", "depthwise_*"])
}


def best(layer, pass_name, target=H100):
    return planner.candidates(layer.problem(pass_name), target)[0]


@pytest.mark.parametrize(
    ("name", "schedules"),
    [
        ("dense_resnet50_3x3_c128", ("tma", "tma", "gemm_folded")),
        ("dense_resnet50_3x3_stride2", ("tma", "tma", "gemm")),
        ("dense_resnet50_1x1", ("matmul",) * 3),
        ("thin_vit_patch_embed", ("patches",) * 3),
        ("thin_consensus_4d", ("gemm_folded",) * 3),
        ("thin_resnext_32x4d", ("grouped",) * 3),
        ("depthwise_convnext_dw7", ("sliding", "sliding", "depthwise")),
        ("depthwise_replknet_dw31", ("banded_stacked",) * 3),
    ],
)
def test_each_kind_of_layer_gets_its_schedule(name, schedules):
    for pass_name, schedule in zip(PASSES, schedules, strict=True):
        assert best(LAYERS[name], pass_name).schedule in (schedule, f"{schedule}_tma")


@pytest.mark.parametrize("name", LAYERS)
def test_candidates_are_few_distinct_and_frugal(name):
    for pass_name in PASSES:
        problem = LAYERS[name].problem(pass_name)
        candidates = planner.candidates(problem, H100)
        assert len({(plan.schedule, *plan.config.items()) for plan in candidates}) == len(candidates) <= 8
        assert all(plan.scratch_bytes <= max(cost.own_bytes(problem), 64 * 2**20) for plan in candidates)


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize(
    ("shape", "keys"),
    [
        ((16, 64, 256, 256), {"out_channels": 1, "kernel_size": 7, "padding": 3, "padding_mode": "reflect"}),
        ((1, 128, 5, 256, 256), {"out_channels": 3, "padding": ("causal", 1, 1), "padding_mode": "replicate"}),
        ((512, 768, 7, 7), {"groups": 768, "kernel_size": 7, "padding": 3, "padding_mode": "circular"}),
    ],
)
def test_a_padded_gradient_stays_within_its_scratch(shape, keys, layout):
    keys = {"dims": len(shape) - 2, "kernel_size": 3, "out_channels": shape[1], "dtype": "bfloat16", **keys}
    problem = Step(Spec(**keys, layout=layout), shape).problem("grad_input")
    for plan in planner.candidates(problem, H100):
        assert plan.scratch_bytes <= max(cost.own_bytes(problem), 64 * 2**20)
        assert planner.plan_like(problem, H100, plan.schedule, plan.config) == plan


@pytest.mark.parametrize("batch", [5, 9, 15])
def test_a_choice_in_turns_serves_a_batch_that_divides_otherwise(batch):
    spec = Spec(dims=2, kernel_size=7, padding=3, padding_mode="reflect", out_channels=1, dtype="bfloat16")
    tuned, other = (Step(spec, (size, 64, 256, 256)).problem("grad_input") for size in (16, batch))
    plan = next(plan for plan in planner.candidates(tuned, H100) if plan.parts)
    like = planner.plan_like(other, H100, plan.schedule, plan.config)
    assert like.config.get("turns") != plan.config["turns"]
    assert like.scratch_bytes <= cost.scratch_room(other)


@pytest.mark.parametrize(("kernel", "stride"), [(3, 2), (4, 2), (1, 2), (5, 3)])
def test_a_strided_input_gradient_multiplies_no_zero(kernel, stride):
    keys = {"kernel_size": kernel, "stride": stride, "padding": "same", "dtype": "float16", "layout": "channels_last"}
    work = best(Step(Spec(dims=2, out_channels=128, **keys), (128, 128, 24, 24)), "grad_input").main.work
    assert work.issued_flops == work.flops


def test_indices_stay_narrow_where_they_can():
    assert {best(layer, name).main.index_bits for layer in LAYERS.values() for name in PASSES} == {32}


def test_tma_is_planned_only_where_it_exists():
    for target in (TARGETS["sm_80"], TARGETS["gfx942"], describe("sm_89", 128, 101_376)):
        problem = LAYERS["dense_resnet50_3x3_c128"].problem("forward")
        assert {plan.schedule for plan in planner.plans(problem, target)} == {"gemm"}


def test_a_package_holds_every_kernel_that_a_plan_can_launch():
    for seed in range(150):
        layer = random_specs.draw(seed)
        bare = Spec(
            **{key: value for key, value in layer.spec.table().items() if "channels" not in key and key != "shapes"}
        )
        plans = [plan for name in PASSES for plan in planner.plans(layer.problem(name), H100)]
        plans += filter(None, (layer.epilogue_grad(name, H100) for name in PASSES))
        launched = {launch.kernel for plan in plans for launch in plan.launches}
        assert launched <= set(step.kernels(layer.spec)) and launched <= set(step.kernels(bare)), layer


def test_the_model_of_time_follows_its_formula():
    launch = best(LAYERS["dense_resnet50_3x3_c128"], "forward").main
    assert (launch.programs, launch.stages, launch.work.trips) == (392, 4, 18)
    arithmetic = 29_595_009_024 / (800e12 * (392 / 396) * (18 / 21))
    assert cost.launch_seconds(launch, H100, issue=0.3) == pytest.approx(arithmetic + 2e-6)
    assert cost.launch_seconds(launch, H100, issue=2) == pytest.approx(2 * arithmetic + 2e-6)


@pytest.mark.parametrize(
    ("keys", "pass_name", "schedule", "why"),
    [
        ({"stride": 2}, "forward", "tma", None),
        ({"stride": 2}, "grad_input", "tma", None),
        (
            {"padding": 1, "padding_mode": "reflect"},
            "forward",
            "tma",
            "it needs no padding mode and no prefix on the last axis",
        ),
        ({"padding": 1, "padding_mode": "reflect"}, "grad_input", "tma", None),
        ({"padding": "causal", "prefix": True}, "forward", "tma", None),
        ({"padding": "causal", "prefix": True}, "forward", "matmul", "it needs an input without a prefix"),
        ({"dtype": "float64"}, "forward", "tma", "it needs a 16-bit or 8-bit type, or TF32"),
        ({"in_channels": 17}, "forward", "tma", "no config of it suits these sizes and strides"),
        ({}, "grad_weight", "gemm", "it needs a forward pass or an input gradient"),
        ({"groups": 64}, "forward", "banded", "it needs 5 taps on the last axis"),
    ],
)
def test_a_schedule_says_why_it_does_not_support_a_problem(keys, pass_name, schedule, why):
    keys = {"in_channels": 64, "out_channels": 64, "dtype": "bfloat16", "layout": "channels_last"} | keys
    problem = Step(Spec(dims=2, kernel_size=3, **keys), (8, keys["in_channels"], 32, 32)).problem(pass_name)
    assert registry.ruled_out(problem, H100).get(schedule) == why
    launched = {plan.main.kernel.template for plan in planner.plans(problem, H100)}
    assert (schedule in launched) == (why is None)


def test_a_schedule_of_another_family_has_no_plan_and_no_kernel():
    problem = Step(Spec("max_pool", dims=2, kernel_size=3), (8, 64, 32, 32)).problem("forward")
    for schedule in registry.SCHEDULES:
        answer = schedule.supports(problem, H100)
        assert bool(answer) == bool(list(schedule.plans(problem, H100))) == (schedule.name == "pool")
        if schedule.family != "pool":
            assert answer.why_not == f"it needs a {schedule.family}" and not list(schedule.kernels(problem.task))


def test_plans_with_other_binaries_have_other_variants():
    def variant(dtype, training):
        spec = Spec(dims=1, kernel_size=3, out_channels=32, activation="silu", dtype=dtype)
        return planner.candidates(Step(spec, (2, 32, 70)).problem("forward", training), H100)[0].variant

    assert len({variant(dtype, training) for dtype in ("float16", "bfloat16") for training in (False, True)}) == 4
