"""What a real device does to a race: time runs out, a kernel faults, the machine fails, cuDNN changes."""

import json
import subprocess
from dataclasses import replace

import pytest
import torch

import convgen
from convgen.runtime.gpu import faults, launcher
from convgen.runtime.tuning import cache as stored
from convgen.runtime.tuning import entries
from tests.scripted import ILLEGAL_ACCESS, call, candidates, sabotage

# A race that was cut short


@pytest.mark.parametrize("backend", ["triton", "auto"])
def test_a_later_process_finishes_a_race_that_the_budget_cut_short(scripted, monkeypatch, cache, backend):
    monkeypatch.setenv("CONVGEN_BACKEND", backend)
    monkeypatch.setenv("CONVGEN_TUNE_BUDGET", "1")
    scripted.timing_takes, scripted.fastest = 2.0, 3
    call(out=70)
    assert ["seconds" in one for one in candidates(cache)] == [True] + [False] * 7

    monkeypatch.setenv("CONVGEN_TUNE_BUDGET", "inf")
    record = call(fresh=True, out=70)
    assert scripted.timed == [one["config"] for one in candidates(cache)]  # each of the eight, once
    assert (record.choice, record.config) == ("tuned", scripted.timed[3])
    assert call(fresh=True, out=70).choice == "cache" and len(scripted.timed) == 8


def test_short_budgets_add_up_to_a_whole_race(scripted, monkeypatch, cache):
    monkeypatch.setenv("CONVGEN_TUNE_BUDGET", "1")
    scripted.timing_takes = 2.0
    for count in (1, 2, 3):
        call(fresh=True)
        assert sum("seconds" in one for one in candidates(cache)) == count


def test_a_process_gives_an_unfinished_race_one_turn_for_all_sizes_of_its_bucket(scripted, monkeypatch):
    monkeypatch.setenv("CONVGEN_TUNE_BUDGET", "50")
    scripted.timing_takes = 1.0
    assert [call(length=length).choice for length in (71, 73, 75)] == ["tuned", "cache", "cache"]
    assert len(scripted.timed) == 2


def test_times_on_one_size_are_not_ranked_with_those_on_another(scripted, monkeypatch, cache):
    monkeypatch.setenv("CONVGEN_TUNE_BUDGET", "1")
    scripted.timing_takes = 2.0
    call(length=71)
    monkeypatch.setenv("CONVGEN_TUNE_BUDGET", "inf")
    call(fresh=True, length=127)
    assert scripted.timed[1:] == [one["config"] for one in candidates(cache)]


# A kernel that ruins the context


def poison(monkeypatch, scripted, place, words=ILLEGAL_ACCESS):
    """The candidate at that place in the race faults, and from then on so does every launch."""
    real, launched = launcher.Launcher.__call__, []

    def launch(self, tensors):
        launched.extend([self.plan] * (self.plan not in launched))
        scripted.is_ruined |= launched.index(self.plan) == place
        if scripted.is_ruined:
            raise RuntimeError(words)
        real(self, tensors)

    monkeypatch.setattr(launcher.Launcher, "__call__", launch)
    return launched


@pytest.mark.parametrize("words", [ILLEGAL_ACCESS, "an error that nobody has listed"])
@pytest.mark.parametrize("backend", ["triton", "auto"])
@pytest.mark.parametrize("place", [0, 1])
def test_a_candidate_that_faults_is_the_only_one_on_record(scripted, monkeypatch, cache, place, backend, words):
    monkeypatch.setenv("CONVGEN_BACKEND", backend)
    launched = poison(monkeypatch, scripted, place, words)
    with pytest.raises(faults.DeviceLost, match="Restart the program"):
        call()
    assert len(launched) == place + 1
    (dropped,) = (one for one in candidates(cache) if "dropped" in one)
    assert dropped["config"] == launched[place].config and words in dropped["dropped"]

    scripted.is_ruined = False  # after the restart, that candidate would still fault
    assert (call(fresh=True).choice, call(fresh=True).choice, call().backend) == ("tuned", "cache", "triton")
    assert [one for one in candidates(cache) if "seconds" not in one] == [dropped]


def test_a_candidate_that_faulted_is_not_the_untuned_choice_either(scripted, monkeypatch):
    launched = poison(monkeypatch, scripted, 0)
    with pytest.raises(faults.DeviceLost):
        call()
    scripted.is_ruined = False
    monkeypatch.setenv("CONVGEN_TUNE", "off")
    assert call(fresh=True).config != launched[0].config


