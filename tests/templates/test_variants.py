"""The ways in which a schedule can differ from its plainest kernel: each is offered, is right and compiles."""

from dataclasses import replace

import pytest
import torch

import convgen
from convgen import SpecError
from convgen.codegen import planner
from convgen.codegen.planning.target import INTERPRETER, NAMED_TARGETS, TARGETS
from convgen.codegen.specs.ops import PASSES
from convgen.runtime.base.tensors import allocate
from convgen.runtime.gpu import device
from convgen.runtime.gpu.launcher import Launcher
from convgen.runtime.tuning import trial
from convgen.tools import hazards, reference, samples
from tests import scripted
from tests.support import DEVICE, assert_close, tensor
from tests.templates.test_compiling import assert_compile
from tests.templates.test_values import RAGGED, check_plans, expected, layer

pytestmark = pytest.mark.usefixtures("checked")

H100 = TARGETS["sm_90"]
OWN, WINDOWED = ["forward"], ["forward", "grad_input"]
CAUSAL = {"padding": ("causal", 1, 1)}
# A layer, its passes, their schedule, and the keys that the config must have.
VARIANTS = {
    "a TMA store": (layer((2, 24, 5, 9), 72, 2, bias=True, activation="silu"), WINDOWED, "tma", {"tma_store"}),
    "persistent": (layer((3, 64, 7, 19), 72, 2, residual=True), WINDOWED, "tma", {"persistent"}),
    "TMA at stride 2": (layer((2, 32, 6, 16), 64, 3, stride=2, padding=1), PASSES, "tma", set()),
    "TMA at stride 3": (layer((2, 16, 51), 16, 5, stride=3, padding=[(4, 1)]), PASSES, "tma", set()),
    "TMA, a strided 1x1": (layer((2, 32, 7, 9), 64, 1, stride=2, padding=0), ["forward", "grad_weight"], "tma", set()),
    "a TMA store in phases": (layer((2, 64, 6, 8), 32, 3, stride=2, padding=1), ["grad_input"], "tma", {"tma_store"}),
    "TMA, replicated": (
        layer((1, 16, 3, 32), 64, (3, 2), padding_mode=("replicate", "zeros"), padding=("causal", "same")),
        ["forward", "grad_weight"],
        "tma",
        set(),
    ),
    "thirds at 48": (layer((1, 48, 140), 48, 2, bias=True), PASSES, "gemm", {"thirds"}),
    "thirds at 192": (layer((1, 72, 130), 192, 2, "channels_first"), ["forward", "grad_weight"], "gemm", {"thirds"}),
    "a stem": (
        layer((2, 3, 12, 24), 24, 7, stride=2, padding=3, bias=True),
        ["forward", "grad_weight"],
        "widening",
        set(),
    ),
    "a stem's input gradient": (layer((2, 3, 11, 24), 24, 7, stride=2, padding=3), ["grad_input"], "narrowing", set()),
    "a waveform": (layer((2, 1, 700), 24, 10, "channels_first", stride=5, padding=0), OWN, "widening", set()),
    "to RGB": (layer((2, 24, 7, 70), 3, 3, bias=True, activation="tanh"), OWN, "narrowing", set()),
    "from RGB's gradient": (layer((2, 24, 7, 19), 3, 3, flip=True), PASSES[1:], "widening", set()),
    "video to RGB": (layer((1, 16, 3, 4, 9), 3, 3, padding_mode="replicate", **CAUSAL), OWN, "narrowing", set()),
    "sliding": (layer((1, 8, 4, 7), 8, 5, groups=8, bias=True), OWN, "sliding", set()),
}


def offered(name, problem, target):
    """The last plan of each kernel that has the variant."""
    _, _, schedule, keys = VARIANTS[name]
    few = replace(target, multiprocessors=1)  # so that programs stay for several tiles
    found = (plan for plan in planner.plans(problem, few) if plan.schedule.removesuffix("_folded") == schedule)
    plans = {plan.main.kernel: plan for plan in found if keys <= plan.config.keys()}
    assert plans or (schedule == "tma" and not target.tma), problem.pass_name
    return list(plans.values())


@pytest.mark.parametrize("name", VARIANTS)
def test_it_gives_the_references_values(name):
    step, passes, *_ = VARIANTS[name]
    check_plans(step, lambda problem: offered(name, problem, device.device_for(DEVICE).target), passes)


OFTEN = ("persistent", "TMA at stride 2", "thirds at 48")


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=() if name in OFTEN and target == "sm_90" else pytest.mark.long)
        for name in VARIANTS
        for target in TARGETS
    ],
)
def test_it_compiles_with_no_hazard(compiler, name, target):
    step, passes, *_ = VARIANTS[name]
    plans = [plan for one in passes for plan in offered(name, step.problem(one), TARGETS[target])[-1:]]
    for binaries in assert_compile(compiler, plans, TARGETS[target]):
        assert target != "sm_90" or not any(hazards.read(one.code) for one in binaries if one.tensor_cores)


@pytest.mark.parametrize("pass_name", ["forward", "grad_weight"])
def test_tma_reads_a_prefix_where_it_lies(compiler, pass_name):
    step = layer((1, 16, 2, 32), 64, (3, 2), prefix=1, padding=("causal", "same"))
    problem = step.problem(pass_name)
    plan = [plan for plan in planner.plans(problem, INTERPRETER) if plan.schedule == "tma"][-1]
    assert "prefix_boxes" in plan.main.arguments
    if device.device_for(DEVICE).target.tma:
        assert trial.Trial(samples.call(step, DEVICE), problem).error(Launcher(plan)) <= 1
    (binaries,) = assert_compile(compiler, [plan], H100)
    assert not hazards.read(binaries[plan.launches.index(plan.main)].code)


