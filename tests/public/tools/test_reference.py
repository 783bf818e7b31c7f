"""The reference itself, against PyTorch where that has the op."""

import pytest
import torch
import torch.nn.functional as F

from convgen.codegen.specs.epilogue import ACTIVATIONS
from convgen.tools import reference


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_conv(mode):
    x, weight, bias = randn(2, 4, 7, 6), randn(6, 2, 3, 2), randn(6)
    options = {"stride": (2, 1), "dilation": (1, 3), "groups": 2}
    expected = F.conv2d(F.pad(x, (0, 3, 2, 1), mode.replace("zeros", "constant")), weight, bias, **options)
    torch.testing.assert_close(
        reference.evaluate("conv", x, weight, bias, padding=[(2, 1), (0, 3)], padding_mode=mode, **options), expected
    )


def test_conv_transpose():
    x, weight = randn(2, 4, 3, 4, 5), randn(4, 3, 3, 2, 1)
    options = {
        "stride": (2, 1, 3),
        "dilation": (1, 3, 1),
        "groups": 2,
        "padding": (1, 2, 0),
        "output_padding": (1, 0, 2),
    }
    torch.testing.assert_close(
        reference.evaluate("conv_transpose", x, weight, **options), F.conv_transpose3d(x, weight, **options)
    )


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    z = 4 * randn(100)
    torch.testing.assert_close(
        reference.activate(name, z), F.gelu(z, approximate="tanh") if name == "gelu_tanh" else getattr(F, name)(z)
    )


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_pools(ceil_mode):
    x, window = randn(2, 3, 8, 9), {"kernel_size": (3, 2), "stride": (2, 3), "padding": (1, 0), "ceil_mode": ceil_mode}
    for op, more in (
        ("max_pool", {"dilation": 2, "return_indices": True}),
        ("avg_pool", {}),
        ("avg_pool", {"count_include_pad": False}),
    ):
        torch.testing.assert_close(
            reference.evaluate(op, x, **window, **more), getattr(F, f"{op}2d")(x, **window, **more)
        )
    torch.testing.assert_close(
        reference.evaluate("lp_pool", x, kernel_size=3, p=4, ceil_mode=ceil_mode),
        F.lp_pool2d(x, 4, 3, ceil_mode=ceil_mode),
    )
    torch.testing.assert_close(
        reference.evaluate("adaptive_avg_pool", x, output_size=(5, 11)), F.adaptive_avg_pool2d(x, (5, 11))
    )
