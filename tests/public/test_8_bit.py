"""Convolutions whose x and weight are both int8 or both FP8."""

import runpy

import pytest
import torch

import convgen
from convgen import SpecError
from convgen.tools import reference
from tests.cases import losing_every_race
from tests.support import DEVICE, ROOT, assert_close, tensor

FP8 = torch.float8_e4m3fn
BOTH = pytest.mark.parametrize("dtype", [torch.int8, FP8], ids=str)
LAYERS = {
    "dense": ("conv", (2, 64, 5, 6), (48, 64, 3, 3), {"padding": 1}),
    "strided": ("conv", (1, 32, 9, 8), (24, 32, 3, 3), {"stride": 2, "padding": 1, "padding_mode": "reflect"}),
    "grouped": ("conv", (2, 32, 20), (32, 8, 3), {"groups": 4, "dilation": 2}),
    "depthwise": ("conv", (2, 16, 6, 7), (16, 1, 3, 3), {"groups": 16, "padding": "same"}),
    "stem": ("conv", (1, 3, 12, 12), (16, 3, 3, 3), {"stride": 2, "padding": 1}),
    "to few": ("conv", (1, 32, 5, 9), (3, 32, 3, 3), {"padding": 1}),
    "transposed": ("conv_transpose", (1, 32, 4, 5), (32, 16, 3, 3), {"stride": 2}),
    "upsampled": ("conv", (1, 32, 3, 4), (16, 32, 3, 3), {"upsample": 2, "padding": 1}),
    "4-D": ("conv", (1, 5, 3, 3, 3, 4), (7, 5, 2, 1, 2, 2), {}),
}


def factor(shape, dtype, channels_last=True):
    """Over the whole range of int8."""
    values = tensor(*shape, channels_last=channels_last)
    return (values * 90).clamp(-128, 127).to(dtype) if dtype == torch.int8 else values.to(dtype)


@pytest.mark.parametrize("name", LAYERS)
def test_int8_sums_are_exact(name, backend):
    op, shape, weight_shape, options = LAYERS[name]
    x, weight = factor(shape, torch.int8), factor(weight_shape, torch.int8)
    expected = reference.evaluate(op, x, weight, **options)
    bias = torch.full(expected.shape[1:2], 2**30 + 1, dtype=torch.int32, device=DEVICE)  # more than float32 holds
    with convgen.trace() as calls:
        result = getattr(convgen, op)(x, weight, bias, out_dtype=torch.int32, **options)
    assert result.dtype == torch.int32 and torch.equal(result.double(), expected + (2**30 + 1))
    assert [call.backend for call in calls] == [backend]


def test_a_sum_past_the_digits_of_float32_is_exact(backend):
    x, weight = (torch.full((1, 1101, 3), 127, dtype=torch.int8, device=DEVICE) for _ in range(2))
    assert convgen.conv(x, weight, out_dtype="int32").item() == 3303 * 127 * 127, backend


@BOTH
@pytest.mark.parametrize("name", LAYERS)
def test_scales_are_operands_of_the_epilogue(name, dtype, backend):
    op, shape, weight_shape, options = LAYERS[name]
    x, weight = (factor(one, dtype, channels_last=len(name) % 2) for one in (shape, weight_shape))
    like = reference.evaluate(op, x, weight, **options)
    operands = {"scale": tensor(like.shape[1], *[1] * (x.ndim - 2)) / like.std().item(), "skip": tensor(*like.shape)}
    options = options | {"epilogue": "y * scale + skip", "operands": operands, "activation": "silu"}
    result = getattr(convgen, op)(x, weight, out_dtype=torch.float16, **options)
    assert_close(result, reference.evaluate(op, x, weight, **options), backend)


@BOTH
def test_under_auto_autocast_and_compile(dtype, monkeypatch):
    x, weight, scale = factor((2, 32, 9), dtype), factor((16, 32, 3), dtype), tensor(16, 1) / 1e4
    options = {"epilogue": "y * scale", "operands": {"scale": scale}}
    expected = reference.evaluate("conv", x, weight, **options)

    def layer(x):
        return convgen.conv(x, weight, out_dtype=torch.float16, **options)

    assert_close(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), expected)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_close(layer(x), expected)
    monkeypatch.setenv("CONVGEN_BACKEND", "auto")
    with losing_every_race():
        assert_close(layer(x), expected)


