"""`torch.export`."""

import io

import pytest
import torch
from torch import nn
from torch.export import Dim

import convgen
from tests.public.pytorch.compiling import assert_same_step, changes_parity, small_model, wide
from tests.support import DEVICE, assert_close, python, tensor

F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("fresh_dynamo")


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_takes_any_size_and_has_gradients(backend, strict):
    model = convgen.convert(small_model())
    sizes = ({0: Dim("batch"), 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
    program = torch.export.export(
        model, (tensor(2, 3, 8, 10, dtype=torch.float64),), dynamic_shapes=sizes, strict=strict
    )
    assert ("convgen.conv" in program.graph_module.code) == (backend == "triton")
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    loaded = torch.export.load(file).module()
    assert_same_step(loaded, convgen.revert(model), x := wide(3, 3, 12 + changes_parity(backend), 8))
    assert_close(torch.func.jvp(loaded, (x,), (x.cos(),))[1], torch.func.jvp(model, (x,), (x.cos(),))[1])


def test_export_under_auto_stays_free_of_convgen_unless_a_kernel_is_known_to_win(scripted, monkeypatch):
    monkeypatch.setenv("CONVGEN_BACKEND", "auto")
    layer, x = convgen.nn.Conv1d(3, 4, 3, device=DEVICE, dtype=torch.float64), tensor(1, 3, 20, dtype=torch.float64)
    assert "convgen" not in torch.export.export(layer, (x,)).graph_module.code.replace("convgen/", "")
    assert not scripted.timed
    layer(x)
    assert "ops.convgen.conv" in torch.export.export(layer, (x,)).graph_module.code


def test_a_program_that_was_left_to_pytorch_follows_autocast(scripted, monkeypatch):  # noqa: ARG001
    monkeypatch.setenv("CONVGEN_BACKEND", "auto")
    model, x = convgen.convert(nn.Sequential(nn.Linear(4, 4), nn.Conv1d(2, 2, 3)).to(DEVICE)), tensor(1, 2, 4)
    program = torch.export.export(model, (x,)).module()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert program(x).dtype == torch.bfloat16


def test_a_batch_that_depends_on_values_exports(backend):  # noqa: ARG001
    class Head(nn.Sequential):
        def forward(self, x, keep):
            return super().forward(x[keep])

    model = Head(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)).to(DEVICE, torch.float64)
    x, keep = tensor(3, 3, 6, 6, dtype=torch.float64), torch.tensor([True, False, True], device=DEVICE)
    expected, program = model(x, ~keep), torch.export.export(convgen.convert(model), (x, keep))
    assert_close(program.module()(x, ~keep), expected)


def test_another_process_loads_an_exported_program(tmp_path):
    layer, x = convgen.nn.Conv1d(3, 4, 3, device=DEVICE, dtype=torch.float64), tensor(1, 3, 9, dtype=torch.float64)
    torch.export.save(torch.export.export(layer, (x,)), tmp_path / "layer.pt2")
    torch.save((x, F.conv1d(x, layer.weight, layer.bias)), tmp_path / "pair.pt")
    code = f"""
import torch, convgen
x, expected = torch.load({str(tmp_path / "pair.pt")!r})
torch.testing.assert_close(torch.export.load({str(tmp_path / "layer.pt2")!r}).module()(x), expected)
"""
    assert (done := python("-c", code)).returncode == 0, done.stderr
