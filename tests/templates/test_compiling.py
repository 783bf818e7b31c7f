"""The interpreter accepts code that the compiler rejects, so every template is also compiled for every target."""

import itertools
from dataclasses import replace

import pytest

from convgen import Spec
from convgen.codegen import planner
from convgen.codegen.emit import kernel
from convgen.codegen.planning import cost
from convgen.codegen.planning.target import NAMED_TARGETS, TARGETS
from convgen.codegen.specs import specfile
from convgen.codegen.specs.epilogue import ACTIVATIONS
from convgen.codegen.specs.expressions import NAMED
from convgen.codegen.specs.functions import FUNCTIONS
from convgen.codegen.specs.ops import PASSES
from convgen.codegen.step import Step, steps
from convgen.tools import hazards
from tests import random_specs
from tests.covering import AROUND, AROUND_PASSES, FUSED, covering_plans, layer, templates_of
from tests.support import ROOT, WORKLOADS
from tests.templates.test_fused_values import LAYERS, with_keys
from tests.templates.test_values import RAGGED


def assert_compile(compiler, plans, target):
    results = list(compiler.compile(plans, target))
    for plan, result in zip(plans, results, strict=True):
        assert isinstance(result, list), f"{plan.schedule} {plan.config}: {result}"
    return results


EVERY_TARGET = [
    pytest.param(target, id=name, marks=() if name in TARGETS else pytest.mark.long)
    for name, target in NAMED_TARGETS.items()
]
OTHERS = [name for name in NAMED_TARGETS if name != "sm_90"]


@pytest.mark.parametrize("target", EVERY_TARGET)
def test_every_template_compiles(compiler, target):
    plans = list(covering_plans(target))
    assert {launch.kernel.template for plan in plans for launch in plan.launches} == templates_of(target)
    for plan, binaries in zip(plans, assert_compile(compiler, plans, target), strict=True):
        main = binaries[plan.launches.index(plan.main)]
        assert main.suffix == ("hsaco" if target.amd else "cubin") and main.code.startswith(b"\x7fELF")
        assert main.tensor_cores == (plan.main.work.unit == "tensor")


@pytest.mark.parametrize(
    "target",
    [
        one if one.id == "sm_90" else pytest.param(*one.values, id=one.id, marks=pytest.mark.long)
        for one in EVERY_TARGET
    ],
)
def test_the_kernels_of_sites_tables_and_norms_compile(compiler, target):
    binaries = [one for own in assert_compile(compiler, AROUND_PASSES, target) for one in own]
    assert max(one.spills for one in binaries) <= 16  # a search saves a register around its first, 64-bit divisions


def test_no_template_with_a_product_has_a_register_hazard(compiler):
    target = TARGETS["sm_90"]
    launches = ((plan, index, one) for plan in covering_plans(target) for index, one in enumerate(plan.launches))
    found = {one.kernel.template: (plan, index) for plan, index, one in launches if one.work.unit == "tensor"}
    with_product = {path for path in kernel.TEMPLATES.glob("*/*.jinja") if ".dot(" in path.read_text()}
    assert found.keys() == {path.name.partition(".")[0] for path in with_product}
    for template, (plan, index) in found.items():
        (binaries,) = assert_compile(compiler, [plan], target)
        assert hazards.read(binaries[index].code) == [], template


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize(("dtype", "tf32"), [("float32", True), ("float32", False), ("float64", False)])
def test_wide_types_compile(compiler, target, dtype, tf32):
    step = Step(Spec(dims=1, kernel_size=3, out_channels=32, dtype=dtype), (2, 32, 70), tf32)
    plans = [planner.candidates(step.problem(name), target)[0] for name in ("forward", "grad_weight")]
    for plan, binaries in zip(plans, assert_compile(compiler, plans, target), strict=True):
        if dtype == "float32" and not target.amd:
            assert binaries[plan.launches.index(plan.main)].tensor_cores == tf32


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_compiles(compiler, activation):
    target = TARGETS["sm_90"]
    step = layer((1, 8, 9), 8, 1, groups=8, activation=activation, dtype="float64")
    assert_compile(
        compiler,
        [planner.candidates(step.problem("forward"), target)[0], step.epilogue_grad("grad_input", target)],
        target,
    )


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float64", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "target",
    [pytest.param(one, id=name, marks=[pytest.mark.long] * (name != "sm_90")) for name, one in TARGETS.items()],
)
def test_every_function_compiles_with_its_slopes(compiler, target, dtype):
    calls = (
        f"{name}({', '.join(['y', 'b', '2'][: len(FUNCTIONS[name].slopes) - bool(FUNCTIONS[name].number)])})"
        for name in NAMED
    )
    text = " + ".join(calls) + " + y ** b / 2 ** y + y ** 2 * y ** 3 * (y < b) * exp(1)"
    step = layer((1, 8, 9), 8, 1, groups=8, epilogue=text, operands={"b": "channel"}, dtype=dtype)
    plans = [planner.candidates(step.problem("forward"), target)[-1], step.epilogue_grad("grad_input", target)]
    assert_compile(compiler, plans, target)