def test_a_nan_of_fp8_reaches_its_windows(backend):
    x, weight = factor((1, 32, 9), FP8), factor((16, 32, 3), FP8)
    x.view(torch.uint8)[0, 5, 4] = 0x7F
    result = convgen.conv(x, weight, out_dtype=torch.float32)
    assert result.isnan().sum(1).tolist() == [[0, 0, 16, 16, 16, 0, 0]], backend


@pytest.mark.parametrize(
    ("types", "options", "message"),
    [
        ((torch.int8, FP8), {"out_dtype": "float32"}, "Both factors must have the same 8-bit type"),
        ((FP8, torch.bfloat16), {"out_dtype": "float32"}, "Both factors must have the same 8-bit type"),
        ((torch.bfloat16, FP8), {"out_dtype": "float32"}, "weight has dtype torch.float8_e4m3fn"),
        ((torch.int8, torch.int8), {}, "int8 needs an out_dtype"),
        ((FP8, FP8), {}, "float8_e4m3fn needs an out_dtype"),
        ((torch.uint8, torch.uint8), {"out_dtype": "float32"}, "or with an out_dtype int8 or float8_e4m3fn"),
        ((torch.float8_e5m2,) * 2, {"out_dtype": "float32"}, "x has dtype torch.float8_e5m2"),
        ((FP8, FP8), {"out_dtype": "int32"}, "exact sums of an int8 x and weight"),
        ((torch.int8, torch.int8), {"out_dtype": "int32", "activation": "relu"}, "computed in float32"),
        ((FP8, FP8), {"out_dtype": "float32", "prologue": "x * 2"}, "would be rounded"),
    ],
)
def test_what_does_not_fit_is_refused(types, options, message, backend):  # noqa: ARG001
    with pytest.raises(SpecError, match=message):
        convgen.conv(*(torch.ones(1, 4, 3, device=DEVICE).to(dtype) for dtype in types), **options)


def test_a_sum_that_could_overflow_is_refused():
    x = torch.ones(1, 2**17, 1, dtype=torch.int8, device=DEVICE)
    with pytest.raises(SpecError, match="can pass int32's range"):
        convgen.conv(x, x, out_dtype="float32")


@pytest.mark.parametrize("needing", ["x", "weight", "bias"])
def test_a_gradient_is_refused_when_it_is_asked_for(needing, backend):  # noqa: ARG001
    given = {"x": factor((1, 32, 5), FP8), "weight": factor((16, 32, 3), FP8), "bias": tensor(16)}
    expected = reference.evaluate("conv", **given)
    given[needing].requires_grad_()
    for _ in range(2):  # the second takes the repeated call's path
        result = convgen.conv(**given, out_dtype=torch.float16)
        assert_close(result, expected)
        with pytest.raises(SpecError, match="has no gradient"):
            result.sum().backward()


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("how", ["compiled", "exported"])
def test_a_graph_runs_with_a_parameter_and_refuses_its_gradient(how):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(tensor(16, 1))

        def forward(self, x, weight):
            keys = {"epilogue": "y * scale", "operands": {"scale": self.scale}, "out_dtype": "float32"}
            return convgen.conv(x, weight, **keys) + self.scale

    layer, given = Layer(), (factor((1, 32, 5), torch.int8), factor((16, 32, 3), torch.int8))
    torch.backends.cudnn.conv.fp32_precision = "tf32"  # export refuses any other
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    result = (compiled if how == "compiled" else torch.export.export(layer, given).module())(*given)
    assert_close(result, (reference.evaluate("conv", *given) + 1) * layer.scale)
    with pytest.raises(SpecError, match="has no gradient"):
        result.sum().backward()


def test_the_example_stays_near_bfloat16_on_generated_kernels():
    with convgen.trace() as calls:
        errors = runpy.run_path(ROOT / "examples" / "quantise.py")["main"](count=4, side=8)
    assert [call.backend for call in calls] == ["triton"] * 10
    assert 0 < errors[torch.int8] < 0.03 and 0 < errors[FP8] < 0.1
