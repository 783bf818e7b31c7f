"""The tuner, on a device whose times are scripted."""

import json
import warnings

import pytest
import torch
import torch.nn.functional as F

import convgen
from convgen.runtime import device, entry, launcher, trial, tuner
from tests.support import DEVICE, check, python, tensor

pytestmark = pytest.mark.usefixtures("cache")


class Scripted(device.Device):
    tunes_by_default = True

    def __init__(self, real):
        self.target, self.model = real.target, "scripted"
        self.timed, self.fastest, self.torch_seconds, self.captures = [], 1, 9.0, False
        self.winners = []

    def capturing(self):
        return self.captures

    def seconds(self, run, with_host):
        if with_host:  # PyTorch's pass is a partial, and the winner's a closure
            return self.torch_seconds if hasattr(run, "func") else self.winners.pop(0) if self.winners else 1.0
        self.timed.append(dict(run.func.plan.config))
        return 1.0 if len(self.timed) - 1 == self.fastest else 2.0


@pytest.fixture
def scripted(monkeypatch):
    stand_in = Scripted(device.device_for(DEVICE))
    monkeypatch.setattr(device, "device_for", lambda _: stand_in)
    monkeypatch.setattr(device, "kernels_can_race", lambda _: True)
    monkeypatch.delenv("CONVGEN_TUNE")
    return stand_in


def random_state():
    return torch.cuda.get_rng_state() if DEVICE.type == "cuda" else torch.get_rng_state()


def call(fresh=False):
    if fresh:
        entry._resolved.cache_clear()
    generator = torch.Generator(DEVICE).manual_seed(0)
    x, weight = (torch.randn(shape, generator=generator, device=DEVICE) for shape in ((1, 5, 70), (20, 5, 3)))
    with convgen.trace() as calls:
        result = convgen.conv(x, weight)
    torch.testing.assert_close(result, torch.nn.functional.conv1d(x, weight), rtol=1e-4, atol=1e-4)
    return calls[0]


def sabotage(monkeypatch, fault, count=1):
    """The first `count` candidates to launch get the fault."""
    real, victims = launcher.Launcher.__call__, []

    def faulty(self, tensors):
        if self.plan not in victims and len(victims) < count:
            victims.append(self.plan)
        return fault(tensors) if self.plan in victims else real(self, tensors)

    monkeypatch.setattr(launcher.Launcher, "__call__", faulty)
    return victims


def test_the_fastest_candidate_wins_and_is_remembered(scripted):
    first = call()
    count = len(scripted.timed)
    assert (first.choice, first.config) == ("tuned", scripted.timed[1])
    assert [(record.choice, record.config) for record in (call(), call(fresh=True))] == [("cache", first.config)] * 2
    assert len(scripted.timed) == count > 2


def test_with_tuning_off_the_cached_winner_comes_before_the_heuristic(scripted, monkeypatch):
    monkeypatch.setenv("CONVGEN_TUNE", "off")
    assert call().choice == "heuristic" and not scripted.timed
    monkeypatch.setenv("CONVGEN_TUNE", "on")
    winner = call().config
    monkeypatch.setenv("CONVGEN_TUNE", "off")
    assert (call(fresh=True).choice, call().config) == ("cache", winner)


@pytest.mark.parametrize(
    ("fault", "reason"), [(lambda _: None, "wrong values"), (lambda _: 1 / 0, "ZeroDivisionError")]
)
def test_a_candidate_that_is_wrong_or_raises_is_dropped_and_recorded(scripted, monkeypatch, cache, fault, reason):
    victims, scripted.fastest = sabotage(monkeypatch, fault), 0
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert call().config != victims[0].config
    assert any("wrong values" in str(warning.message) for warning in warned) == (reason == "wrong values")
    (path,) = cache.glob("tuning/*.json")
    assert reason in json.loads(path.read_text())["candidates"][0]["dropped"]


@pytest.mark.filterwarnings("ignore:convgen dropped")
@pytest.mark.usefixtures("scripted")
def test_with_no_candidate_left_triton_raises_and_auto_uses_pytorch(monkeypatch):
    sabotage(monkeypatch, lambda _: None, count=99)
    with pytest.raises(convgen.SpecError, match="none of"):
        call()
    with convgen.backend("auto"):
        assert call().backend == "torch"
        tensors = [tensor(*shape).requires_grad_() for shape in ((1, 3, 9), (4, 3, 3), (4,))]
        ours = torch.autograd.grad(convgen.conv(*tensors, activation="silu").sum(), tensors)
    torch.testing.assert_close(ours, torch.autograd.grad(F.silu(F.conv1d(*tensors)).sum(), tensors))


