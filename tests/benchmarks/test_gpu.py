"""`make gpu`, rehearsed in the interpreter."""

import json
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from benchmarks.gpu import minkunet, rehearsal, report, stages, suite, timings, values, workers
from benchmarks.gpu.ahead import Ahead
from convgen.codegen.planning.target import TARGETS
from convgen.runtime.gpu import device
from convgen.runtime.sparse import casting
from convgen.tools.stopwatch import Stopwatch
from tests import covering
from tests.support import python

pytestmark = pytest.mark.usefixtures("cache")

H100 = TARGETS["sm_90"]
MACHINE = {"device": "a GPU", "code": "1"}


def gpu(path, *items, minutes=9):
    only = [word for item in items for word in ("--only", item)]
    done = python("-m", "benchmarks.gpu", "--interpreter", "--report", path, "--minutes", minutes, *only)
    return done, json.loads(path.read_text()) if path.exists() else None


def states(data):
    return {name: stage["state"] for name, stage in data["stages"].items()}


def test_a_run_with_no_time_passes_nothing(tmp_path):
    done, data = gpu(tmp_path / "gpu.json", minutes=0)
    assert done.returncode == 3 and "passed" not in done.stdout and "again to go on" in done.stdout
    assert list(states(data).items()) == [
        (name, "not reached") for name in ("limits", "values", "workloads", "steps", "fusion", "tests")
    ]
    assert set(data["templates_not_checked"]) == covering.TEMPLATES and not data["items"]


def test_every_stage_runs_in_order_and_a_second_run_goes_on_from_the_report_alone(tmp_path, monkeypatch):
    items = ["limits", "family/sparse_max_pool_0", "bench/sparse_avg_pool", "step/small"]
    done, data = gpu(tmp_path / "gpu.json", *reversed(items))
    assert (done.returncode, list(data["items"]), data["failed"]) == (0, items, []), done.stdout + done.stderr
    assert [name for name, state in states(data).items() if state == "passed"] == ["limits", "steps"]

    limits, family, layer, step = data["items"].values()
    assert {"bandwidth", "l2_bandwidth", "tensor", "launch", "descriptor_on_host"} <= set(limits["limits"])
    assert family["templates"] == ["sparse_pool"] and "sparse_pool" not in data["templates_not_checked"]
    candidates = [one for item in (layer, step) for race in item["races"] for one in race["candidates"]]
    assert len(candidates) > 20 and all(one["seconds"] > 0 for one in candidates)
    assert step["whole_step"]["eager"]["speedup"] > 0 and "no tuning budget" in done.stdout

    monkeypatch.setenv("CONVGEN_CACHE_DIR", str(tmp_path / "another machine"))
    test = "test/tests/runtime/base/test_memo.py"
    done, again = gpu(tmp_path / "gpu.json", *items, test)
    assert done.returncode == 0 and again["items"].pop(test)["said"] == "2 of 2 passed"
    assert again["items"] == data["items"]

    fitted = python("-m", "benchmarks.fit", tmp_path / "gpu.json")
    assert fitted.returncode == 0 and "Timed on interpreter" in fitted.stdout, fitted.stderr


def test_it_overwrites_no_other_file(tmp_path):
    (tmp_path / "mine.json").write_text("{}")
    done, data = gpu(tmp_path / "mine.json")
    assert (done.returncode, data) == (2, {})


def test_after_a_change_old_results_stay_but_do_not_count_and_old_failures_come_first(tmp_path):
    stage = stages.Stage("values", ["good", "bad", "new"], 1)
    before = report.Report(tmp_path / "gpu.json", MACHINE, [stage])
    before.record("good", {"ok": True, "said": ""})
    before.record("bad", {"ok": False, "said": ""})
    assert before.stage_summary(stage)["state"] == "failed" and before.turn("bad") == report.HOPELESS

    after = report.Report(tmp_path / "gpu.json", MACHINE | {"code": "2"}, [stage])
    assert [after.turn(item) for item in stage.items] == [report.AGAIN, report.NEW, report.NEW]
    after.cut_off["new"] += 2
    assert after.turn("new") == report.HOPELESS
    after.record("bad", {"ok": True, "said": ""})
    after.record("new", report.unavailable("no tool"))
    data = json.loads((tmp_path / "gpu.json").read_text())
    assert (states(data), data["pending"], data["items"]["good"]["ok"]) == ({"values": "not reached"}, ["good"], True)
    after.record("good", {"ok": True, "said": ""})
    assert after.stage_summary(stage)["state"] == "passed in part"


