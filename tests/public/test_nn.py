"""`convgen.nn` beside `torch.nn`."""

import copy

import numpy
import pytest
import torch

import convgen
from convgen.tools import reference
from tests.support import DEVICE, assert_close, tensor

pytestmark = pytest.mark.usefixtures("backend")

LAYERS = [
    ("Conv", (4, 6, 3), {"stride": 2, "padding": 1, "groups": 2, "padding_mode": "reflect"}),
    ("Conv", (4, 6, 3), {"padding": "same", "dilation": 2, "bias": False}),
    ("ConvTranspose", (4, 6, 2), {"stride": 2, "padding": 1, "output_padding": 1, "dilation": 2, "groups": 2}),
    ("MaxPool", (3,), {"stride": 2, "padding": 1, "ceil_mode": True}),
    ("AvgPool", (2,), {"padding": 1, "count_include_pad": False}),
    ("LPPool", (2, 2), {}),
    ("AdaptiveAvgPool", (3,), {}),
    ("AdaptiveMaxPool", (3,), {}),
]


def seeded(kind, *arguments, **options):
    torch.manual_seed(1)
    return kind(*arguments, **options).to(DEVICE, torch.float64)


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize(("name", "arguments", "options"), LAYERS)
def test_a_layer_is_its_twin_in_all_but_its_kernels(name, arguments, options, dims):
    ours, theirs = (
        seeded(getattr(module, f"{name}{dims}d"), *arguments, **options) for module in (convgen.nn, torch.nn)
    )
    assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    x = tensor(2, 4, *[4] * dims, dtype=torch.float64)
    with convgen.trace() as calls:
        assert_close(copy.deepcopy(ours)(x), theirs(x))
    assert len(calls) == 1


@pytest.mark.parametrize(("name", "arguments", "options"), LAYERS[:5])
def test_a_layer_of_any_rank_is_the_same_at_rank_two(name, arguments, options):
    ours, theirs = (
        seeded(getattr(convgen.nn, name), *arguments, dims=2, **options),
        seeded(getattr(torch.nn, f"{name}2d"), *arguments, **options),
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    x = tensor(2, 4, 5, 4, dtype=torch.float64)
    assert_close(ours(x), theirs(x))
    assert "kernel_size" in repr(ours)


def test_four_axes_and_convgens_padding_forms():
    options = {
        "stride": 2,
        "padding": ("causal", "same", 1, (0, 2)),
        "padding_mode": ("replicate", "zeros", "zeros", "circular"),
    }
    layer, x = seeded(convgen.nn.Conv, 2, 3, 2, dims=4, **options), tensor(1, 2, 3, 3, 3, 3, dtype=torch.float64)
    assert_close(layer(x), reference.evaluate("conv", x, layer.weight, layer.bias, **options))
    assert convgen.nn.MaxPool(2, padding="same", dims=4)(x).shape == (1, 2, 2, 2, 2, 2)
    assert seeded(convgen.nn.Conv2d, 2, 3, 3, stride=2, padding="same")(x[..., 0, 0]).shape == (1, 3, 2, 2)
    assert seeded(convgen.nn.ConvTranspose2d, 2, 3, 3, stride=2, padding="same")(x[..., 0, 0]).shape == (1, 3, 6, 6)


def test_a_transposed_layer_takes_an_output_size_and_unpooling_one_too():
    ours, theirs = (seeded(module.ConvTranspose3d, 4, 1, 3, stride=2) for module in (convgen.nn, torch.nn))
    x = tensor(1, 4, 2, 2, 2, dtype=torch.float64)
    for size in ((5, 6, 5), (1, 1, 6, 6, 5)):
        assert_close(ours(x, output_size=size), theirs(x, output_size=size))
    x = tensor(1, 2, 5, 5)
    pooled = convgen.nn.MaxPool2d(2, return_indices=True)(x)
    assert torch.equal(
        convgen.nn.MaxUnpool2d(2)(*pooled, output_size=x.shape), torch.nn.MaxUnpool2d(2)(*pooled, output_size=x.shape)
    )


def test_a_complex_layer_runs_on_pytorch():
    layer = convgen.nn.Conv1d(2, 2, 3, padding=1, padding_mode="circular", dtype=torch.complex64, device=DEVICE)
    x = torch.randn(1, 2, 5, dtype=torch.complex64, device=DEVICE)
    assert torch.equal(layer(x), torch.nn.Conv1d.forward(layer, x))
    where = {"dtype": torch.complex64, "device": DEVICE}
    assert convgen.nn.ConvTranspose1d(2, 2, 3, 2, **where)(x, output_size=[12]).shape == (1, 2, 12)
    for layer in (convgen.nn.Conv(2, 2, 3, dims=1, **where), convgen.nn.Conv1d(2, 2, 3, padding="causal", **where)):
        with pytest.raises(convgen.SpecError, match="dtype"):
            layer(x)


def test_bad_arguments_are_refused_when_the_layer_is_made():
    with pytest.raises(convgen.SpecError, match="Use 1, 2, 4, 8 or 16"):
        convgen.nn.Conv2d(16, 32, 3, groups=3)
    with pytest.raises(convgen.SpecError, match="4 spatial axes"):
        convgen.nn.AvgPool((2, 2), dims=4)
    with pytest.raises(convgen.SpecError, match="dims = 10000000000"):
        convgen.nn.Conv(2, 2, (3,), dims=10**10)


def test_a_subclass_that_changes_the_weight_keeps_the_padding():
    class Calls(convgen.nn.Conv1d):
        def forward(self, x):
            return self._conv_forward(x, self.weight * 2, self.bias)

    class Overrides(convgen.nn.Conv1d):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(x, weight * 2, bias)

    x, options = tensor(1, 2, 6, dtype=torch.float64), {"padding": "causal", "padding_mode": "reflect"}
    for kind in (Calls, Overrides):
        layer = seeded(kind, 2, 2, 3, **options)
        assert_close(layer(x), reference.evaluate("conv", x, layer.weight * 2, layer.bias, **options))


def test_padding_may_be_an_array():
    assert convgen.nn.Conv2d(2, 2, 3, padding=numpy.array([[1, 0], [0, 2]])).padding == ((1, 0), (0, 2))