def test_a_fault_from_before_the_race_is_laid_to_no_candidate(scripted, cache):
    scripted.is_ruined = True
    with pytest.warns(UserWarning, match="could not tune.*illegal memory access"):
        call()
    assert not list(cache.glob("tuning/*"))


# The machine's faults

C_COMPILER = subprocess.CalledProcessError(1, ["gcc", "__triton_launcher.c"])
PASSING = [
    C_COMPILER,
    RuntimeError("Failed to find C compiler. Please specify via CC environment variable."),
    OSError(28, "No space left on device"),
    ImportError("__triton_launcher.so: file too short"),
    MemoryError(),
    RuntimeError("`ptxas` failed with error code -9"),
]


@pytest.mark.parametrize("error", PASSING, ids=lambda error: type(error).__name__)
def test_a_fault_of_the_machine_is_said_and_never_cached(scripted, monkeypatch, cache, error):
    def fail(_):
        raise error

    monkeypatch.setenv("CONVGEN_BACKEND", "auto")
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match=f"could not tune.*{type(error).__name__}"):
        sabotage(patch, fail, count=99)
        assert call().backend == "torch"
    assert not list(cache.glob("tuning/*"))
    assert call(fresh=True).backend == "triton" and len(scripted.timed) == len(candidates(cache))


def test_a_candidate_whose_compiler_was_killed_races_in_the_next_process(scripted, cache):
    scripted.binaries = {1: ChildProcessError("the compiler's process ended with status -9")}
    with pytest.warns(UserWarning, match="to a later process.*status -9"):
        call()
    assert set(candidates(cache)[1]) == {"schedule", "config"}
    scripted.binaries = {}
    assert call(fresh=True).choice == "tuned" and scripted.timed[-1] == candidates(cache)[1]["config"]


@pytest.mark.parametrize("why", [faults.reason(C_COMPILER), f"RuntimeError: {ILLEGAL_ACCESS}"])
def test_an_entry_that_blames_every_kernel_for_one_fault_is_raced_again(scripted, why):
    """Format 2 has such entries."""
    call()
    (entry,) = stored.read_all()
    dropped = tuple(replace(one, seconds=None, dropped=why) for one in entry.candidates)
    table = replace(entry, candidates=dropped, seconds=None).table() | {"format": 2}
    del table["checksum"], table["rivals"], table["bucket"], table["kernels"]
    stored.path(entry.key, entry.device).write_text(json.dumps(table | {"checksum": entries._checksum(table)}))
    assert [one.complete for one in stored.read_all()] == [False]
    assert call(fresh=True).choice == "tuned" and len(scripted.timed) == 2 * len(dropped)


def test_a_kernel_that_was_wrong_stays_out_though_the_machine_then_ends_the_race(scripted, monkeypatch, cache):
    victims = sabotage(monkeypatch, lambda tensors: tensors["y"].zero_())
    scripted.binaries = {index: ChildProcessError("killed") for index in range(1, 8)}
    with pytest.warns(UserWarning, match="wrong values|could not tune"):
        assert call().config != victims[0].config
    assert "wrong values" in candidates(cache)[0]["dropped"]


# The rival


def test_a_new_rival_on_another_size_races_the_winner_alone_and_both_verdicts_stay(scripted, monkeypatch):
    monkeypatch.setenv("CONVGEN_BACKEND", "auto")
    winner, count = call(length=70).config, len(scripted.timed)
    scripted.torch_seconds = 0.5
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.cudnn, "benchmark", True)
        records = [call(fresh=True, length=90) for _ in range(2)]
    assert [(one.backend, one.choice) for one in records] == [("torch", "tuned"), ("torch", "cache")]
    assert (call(fresh=True).choice, call().config, len(scripted.timed)) == ("cache", winner, count)


@pytest.mark.parametrize(("setting", "value"), [("benchmark", True), ("enabled", False), ("version", lambda: 1)])
def test_a_verdict_holds_only_against_the_cudnn_that_raced(scripted, monkeypatch, setting, value):
    with convgen.backend("auto"):
        assert call().backend == "triton"
        count, scripted.torch_seconds = len(scripted.timed), 0.5
        with monkeypatch.context() as patch:
            patch.setattr(torch.backends.cudnn, setting, value)
            record = call(fresh=setting == "version")  # the others can change while a program runs
            assert (record.backend, record.choice, call(fresh=True).choice) == ("torch", "tuned", "cache")
        assert (call(fresh=setting == "version").backend, call().choice) == ("triton", "cache")
    assert len(scripted.timed) == count  # cuDNN has no say in which generated kernel is fastest
