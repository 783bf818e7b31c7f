"""Haiku's and Theano's vocabularies, against results recorded from those libraries and against their rules."""

import json

import numpy
import pytest
import torch

import convgen
from convgen.compat import haiku, theano
from tests.support import DEVICE, ROOT, assert_close, tensor

pytestmark = pytest.mark.usefixtures("backend")
GOLDEN = [
    case
    for name in ("haiku", "theano")
    for case in json.loads((ROOT / "tests" / "golden" / f"{name}.json").read_text())["cases"]
]
# These size a Haiku module's parameters, which are given here.
MODULE_ONLY = ("num_spatial_dims", "output_channels", "kernel_shape", "with_bias")


def argument(value):
    if isinstance(value, list):
        return tuple(map(argument, value))
    return getattr(haiku.pad, value.removeprefix("hk.pad.")) if str(value).startswith("hk.pad.") else value


def recorded(value):
    return torch.tensor(value["data"], dtype=torch.float64, device=DEVICE).reshape(value["shape"])


@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: f"{case['system']}-{case['name']}")
def test_recorded_values_and_gradients(case):
    keys = {key: argument(value) for key, value in case["kwargs"].items() if key not in MODULE_ONLY}
    tensors = {name: recorded(case[name]).requires_grad_() for name in "xwb" if case[name]}
    name = {"hk.ConvND": "conv", "hk.ConvNDTranspose": "conv_transpose"}.get(
        case["call"], case["call"].removeprefix("hk.")
    )
    function = getattr(haiku if case["system"] == "haiku" else theano, name)
    result = function(**keys)(tensors["x"]) if isinstance(function, type) else function(*tensors.values(), **keys)
    assert_close(result, recorded(case["y"]))
    wanted = [name for name in tensors if case[f"d{name}"]]  # Theano refuses one of the gradients
    if wanted:
        grads = torch.autograd.grad(result, [tensors[name] for name in wanted], recorded(case["dy"]))
        for name, grad in zip(wanted, grads, strict=True):
            assert_close(grad, recorded(case[f"d{name}"]), f"gradient of {name}")


