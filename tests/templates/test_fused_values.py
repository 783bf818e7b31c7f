"""Each schedule with a prologue, moments and an upsampling, in its kernel and through helpers, on poisoned memory."""

from dataclasses import replace

import pytest
import torch

from convgen.codegen import planner
from convgen.codegen.planning.plan import SCRATCH, Plan
from convgen.codegen.planning.view import View
from convgen.codegen.schedules.helpers import tallies
from convgen.codegen.specs.epilogue import SAVED
from convgen.runtime.base.tensors import allocate
from convgen.runtime.gpu import device
from convgen.runtime.gpu.launcher import Launcher
from convgen.runtime.tuning import trial
from convgen.tools import reference, samples
from tests.covering import AROUND, layer
from tests.support import DEVICE, assert_close, tensor
from tests.templates.test_values import RAGGED

pytestmark = pytest.mark.usefixtures("checked")

ROUTES = ("prologue_apart", "totals_apart", "summed_taps")
LAYERS = RAGGED | {"tma": layer((2, 32, 9, 7), 72, 2, dtype="float16", bias=True)}
OFTEN = [
    ("tma", "a norm"),
    ("matmul", "a gate"),
    ("gemm, channels first", "a batch norm"),
    ("depthwise, strided", "a norm"),
    ("depthwise, strided", "an upsampling"),
    ("grouped", "an upsampling"),
    ("patches", "a batch norm"),
]


def expected(step, problem, given):
    """The problem's results, from the reference and its gradients."""
    spec, options = step.spec, samples.options(step.spec)
    options.pop("out_dtype", None)
    source, result = ("y", "x") if spec.transposed else ("x", "y")
    wide = {name: value.double() for name, value in given.items()}
    own = {name: f"prologue{index}" for index, (name, _) in enumerate(spec.operands)}
    own = {name: wide.pop(key, torch.ones((), dtype=torch.float64, device=DEVICE)) for name, key in own.items()}
    own = {name: one.view(-1, *[1] * spec.dims) if one.ndim == 1 else one for name, one in own.items()}
    if result not in wide:
        found = reference.evaluate(spec.op, wide.pop(source), **wide, operands=own, **options)
        return found if spec.moments else [found]
    options = {key: value for key, value in options.items() if key not in ("activation", "moments")}
    if "weight" not in wide:
        weight = torch.zeros(step.geometry.weight, dtype=torch.float64, device=DEVICE, requires_grad=True)
        value = reference.evaluate(spec.op, wide[source], weight, operands=own, **options)
        return torch.autograd.grad(value, weight, wide[result])
    x = wide.get(SAVED, torch.zeros(step.shape, dtype=torch.float64, device=DEVICE)).requires_grad_()
    own = {name: one.expand(step.shape).clone().requires_grad_() for name, one in own.items()}
    options |= {} if problem.epilogue.formula else {"prologue": "x"}
    summed = [own[spec.operands[int(one.name[-1])][0]] for one in problem.epilogue.sums]
    value = reference.evaluate(spec.op, x, wide["weight"], operands=own, **options)
    grad, *cells = torch.autograd.grad(value, [x, *summed], wide[result])
    axes = [0, *range(2, x.ndim)][problem.epilogue.tallies_samples :]
    return [grad, torch.stack([one.sum(axes) for one in cells], -2)] if cells else [grad]


def routes(problem):
    """For each schedule and each set of helpers, the plan with the fewest programs."""
    plans = sorted(planner.plans(problem, device.device_for(DEVICE).target), key=lambda plan: -plan.main.programs)
    return {(plan.schedule, *(key for key in ROUTES if key in plan.config)): plan for plan in plans}


def check(step, forms=slice(None)):
    for problem in (one for name in step.spec.passes for one in step.problems(name, training=False)[forms]):
        given = trial.random_operands(samples.call(step, DEVICE), problem)
        wanted = expected(step, problem, given)
        for route, plan in routes(problem).items():
            views = (*problem.results, *plan.scratch.values())
            poisoned = {view.buffer: allocate(view, DEVICE).fill_(torch.nan) for view in views}
            Launcher(plan)(given | poisoned)
            for view, want in zip((problem.result, *problem.totals), wanted, strict=True):
                got = poisoned[view.buffer].to(given[problem.source.buffer].dtype)
                what = f"{view.buffer} of {problem.pass_name} by {route} {plan.config}"
                assert_close(got, want, what, tf32=problem.tf32 and DEVICE.type == "cuda")


