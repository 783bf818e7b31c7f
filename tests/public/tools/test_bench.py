"""The benchmark's logic, with a scripted clock."""

import json
import math
import os
import sys

import pytest
import torch

import convgen
from convgen import Spec, SpecError
from convgen.cli import main
from convgen.tools import bench, contenders, stopwatch
from tests.scripted import sabotage
from tests.support import DEVICE, python, write_spec

CEILINGS = {"bandwidth": 1e9, "tensor": 1e12, "tf32": 1e12, "float32": 1e12, "float64": 1e12}


class Clock:
    """Runs each round once, and answers with the time of whichever contender ran."""

    place, model, cache_bytes = DEVICE, "a scripted GPU", 1000

    def __init__(self):
        self.times = {"generated": 1e-3, "auto": 1e-3, "cudnn": 2e-3}
        self.faults, self.seen, self.rounds, self.benchmarking = {}, [], [], set()

    def ceilings(self):
        return CEILINGS

    def seconds(self, prepare):
        self.seen.clear()
        results = [run() for run in prepare()]
        self.rounds.append((self.seen[0][0], sorted(results[0]), [address for _, address in self.seen]))
        return self.times[self.seen[0][0]]

    def peak_bytes(self, _run):
        return 3 * 2**20


@pytest.fixture
def clock(monkeypatch):
    scripted, real = Clock(), contenders.contenders

    def watched(name, contender):
        def run(tensors):
            scripted.seen.append((name, tensors["x"].data_ptr()))
            scripted.benchmarking.add(torch.backends.cudnn.benchmark)
            return scripted.faults.get(name, lambda result: result)(contender(tensors))

        return run

    monkeypatch.setattr(bench, "RUNS_PER_ROUND", 3)
    monkeypatch.setattr(
        contenders, "contenders", lambda *given: {name: watched(name, one) for name, one in real(*given).items()}
    )
    return scripted


def spec(name):
    return Spec(dims=1, kernel_size=3, out_channels=4, bias=True, activation="relu", shapes=[[2, 4, 20]], name=name)


def test_each_part_is_timed_on_rotating_inputs_and_reported_three_ways(clock, tmp_path):
    result = bench.bench([spec("thin_a")], tmp_path, inductor=False, watch=clock)
    parts = [["result"], ["x"], ["bias", "weight"], ["bias", "weight", "x"]]
    assert [(name, keys) for name, keys, _ in clock.rounds] == [(name, keys) for name in clock.times for keys in parts]
    assert all(len(set(addresses)) == 3 for _, _, addresses in clock.rounds)
    assert clock.benchmarking == {True} and not torch.backends.cudnn.benchmark

    forward = result.data["layers"][0]["parts"]["forward"]
    assert forward["speedup"] == 2 and forward["contenders"]["cudnn"] == {"seconds": 2e-3, "peak_bytes": 3 * 2**20}
    assert forward["roofline_seconds"] == pytest.approx(4 * (160 + 48 + 144 + 4) / 1e9)
    assert not result.failed and "thin: 2.00x cuDNN" in "\n".join(result.lines)
    assert json.loads((tmp_path / "bench.json").read_text()) == result.data
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_classes_get_the_geometric_mean_of_their_layers():
    def layer(name, ours):
        times = {"generated": {"seconds": ours}, "auto": {"seconds": ours}, "cudnn": {"seconds": 1.0}}
        return {"op": name, "shape": [1], "parts": {"step": {"roofline_seconds": 0.1, "contenders": times}}}

    means = bench.summarise("", CEILINGS, [layer("dense_a", 1 / 8), layer("dense_b", 2), layer("thin_a", 1)]).data[
        "geometric_means"
    ]
    assert means == {
        "dense": {"layers": 2, "speedup": pytest.approx(2)},
        "thin": {"layers": 1, "speedup": pytest.approx(1)},
    }


@pytest.mark.parametrize(
    ("fault", "note"), [(lambda result: result * 1.01, "wrong values"), (lambda _: 1 / 0, "ZeroDivisionError")]
)
def test_a_wrong_or_failing_contender_gets_no_time(clock, fault, note):
    clock.faults["generated"] = fault
    result = bench.bench([spec("thin_a")], None, inductor=False, watch=clock)
    for row in result.data["layers"][0]["parts"].values():
        assert note in row["contenders"]["generated"]["note"] and row["speedup"] is None
        assert row["contenders"]["cudnn"]["seconds"] == 2e-3
    assert result.failed and result.data["geometric_means"] == {}


def test_a_fallback_to_pytorchs_convolution_is_noticed():
    x = torch.ones(1, 1, 4)
    assert contenders.calls_library(lambda: torch.conv1d(x, x)) and not contenders.calls_library(x.sum)


def test_someone_elses_files_are_refused_before_any_timing(clock, tmp_path):
    (tmp_path / "bench.json").write_text("{}")
    with pytest.raises(SpecError, match="not convgen's"):
        bench.bench([spec("thin_a")], tmp_path, watch=clock)
    assert not clock.rounds