OBEY = """
import os, sys, time
for line in sys.stdin:
    eval(line)
    print('{"ok": true, "said": %d}' % os.getpid(), flush=True)
"""


def test_an_item_that_dies_or_hangs_fails_alone_and_one_cut_short_is_not_reached(monkeypatch):
    monkeypatch.setattr(workers, "COMMAND", [sys.executable, "-c", OBEY])
    worker, later = workers.Worker(), time.monotonic() + 600
    first = worker.run("0", 60, later)
    assert worker.run("0", 60, later)["said"] == first["said"]
    assert worker.run("os._exit(1)", 60, later)["said"] == "its process died"
    assert worker.run("time.sleep(99)", 0.1, later)["said"] == "no answer in 0.1 s"
    assert worker.run("time.sleep(99)", 60, time.monotonic() + 0.1) is None
    assert worker.run("0", 60, later)["ok"]
    worker.stop()


def test_an_interruption_fails_no_item(monkeypatch):
    monkeypatch.setattr(workers, "COMMAND", [sys.executable, "-c", OBEY])
    results, started = [], threading.Event()

    def work(worker, item):
        if item == "interrupt":
            started.wait()
            raise KeyboardInterrupt
        worker.run("0", 60, time.monotonic() + 600)
        started.set()
        results.append(worker.run(item, 600, time.monotonic() + 900))

    with pytest.raises(KeyboardInterrupt):
        workers.drain(["interrupt", "time.sleep(999)"], 2, work)
    assert results == [None]


TESTS = """
import os, pathlib, time

def test_first():
    with open("runs", "a") as runs:
        runs.write("x")

def test_second():
    if not os.path.exists("hung"):
        pathlib.Path("hung").touch()
        time.sleep(600)

def test_third():
    assert os.path.exists("mended")
"""


def test_a_test_file_that_time_cut_short_goes_on_with_the_tests_that_have_not_passed(tmp_path, monkeypatch):
    (tmp_path / "test_it.py").write_text(TESTS)
    monkeypatch.setattr(suite, "ROOT", tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(stages.ROOT))
    item, wait = "test/test_it.py", suite.subprocess.Popen.wait

    def until_it_hangs(process, timeout=None):
        while timeout and not (tmp_path / "hung").exists() and process.poll() is None:
            time.sleep(0.05)
        return wait(process, timeout and 0)

    def run():
        found = report.Report(tmp_path / "gpu.json", MACHINE, [])
        suite.run([item], 1, time.monotonic() + 600, found)
        return found.state(item), found.items[item]["said"]

    with monkeypatch.context() as patch:
        patch.setattr(suite.subprocess.Popen, "wait", until_it_hangs)
        assert run() == ("not reached", "1 of 3 passed")
    assert run() == ("failed", "2 of 3 passed, 1 failed, the first: test_it.py::test_third")
    (tmp_path / "mended").touch()
    assert run() == ("passed", "3 of 3 passed") and (tmp_path / "runs").read_text() == "x"


RIGHT, SUMMARY = '{"ok": true, "said": ""}\n', "========= ERROR SUMMARY: 0 errors\n"
BANNER, ONE_ERROR = "========= COMPUTE-SANITIZER\n", "========= ERROR SUMMARY: 1 error\n"
CLEARED = "========= Variable environment CUDA_COREDUMP_FILE is not supported by compute-sanitizer, clearing it\n"


@pytest.mark.parametrize(
    ("output", "ok", "said"),
    [
        (RIGHT * 2 + SUMMARY, True, "no access outside"),
        (BANNER + CLEARED + RIGHT * 2 + SUMMARY, True, "no access outside"),
        (RIGHT * 2 + "========= Invalid __global__ read of size 16 bytes\n" + ONE_ERROR, False, "Invalid __global__"),
        (BANNER + CLEARED + RIGHT * 2 + "========= Lane illegal address\n" + ONE_ERROR, False, "first: Lane illegal"),
        (RIGHT * 2 + ONE_ERROR, False, "1 errors"),
        (RIGHT + SUMMARY, False, "1 of 2"),
        (RIGHT + "========= Error: process didn't terminate successfully\n" + SUMMARY, False, "1 of 2"),
        (RIGHT * 2, False, "did not end"),
        ("========= Error: Device not supported. Please refer to the documentation\n", False, "does not work here"),
        (RIGHT * 2 + "========= The Sanitizer will be disabled\n" + SUMMARY, False, "does not work here"),
    ],
)
def test_the_sanitizer_passes_only_if_it_watched_every_layer(output, ok, said):
    verdict = values.sanitizer_verdict(output, "", 2)
    assert verdict["ok"] == ok and said in verdict["said"]
    assert verdict.get("unavailable", False) == (said == "does not work here")


