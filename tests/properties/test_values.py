"""Any valid spec gives the reference's values on both backends, and its passes are each other's adjoints."""

import pytest
import torch
from hypothesis import strategies as st

import convgen
from convgen.codegen.step import SparseStep
from convgen.runtime.tuning import trial
from convgen.tools import reference, samples, sparse_samples
from tests.properties import strategies
from tests.support import DEVICE

pytestmark = pytest.mark.usefixtures("checked")


def reference_of(step, tensors, options):
    if isinstance(step, SparseStep):
        return sparse_samples.expected(step, DEVICE, tensors, options)
    return reference.evaluate(step.spec.op, **tensors, **options)


def matches_the_reference(step):
    given, options = samples.arguments(step, DEVICE), samples.options(step.spec)
    leaves = {name: one.requires_grad_() for name, one in given.items() if one.is_floating_point()}
    wide = {name: one.detach().double().requires_grad_() for name, one in leaves.items()}
    activation = options.pop("activation", None)
    returned = reference_of(step, given | wide, options)
    total = samples.result(returned)
    expected, grad = (
        total if activation is None else reference.activate(activation, total),
        samples.result_grad(step, total),
    )
    wanted = (expected, *torch.autograd.grad(expected, list(wide.values()), grad.double()))
    # Each rounding counts once on generated kernels. PyTorch's operators also round between the steps of an epilogue.
    for backend, roundings in (("triton", 1), ("torch", 2)):
        with convgen.backend(backend), convgen.trace() as calls:
            ours = samples.bound(step, DEVICE)(given)
            got = (samples.result(ours), *torch.autograd.grad(samples.result(ours), list(leaves.values()), grad))
        assert {call.backend for call in calls} == {backend} or not got[0].numel()
        assert not step.spec.return_indices or torch.equal(ours[1], returned[1])
        for name, one, other in zip(("result", *leaves), got, wanted, strict=True):
            error = trial.relative_error(one.detach(), other.detach(), usual=1)
            assert error <= roundings * trial.tolerance(step.dtype), f"{name} on {backend}: {step.spec.table()}"


def is_adjoint(case):
    """<op(x, w), g> = <x, grad_input(g, w)> = <w, grad_weight(x, g)>, with no reference."""
    step, backend = case
    given = samples.arguments(step, DEVICE)
    leaves = {name: one.requires_grad_() for name, one in given.items() if one.is_floating_point()}
    with convgen.backend(backend):
        result = samples.bound(step, DEVICE)(given)
        grad = samples.result_grad(step, result)
        grads = torch.autograd.grad(result, list(leaves.values()), grad)
    products = {name: float((leaves[name].detach() * one).sum()) for name, one in zip(leaves, grads, strict=True)}
    products["x"] += products.pop("prefix", 0)
    expected = float((result.detach() * grad).sum())
    assert products == pytest.approx(dict.fromkeys(products, expected), rel=1e-9, abs=1e-9), step.spec.table()


KINDS = {
    "conv": ["conv"],
    "transposed": ["conv_transpose"],
    "pools": [op for op in strategies.OPS if "pool" in op],
    "sparse": [op for op in strategies.CONVOLUTIONS if "sparse" in op],
}


@pytest.mark.parametrize("ops", KINDS.values(), ids=KINDS)
def test_a_valid_spec_matches_the_reference(holds, ops):
    holds(0.025, strategies.steps(ops), matches_the_reference)


@pytest.mark.parametrize("ops", [strategies.CONVOLUTIONS, strategies.LINEAR_POOLS], ids=["convolutions", "pools"])
def test_the_passes_are_adjoint(holds, ops):
    steps = strategies.steps(ops, ["float64"], linear=True)
    holds(0.025, st.tuples(steps, st.sampled_from(["triton", "torch"])), is_adjoint)