def with_keys(name, around, **keys):
    step = LAYERS[name]
    return replace(step, spec=replace(step.spec, **AROUND[around], **keys))


@pytest.mark.parametrize(("name", "around"), OFTEN)
def test_every_route_of_a_fused_layer(name, around):
    check(with_keys(name, around), slice(-1, None))


@pytest.mark.long
@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("name", LAYERS)
def test_every_route_of_every_schedule(name, around, op):
    if op == "conv":
        check(with_keys(name, around))
    else:  # which has no upsampling, so it takes a stride in that place
        keys = {"upsample": 1, "stride": 2} if "upsample" in AROUND[around] else {}
        step = LAYERS[name]
        spec = replace(step.spec, **AROUND[around] | keys, op=op, padding_mode="zeros")
        check(replace(step, spec=spec))


@pytest.mark.parametrize(
    ("name", "factors"),
    [("shifted, few outputs", (2, 1)), pytest.param("shifted, few inputs", (1, 2), marks=pytest.mark.long)],
)
def test_an_upsampling_of_one_axis_leaves_the_other_to_any_schedule(name, factors):
    step = with_keys(name, "an upsampling", padding_mode="zeros")
    step = replace(step, spec=replace(step.spec, upsample=factors, layout="channels_last"))
    assert any("summed_taps" in route and route[0].startswith("shifted") for route in routes(step.problem("forward")))
    check(step)


@pytest.mark.parametrize(
    "keys", [{"activation": "silu"}, {"out_dtype": "float32", "activation": "silu"}, {"out_dtype": "int8"}]
)
@pytest.mark.parametrize("name", LAYERS)
def test_every_launch_takes_each_buffer_for_the_type_that_it_has(name, keys):
    for layout in ("channels_first", "channels_last"):
        step = LAYERS[name]
        problem = replace(step, spec=replace(step.spec, layout=layout, **keys)).problem("forward")
        for plan in routes(problem).values():
            types = {view.buffer: view.dtype for view in (*problem.views, *plan.scratch.values())}
            assert all(view.dtype == types[view.buffer] for launch in plan.launches for view in launch.views()), (
                plan.schedule
            )


def test_each_way_is_offered_both_in_the_kernel_and_through_a_helper():
    both = {(), ("prologue_apart",), ("totals_apart",), ("prologue_apart", "totals_apart")}
    for name in ("matmul", "depthwise"):
        assert {route[1:] for route in routes(with_keys(name, "a norm").problem("forward")) if route[0] == name} == both


@pytest.mark.parametrize("pass_name", ["forward", "grad_input", "grad_weight"])
def test_an_upsampled_layer_writes_no_larger_tensor_and_multiplies_less(pass_name):
    target = device.device_for(DEVICE).target
    plan = planner.candidates(layer((8, 256, 64, 64), 256, 3, upsample=2).problem(pass_name), target)[0]
    plain = planner.candidates(layer((8, 256, 128, 128), 256, 3).problem(pass_name), target)[0]
    assert plan.main.work.issued_flops <= 0.5 * plain.main.work.issued_flops
    assert max(view.nbytes for name, view in plan.scratch.items() if "sums" not in name) < 8 * 256 * 64 * 64


def test_many_tiles_are_merged_in_two_rounds():
    rows = tensor(2, 700, 5, 3) + 100
    kept = torch.arange(5, device=DEVICE)[:, None] < torch.randint(0, 6, (2, 700, 1, 1), device=DEVICE)
    counts, sums = kept.sum(2).expand(-1, -1, 3).float(), (rows * kept).sum(2)
    squares = ((rows - (sums / counts.clamp(min=1))[:, :, None]) * kept).square().sum(2)
    views = [View.dense(name, (2, 3), "float32") for name in ("mean", "variance")]
    launches = tallies.merged(View.dense(f"{SCRATCH}tiles", (2, 700, 9), "float32"), *views)
    tensors = {view.buffer: allocate(view, DEVICE) for view in views}
    Launcher(Plan("merge", launches))(tensors | {f"{SCRATCH}tiles": torch.cat([counts, sums, squares], 2)})
    cells = [one[mask[..., 0]].double() for one, mask in zip(rows, kept, strict=True)]
    assert len(launches) == 2
    assert_close(tensors["mean"], torch.stack([one.mean(0) for one in cells]))
    assert_close(tensors["variance"], torch.stack([one.var(0, correction=0) for one in cells]))