@pytest.mark.parametrize("right", [True, False])
def test_a_sparse_step_passes_only_with_the_right_scores(right, monkeypatch):
    monkeypatch.setenv("CONVGEN_BACKEND", "torch")
    if not right:  # the reference runs without autocast
        monkeypatch.setattr(
            casting, "under_own_autocast", lambda given: (given | {"x": given["x"].flip(0).float()}, False)
        )
    result = minkunet.measure(timings.stopwatch(), (300, 200), stem=8, stages=((8, 1), (8, 1)))
    assert result["ok"] == right and result["sparse_step"]["convgen"]["seconds"] > 0 and "spconv" in result["said"]
    assert "sparse/minkunet" in stages.stages(on_gpu=True)[3].items


def test_the_families_launch_every_template():
    plans = [plan for name in stages.families() for plan in stages.plans(f"family/{name}", H100)]
    assert {launch.kernel.template for plan in plans for launch in plan.launches} >= covering.TEMPLATES


@pytest.mark.long
def test_an_items_binaries_are_built_before_it_starts(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    ahead, item = Ahead(H100), "family/sparse_max_pool_0"
    ahead.start([item])
    assert ahead.wait(item, time.monotonic() + 600)
    ahead.close()
    built = {path.stem for path in tmp_path.glob("triton/*/*.cubin")}
    assert built == {launch.kernel.name for plan in stages.plans(item, H100) for launch in plan.launches}


def test_an_item_that_cannot_be_planned_ahead_says_so_and_is_not_held_up(capsys):
    ahead = Ahead(H100)
    ahead.start(["step/unknown"])
    assert ahead.wait("step/unknown", time.monotonic() + 600)
    ahead.close()
    assert "Nothing is compiled ahead for step/unknown" in capsys.readouterr().err


@pytest.mark.parametrize(("needed", "heads"), [(50, [16, 32, 64, 64]), (9999, [16, 32, 64, 128, 256, 512, 512])])
def test_the_stopwatch_lengthens_the_head_start_until_the_host_stays_ahead(monkeypatch, needed, heads):
    given = []

    def time_on_stream(_runs, _filler, fills):
        given.append(fills)
        return 1 / fills, fills < needed

    monkeypatch.setattr(device, "time_on_stream", time_on_stream)
    seconds = Stopwatch.seconds(SimpleNamespace(_filler=None), list, rounds=2)
    assert (given, seconds) == (heads, 1 / heads[-1])


PROBES = """
import torch
from benchmarks.gpu import limits
from convgen.codegen.planning.target import TARGETS
from convgen.runtime.gpu import triton_internals
triton_internals.use_stand_in_driver(TARGETS["sm_90"])
words, box = torch.zeros(limits.BLOCK, dtype=torch.int32), torch.zeros(limits.BOX, limits.BOX).half()
described = limits.TensorDescriptor.from_tensor(box, list(box.shape))
print(limits.read_often[(1,)](words, words, 3, 5, limits.BLOCK, num_warps=8).asm["ptx"].count("ld.global.cg.v4"))
print(limits.through_pointers[(1,)](box, box, box, limits.BOX).asm["ptx"].count("cp.async.bulk.tensor"))
print(limits.through_descriptors[(1,)](described, described, box, limits.BOX).asm["ptx"].count("cp.async.bulk.tensor"))
"""


def test_the_probes_of_the_limits_compile_to_what_they_are_meant_to_time():
    done = python("-c", PROBES, without=["TRITON_INTERPRET"])
    assert [int(count) > 0 for count in done.stdout.split()] == [True, False, True], done.stderr


@pytest.mark.long
def test_by_the_stored_compile_times_four_stages_fit_in_their_time_on_16_cores_but_not_on_one():
    assert rehearsal.rehearse(16, 1)[-1][-1] < 60 * rehearsal.GOAL_MINUTES < rehearsal.rehearse(1, 1)[-1][-1]