@pytest.mark.long
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("name", RAGGED)
def test_each_schedule_compiles_with_operands_of_every_kind(compiler, name, target):
    step = replace(RAGGED[name], spec=replace(RAGGED[name].spec, **FUSED))
    plans = [*{plan.schedule: plan for plan in planner.plans(step.problem("forward"), target)}.values()]
    plans.append(step.epilogue_grad("grad_input", target))
    for binaries in assert_compile(compiler, plans, target):
        assert target.name != "sm_90" or not any(hazards.read(binary.code) for binary in binaries)


@pytest.mark.long
@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("name", LAYERS)
def test_each_route_of_a_fused_layer_compiles_with_no_hazard(compiler, name, around):
    step = with_keys(name, around)
    index = [*LAYERS].index(name) + [*AROUND].index(around)
    # Each kernel among the candidates for the H100. The other targets take turns, with the first choices.
    for problem in (step.problems(one)[-1 if one == "grad_input" else 0] for one in PASSES):
        plans = [*{plan.main.kernel: plan for plan in planner.candidates(problem, TARGETS["sm_90"])[::-1]}.values()]
        for binaries in assert_compile(compiler, plans, TARGETS["sm_90"]):
            assert not any(hazards.read(binary.code) for binary in binaries if binary.tensor_cores)
        other = TARGETS[("sm_80", "sm_100", "gfx942")[index % 3]]
        assert_compile(compiler, planner.candidates(problem, other)[:1], other)


def compile_random_spec(compiler, seed, kind=None):
    step, target = random_specs.draw(seed, kind, dims=1 + seed % 6), list(TARGETS.values())[seed // 6 % 4]
    for name in step.spec.passes:
        plans = list({plan.schedule: plan for plan in planner.candidates(step.problem(name), target)[::-1]}.values())
        assert_compile(compiler, plans, target)


@pytest.mark.parametrize("seed", range(6, 12))
def test_a_random_spec_of_each_rank_compiles(compiler, seed):
    compile_random_spec(compiler, seed)


@pytest.mark.parametrize(("seed", "op"), list(enumerate(random_specs.POOLS, start=1)))
def test_a_random_pool_of_each_kind_compiles(compiler, seed, op):
    compile_random_spec(compiler, seed, op)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("op", random_specs.POOLS)
def test_many_more_random_pools_compile(compiler, seed, op):
    compile_random_spec(compiler, seed, op)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(12, 156))
def test_many_more_random_specs_compile(compiler, seed):
    compile_random_spec(compiler, seed)


@pytest.mark.long
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("spec", specfile.load(WORKLOADS), ids=lambda spec: spec.name)
def test_every_candidate_of_every_workload_compiles(compiler, spec, target):
    assert_compile(
        compiler,
        [plan for name in spec.passes for plan in planner.candidates(steps(spec)[0].problem(name), target)],
        target,
    )