def in_8_bits(name, dtype):
    step = (RAGGED | {name: step for name, (step, *_) in VARIANTS.items()})[name]
    plain = {"bias": False, "residual": False, "activation": None}
    return replace(
        step, spec=replace(step.spec, dtype=dtype, out_dtype="int32" if dtype == "int8" else "float16", **plain)
    )


QUANTISED = [
    "persistent",
    "TMA at stride 2",
    "matmul",
    "patches",
    "grouped",
    "depthwise",
    "a stem",
    "to RGB",
    "sliding",
]


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
@pytest.mark.parametrize("name", QUANTISED)
def test_each_schedule_takes_8_bits(name, dtype):
    step = in_8_bits(name, dtype)
    problem = step.problem("forward")
    operands = trial.random_operands(samples.call(step, DEVICE), problem)
    wanted = expected(replace(step, spec=replace(step.spec, dtype="float32", out_dtype=None)), "forward", operands)
    plans = {
        (plan.schedule, plan.main.kernel): plan for plan in planner.plans(problem, device.device_for(DEVICE).target)
    }
    assert plans
    for plan in plans.values():
        result = allocate(problem.result, DEVICE).fill_(12345)
        Launcher(plan)(operands | {"y": result})
        if dtype == "int8":
            assert torch.equal(result.double(), wanted), plan.schedule
        else:
            assert_close(result, wanted, plan.schedule)


@pytest.mark.long
@pytest.mark.parametrize("target", NAMED_TARGETS.values(), ids=NAMED_TARGETS)
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
@pytest.mark.parametrize("name", QUANTISED)
def test_each_schedule_compiles_in_8_bits_where_the_gpu_has_them(compiler, name, dtype, target):
    problem = in_8_bits(name, dtype).problem("forward")
    plans = list({plan.main.kernel: plan for plan in planner.plans(problem, target)}.values())
    assert bool(plans) == target.multiplies(dtype)
    for binaries in assert_compile(compiler, plans, target):
        assert target != H100 or not any(hazards.read(one.code) for one in binaries if one.tensor_cores)


@pytest.mark.usefixtures("cache")
def test_a_gpu_without_fp8_says_so_or_leaves_it_to_pytorch(monkeypatch):
    step = in_8_bits("matmul", "float8_e4m3fn")
    with pytest.raises(SpecError, match="sm_80 has no float8_e4m3fn instructions"):
        planner.candidates(step.problem("forward"), TARGETS["sm_80"])
    scripted.install(monkeypatch, TARGETS["sm_80"])
    given = samples.arguments(step, DEVICE)
    with convgen.backend("auto"), convgen.trace() as calls:
        result = convgen.conv(**given, out_dtype=torch.float16)
    assert [call.backend for call in calls] == ["torch"]
    assert_close(result, reference.evaluate("conv", **given))


def half(*shape):
    return tensor(*shape, dtype=torch.float16, channels_last=True)


def by_schedule(schedule, x, weight, **keys):
    with convgen.trace() as calls:
        result = convgen.conv(x, weight, **keys)
    assert calls[0].schedule.startswith(schedule)
    return result


@pytest.mark.parametrize(
    ("schedule", "shape", "weight"),
    [("widening", (3, 3, 10, 10), (64, 3, 3, 3)), ("matmul", (4, 64, 1, 1), (32, 64, 1, 1))],
)
def test_each_sample_keeps_its_operand_where_positions_run_through_the_batch(schedule, shape, weight):
    keys = {"epilogue": "y * gain", "operands": {"gain": tensor(shape[0], weight[0], 1, 1)}}
    given = half(*shape), half(*weight)
    assert_close(by_schedule(schedule, *given, **keys), reference.evaluate("conv", *given, **keys))


@pytest.mark.parametrize("moments", ["batch", "instance"])
def test_a_program_that_tallies_goes_on_to_its_next_tile(compiler, moments):
    given, keys = (half(2, 3, 48, 48), half(32, 3, 3, 3)), {"padding": 1, "moments": moments}
    for got, want in zip(
        by_schedule("widening", *given, **keys), reference.evaluate("conv", *given, **keys), strict=True
    ):
        assert_close(got.half(), want)
    stem = layer((64, 3, 224, 224), 64, 7, stride=2, moments=moments).problem("forward")
    assert_compile(compiler, planner.candidates(stem, H100)[:1], H100)


@pytest.mark.parametrize(("cells", "mode"), [(2, "zeros"), (1, "zeros"), (1, "replicate")])
def test_a_last_layer_reads_a_prefix_that_replaces_some_or_all_padding(cells, mode):
    x, weight, keys = (
        half(1, 32, cells + 2, 12, 16),
        half(3, 32, 3, 3, 3),
        CAUSAL | {"padding_mode": (mode, "zeros", "zeros")},
    )
    got = by_schedule("narrowing", x[:, :, cells:], weight, prefix=x[:, :, :cells], **keys)
    assert_close(got, reference.evaluate("conv", x, weight, **keys)[:, :, cells:])
