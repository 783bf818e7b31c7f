"""The tuner, on a device whose times are scripted."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import convgen
from convgen.runtime.tuning import race, trial
from tests.scripted import call, candidates, sabotage
from tests.support import DEVICE, check, tensor


def random_state():
    return torch.cuda.get_rng_state() if DEVICE.type == "cuda" else torch.get_rng_state()


def out_of_memory(*_):
    raise torch.OutOfMemoryError("no room")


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
    assert reason in candidates(cache)[0]["dropped"]


def test_a_candidate_that_does_not_compile_is_dropped_unlaunched(scripted, cache):
    scripted.binaries = {0: "OutOfResources: shared memory"}
    call()
    first, *others = candidates(cache)
    assert first["dropped"] == scripted.binaries[0] and scripted.timed == [one["config"] for one in others]


@pytest.mark.filterwarnings("ignore:convgen dropped")
@pytest.mark.usefixtures("scripted")
def test_with_no_candidate_left_triton_raises_and_auto_uses_pytorch(monkeypatch):
    sabotage(monkeypatch, lambda _: None, count=99)
    with pytest.raises(convgen.SpecError, match="none of"):
        call()
    with convgen.backend("auto"):
        record = call(fresh=True)
        assert (record.backend, record.choice) == ("torch", "cache") and "wrong values" in record.reason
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
        lambda text: text.replace('"format": 3', '"format": 99'),
        lambda text: text.replace('"seconds": 2.0', '"seconds": 0.5'),
        lambda _: "[" * 100_000,
        lambda text: text.replace('"BLOCK_M": ', '"BLOCK_M": 9'),
    ],
)
def test_a_damaged_entry_is_tuned_again(cache, damage):
    call()
    (path,) = cache.glob("tuning/*.json")
    path.write_text(damage(path.read_text()))
    assert [call(fresh=True).choice, call(fresh=True).choice] == ["tuned", "cache"]


@pytest.mark.usefixtures("scripted")
def test_tuning_leaves_tensors_graph_and_random_state_alone_and_all_passes_right():
    x, weight = tensor(1, 3, 9), tensor(4, 3, 2).requires_grad_()
    state, copy, saved = random_state(), x.clone(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda value: saved.append(value), lambda value: value):
        convgen.conv(x, weight)
    assert torch.equal(random_state(), state) and torch.equal(x, copy) and weight.grad is None
    assert [value.data_ptr() for value in saved] == [x.data_ptr()]
    _, calls = check("conv", x, weight, stride=2, activation="silu")
    assert {record.choice for record in calls} == {"tuned"}


@pytest.mark.usefixtures("scripted")
def test_an_entry_under_anothers_name_is_not_trusted(cache):
    call()
    (first,) = cache.glob("tuning/*.json")
    call(out=21)
    (second,) = set(cache.glob("tuning/*.json")) - {first}
    first.write_bytes(second.read_bytes())
    assert call(fresh=True).choice == "tuned"


@pytest.mark.usefixtures("scripted")
def test_a_trial_that_does_not_fit_in_memory_leaves_the_heuristic_and_no_entry(monkeypatch, cache):
    monkeypatch.setattr(race, "Trial", out_of_memory)
    with pytest.warns(UserWarning, match="could not tune.*no room") as warned:
        assert [call().choice, call().choice] == ["heuristic"] * 2
    assert len(warned) == 1 and not list(cache.glob("tuning/*"))


@pytest.mark.usefixtures("scripted")
def test_a_candidate_that_runs_out_of_memory_loses_but_is_not_condemned(monkeypatch, cache):
    victims = sabotage(monkeypatch, out_of_memory)
    with pytest.warns(UserWarning, match="to a later process"):
        assert call().config != victims[0].config
    assert set(candidates(cache)[0]) == {"schedule", "config"}


def test_a_pass_gets_its_share_of_the_budget_after_the_best_guess(scripted, monkeypatch, cache):
    monkeypatch.setenv("CONVGEN_TUNE_BUDGET", "151")
    scripted.timing_takes, scripted.fastest = 1.0, None  # a share of 1.5 s starts two more
    call(out=70)
    assert ["seconds" in one for one in candidates(cache)][:4] == [True, True, True, False]


def test_a_slow_compiler_is_not_waited_for(scripted, monkeypatch, cache):
    monkeypatch.setenv("CONVGEN_TUNE_BUDGET", "1")
    scripted.binaries = {1: ...}
    assert call().choice == "tuned"
    assert ["seconds" in one for one in candidates(cache)][:3] == [True, False, True]


def test_the_budget_holds_over_a_model_and_says_so(scripted, monkeypatch, capsys):
    monkeypatch.setenv("CONVGEN_TUNE_BUDGET", "10")
    scripted.timing_takes = 1.0
    choices = [call(length=9, out=out).choice for out in range(17, 27)]
    assert choices == sorted(choices, reverse=True) and {"tuned", "heuristic"} == set(choices)
    assert 10 <= scripted.now <= 10 + scripted.timing_takes
    first, last = capsys.readouterr().err.splitlines()
    assert "tuning conv forward of (1, 5, 9)" in first and "At most 10 s" in first and "is spent" in last
    assert call(fresh=True, length=9, out=26).choice == "tuned"  # the next process goes on where this one stopped


@pytest.mark.usefixtures("scripted")
@pytest.mark.parametrize("name", ["triton", "auto"])
@pytest.mark.parametrize("setting", ["soon", "-1", "nan"])
def test_a_bad_budget_is_refused(monkeypatch, setting, name):
    monkeypatch.setenv("CONVGEN_TUNE_BUDGET", setting)
    with convgen.backend(name), pytest.raises(convgen.SpecError, match=r"CONVGEN_TUNE_BUDGET.*seconds"):
        call()


@pytest.mark.usefixtures("scripted")
def test_sizes_share_a_bucket_but_strides_alignment_dtype_and_tf32_do_not():
    assert [call(length=length).choice for length in (71, 73, 127, 131)] == ["tuned", "cache", "cache", "tuned"]
    for prepare in (
        lambda x: x.mT.contiguous().mT,
        lambda x: x.repeat_interleave(2, -1)[..., ::2],
        lambda x: F.pad(x.flatten(), (1, 0))[1:].view(x.shape),
        torch.Tensor.double,
    ):
        assert call(length=71, prepare=prepare).choice == "tuned"
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    with convgen.trace() as calls:
        convgen.conv(tensor(1, 5, 71), tensor(20, 5, 3))
    assert calls[0].choice == "tuned"


def test_a_new_binary_of_the_buckets_winner_is_checked_before_it_runs(scripted, monkeypatch):
    winner, count = call(length=72).config, len(scripted.timed)
    victims = sabotage(monkeypatch, lambda _: None)
    with pytest.warns(UserWarning, match="wrong values"):
        record = call(length=74)  # rows no longer come in fours, which the kernel is compiled for
    assert victims[0].config == winner != record.config and len(scripted.timed) == count


def test_when_results_must_repeat_no_timing_chooses(scripted):
    winner = call().config
    with convgen.backend("auto"):
        assert call().backend == "triton"
    count = len(scripted.timed)
    torch.use_deterministic_algorithms(True)
    try:
        assert (call().choice, call().config) == ("heuristic", scripted.timed[0]) and winner != scripted.timed[0]
        with convgen.backend("auto"):
            assert (call().backend, call(out=21).backend) == ("torch", "torch")
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(scripted.timed) == count and call().config == winner


@pytest.mark.usefixtures("scripted")
def test_threads_that_meet_a_shape_together_tune_it_once():
    x, weight = tensor(1, 5, 30), tensor(20, 5, 3)

    def on_its_own_stream(_):
        with torch.cuda.stream(torch.cuda.Stream() if x.is_cuda else None):
            return convgen.conv(x, weight).cpu()

    expected = F.conv1d(x, weight).cpu()
    with convgen.trace() as calls, ThreadPoolExecutor(4) as threads:
        for result in threads.map(on_its_own_stream, range(4)):
            torch.testing.assert_close(result, expected)
    assert sorted(record.choice for record in calls) == ["cache", "cache", "cache", "tuned"]


@pytest.mark.usefixtures("scripted")
def test_on_a_disk_that_cannot_be_written_a_bucket_is_still_tuned_once(cache):
    cache.write_text("a file where the folder should be")
    with pytest.warns(UserWarning, match="CONVGEN_CACHE_DIR") as warned:
        assert [call(length=length).choice for length in (71, 73)] == ["tuned", "cache"]
    assert len(warned) == 1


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
@pytest.mark.parametrize(("name", "ran"), [("auto", "torch"), ("triton", "triton")])
def test_under_a_transform_auto_uses_pytorch(scripted, name, ran):
    x, weight = tensor(1, 3, 9), tensor(4, 3, 3)
    with convgen.backend(name), convgen.trace() as calls:
        got = torch.func.grad(lambda x: convgen.conv(x, weight).square().sum())(x)
    torch.testing.assert_close(got, torch.func.grad(lambda x: F.conv1d(x, weight).square().sum())(x))
    assert {call.backend for call in calls} == {ran} and bool(scripted.timed) == (name == "triton")


@pytest.mark.parametrize(
    ("winners", "node"), [([9.0] * 3, "ConvolutionBackward0"), ([9.0, 9.0, 1.0], "ConvolutionBackward")]
)
def test_once_pytorch_has_won_every_pass_its_own_autograd_runs(scripted, monkeypatch, winners, node):
    monkeypatch.setenv("CONVGEN_BACKEND", "auto")
    x, weight, scripted.winners = tensor(1, 3, 9).requires_grad_(), tensor(4, 3, 3).requires_grad_(), list(winners)
    with torch.no_grad():
        convgen.conv(x, weight)
    first = convgen.conv(x, weight)  # the backward passes are still to race
    first.sum().backward()
    assert [type(y.grad_fn).__name__ for y in (first, convgen.conv(x, weight))] == ["ConvolutionBackward", node]


def test_a_race_between_a_checkpoint_and_its_recomputation_changes_nothing_that_is_saved(scripted, monkeypatch):
    monkeypatch.setenv("CONVGEN_BACKEND", "auto")
    x, scripted.torch_seconds = tensor(1, 3, 9).requires_grad_(), 0.5

    def pool(x):
        return convgen.max_pool(x, 2).sin()

    results = [checkpoint(pool, x, use_reentrant=False).sum() for _ in range(2)]
    for result in results:
        torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in (result, F.max_pool1d(x, 2).sin().sum())))


def test_the_drivers_lack_of_memory_is_not_held_against_a_kernel(scripted, monkeypatch):
    def full(_):
        raise RuntimeError("Triton Error [CUDA]: out of memory")

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="could not tune"), pytest.raises(RuntimeError):
        sabotage(patch, full, count=99)
        call()
    assert call(fresh=True).choice == "tuned" and scripted.timed


@pytest.mark.usefixtures("scripted")
def test_results_that_must_repeat_still_avoid_a_kernel_that_was_wrong(monkeypatch):
    victims = sabotage(monkeypatch, lambda tensors: tensors["y"].zero_())
    with pytest.warns(UserWarning, match="wrong values"):
        call()
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    record = call(fresh=True)
    assert record.choice == "heuristic" and record.config != victims[0].config
