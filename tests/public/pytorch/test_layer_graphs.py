"""`convgen.nn`'s layers under TorchScript and `torch.fx`."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch import fx, nn

import convgen
from convgen import nn as layers
from tests.support import DEVICE, assert_close, python, tensor

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")


class Doubled(layers.Conv1d):
    def _conv_forward(self, input, weight, bias: torch.Tensor | None):
        return self._convolve(input, weight * 2, bias)


class Unpooling(nn.Module):
    def __init__(self, padding):
        super().__init__()
        self.pool = layers.MaxPool1d(3, 2, padding, return_indices=True)
        self.unpool = layers.MaxUnpool1d(3, 2, padding)

    def forward(self, x):
        peaks, indices = self.pool(x)
        return self.unpool(peaks, indices, x.shape)


class Enlarging(nn.Module):
    def __init__(self, padding):
        super().__init__()
        self.layer = layers.ConvTranspose1d(2, 3, 3, 2, padding)

    def forward(self, x):
        return self.layer(x, [x.shape[0], 3, 2 * x.shape[2]])


def with_padding(layer, padding):
    layer.padding = padding
    return layer


# Each with its rank, and whether `torch.nn` has such a layer that gives right values.
LAYERS = {
    "conv": (lambda: layers.Conv2d(2, 4, 3, 2, 1, groups=2, padding_mode="reflect"), 2, True),
    "same": (lambda: layers.Conv3d(2, 3, 3, padding="same", bias=False), 3, True),
    "same with a stride": (lambda: layers.Conv1d(2, 3, 4, 2, "same"), 1, False),
    "causal": (lambda: layers.Conv1d(2, 3, 3, padding="causal", padding_mode="replicate"), 1, False),
    "two modes": (lambda: layers.Conv2d(2, 3, 3, padding=1, padding_mode=("zeros", "circular")), 2, False),
    "padded later": (lambda: with_padding(layers.Conv1d(2, 3, 3, padding_mode="reflect"), (1,)), 1, False),
    "a crop": (lambda: layers.Conv1d(2, 3, 2, padding=-1), 1, False),
    "four axes": (lambda: layers.Conv(2, 3, 2, 2, dims=4), 4, False),
    "a subclass": (lambda: Doubled(2, 3, 3), 1, True),
    "transposed": (lambda: layers.ConvTranspose2d(2, 3, 3, 2, 1, 1), 2, True),
    "transposed same": (lambda: layers.ConvTranspose(2, 3, 3, 2, "same", dims=1), 1, False),
    "an output size": (lambda: Enlarging(1), 1, True),
    "an output size and a pair": (lambda: Enlarging([(2, 0)]), 1, False),
    "max": (lambda: layers.MaxPool2d(3, 2, 1, ceil_mode=True), 2, True),
    "wide padding": (lambda: layers.AvgPool1d(2, 1, 2), 1, False),
    "avg": (lambda: layers.AvgPool3d(2), 3, True),
    "avg same": (lambda: layers.AvgPool2d(2, 1, "same"), 2, False),
    "lp": (lambda: layers.LPPool1d(2, 2), 1, False),
    "adaptive avg": (lambda: layers.AdaptiveAvgPool2d((None, 2)), 2, False),
    "adaptive max": (lambda: layers.AdaptiveMaxPool1d(2), 1, True),
    "unpool": (lambda: Unpooling(1), 1, True),
    "unpool with a pair": (lambda: Unpooling([(2, 0)]), 1, False),
    "max of any rank": (lambda: layers.MaxPool(2, dims=4), 4, False),
    "avg of any rank": (lambda: layers.AvgPool(2, dilation=2, dims=1), 1, False),
}


def assert_same_step(recorded, model, x):
    """Returns the backends that ran the recorded model's forward passes."""
    with convgen.trace() as calls:
        result = recorded(x.requires_grad_())
    expected = model(x)
    assert_close(result, expected)
    for got, wanted in zip(
        *(torch.autograd.grad(y.sin().sum(), [x, *m.parameters()]) for y, m in ((result, recorded), (expected, model))),
        strict=True,
    ):
        assert_close(got, wanted, "gradient")
    return {call.backend for call in calls}


