"""Streaming: `prefix=`."""

import importlib
import random
import runpy

import pytest
import torch

import convgen
from convgen.cli import main
from convgen.tools import reference
from tests.support import ROOT, assert_close, tensor, write_spec

pytestmark = pytest.mark.usefixtures("checked")

WIDE = {"dtype": torch.float64}


def agrees(x, prefix, weight, **options):
    given = {"x": x.requires_grad_(), "prefix": prefix.requires_grad_(), "weight": weight.requires_grad_()}
    with convgen.trace() as calls:
        result, expected = convgen.conv(**given, **options), reference.evaluate("conv", **given, **options)
        assert_close(result, expected)
        grad = torch.randn_like(result)
        both = (torch.autograd.grad(y, list(given.values()), grad.to(y.dtype)) for y in (result, expected))
        for name, got, wanted in zip(given, *both, strict=True):
            assert_close(got, wanted, name)
    return calls


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.usefixtures("backend")
def test_any_window_layout_and_mode(seed):
    rng = random.Random(seed)
    dims, (groups, inputs, outputs) = 1 + seed % 3, rng.choice([(1, 3, 5), (1, 16, 4), (8, 1, 1), (3, 1, 2), (4, 2, 2)])
    kernel = [rng.randint(2, 4), *(rng.randint(1, 3) for _ in range(dims - 1))]
    sizes, before = [rng.randint(4, 9 - dims) for _ in range(dims)], rng.randint(1, 4)
    options = {
        "stride": [rng.randint(1, 2) for _ in range(dims)],
        "padding": [(before, rng.randint(0, 2)), *(rng.choice(["same", "valid", 1]) for _ in range(dims - 1))],
        "padding_mode": [rng.choice(["zeros", "zeros", "reflect", "replicate", "circular"]) for _ in range(dims)],
        "flip": rng.random() < 0.3,
    }
    x, prefix = (
        tensor(2, groups * inputs, cells, *sizes[1:], channels_last=rng.random() < 0.6, **WIDE)
        for cells in (sizes[0], rng.randint(1, before))
    )
    agrees(x, prefix, tensor(groups * outputs, inputs, *kernel, **WIDE), groups=groups, **options)


def test_same_padding_under_a_stride_follows_from_x_alone():
    x, prefix, weight = tensor(1, 2, 7, **WIDE), tensor(1, 2, 2, **WIDE), tensor(3, 2, 5, **WIDE)
    agrees(x, prefix, weight, stride=2, padding="same")


@pytest.mark.parametrize(("groups", "schedule"), [(1, "gemm"), (16, "depthwise")])
def test_chunks_equal_the_whole_run_with_gradients_and_nothing_is_joined(groups, schedule):
    x = tensor(2, 13, 3, 16).requires_grad_()
    weight, bias = tensor(16, 16 // groups, 4, 3, scale=0.2).requires_grad_(), tensor(16).requires_grad_()
    options = {"padding": ("causal", 1), "groups": groups, "activation": "silu", "channel_axis": -1}
    whole = convgen.conv(x, weight, bias, **options)
    with convgen.trace() as calls, torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        chunks = [
            convgen.conv(x[:, start:end], weight, bias, prefix=x[:, max(start - 3, 0) : start], **options)
            for start, end in ((0, 2), (2, 3), (3, 9), (9, 13))
        ]
        grads = torch.autograd.grad([chunk.sin().sum() for chunk in chunks], (x, weight, bias))
    assert all(call.schedule.startswith(schedule) for call in calls if call.spec.prefix)
    assert not any(event.name == "aten::cat" for event in profile.events())
    assert_close(torch.cat(chunks, 1), whole)
    for got, wanted in zip(grads, torch.autograd.grad(whole.sin().sum(), (x, weight, bias)), strict=True):
        assert_close(got, wanted)


def test_second_derivatives_and_a_gradient_for_the_prefix_alone():
    x, prefix, weight = (tensor(*shape, **WIDE).requires_grad_() for shape in ((1, 1, 2), (1, 1, 2), (1, 1, 3)))
    assert torch.autograd.gradgradcheck(
        lambda x, prefix, weight: convgen.conv(x, weight, prefix=prefix, padding="causal"), (x, prefix, weight)
    )
    with convgen.trace() as calls:
        convgen.conv(x.detach(), weight.detach(), prefix=prefix, padding="causal").sum().backward()
    assert [call.pass_name for call in calls] == ["forward", "grad_input"]
    assert_close(prefix.grad, weight.detach()[..., :2].cumsum(2))


@pytest.mark.parametrize(
    ("prefix", "padding", "message"),
    [
        ((1, 2, 3, 4), "causal", "a prefix of 3 cells is more than the padding that it replaces, which is 2"),
        ((1, 2, 1, 4), 0, "which is 0"),
        ((1, 2, 2, 5), "causal", r"prefix has shape \(1, 2, 2, 5\), but x is \(1, 2, 6, 4\). Use \(1, 2, 2, 4\)"),
        ((2, 2, 0, 4), "causal", "prefix has shape"),
        ((2,), "causal", "prefix has shape"),
    ],
)
def test_a_prefix_that_does_not_fit_is_refused(prefix, padding, message):
    with pytest.raises(convgen.SpecError, match=message):
        convgen.conv(tensor(1, 2, 6, 4), tensor(2, 2, 3, 3), prefix=tensor(*prefix), padding=padding)


def test_a_spec_with_a_prefix_is_built_verified_and_traced(tmp_path, monkeypatch):
    text = '[ops.step]\nop = "conv"\ndims = 1\nkernel_size = 4\npadding = "causal"\nprefix = true\n'
    spec = str(write_spec(tmp_path, text + 'groups = "depthwise"\nshapes = [[2, 8, 5]]\n'))
    assert main(["build", spec, "-o", str(tmp_path / "streaming_ops")]) == main(["verify", spec]) == 0
    monkeypatch.syspath_prepend(tmp_path)
    x, weight = tensor(2, 8, 8), tensor(8, 1, 4)
    with convgen.trace() as calls:
        result = importlib.import_module("streaming_ops").step(x[..., 3:], weight, x[..., :3])
    assert_close(result, torch.nn.functional.conv1d(x, weight, groups=8))
    assert calls[0].origin == "package" and "prefix = 3\n" in calls.to_spec() and "[[2, 8, 5]]" in calls.to_spec()


def test_the_examples_stream_on_generated_kernels(capsys):
    with convgen.trace() as calls:
        runpy.run_path(ROOT / "examples" / "streaming.py", run_name="__main__")
    assert capsys.readouterr().out.count("equals the whole run") == 2
    assert {(call.backend, call.spec.prefix) for call in calls} == {("triton", cells) for cells in range(4)}
