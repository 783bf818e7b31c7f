"""The memory checker catches what it should, and every template keeps its rules, on tensors past 2^31 elements too."""

import os
from dataclasses import replace

import pytest
import torch

from convgen import Spec
from convgen.codegen import planner
from convgen.codegen.emit import kernel
from convgen.codegen.planning.plan import SCRATCH, Type
from convgen.codegen.planning.target import INTERPRETER, TARGETS
from convgen.codegen.step import Step, steps
from convgen.runtime.base.tensors import allocate
from convgen.runtime.gpu import kernels
from convgen.runtime.gpu.launcher import Launcher
from convgen.runtime.tuning.trial import Trial
from convgen.tools import samples
from tests.covering import COVER, POOLS, SEQUENCES, SPARSE, SPARSE_COVER, TEMPLATES
from tests.memory_checker import Fault, run_on_meta

pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="the checker needs the interpreter")
CPU = torch.device("cpu")


def assert_reaches_the_ends(checked, launch, slack=0):
    """Of every buffer past 2^31 elements, read or written. Returns how many there are."""
    large = {name: span for name, span in run_on_meta(launch).items() if span > 2**31}
    for name, span in large.items():
        lowest, highest = checked.reached.get(name, (span, -1))
        assert lowest <= slack and highest >= span - 1 - slack, f"{launch.kernel.name} stops short in {name}"
    return len(large)


def test_every_template_keeps_the_rules(checked):
    layers = [(None, step) for step in POOLS + SEQUENCES]
    layers += [(None, samples.shrunken(step.spec, step.shape)) for step in SPARSE]
    layers += [(schedule, replace(step, spec=replace(step.spec, rows=40))) for schedule, step in SPARSE_COVER]
    for schedule, step in COVER + layers:
        step = samples.realised(step, CPU)
        for name in step.spec.passes:
            problem = step.problem(name)
            plans = {plan.schedule: plan for plan in planner.candidates(problem, TARGETS["sm_90"])[::-1]}
            plans = (
                {plan.schedule: plan for plan in planner.plans(problem, INTERPRETER) if plan.schedule == schedule}
                if schedule
                else plans
            )
            for plan in plans.values():
                assert Trial(samples.call(step, CPU), problem).error(Launcher(plan)) <= 1
            if helper := step.epilogue_grad(name, INTERPRETER):
                views = (view for launch in helper.launches for view in launch.views() if SCRATCH not in view.buffer)
                Launcher(helper)({view.buffer: allocate(view, CPU).fill_(1) for view in views})
    assert checked.templates >= TEMPLATES  # the tests of sparse tables and norms hold the others to the rules


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("x_ok, other=0.0)", "None)", "a load outside x"),
        ("mask = row_ok & channel_ok", "mask = channel_ok", "a store into y where program 0 has stored"),
        ("(column < OUT)", "(column <= OUT)", "a store outside y"),
        ("row_ok, n = n < batch,", "row_ok, n = (n < batch) & (rows != 7),", "5 elements of y were never written"),
        ("tl.store(y_ptr + y_offsets", "tl.store(x_ptr + y_offsets * 0", "which the launch may only read"),
        ("    acc = tl.zeros(", "    tl.load(y_ptr)\n    acc = tl.zeros(", "which nothing has written"),
    ],
)
@pytest.mark.usefixtures("checked", "cache")
def test_a_planted_fault_is_caught(monkeypatch, right, wrong, message):
    step = Step(Spec(dims=1, kernel_size=3, padding=1, out_channels=5, layout="channels_last"), (1, 4, 70))
    problem = step.problem("forward")
    plan = next(plan for plan in planner.plans(problem, INTERPRETER) if plan.config.get("BLOCK_M") == 64)
    text = plan.main.kernel.render()
    assert text.count(right) == 1
    monkeypatch.setattr(kernel.Kernel, "render", lambda _: text.replace(right, wrong))
    try:
        with pytest.raises(Fault, match=message):
            Trial(samples.call(step, CPU), problem).error(Launcher(plan))
    finally:
        kernels._load.cache_clear()


def huge(op, shape, layout="last", **keys):
    return Step(Spec(op, dims=len(shape) - 2, layout=f"channels_{layout}", dtype="float16", **keys), shape)