def test_the_interpreter_is_never_benchmarked(tmp_path):
    path = write_spec(
        tmp_path, '[ops.a]\nop = "conv"\ndims = 1\nkernel_size = 1\nout_channels = 1\nshapes = [[1, 1, 1]]'
    )
    done = python("-m", "convgen", "bench", path, TRITON_INTERPRET=1)
    assert done.returncode == 2 and "needs a GPU" in done.stderr


def test_a_pool_has_no_weight_to_time(clock):
    pool = Spec("max_pool", dims=1, kernel_size=2, shapes=[[2, 4, 20]], name="pool_a")
    result = bench.bench([pool], None, inductor=False, watch=clock)
    assert list(result.data["layers"][0]["parts"]) == ["forward", "grad_input", "step"] and not result.failed


def test_a_sparse_layer_is_checked_and_timed_too(clock):
    layer = Spec("sparse_conv", dims=2, kernel_size=2, in_channels=3, out_channels=4, bias=True, rows=20, name="a")
    parts = bench.bench([layer], None, inductor=True, watch=clock).data["layers"][0]["parts"]
    assert [row["speedup"] for row in parts.values()] == [2.0] * 4


def test_every_candidate_is_timed_whatever_the_budget_and_the_report_says_so(clock, scripted, monkeypatch):
    monkeypatch.setenv("CONVGEN_TUNE_BUDGET", "1")
    scripted.timing_takes = 100.0
    result = bench.bench([spec("thin_a")], None, inductor=False, watch=clock)
    candidates = [one for race in result.data["races"] for one in race["candidates"]]
    assert len(candidates) == len(scripted.timed) > 8 and all("seconds" in one for one in candidates)
    assert "no tuning budget" in result.lines[-1] and os.environ["CONVGEN_TUNE_BUDGET"] == "1"


MODEL = """
import torch
def make():
    layers = [torch.nn.Conv1d(2, 2, 3, padding=1, bias=False) for _ in range(3)]
    return torch.nn.Sequential(*layers).eval(), torch.randn(1, 2, 8)
"""


@pytest.fixture
def bench_a_model(clock, scripted, monkeypatch, tmp_path, capsys):  # noqa: ARG001 - its kernels win
    def step_seconds(step):
        with convgen.trace() as calls:
            step()
        return 2e-3 if [record.backend for record in calls] == ["triton"] * 3 else 3e-3

    def run(*options, status=0):
        assert main(["bench", f"{tmp_path / 'net.py'}:make", "--no-inductor", *options]) == status
        return capsys.readouterr().out

    clock.step_seconds = step_seconds
    monkeypatch.setattr(stopwatch, "Stopwatch", lambda: clock)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "net.py").write_text(MODEL)
    return run


def test_a_model_gets_its_layers_and_then_its_step_eager_and_compiled(bench_a_model):
    data = json.loads(bench_a_model("--json"))
    assert [(layer["op"], layer["count"], list(layer["parts"])) for layer in data["layers"]] == [
        ("conv_0", 3, ["forward", "step"])
    ]
    assert data["totals"] == pytest.approx({"cudnn": 6e-3, "auto": 3e-3, "generated": 3e-3})
    assert {way: row["speedup"] for way, row in data["whole_step"].items()} == {"eager": 1.5, "compiled": 1.5}
    assert all(row["difference"] < 1e-5 for row in data["whole_step"].values())


def test_cudnn_searches_from_the_models_first_step_on(bench_a_model, tmp_path):
    check = """
class Net(torch.nn.Sequential):
    def forward(self, x):
        assert torch.backends.cudnn.benchmark
        return super().forward(x)
"""
    (tmp_path / "net.py").write_text(MODEL.replace("torch.nn.Sequential(", "Net(") + check)
    assert "1.50x" in bench_a_model("--steps-only", "--no-compile")


def test_a_step_that_convgen_spoils_gets_no_time(bench_a_model, monkeypatch):
    assert "1.50x" in bench_a_model("--steps-only", "--no-compile")
    sabotage(monkeypatch, lambda tensors: tensors["y"].fill_(math.nan), count=99)
    said = bench_a_model("--steps-only", "--no-compile", status=1)
    assert "not finite where PyTorch's are" in said and "1.50x" not in said


@pytest.mark.parametrize("keys", [{"out_dtype": "int8"}, {"out_dtype": "float16", "moments": "batch", "upsample": 2}])
def test_a_fused_layer_is_checked_and_timed(clock, keys):
    fused = Spec(dims=1, kernel_size=3, out_channels=4, prologue="tanh(x)", shapes=[[2, 4, 9]], name="fused", **keys)
    parts = bench.bench([fused], None, inductor=False, watch=clock).data["layers"][0]["parts"]
    assert len(parts) == (2 if keys["out_dtype"] == "int8" else 4)
    assert all("seconds" in one for part in parts.values() for one in part["contenders"].values())