@pytest.mark.parametrize(
    ("torch_seconds", "backend"), [(0.5, "torch"), (1.0, "torch"), (1.02, "torch"), (1.1, "triton")]
)
def test_under_auto_pytorch_keeps_the_job_unless_clearly_beaten(scripted, torch_seconds, backend):
    scripted.torch_seconds = torch_seconds
    with convgen.backend("auto"):
        assert (call().backend, call(fresh=True).backend) == (backend, backend)
    assert (call().backend, call().choice) == ("triton", "cache")


def test_auto_may_mix_backends_between_the_passes_of_one_op(scripted, monkeypatch):
    scripted.torch_seconds, scripted.winners = 1.5, [1.0, 2.0, 2.0]
    x, weight, bias = (tensor(*shape, dtype=torch.float64).requires_grad_() for shape in ((1, 3, 9), (4, 3, 3), (4,)))
    results = {}
    for name in ("auto", "torch"):
        monkeypatch.setenv("CONVGEN_BACKEND", name)
        with convgen.trace() as calls:
            result = convgen.conv(x, weight, bias, activation="gelu")
            results[name] = torch.autograd.grad(result.sum(), (x, weight, bias)), [record.backend for record in calls]
    assert results["auto"][1] == ["triton", "torch", "torch"]
    torch.testing.assert_close(results["auto"][0], results["torch"][0])


def test_nothing_is_tuned_during_graph_capture_but_afterwards(scripted):
    scripted.captures = True
    assert call().choice == "heuristic" and not scripted.timed
    scripted.captures = False
    assert call().choice == "tuned"


def test_a_winner_serves_only_the_model_of_gpu_that_it_was_timed_on(scripted):
    call()
    scripted.model = "another"
    assert call(fresh=True).choice == "tuned"


@pytest.mark.usefixtures("scripted")
@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda _: "[]",
        lambda text: text.replace('"format": 1', '"format": 99'),
        lambda text: text.replace('"BLOCK_M": ', '"BLOCK_M": 9'),
    ],
)
def test_a_damaged_entry_is_tuned_again(cache, damage):
    call()
    (path,) = cache.glob("tuning/*.json")
    path.write_text(damage(path.read_text()))
    assert [call(fresh=True).choice, call(fresh=True).choice] == ["tuned", "cache"]


@pytest.mark.usefixtures("scripted")
def test_tuning_leaves_the_random_state_alone_and_all_passes_right():
    x, weight = tensor(1, 3, 9), tensor(4, 3, 2)
    state = random_state()
    convgen.conv(x, weight)
    assert torch.equal(random_state(), state)
    _, calls = check("conv", x, weight, stride=2, activation="silu")
    assert {record.choice for record in calls} == {"tuned"}


def test_the_next_process_finds_the_winner():
    code = (
        f"import torch, convgen; x = torch.ones(1, 4, 9, device={DEVICE.type!r})\n"
        "with convgen.trace() as calls: convgen.conv(x, x[..., :3])\n"
        "print(calls[0].choice, calls[0].origin, calls[0].config)"
    )
    first, second = (python("-c", code, CONVGEN_TUNE="on").stdout.split(maxsplit=2) for _ in range(2))
    assert (first[:2], second) == (["tuned", "rendered"], ["cache", "cache", first[2]])


@pytest.mark.usefixtures("scripted")
def test_a_trial_that_does_not_fit_in_memory_leaves_the_heuristic(monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(tuner, "Trial", too_large)
    assert call().choice == "heuristic"


def test_a_lone_sum_that_cancels_is_not_taken_for_wrong():
    got, expected = torch.tensor([0.002]), torch.tensor([0.001])
    assert trial.relative_error(got, expected, usual=1) == pytest.approx(0.002)
    assert trial.relative_error(got.expand(64), expected.expand(64), usual=1) == pytest.approx(1)


def test_a_backward_pass_on_pytorch_ignores_an_outer_autocast(scripted):
    scripted.torch_seconds = 0.1
    x, weight, grad = tensor(1, 3, 9).requires_grad_(), tensor(4, 3, 3), tensor(1, 4, 7)
    with convgen.backend("auto"):
        result = convgen.conv(x, weight)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        (got,) = torch.autograd.grad(result, x, grad)
    torch.testing.assert_close(got, F.conv_transpose1d(grad, weight))


@pytest.mark.usefixtures("scripted")
def test_under_a_transform_auto_uses_pytorch_and_triton_refuses():
    x, weight = tensor(1, 3, 9), tensor(4, 3, 3)
    ours = torch.func.grad(lambda x: convgen.conv(x, weight).square().sum())
    with convgen.backend("auto"):
        torch.testing.assert_close(ours(x), torch.func.grad(lambda x: F.conv1d(x, weight).square().sum())(x))
    with pytest.raises(convgen.SpecError, match=r"torch\.func"):
        ours(x)
