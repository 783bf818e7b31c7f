"""The reference itself, against PyTorch where that has the op."""

import pytest
import torch
import torch.nn.functional as F

from convgen.codegen.epilogue import ACTIVATIONS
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
