"""A fused kernel races cuDNN with the cheapest way to do the rest, and that way runs if it wins."""

import pytest
import torch

import convgen
from convgen.runtime.gpu.launcher import Launcher
from convgen.tools import reference
from tests.public.test_fused_arguments import assert_all_close, outcome
from tests.support import tensor

KEYS = {"prologue": "silu(x * scale)", "epilogue": "tanh(y) * 2 + 1", "moments": "instance", "padding": 1}


@pytest.fixture
def launched(scripted, monkeypatch):
    """The templates that have run. PyTorch wins every race."""
    monkeypatch.setenv("CONVGEN_BACKEND", "auto")
    scripted.torch_seconds, templates, real = 0.1, [], Launcher.__call__

    def noting(self, tensors):
        templates.extend(launch.kernel.template for launch in self.plan.launches)
        real(self, tensors)

    monkeypatch.setattr(Launcher, "__call__", noting)
    return templates


def given():
    return tensor(2, 4, 9), tensor(3, 4, 3), tensor(3), tensor(2, 4, 1)


def ours(x, weight, bias, scale):
    return convgen.conv(x, weight, bias, operands={"scale": scale}, **KEYS)


def theirs(x, weight, bias, scale):
    return reference.evaluate("conv", x, weight, bias, operands={"scale": scale}, **KEYS)


def test_where_pytorch_wins_one_launch_on_each_side_does_the_rest(launched):
    tensors = given()
    for _ in range(3):
        launched.clear()
        with convgen.trace() as calls:
            assert_all_close(outcome(ours, tensors), outcome(theirs, [one.double() for one in tensors]))
        assert_all_close(outcome(ours, tensors), outcome(theirs, [one.double() for one in tensors]))
    assert {call.backend for call in calls} == {"torch"}
    forward, backward = (
        ["pointwise", "pointwise", "merge"],
        ["epilogue_grad", "reduce", "pointwise", "merge", "pointwise"],
    )
    assert launched == [*forward, *backward] * 2


def test_a_compiled_graph_whose_race_comes_later_makes_no_more_passes(launched):
    torch.compiler.reset()
    compiled, tensors = torch.compile(ours, backend="aot_eager", fullgraph=True), given()
    with torch.no_grad():
        compiled(*tensors)
        launched.clear()
        assert_all_close(compiled(*tensors), theirs(*tensors))
    assert launched == ["pointwise", "pointwise", "merge"]


def test_helpers_that_give_wrong_values_never_run(launched, monkeypatch):
    real = Launcher.__call__

    def faulty(self, tensors):
        real(self, tensors)
        if self.plan.schedule == "pointwise" and "entered" in tensors:
            tensors["entered"].add_(1)

    monkeypatch.setattr(Launcher, "__call__", faulty)
    tensors = given()
    with pytest.warns(UserWarning, match="left the pointwise work .* to PyTorch .wrong values"):
        ours(*tensors)
    launched.clear()
    assert_all_close(ours(*tensors), theirs(*tensors))
    assert launched == []


def test_a_prologue_without_a_value_on_half_of_all_numbers_can_still_be_tuned(scripted):
    x, weight = tensor(2, 4, 9).abs().requires_grad_(), tensor(3, 4, 3)
    with convgen.trace() as calls:
        found = outcome(lambda x: convgen.conv(x, weight, prologue="round(log(x)) + sqrt(x)"), [x])
    expected = outcome(
        lambda x: reference.evaluate("conv", x, weight, prologue="round(log(x)) + sqrt(x)"), [x.double()]
    )
    assert_all_close(found, expected)
    assert [call.choice for call in calls] == ["tuned"] * 2 and len(scripted.timed) > 2
