"""Calls go on while a race's candidates compile."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import convgen
from tests.scripted import call, candidates
from tests.support import tensor


@pytest.fixture
def slow(scripted, monkeypatch):
    """No binary is ready until the test says so."""
    monkeypatch.setenv("CONVGEN_BACKEND", "auto")
    scripted.binaries = dict.fromkeys(range(8), ...)
    return scripted


def finishing_soon(device):
    """For a call that waits."""
    compile_, stop = device.compile, device.finish_compiling

    def compile_and_finish(plans):
        futures = compile_(plans)
        threading.Timer(0.05, stop).start()
        return futures

    device.compile = compile_and_finish


def test_pytorch_runs_until_the_binaries_are_ready_and_then_they_race(slow, capsys):
    records = [call(), call()]
    assert [(one.backend, one.reason) for one in records] == [("torch", "its kernels are still compiling")] * 2
    started = len(slow.compiling)
    slow.compiling.pop().set_result(None)
    assert call().backend == "torch" and not slow.timed

    slow.finish_compiling()
    assert [(one.backend, one.choice) for one in (call(), call())] == [("triton", "tuned"), ("triton", "cache")]
    assert len(slow.timed) >= started > 2
    said = capsys.readouterr().err
    assert "compile in the background" in said and "1 of 1 passes are tuned, and generated kernels won 1" in said


def test_all_passes_of_a_step_compile_at_once_and_take_over_one_by_one(slow):
    given = tensor(1, 3, 9).requires_grad_(), tensor(4, 3, 3).requires_grad_()
    expected = torch.autograd.grad(F.conv1d(*given).sum(), given)

    def step():
        with convgen.trace() as calls:
            torch.testing.assert_close(torch.autograd.grad(convgen.conv(*given).sum(), given), expected)
        return [one.backend for one in calls]

    with torch.no_grad():
        convgen.conv(*given)
    forwards, slow.compiling = slow.compiling, []
    assert step() == ["torch"] * 3
    slow.finish_compiling()
    assert step() == ["torch", "triton", "triton"]
    slow.compiling = forwards
    slow.finish_compiling()
    assert step() == ["triton"] * 3


def test_without_pytorch_the_best_guess_runs_meanwhile_and_its_values_are_checked(slow, monkeypatch, cache):
    monkeypatch.setenv("CONVGEN_BACKEND", "triton")
    del slow.binaries[0]
    assert call().config == slow.timed[0] and len(slow.timed) == 1
    slow.finish_compiling()
    assert call().config == slow.timed[1] and all("seconds" in one for one in candidates(cache))


def test_a_first_call_can_be_told_to_wait(slow, monkeypatch):
    monkeypatch.setenv("CONVGEN_TUNE", "wait")
    finishing_soon(slow)
    assert (call().choice, call().backend) == ("tuned", "triton")


def test_a_program_that_calls_a_layer_once_is_tuned_when_it_runs_again(slow, capsys):
    assert call().backend == "torch"
    slow.finish_compiling()
    (at_exit,) = slow.at_exit
    at_exit()
    assert "ended before 1 of its passes were tuned" in capsys.readouterr().err
    slow.binaries = dict.fromkeys(range(8), ...)  # a new process takes a moment to find them in Triton's cache
    finishing_soon(slow)
    assert call(fresh=True).choice == "tuned"


def test_a_graph_that_is_captured_too_early_is_warned_of(slow, capsys):
    call()
    slow.finish_compiling()
    slow.captures = True
    assert call().backend == "torch" and "captured with untuned passes" in capsys.readouterr().err


def test_a_checkpoint_is_recomputed_on_the_backend_that_first_ran_it(slow):
    x = tensor(1, 3, 9).requires_grad_()
    finishing_soon(slow)
    result = checkpoint(lambda x: convgen.max_pool(x, 2).sin(), x, use_reentrant=False).sum()
    slow.finish_compiling()
    torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in (result, F.max_pool1d(x, 2).sin().sum())))
    assert slow.timed


def test_a_spent_budget_stops_the_compiler(slow, monkeypatch):
    monkeypatch.setenv("CONVGEN_TUNE_BUDGET", "1")
    call()
    waiting, slow.binaries, slow.timing_takes = list(slow.compiling), {}, 2.0
    call(out=70)
    assert all(future.cancelled() for future in waiting) and call().reason == "it was not tuned"