@pytest.mark.long
@pytest.mark.parametrize("target", [name for name in NAMED_TARGETS if name not in TARGETS])
@pytest.mark.parametrize("spec", specfile.load(WORKLOADS), ids=lambda spec: spec.name)
def test_every_workload_fits_a_gpu_with_less_shared_memory(compiler, spec, target):
    gpu = NAMED_TARGETS[target]
    assert_compile(compiler, [planner.candidates(steps(spec)[0].problem(name), gpu)[0] for name in spec.passes], gpu)


@pytest.mark.long
@pytest.mark.parametrize("target", NAMED_TARGETS)
@pytest.mark.parametrize(
    ("dtype", "tf32"), [("float16", False), ("float32", True), ("float32", False), ("float64", False)]
)
@pytest.mark.parametrize(("ins", "outs"), [(3, 64), (64, 3)])
def test_a_narrow_layer_compiles_in_every_type(compiler, ins, outs, dtype, tf32, target):
    gpu = NAMED_TARGETS[target]
    step = Step(Spec(dims=2, kernel_size=9, padding=4, out_channels=outs, dtype=dtype), (16, ins, 96, 96), tf32)
    for name in PASSES:
        ranked = sorted(planner.plans(step.problem(name), gpu), key=lambda plan: -cost.plan_seconds(plan, gpu))
        best = {plan.schedule.removesuffix("_tma"): plan for plan in ranked}
        assert_compile(compiler, [best[one] for one in best.keys() & {"widening", "narrowing"}], gpu)
        (binaries,) = assert_compile(compiler, [best["shifted"]], gpu)
        assert target != "sm_90" or not any(binary.spills for binary in binaries)


@pytest.mark.parametrize(
    ("step", "rows"),
    [
        pytest.param(layer((4, 256, 48, 48), 7, 4, padding=2), 128, id="to the last column"),
        pytest.param(layer((4, 48, 48, 48), 7, 5), 64, id="half tiles side by side", marks=pytest.mark.long),
        pytest.param(layer((4, 128, 48, 48), 3, 9), 64, id="no room for a whole tile"),
    ],
)
def test_the_sums_of_a_last_layer_fit_a_b200s_tensor_memory(compiler, step, rows):
    plans = [plan for plan in planner.plans(step.problem("forward"), TARGETS["sm_100"]) if plan.schedule == "narrowing"]
    tallest = max(plans, key=lambda plan: plan.config["BLOCK_M"])
    assert tallest.config["BLOCK_M"] == rows
    assert_compile(compiler, [tallest], TARGETS["sm_100"])


@pytest.mark.long
@pytest.mark.parametrize(
    ("spec", "target"),
    [
        pytest.param(spec, target, id=f"{file}-{spec.name}-{target}")
        for file in ("narrow", "awkward", "fused", "more", "sequence")
        for spec, turn in zip(specfile.load(WORKLOADS.with_name(f"{file}_workloads.toml")), itertools.cycle(OTHERS))
        for target in (OTHERS if file == "narrow" else [turn])
    ],
)
def test_the_first_choices_of_the_other_workloads_compile_beyond_an_h100(compiler, spec, target):
    test_every_workload_fits_a_gpu_with_less_shared_memory(compiler, spec, target)


def test_a_new_image_size_reuses_the_binary(compiler):
    target = TARGETS["sm_90"]
    for keys in ({"stride": 2, "padding": "same"}, {"groups": 64}):
        first, second = (
            layer(shape, 64, 3, **keys).problem("forward") for shape in ((32, 64, 64, 64), (33, 64, 61, 75))
        )
        # A TMA box is fitted to the image, and is part of the binary.
        plan = next(plan for plan in planner.candidates(first, target) if not plan.main.descriptors)
        same = next(p for p in planner.plans(second, target) if (p.schedule, p.config) == (plan.schedule, plan.config))
        one, other = assert_compile(compiler, [plan, same], target)
        assert one[-1].code == other[-1].code


@pytest.mark.long
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize(
    "spec", specfile.load(ROOT / "benchmarks" / "sparse_workloads.toml"), ids=lambda spec: spec.name
)
def test_every_candidate_of_every_sparse_workload_compiles(compiler, spec, target):
    test_every_candidate_of_every_workload_compiles(compiler, spec, target)
