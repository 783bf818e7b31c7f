"""Pools on PyTorch's operators: which operators run, and the guards against their faults."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import convgen
from convgen import Spec
from convgen.runtime import entry
from convgen.runtime.calls.checks import facts
from convgen.runtime.gpu import device
from convgen.runtime.torch_backend import axis_pools, native_pools
from convgen.tools import reference
from tests.support import DEVICE, assert_close, tensor


@pytest.fixture(autouse=True)
def on_torch():
    with convgen.backend("torch"):
        yield


def passes(op, x, **keys):
    return entry.make_call(Spec(op, dims=x.ndim - 2, **keys), None, 1, {"x": facts("x", x)}).torch_passes


def operators(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    return " ".join(event.name for event in profile.events())


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("op", ["adaptive_avg_pool", "adaptive_max_pool"])
def test_an_adaptive_gradient_races_with_pytorchs_own_operator(op, dims, size):
    x = tensor(2, 3, *[5] * dims, channels_last=True).requires_grad_()
    pools, result = passes(op, x, output_size=size), reference.evaluate(op, x, output_size=size).float()
    grad, choices = torch.randn_like(result), pools.forward(x, None, True)[1] if "max" in op else None
    assert_close(pools.grad_input(grad, choices), torch.autograd.grad(result, x, grad)[0])
    ran = operators(lambda: pools.grad_input(grad, choices))
    assert "index_add" not in ran and "scatter_add" not in ran


@pytest.mark.parametrize("op", ["avg_pool", "max_pool"])
def test_deterministic_mode_keeps_away_from_pytorchs_atomics(op):
    x = tensor(1, 2, 4, 4, 4).requires_grad_()

    def step():
        getattr(convgen, op)(x, 3, stride=1).sum().backward()

    assert f"{op}3d" in operators(step)
    expected, x.grad = x.grad, None
    torch.use_deterministic_algorithms(True)
    try:
        assert not any("pool3d" in name and "backward" in name.lower() for name in operators(step).split())
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(x.grad, expected)


def test_a_padded_average_avoids_the_channels_last_kernel_where_that_is_wrong(monkeypatch):
    monkeypatch.setattr(native_pools, "_MISPLACES_PADDING", (DEVICE.type,))
    x = tensor(2, 4, 5, 5, channels_last=True)
    for padding in (0, 1):
        pools = passes("avg_pool", x, kernel_size=3, padding=padding, stride=1)
        (y,) = pools.forward(x, None, False)
        grad = pools.grad_input(y.contiguous(memory_format=torch.channels_last), None)
        assert y.is_contiguous() == grad.is_contiguous() == bool(padding)


@pytest.mark.parametrize("padding", [1, "same"])
@pytest.mark.parametrize(("op", "value"), [("max_pool", -torch.inf), ("min_pool", torch.inf)])
def test_a_window_of_infinities_survives_a_kernel_that_points_it_at_cell_zero(monkeypatch, op, value, padding):
    real = F.max_pool2d

    def as_on_a_gpu(*arguments, **options):
        y, indices = real(*arguments, **options)
        return y, indices.masked_fill(y == -torch.inf, 0)

    monkeypatch.setattr(F, "max_pool2d", as_on_a_gpu)
    x, window = torch.full((1, 2, 6, 7), value, device=DEVICE), {"kernel_size": 3, "stride": 2, "padding": padding}
    x[..., 0, 0] = 1
    got = getattr(convgen, op)(x, **window, return_indices=True)
    expected = reference.evaluate(op, x, **window, return_indices=True)
    assert torch.equal(got[0].double(), expected[0]) and torch.equal(got[1], expected[1])


def test_max_unpool_works_under_transforms_and_export():
    x, indices = tensor(1, 2, 2), torch.tensor([[[3, 0], [1, 2]]], device=DEVICE)

    class Unpool(torch.nn.Module):
        def forward(self, x, indices):
            return convgen.max_unpool(x, indices, 4)

    expected = F.max_unpool1d(x, indices, 2)
    assert torch.equal(torch.vmap(Unpool())(x[None], indices[None])[0], expected)
    assert torch.equal(torch.func.jvp(lambda x: Unpool()(x, indices), (x * 2,), (x,))[1], expected)
    torch.backends.cudnn.conv.fp32_precision = "tf32"  # the default: torch.export refuses the suite's setting
    assert torch.equal(torch.export.export(Unpool(), (x, indices)).module()(x, indices), expected)


def test_auto_gives_dual_tensors_to_pytorch(monkeypatch):
    monkeypatch.setattr(device, "kernels_can_race", lambda _: True)
    x, tangent = tensor(1, 2, 4), tensor(1, 2, 4)
    with convgen.backend("auto"), forward_ad.dual_level():
        result = convgen.avg_pool(forward_ad.make_dual(x, tangent), 2)
        assert_close(forward_ad.unpack_dual(result).tangent, F.avg_pool1d(tangent, 2))


@pytest.mark.parametrize("seed", range(24))
def test_a_wide_sum_slides_with_no_table(monkeypatch, seed):
    pick = random.Random(seed).choice
    keys = {"kernel_size": (pick([33, 40]), 1), "stride": (pick([1, 2, 5]), 1), "dilation": (pick([1, 2, 3]), 1)}
    keys |= {"padding": [pick(["causal", "same", (-4, 150), (130, -7)]), 0], "ceil_mode": pick([False, True])}
    keys |= {"count_include_pad": pick([False, True])}
    tabled, real = [], axis_pools._table
    monkeypatch.setattr(axis_pools, "_table", lambda *given: tabled.append(given[2]) or real(*given))
    x = tensor(2, 3, 61, 2, dtype=torch.float64).requires_grad_()
    expected, pools = reference.evaluate("avg_pool", x, **keys), passes("avg_pool", x, **keys)
    grad = torch.randn_like(expected)
    assert_close(axis_pools.summed(pools.geometry, pools.pool, x), expected)
    assert_close(axis_pools.spread(pools.geometry, pools.pool, grad), torch.autograd.grad(expected, x, grad)[0])
    assert tabled == [1, 1]


def test_a_very_wide_average_keeps_float32s_precision():
    x = torch.full((1, 1, 48_100), 0.1, device=DEVICE)
    with convgen.backend("torch"):
        assert_close(convgen.avg_pool(x, 48_000, stride=1, padding="causal")[..., -100:], x[..., -100:].double())
        assert torch.vmap(lambda one: convgen.avg_pool(one, 40, stride=1, padding="causal"))(x[None][:0]).shape == (
            0,
            *x.shape,
        )
