"""A repeated call goes straight to its launch, and only for as long as nothing that decided it has changed."""

import sys
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

import convgen
from convgen.runtime import entry
from convgen.runtime.gpu import launcher
from convgen.runtime.passes import dispatch
from tests.support import DEVICE, ROOT, assert_close, tensor


@pytest.fixture
def decided(monkeypatch):
    """Gets each pass that is not repeated as it stands."""
    entry.forget()
    passes, run = [], dispatch.run_pass
    monkeypatch.setattr(dispatch, "run_pass", lambda one, tensors: passes.append(one.name) or run(one, tensors))
    return passes


def test_a_repeated_call_runs_few_python_functions(monkeypatch):
    x, weight, called = tensor(1, 16, 8, 8, channels_last=True), tensor(16, 16, 1, 1), []
    launchers, launch = [], launcher.Launcher.__call__
    with monkeypatch.context() as patch:
        patch.setattr(
            launcher.Launcher, "__call__", lambda self, tensors: launchers.append(self) or launch(self, tensors)
        )
        convgen.conv(x, weight)
    (bound,) = launchers[0]._launches
    monkeypatch.setattr(type(bound), "__call__", launcher._Bound.__call__)  # not the interpreter's
    monkeypatch.setattr(bound, "binary", lambda *values: called.append("the binary"))  # noqa: ARG005
    sys.setprofile(lambda frame, event, _: called.append(frame.f_code) if event == "call" else None)
    try:
        convgen.conv(x, weight)
    finally:
        sys.setprofile(None)
    ours = [code.co_name for code in called if code != "the binary" and f"{ROOT}/convgen" in code.co_filename]
    assert "the binary" in called and 8 < len(ours) <= 13, ours


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("op", ["conv", "conv_transpose", "max_pool"])
def test_a_repeated_call_decides_nothing_and_gives_its_own_values(decided, op, training):
    ours, theirs = {
        "conv": (lambda x, w: convgen.conv(x, w, activation="silu"), lambda x, w: F.silu(F.conv1d(x, w))),
        "conv_transpose": (convgen.conv_transpose, F.conv_transpose1d),
        "max_pool": (lambda x, _: convgen.max_pool(x, 2), lambda x, _: F.max_pool1d(x, 2)),
    }[op]
    calls = [(tensor(2, 3, 8).requires_grad_(training), tensor(3, 3, 2)) for _ in range(3)]
    results = [ours(*given) for given in calls]
    assert len(decided) == 1
    for (x, weight), result in zip(calls, results, strict=True):
        assert_close(result, expected := theirs(x.double(), weight.double()))
        if training:
            assert_close(*(torch.autograd.grad(one.square().sum(), x)[0] for one in (result, expected)))


@pytest.mark.parametrize(
    "change",
    [
        lambda x, _: (torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape), nullcontext()),
        lambda x, _: (torch._neg_view(x), nullcontext()),
        lambda x, _: (x.clone().requires_grad_(), nullcontext()),
        lambda x, _: (x, convgen.trace()),
        lambda x, _: (x, torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])),
        lambda x, patch: (x, nullcontext(patch.setattr(torch.backends.cudnn, "deterministic", True))),
        lambda x, patch: (x, nullcontext(patch.setenv("CONVGEN_TUNE_BUDGET", "7"))),
        lambda x, _: (x, nullcontext(setattr(torch.backends.cudnn.conv, "fp32_precision", "tf32"))),
    ],
    ids=["alignment", "negated", "gradient", "trace", "profiler", "deterministic", "budget", "tf32"],
)
def test_a_change_between_two_calls_is_seen(decided, monkeypatch, change):
    x, weight = tensor(2, 4, 8), tensor(4, 4, 2)
    convgen.conv(x, weight, activation="silu")
    x, block = change(x, monkeypatch)
    with block:
        result = convgen.conv(x, weight, activation="silu")
    assert len(decided) == 2 and result.requires_grad == x.requires_grad
    assert_close(result, F.silu(F.conv1d(x.double(), weight.double())), tf32=DEVICE.type == "cuda")


def test_memory_that_was_freed_since_the_last_call_is_refused():
    x, weight = tensor(3, 4, 8)[1:], tensor(4, 4, 2)
    convgen.conv(x, weight)
    x.untyped_storage().resize_(0)
    with pytest.raises(convgen.SpecError, match="has been freed"):
        convgen.conv(x, weight)


def test_an_lp_pool_may_need_wider_powers_at_its_second_call():
    x = tensor(1, 2, 8).abs() + 1
    for scale in (1, 1e25, 1):
        assert_close(convgen.lp_pool(x * scale, 2), F.lp_pool1d(x.double() * scale, 2, 2))
