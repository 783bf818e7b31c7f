"""Backends, traces, and where kernels come from."""

import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import convgen
from convgen.codegen.specs import specfile
from convgen.runtime import entry
from convgen.runtime.gpu import kernels
from convgen.runtime.passes import dispatch
from tests.support import DEVICE, python, tensor, write_spec


def origin(kernel_size=7):
    with convgen.trace() as calls:
        result = convgen.conv(torch.ones(1, 2, 9, device=DEVICE), torch.ones(20, 2, kernel_size, device=DEVICE))
    assert (result == 2 * kernel_size).all()
    return calls[0].origin


def test_the_context_manager_overrides_the_environment_and_backward_follows_forward():
    x, weight = tensor(1, 2, 5).requires_grad_(), tensor(2, 2, 3)
    with convgen.trace() as calls:
        with convgen.backend("Torch"):
            on_torch = convgen.conv(x, weight)
        on_triton = convgen.conv(x, weight)
        on_torch.sum().backward()
        with convgen.backend("torch"):
            thread = threading.Thread(target=on_triton.sum().backward)
            thread.start()
            thread.join()
    assert [call.backend for call in calls] == ["torch", "triton", "torch", "triton"]


def test_auto_on_a_cpu_is_pytorch_and_loads_no_compiler():
    code = (
        "import sys, torch, convgen\n"
        "with convgen.trace() as calls: convgen.conv(torch.ones(1, 1, 4), torch.ones(1, 1, 2))\n"
        "print(calls[0].backend, {'triton', 'jinja2', 'torch._dynamo'} & set(sys.modules))"
    )
    assert python("-c", code, without=["CONVGEN_BACKEND"]).stdout == "torch set()\n"


def test_a_record_names_the_ops_own_passes():
    x, weight = tensor(1, 2, 5).requires_grad_(), tensor(2, 20, 3).requires_grad_()
    with convgen.trace() as outer:
        with convgen.trace() as inner:
            result = convgen.conv_transpose(x, weight, stride=2)
        result.sum().backward()
    convgen.conv(x, tensor(2, 2, 3))
    assert [(call.op, call.pass_name) for call in outer] == [
        ("conv_transpose", name) for name in ("forward", "grad_input", "grad_weight")
    ]
    assert inner == outer[:1]
    assert (inner[0].choice, inner[0].schedule) == ("heuristic", "gemm_folded") and inner[0].config["BLOCK_K"] >= 16


def test_a_trace_of_meta_tensors_becomes_a_spec_file(tmp_path):
    weight = torch.empty(8, 4, 3, 3, device="meta")
    with convgen.trace() as calls:
        for size in (8, 12, 8):
            assert convgen.conv(torch.empty(2, 4, size, size, device="meta"), weight, stride=2).is_meta
        convgen.conv_transpose(torch.empty(2, 5, 5, 8, device="meta"), weight, channel_axis=-1, activation="relu")
    down, up = specfile.load(write_spec(tmp_path, calls.to_spec()))
    assert (down.stride, down.shapes, down.layout) == ((2, 2), ((2, 4, 8, 8), (2, 4, 12, 12)), "channels_first")
    assert (up.op, up.weight_shape, up.shapes, up.layout) == (
        "conv_transpose",
        (8, 4, 3, 3),
        ((2, 8, 5, 5),),
        "channels_last",
    )


@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_tf32_follows_pytorchs_setting(monkeypatch, precision):
    seen, choose = [], dispatch.tuner.choose
    monkeypatch.setattr(
        dispatch.tuner, "choose", lambda *arguments: seen.append(choice := choose(*arguments)) or choice
    )
    torch.backends.cudnn.conv.fp32_precision = precision
    convgen.conv(tensor(1, 17, 23), tensor(19, 17, 2))
    assert seen[0].launcher.plan.main.arguments["PRECISION"] == precision


def test_the_catalogues_kernels_come_from_generated():
    x, weight = tensor(1, 8, 6, 6).requires_grad_(), tensor(8, 8, 3, 3).requires_grad_()
    with convgen.trace() as calls:
        convgen.conv(x, weight, padding=1).sum().backward()
    assert [call.origin for call in calls] == ["generated"] * 3


def forget():
    """As a new process would."""
    kernels._load.cache_clear()
    entry.forget()


@pytest.mark.parametrize(
    "damage", [lambda text: text[: len(text) // 2], lambda text: text.replace("tl.dot(x,", "tl.dot(-x,")]
)
def test_a_new_kernel_is_rendered_then_cached_and_never_run_damaged(cache, damage):
    assert origin() == "rendered"
    forget()
    assert origin() == "cache"
    (path,) = cache.glob("kernels/gemm*.py")
    intact = path.read_text()
    path.write_text(damage(intact))
    forget()
    assert origin() == "rendered" and path.read_text() == intact


def test_a_cache_that_cannot_be_written_costs_one_warning(cache):
    cache.write_text("a file where the folder should be")
    with pytest.warns(UserWarning, match="CONVGEN_CACHE_DIR") as warned:
        assert origin(5) == origin(6) == "rendered"
    assert len([w for w in warned if "CONVGEN_CACHE_DIR" in str(w.message)]) == 1


@pytest.mark.usefixtures("backend")
def test_a_trace_changes_nothing_that_checkpointing_sees():
    x, weight = tensor(1, 2, 5).requires_grad_(), tensor(2, 2, 3)
    with convgen.trace():
        result = checkpoint(lambda x: convgen.conv(x, weight, activation="silu"), x, use_reentrant=False)
    expected = torch.autograd.grad(convgen.conv(x, weight, activation="silu").sum(), x)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x), expected)


def test_the_spec_of_an_empty_trace_comes_with_a_warning():
    with convgen.trace() as calls, pytest.warns(UserWarning, match="convgen.convert"):
        calls.to_spec()
