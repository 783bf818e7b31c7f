"""Layers on which PyTorch's own CPU convolutions give wrong values or crash."""

import pytest
import torch

import convgen
from convgen import calling
from convgen.codegen.planning.view import dense_strides
from convgen.runtime import entry
from convgen.runtime.torch_backend import convs, precision
from tests.cases import Case
from tests.support import DEVICE, check, tensor

GPU = torch.device("cuda")


@pytest.fixture(autouse=True)
def on_torch(monkeypatch):
    monkeypatch.setenv("CONVGEN_BACKEND", "torch")


@pytest.mark.parametrize(
    ("op", "shape", "weight", "options"),
    [
        ("conv", (2, 16, 8, 3), (32, 1, 3, 3), {"stride": (1, 2), "groups": 16}),
        ("conv", (2, 16, 12, 1), (16, 16, 3, 3), {"stride": (1, 2), "padding": 1}),
        ("conv", (2, 32, 4), (32, 32, 5), {"stride": 9, "padding": 1}),
        ("conv", (2, 16, 1, 6, 12), (16, 16, 2, 3, 3), {"padding": (1, 0, 0), "dilation": (1, 1, 5)}),
        ("conv", (2, 32, 9, 1), (16, 32, 5, 1), {"stride": (1, 2), "padding": 1, "dilation": 2}),
        ("conv_transpose", (2, 32, 7, 2), (32, 20, 2, 1), {"stride": (1, 2), "padding": (0, 1)}),
    ],
)
def test_bfloat16_on_a_short_axis(op, shape, weight, options):
    check(op, *(tensor(*sizes, dtype=torch.bfloat16, channels_last=True) for sizes in (shape, weight)), **options)


def test_a_very_long_stride():
    check("conv_transpose", tensor(2, 16, 3), tensor(16, 16, 2), stride=8192)
    check("conv", tensor(2, 16, 40_000), tensor(16, 16, 2), stride=16_384)


def test_autocast_does_not_undo_the_widening():
    x, weight = torch.randn(2, 16, 8, 3).to(memory_format=torch.channels_last), torch.randn(32, 1, 3, 3)
    with torch.autocast("cpu", torch.bfloat16):
        got = convgen.conv(x, weight, stride=(1, 2), groups=16)
    assert torch.equal(got, convgen.conv(x.bfloat16(), weight.bfloat16(), stride=(1, 2), groups=16))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("batch", "size"), [(1, 21), (512, 3)], ids=["taps", "samples"])
def test_a_long_sum_is_not_rounded_on_the_way(dtype, batch, size):
    check("conv", tensor(batch, 4, 22, 22, dtype=dtype), tensor(4, 4, size, size, dtype=dtype), padding="same")


def test_an_exported_widening_compiles_whole():
    torch.backends.cudnn.conv.fp32_precision = "tf32"  # the default: torch.export refuses the suite's setting
    layer, x = convgen.nn.Conv1d(4, 4, 3, stride=2, dtype=torch.bfloat16), torch.randn(1, 4, 9, dtype=torch.bfloat16)
    model = torch.nn.Sequential(layer, convgen.nn.AvgPool(2, dims=1, dilation=2))
    exported = torch.export.export(model, (x,)).module()
    assert torch.equal(torch.compile(exported, fullgraph=True, backend="eager")(x), model(x))


@pytest.mark.parametrize(
    ("kernel", "options"),
    [((3, 3), {}), ((7, 7), {"padding": 9, "padding_mode": "replicate"}), ((20, 1, 1, 2), {"padding": "same"})],
)
def test_a_gpu_convolves_in_16_bits(monkeypatch, kernel, options):
    dims, seen = min(len(kernel), 3), set()
    real = convs._CONV[dims]
    monkeypatch.setitem(convs._CONV, dims, lambda x, w, *rest: seen.update((x.dtype, w.dtype)) or real(x, w, *rest))
    given = {"x": (1, 2, *[8] * len(kernel)), "weight": (2, 2, *kernel)}
    facts = {name: (shape, dense_strides(shape, False), torch.bfloat16, GPU) for name, shape in given.items()}
    call = calling.resolve("conv", 1, None, options, facts).call(facts)
    tensors = {name: torch.empty(shape, dtype=torch.bfloat16, device="meta") for name, shape in given.items()}
    entry.run_call(call, {name: one.requires_grad_() for name, one in tensors.items()}, None)
    assert seen == {torch.bfloat16}


@pytest.mark.parametrize(
    ("op", "shape", "kernel", "options"),
    [
        ("conv", (2,), (1,), {"padding": [(3000, 0)], "padding_mode": "replicate"}),
        ("conv", (1, 1, 1, 1), (600, 1, 1, 1), {"padding": "full"}),
        ("conv_transpose", (1, 1, 1, 1), (600, 1, 1, 1), {}),
    ],
)
def test_around_a_16_bit_operator_long_sums_are_still_wide(monkeypatch, op, shape, kernel, options):
    monkeypatch.setattr(precision, "of_convolution", lambda *_: None)  # as on a GPU
    x, weight = (torch.ones(1, 1, *sizes, dtype=torch.bfloat16, device=DEVICE) for sizes in (shape, kernel))
    entry.forget()
    Case(op, {"x": x, "weight": weight}, options).check(torch.ones_like)
    entry.forget()
