"""Every config of the pooling schedules gives the reference's values, on poisoned memory."""

import pytest
import torch

import convgen
from convgen import Spec
from convgen.codegen import planner
from convgen.codegen.planning.target import TARGETS
from convgen.codegen.step import Step
from convgen.runtime.base.tensors import allocate
from convgen.runtime.gpu.launcher import Launcher
from convgen.runtime.torch_backend.choices import as_indices, as_taps
from convgen.runtime.tuning import trial
from convgen.tools import reference, samples
from tests import random_specs
from tests.support import DEVICE, assert_close, tensor

pytestmark = pytest.mark.usefixtures("checked")


def layer(op, shape, layout, **keys):
    return Step(Spec(op, dims=len(shape) - 2, layout=f"channels_{layout}", dtype="float16", **keys), shape)


LAYERS = {
    "runs of channels": layer("max_pool", (2, 16, 7, 11), "last", kernel_size=3, stride=2, padding=1),
    "vectors along rows": layer("max_pool", (2, 3, 5, 16), "first", kernel_size=3, stride=2, padding=1),
    "vectors of indices": layer("min_pool", (1, 2, 4, 16), "first", kernel_size=2, return_indices=True),
    "counted cells": layer(
        "avg_pool", (1, 2, 5, 16), "first", kernel_size=3, stride=1, padding=1, count_include_pad=False
    ),
    "cropped overhang": layer(
        "avg_pool", (1, 8, 9, 9), "last", kernel_size=3, stride=2, padding=[(0, -1)] * 2, ceil_mode=True
    ),
    "split windows": layer("adaptive_max_pool", (1, 2, 10, 9), "first", output_size=(1, 2), return_indices=True),
    "split global max": layer("adaptive_max_pool", (1, 3, 12, 8), "last", output_size=1),
    "split global mean": layer("adaptive_avg_pool", (2, 3, 12, 8), "first", output_size=1),
}


def check_plans(step, run_plans):
    """`run_plans(problem, operands)` yields each plan's results by name."""
    call = samples.call(step, DEVICE)
    operands = trial.random_operands(call, step.problem("forward"))
    x = (operands["x"].mul_(2).round_()).double().requires_grad_()  # so that there are ties
    options = samples.options(step.spec) | ({"return_indices": True} if step.spec.pool.selects else {})
    options |= {"indices": operands["choices"]} if "choices" in operands else {}
    returned = reference.evaluate(step.spec.op, x, **options)
    expected, backward = samples.result(returned), step.problem("grad_input")
    finite = expected.isfinite()
    for results in run_plans(step.problem("forward"), operands):
        assert torch.equal(results["y"].isfinite(), finite)
        assert_close(results["y"].where(finite, 0), expected.where(finite, 0))
        assert "extra" not in results or torch.equal(as_indices(call.geometry, results["extra"]), returned[1])

    given = {"y": samples.result_grad(step, expected)}
    if step.spec.pool.selects:
        choices = as_taps(call.geometry, returned[1]) if backward.choices.dtype == "uint8" else returned[1]
        given["choices"] = allocate(backward.choices, DEVICE).copy_(choices)
    elif "choices" in operands:
        given["choices"] = operands["choices"]
    (wanted,) = torch.autograd.grad(expected, x, given["y"].double())
    for results in run_plans(backward, given):
        assert_close(results["x"], wanted, "gradient")


def on_every_plan(problem, operands):
    for plan in planner.plans(problem, TARGETS["sm_90"]):
        views = [view for view in (problem.result, problem.extra, *plan.scratch.values()) if view]
        results = {
            view.buffer: allocate(view, DEVICE).fill_(torch.nan if "float" in view.dtype else 99) for view in views
        }
        Launcher(plan)(operands | results)
        yield results


@pytest.mark.parametrize("name", LAYERS)
def test_every_config(name):
    if name.startswith("split"):
        assert any(len(plan.launches) == 2 for plan in planner.plans(LAYERS[name].problem("forward"), TARGETS["sm_90"]))
    check_plans(LAYERS[name], on_every_plan)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("op", [op for op in random_specs.POOLS if op != "lp_pool"])
def test_pytorchs_side_of_the_race_is_right_in_both_passes(op, seed):
    def on_torch(problem, operands):
        found = samples.call(step, DEVICE).on_torch(problem.pass_name, operands, problem.epilogue, problem.with_extra)
        yield dict(zip((problem.result.buffer, "extra"), found, strict=False))

    step = random_specs.draw(seed, op, dtypes=["float32"])
    check_plans(step, on_torch)


@pytest.mark.parametrize(("kernel", "kept"), [(3, torch.uint8), (16, torch.int64)])
def test_a_max_pool_keeps_one_byte_per_result_where_its_window_allows(kernel, kept):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        result = convgen.max_pool(tensor(1, 2, 32, 32).requires_grad_(), kernel)
    assert [(value.dtype, value.shape) for value in saved] == [(kept, result.shape)]