SAME = {"kernel_size": 3, "padding": 1}
HUGE = {
    "dense": huge("conv", (41, 64, 1000, 1000), **SAME, out_channels=64, bias=True, residual=True, activation="silu"),
    "channels first": huge("conv", (1, 48, 7000, 7000), "first", **SAME, out_channels=48, padding_mode="reflect"),
    "strided": huge("conv", (3000, 3, 500, 500), kernel_size=4, stride=4, out_channels=48),
    "1x1": huge("conv", (1, 64, 2**25 + 7), kernel_size=1, out_channels=64),
    "grouped": huge("conv", (2**15, 32, 2100), **SAME, groups=4, out_channels=32),
    "few inputs": huge("conv", (2**15, 3, 64, 64), kernel_size=5, padding=2, out_channels=32),
    "few outputs": huge("conv", (2**15, 32, 64, 64), kernel_size=5, padding=2, out_channels=3),
    "depthwise": huge("conv", (2**21, 64, 3, 8), kernel_size=7, padding=3, groups=64, out_channels=64),
    "a prefix": huge("conv", (70, 32, 2**20), kernel_size=4, padding="causal", prefix=True, groups=32, out_channels=32),
    "max": huge("max_pool", (130, 16, 1024, 1024), "first", kernel_size=2, stride=1),
    "lines": huge("conv", (41, 64, 1000, 1000), kernel_size=3, out_channels=64),
    "adaptive": huge("adaptive_max_pool", (2**20, 64, 6, 6), output_size=4),
    "global": huge("adaptive_avg_pool", (2**12, 64, 96, 96), output_size=1),
    "unpool": huge("max_unpool", (2**12, 64, 96, 96), output_size=100),
}
# With this many multiprocessors, sums are split so finely that one program's share is short.
VAST = replace(TARGETS["sm_90"], multiprocessors=2**20)


# Elements that the first and last programs may leave out: a row under a reflection, and an image under a scatter.
SLACK = {"channels first": 7002 * 48, "unpool": 100 * 100 * 64}
# Here it is the weight, or what a helper makes of it, that is so large.
HUGE_WEIGHTS = {
    "reduce": huge("conv", (1, 2**15, 3), "first", kernel_size=3, out_channels=2**15),
    "spread": huge("conv", (1, 2**20, 200), kernel_size=200, groups=2**16, out_channels=2**20),
    "band": huge("conv", (1, 2**20, 16, 16), kernel_size=13, groups=2**20, out_channels=2**20),
}


def is_in_lines(launch):
    """Whether each box is one cell of several samples."""
    return launch.kernel.template == "tma_weight" and launch.arguments["BOX_BATCH"] > 1


def huge_launches(step):
    for pass_name in step.spec.passes:
        every = sorted(planner.plans(step.problem(pass_name), VAST), key=lambda plan: plan.main.programs)
        # In a padded layer, these plans' first and last programs meet only padding. The layer "lines" is for them.
        every = [plan for plan in every if not (is_in_lines(plan.main) and any(map(any, step.geometry.pads)))]
        for plan in filter(None, [*{one.schedule: one for one in every}.values(), step.epilogue_grad(pass_name, VAST)]):
            yield from plan.launches


@pytest.mark.parametrize("name", HUGE)
def test_past_two_billion_elements_the_first_and_last_programs_stay_inside_and_reach_the_ends(checked, name):
    checked.loaded = {"choices": 0} if name == "unpool" else {}
    # So many splits would keep `reduce` busy for minutes, and their sums are fewer than 2^31.
    launches = [launch for launch in huge_launches(HUGE[name]) if launch.kernel.template != "reduce"]
    assert name != "lines" or any(map(is_in_lines, launches))
    assert sum(assert_reaches_the_ends(checked, launch, SLACK.get(name, 0)) for launch in launches)


@pytest.mark.parametrize("template", HUGE_WEIGHTS)
def test_so_do_the_helpers_of_a_weight_that_large(checked, template):
    launch = next(launch for launch in huge_launches(HUGE_WEIGHTS[template]) if launch.kernel.template == template)
    assert assert_reaches_the_ends(checked, launch)


def test_a_grid_that_is_too_short_is_caught(checked):
    launch = next(huge_launches(HUGE["dense"]))
    with pytest.raises(AssertionError, match="stops short"):
        assert_reaches_the_ends(checked, replace(launch, programs=launch.programs * 999 // 1000))


def test_an_index_that_is_too_narrow_is_caught(checked):
    launch = next(huge_launches(HUGE["dense"]))
    with pytest.raises(Fault, match="outside"):
        run_on_meta(replace(launch, arguments={**launch.arguments, "INDEX": Type("int32"), "UNSIGNED": Type("uint32")}))
    assert checked.templates == {launch.kernel.template}


@pytest.mark.parametrize("keys", [{"out_channels": 64}, {"groups": "depthwise"}, {"op": "sparse_max_pool"}])
def test_sparse_kernels_reach_the_last_of_two_billion_features(checked, keys):
    rows = 2**25 + 128
    (step,) = steps(
        Spec(
            **{"op": "sparse_conv"} | keys, dims=1, kernel_size=1, stride=1, in_channels=64, dtype="float16", rows=rows
        )
    )
    # Every table leads to the last row, and has one tap or pair.
    checked.loaded = {"targets": rows - 1, "neighbours": rows - 1, "pairs": rows - 1, "counts": 1}
    for name in step.spec.passes:
        problem = step.problem(name)
        plan = planner.candidates(problem, TARGETS["sm_90"])[0]
        run_on_meta(plan.main)
        assert name == "grad_weight" or checked.reached[problem.result.buffer][1] == problem.result.span - 1