@pytest.mark.parametrize(
    ("shape", "window", "channel_axis", "expected"),
    [
        ((2, 16, 16, 5), (2, 2), -1, (2, 8, 8, 5)),
        ((2, 16, 16, 5), 2, -1, (2, 8, 8, 5)),
        ((2, 4, 6, 8, 3), (2, 2, 2), -1, (2, 2, 3, 4, 3)),
        ((2, 4, 6, 8, 3), 2, -1, (2, 2, 3, 4, 3)),
        ((2, 4, 6, 8, 3), (2, 2, 2, 1), -1, (2, 2, 3, 4, 3)),
        ((2, 4, 6, 8, 3), (1, 2, 2, 2, 1), -1, (2, 2, 3, 4, 3)),
        ((2, 4, 6, 8), (2, 2, 2), -1, (2, 2, 3, 4)),
        ((2, 4, 6, 8), (2, 1, 2, 2), -1, (1, 4, 3, 4)),
        ((2, 4, 6, 8), 2, 2, (2, 2, 6, 4)),
        ((2, 4, 6, 8), 2, None, (2, 2, 3, 4)),
        ((8, 8, 3), 2, -1, (8, 4, 3)),
        ((4, 6), (2, 3), -1, (2, 2)),
        ((4, 6), 2, -1, (4, 6)),
    ],
)
def test_which_axes_haikus_pools_take(shape, window, channel_axis, expected):
    x = tensor(*shape)
    split = [number for size, parts in zip(shape, expected, strict=True) for number in (parts, size // parts)]
    wanted = x.reshape(split).amax(list(range(1, len(split), 2)))
    assert torch.equal(haiku.max_pool(x, window, window, "VALID", channel_axis), wanted)


def test_haikus_same_average_counts_real_cells():
    x = torch.tensor([[[1.0], [2.0]]], device=DEVICE)
    assert haiku.avg_pool(x, 2, 1, "SAME").flatten().tolist() == [1.5, 2]


def test_dnn_conv_flips_unless_told_to_cross():
    x, weight = tensor(1, 2, 6, 7), tensor(3, 2, 2, 3)
    for mode, kernel in (("conv", weight.flip(2, 3)), ("cross", weight)):
        expected = torch.conv2d(x.double(), kernel.double(), stride=(2, 1), padding=(1, 2))
        assert_close(theano.dnn_conv(x, weight, border_mode="full", subsample=(2, 1), conv_mode=mode), expected)


@pytest.mark.parametrize("leading", [(), (3,), (2, 1, 2)])
def test_theanos_pools_take_the_trailing_axes_of_any_tensor(leading):
    x = tensor(*leading, 4, 6)
    assert torch.equal(theano.pool_2d(x, (2, 3)), x.reshape(*leading, 2, 2, 2, 3).amax((-3, -1)))


def test_theanos_sizes_without_ignore_border():
    for n, k, s in ((n, k, s) for n in (1, 4, 5) for k in (1, 3, 7) for s in (1, 2, 5)):
        expected = max(1, min(-((k - n) // s) + 1, -(-n // s)))
        assert theano.pool_2d(torch.empty(1, n, device="meta"), (1, k), stride=(1, s)).shape == (1, expected)


X, W = (1, 4, 4, 4), (4, 4, 3, 3)


@pytest.mark.parametrize(
    ("function", "shapes", "options", "said"),
    [
        (
            haiku.max_pool,
            [(1, 4, 4, 4, 2)],
            {"window_shape": (2, 2), "strides": 2, "padding": "VALID"},
            "spatial axes are [1, 2, 3]",
        ),
        (haiku.avg_pool, [X], {"window_shape": 2, "strides": 2, "padding": "FULL"}, '"same" or "valid"'),
        (haiku.conv, [X, (3, 3, 4, 4)], {"padding": 1}, "a function of `pad`"),
        (haiku.conv, [X, (3, 3, 4, 4)], {"stride": (1, 1, 1)}, "axes 1 and 2"),
        (haiku.conv, [X, (3, 3, 4, 4)], {"data_format": "HWNC"}, '"channels_last" or "channels_first"'),
        (haiku.conv_transpose, [X, (3, 3, 4, 4)], {"padding": haiku.pad.full}, "or pairs"),
        (theano.conv2d, [X, W], {"border_mode": "same"}, '"valid", "full" or "half"'),
        (theano.conv2d, [X, W], {"border_mode": -1}, "from 0 to"),
        (theano.conv2d, [X, W], {"input_shape": (None, 3, 4, 4)}, "Make them agree"),
        (theano.conv2d, [X, W], {"input_shape": numpy.array([9, 9, 9, 9])}, "Make them agree"),
        (theano.conv3d, [X, W], {}, "the last 3 are spatial"),
        (theano.dnn_conv, [X, W], {"conv_mode": "flip"}, '"conv" or "cross"'),
        (theano.conv2d_transpose, [X, W], {"output_shape": (1, 4, 7, 7)}, "does not convolve back"),
        (theano.pool_2d, [X], {"ws": (2, 2), "pad": (1, 1)}, "ignore_border=True"),
        (theano.pool_2d, [X], {"ws": (2, 2), "pad": (2, 0), "ignore_border": True}, "less padding"),
        (theano.pool_2d, [X], {"ws": (2, 2, 2)}, "the last 2 axes are spatial"),
        (theano.pool_2d, [X], {"ws": (2, 2), "mode": "mean"}, "average_exc_pad"),
    ],
)
def test_refusals(function, shapes, options, said):
    with pytest.raises(convgen.SpecError) as caught:
        function(*(tensor(*shape) for shape in shapes), **options)
    assert said in str(caught.value)