@pytest.mark.parametrize("name", LAYERS)
def test_a_scripted_layer_is_pytorchs_where_it_can_be_and_else_convgens(name, backend):
    make, dims, has_twin = LAYERS[name]
    model = nn.Sequential(layer := make(), nn.Tanh()).to(DEVICE)
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    assert model[0] is layer
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    assert list(loaded.state_dict()) == list(model.state_dict())
    ran = assert_same_step(loaded, model, tensor(1, 2, *[4 - dims // 4] * dims))
    assert ran == (set() if has_twin and backend != "triton" else {backend})


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_that_torch_fx_traced_runs_through_convgen(name, backend):
    make, dims, _ = LAYERS[name]
    model = make().to(DEVICE)
    traced = pickle.loads(pickle.dumps(fx.symbolic_trace(fx.symbolic_trace(model))))
    assert assert_same_step(traced, model, tensor(1, 2, *[4 - dims // 4] * dims)) == {backend}


@pytest.mark.parametrize("name", ["an output size and a pair", "unpool"])
@pytest.mark.parametrize("then", [torch.jit.script, partial(torch.compile, backend="aot_eager", fullgraph=True)])
def test_what_torch_fx_traced_can_be_scripted_or_compiled(name, then, backend):
    model = LAYERS[name][0]().to(DEVICE)
    torch.compiler.reset()
    assert assert_same_step(then(fx.symbolic_trace(model)), model, tensor(1, 2, 4)) == {backend}


@pytest.mark.parametrize("record", [torch.jit.script, fx.symbolic_trace])
def test_a_converted_copy_a_complex_layer_and_an_input_with_no_batch_are_recorded(record, backend):  # noqa: ARG001
    model = convgen.convert(nn.Sequential(layers.Conv1d(2, 2, 3, padding="causal"), nn.Conv1d(2, 2, 1)).to(DEVICE))
    assert_same_step(record(copy.copy(model)), model, tensor(2, 5))
    layer, x = layers.Conv1d(2, 2, 3, dtype=torch.complex64), torch.randn(1, 2, 5, dtype=torch.complex64)
    assert torch.equal(record(layer)(x), layer(x))


@pytest.mark.long
def test_another_process_needs_convgen_only_for_what_pytorch_lacks(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVGEN_BACKEND", "auto")
    x = torch.randn(1, 2, 6)
    for padding in (1, "causal"):
        torch.jit.save(torch.jit.script(layer := layers.Conv1d(2, 2, 3, padding=padding)), tmp_path / f"{padding}.pt")
        torch.save((x, layer(x)), tmp_path / f"{padding}.pair")
    code = f"""
import torch

def check(name):
    x, expected = torch.load(f"{tmp_path}/{{name}}.pair")
    torch.testing.assert_close(torch.jit.load(f"{tmp_path}/{{name}}.pt")(x), expected)

check(1)
import convgen
check("causal")
"""
    assert (done := python("-c", code)).returncode == 0, done.stderr


def test_a_script_of_format_1_runs():
    text = '{"format": 1, "name": "conv", "dims": 1, "keys": {"stride": [2], "padding": "causal"}}'
    x, weight = tensor(1, 2, 6), tensor(3, 2, 3)
    expected = torch.conv1d(nn.functional.pad(x, (2, 0)), weight, stride=2)
    assert_close(torch.ops.convgen.layer(text, x, weight, None, None)[0], expected)


@pytest.mark.parametrize("text", ['{"format": 2}', "[]", ""])
def test_a_script_of_another_format_is_refused(text):
    with pytest.raises(convgen.SpecError, match="Upgrade convgen"):
        torch.ops.convgen.layer(text, tensor(1, 2, 4), None, None, None)
