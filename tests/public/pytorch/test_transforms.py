"""`torch.func`, forward mode, checkpointing and the tools that watch operators, on generated kernels."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import convgen
from convgen.tools import reference
from tests.support import DEVICE, assert_close, tensor

F = torch.nn.functional
CONV = {"x": (2, 4, 5), "weight": (6, 2, 3), "bias": (6,)}
CASES = {
    "conv": ("conv", CONV | {"residual": (2, 6, 3)}, {"groups": 2, "activation": "silu"}),
    "prefix": ("conv", CONV | {"prefix": (2, 4, 1)}, {"groups": 2, "padding": "causal", "activation": "tanh"}),
    "transposed": ("conv_transpose", {"x": (1, 2, 3), "weight": (2, 3, 3), "bias": (3,)}, {"stride": 2}),
    "max": ("max_pool", {"x": (2, 2, 7)}, {"kernel_size": 3, "stride": 2, "padding": 1}),
    "average": ("adaptive_avg_pool", {"x": (2, 2, 7)}, {"output_size": 3}),
}


@pytest.fixture(params=CASES)
def case(request):
    """convgen's function, the reference's, and their tensors."""
    op, shapes, options = CASES[request.param]

    def bound(function):
        return lambda *tensors: function(**dict(zip(shapes, tensors, strict=True)), **options).sin()

    tensors = tuple(tensor(*shape, dtype=torch.float64) for shape in shapes.values())
    return bound(getattr(convgen, op)), bound(lambda **given: reference.evaluate(op, **given)), tensors


def agree(case, transform):
    ours, theirs, tensors = case
    with convgen.trace() as calls:
        got = transform(ours, tensors)
    assert {call.backend for call in calls} == {"triton"}
    expected = transform(theirs, tensors)
    for one, other in zip(*(part if isinstance(part, tuple) else (part,) for part in (got, expected)), strict=True):
        assert other.abs().max() > 0
        assert_close(one, other)


def gradient(function, count):
    return func.grad(lambda *tensors: function(*tensors).sum(), argnums=tuple(range(count)))


def directions(tensors):
    return tuple(one.cos() for one in tensors)


def test_grad(case):
    agree(case, lambda f, tensors: gradient(f, len(tensors))(*tensors))


def test_vjp_after_its_level_has_ended(case):
    def pull_back(f, tensors):
        result, pull = func.vjp(f, *tensors)
        return pull(result.cos())

    agree(case, pull_back)


def test_jvp(case):
    agree(case, lambda f, tensors: func.jvp(f, tensors, directions(tensors)))


def test_jvp_of_jvp_is_not_zero(case):
    def twice(f, tensors):
        return func.jvp(lambda *inner: func.jvp(f, inner, directions(tensors))[1], tensors, directions(tensors))

    agree(case, twice)


def test_jvp_of_grad(case):
    agree(case, lambda f, tensors: func.jvp(gradient(f, len(tensors)), tensors, directions(tensors))[1])


def test_grad_of_grad(case):
    def twice(f, tensors):
        inner = gradient(f, len(tensors))
        return gradient(lambda *given: sum(one.square().sum() for one in inner(*given)), len(tensors))(*tensors)

    agree(case, twice)


def test_dual_tensors_that_also_record_a_backward_pass(case):
    def both(f, tensors):
        leaves = [one.clone().requires_grad_() for one in tensors]
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(f(*map(forward_ad.make_dual, leaves, directions(tensors)))).tangent
        return tangent, *torch.autograd.grad(tangent.sum(), leaves)

    agree(case, both)


@pytest.mark.parametrize("mapped", ["first", "last", "all"])
def test_vmap_of_the_result_and_its_gradients(case, mapped):
    def each(f, tensors):
        chosen = {"first": [0], "last": [len(tensors) - 1], "all": range(len(tensors))}[mapped]
        stacked = [torch.stack([one, one.cos()], 1) if index in chosen else one for index, one in enumerate(tensors)]
        axes = tuple(1 if index in chosen else None for index in range(len(tensors)))
        return func.vmap(f, axes)(*stacked), *func.vmap(gradient(f, len(tensors)), axes)(*stacked)

    agree(case, each)


def test_batched_gradients_of_an_ordinary_forward_pass(case):
    def batched(f, tensors):
        leaves = [one.clone().requires_grad_() for one in tensors]
        result = f(*leaves)
        return torch.autograd.grad(result, leaves, torch.stack([result, result.cos()]).detach(), is_grads_batched=True)

    agree(case, batched)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(case, reentrant):
    def recomputed(f, tensors):
        leaves = [one.clone().requires_grad_() for one in tensors]
        checkpoint(f, *leaves, use_reentrant=reentrant).sum().backward()
        return tuple(leaf.grad for leaf in leaves)

    agree(case, recomputed)


def test_a_recomputation_keeps_the_backend_and_the_override_of_its_first_run(monkeypatch):
    monkeypatch.setenv("CONVGEN_BACKEND", "torch")
    x, weight = tensor(1, 2, 8).requires_grad_(), tensor(3, 2, 3)
    with convgen.backend("triton"), convgen.override():
        result = checkpoint(lambda x: F.max_pool1d(F.conv1d(x, weight), 2).sin(), x, use_reentrant=False)
    with convgen.trace() as calls:
        (grad,) = torch.autograd.grad(result.sum(), x)
    assert [call.backend for call in calls] == ["triton"] * 4
    assert_close(grad, torch.autograd.grad(F.max_pool1d(F.conv1d(x, weight), 2).sin().sum(), x)[0])


def test_a_block_inside_a_checkpointed_region_does_not_spread_over_all_of_it():
    def region(x):
        with convgen.override():
            x = F.avg_pool1d(x, 2)
        return F.max_pool1d(x, 2).sin()

    with convgen.trace() as calls:
        checkpoint(region, tensor(1, 2, 8).requires_grad_(), use_reentrant=False).sum().backward()
    assert [call.op for call in calls] == ["avg_pool"] * 3


def test_selective_checkpointing_can_keep_a_convolution():
    def policy(_, operator, *__, **___):
        keep = operator is torch.ops.convgen.conv.default
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    x, weight = tensor(1, 2, 8).requires_grad_(), tensor(3, 2, 3)
    with convgen.trace() as calls:
        contexts = {"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts(policy)}
        (grad,) = torch.autograd.grad(checkpoint(lambda x: convgen.conv(x, weight).sin(), x, **contexts).sum(), x)
    assert [call.pass_name for call in calls] == ["forward", "grad_input"]
    assert_close(grad, torch.autograd.grad(F.conv1d(x, weight).sin().sum(), x)[0])


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_the_flop_counter_counts_as_for_pytorchs_own(name):
    def count(module):
        x, weight = tensor(2, 3, 7, 6).requires_grad_(), tensor(3, 3, 3, 2).requires_grad_()
        with FlopCounterMode(display=False) as counter:
            getattr(module, name)(x, weight, stride=2).sum().backward()
        return counter.get_total_flops()

    assert count(convgen.functional) == count(F) > 0


def test_the_profiler_names_each_pass_and_its_schedule():
    x, weight = tensor(1, 4, 9).requires_grad_(), tensor(4, 1, 3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        convgen.conv(x, weight, groups=4).sum().backward()
    names = [event.name for event in profile.events() if event.name.startswith("convgen")]
    assert names == ["convgen::conv (depthwise)", "convgen::conv_grad_input (depthwise)"]


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_tracer_on_real_tensors_records_the_operator_and_tunes_nothing(scripted, pre_dispatch):
    x, weight = tensor(1, 5, 70), tensor(20, 5, 3)
    graph = make_fx(lambda x, weight: convgen.conv(x, weight), pre_dispatch=pre_dispatch)(x, weight)
    assert not scripted.timed
    assert_close(graph(x.cos(), weight), F.conv1d(x.cos(), weight))
    assert scripted.timed


def test_a_trace_of_torchscript_refuses_rather_than_freeze_the_result():
    weight = tensor(2, 2, 3)
    with pytest.raises(convgen.SpecError, match=r"Use torch\.export"):
        torch.jit.trace(lambda x: convgen.conv(x, weight), torch.ones(1, 2, 5, device=DEVICE))


@pytest.mark.parametrize("name", ["auto", "triton"])
def test_max_unpool_has_every_kind_of_second_derivative(name):
    x, indices = tensor(1, 1, 2, dtype=torch.float64), torch.tensor([[[0, 3]]], device=DEVICE)

    def total(x):
        return convgen.max_unpool(x * x, indices, 4).sum()

    with convgen.backend(name):
        hessians = [
            outer(inner(total))(x) for outer in (func.jacfwd, func.jacrev) for inner in (func.jacfwd, func.jacrev)
        ]
        hessians.append(torch.autograd.functional.hessian(total, x, vectorize=True))
    assert [hessian.flatten().tolist() for hessian in hessians] == [[2, 0, 0, 2]] * 5
