"""`convgen cache`, and the way from a model to a process that neither tunes nor compiles."""

import json
import shutil
from dataclasses import replace

import pytest

import convgen
from convgen.codegen.planning.target import TARGETS
from convgen.runtime.tuning import cache as stored
from tests import scripted as scripts
from tests.scripted import call
from tests.support import ROOT, python, write_spec


@pytest.fixture
def exported(scripted, run, tmp_path):
    with convgen.backend("auto"):
        call()
        scripted.torch_seconds = 0.5
        call(out=21)
    run("cache", "export", tmp_path / "choices.json")
    return tmp_path / "choices.json"


@pytest.mark.usefixtures("exported")
def test_list_shows_each_winner_its_time_and_its_margin(run, scripted):
    first, second = run("cache", "list", "--json")["entries"]
    assert (first["winner"], first["config"], first["seconds"], first["speedup"]) == ("triton", scripted.timed[1], 1, 9)
    assert (second["winner"], second["speedup"]) == ("torch", 0.5)
    assert "9.00x" in run("cache", "list") and "conv forward of (1, 5, 70) float32" in run("cache", "list")


def test_clear_removes_only_convgens_files_and_import_brings_the_choices_back(exported, run, cache):
    others = [cache / "notes.txt", cache / "tuning" / "mine.json", cache / "kernels" / "mine.py"]
    for path in others:
        path.write_text("mine")
    assert run("cache", "clear", "--json")["entries"] == 2
    assert sorted(path for path in cache.rglob("*") if path.is_file()) == sorted(others)
    assert run("cache", "import", exported, "--json")["entries"] == 2
    with convgen.backend("auto"):
        records = [call(fresh=True), call(out=21)]
    assert [(record.choice, record.backend) for record in records] == [("cache", "triton"), ("cache", "torch")]


def resealed(data, **changes):
    """With a last entry that is wrong although its checksum is right."""
    last = stored.entries.from_table(data["entries"][-1])
    return json.dumps(data | {"entries": [data["entries"][0], replace(last, **changes).table()]})


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda data: json.dumps(data)[:900], "not whole JSON"),
        (lambda _: "\xff[" * 50_000, "not whole JSON"),
        (lambda data: json.dumps(data["entries"]), "not an export"),
        (lambda data: json.dumps(data | {"format": 2}), "Upgrade convgen"),
        (lambda data: json.dumps(data | {"entries": [*data["entries"], None]}), "entry 3 is refused"),
        (lambda data: json.dumps(data).replace('"torch_seconds": 0.5', '"torch_seconds": 5.0'), "checksum"),
        (lambda data: resealed(data, key="../../outside"), "key is not valid"),
        (lambda data: resealed(data, seconds=float("nan")), "seconds is not valid"),
        (lambda data: resealed(data, gpu=["sm_90", 0, 1]), "gpu is not valid"),
    ],
)
def test_a_bad_import_is_refused_whole(exported, run, cache, damage, said):
    shutil.rmtree(cache)
    exported.write_text(damage(json.loads(exported.read_text())))
    assert said in run("cache", "import", exported, status=2) and not cache.exists()


def test_an_entrys_words_stay_text(exported, run):
    exported.write_text(resealed(json.loads(exported.read_text()), problem="a\x1b[2Jb\nc\ud800"))
    run("cache", "import", exported)
    assert "a?[2Jb?c?" in run("cache", "list")


def test_export_replaces_only_an_export(exported, run, tmp_path):
    run("cache", "export", exported)
    (tmp_path / "mine.json").write_text("{}")
    assert "is not an export" in run("cache", "export", tmp_path / "mine.json", status=2)
    assert "is not an export" in run("cache", "export", tmp_path, status=2)
    assert "cannot be read" in run("cache", "import", tmp_path / "missing.json", status=2)
    assert (tmp_path / "mine.json").read_text() == "{}"


def test_a_cache_in_format_1_is_listed_and_carried(run, cache, tmp_path):
    shutil.copytree(ROOT / "tests" / "fixtures" / "cache_format_1", cache)
    (old,) = run("cache", "list", "--json")["entries"]
    (path,) = cache.glob("tuning/*.json")
    table = json.loads(path.read_text())
    assert (old["config"], old["candidates"]) == (table["config"], table["candidates"])
    run("cache", "export", tmp_path / "old.json")
    run("cache", "clear")
    run("cache", "import", tmp_path / "old.json")
    assert run("cache", "list", "--json")["entries"] == [old]


SPEC = '[ops.a]\nop = "conv"\ndims = 1\nkernel_size = 3\nout_channels = 20\nshapes = [[1, 5, 71], [1, 5, 73]]\n'


def test_tune_times_each_listed_shape_and_finishes_what_a_budget_cut_short(scripted, run, tmp_path):
    scripted.timing_takes = 100.0
    assert call(length=71).choice == "tuned" and not run("cache", "list", "--json")["entries"][0]["complete"]
    command = ("tune", write_spec(tmp_path, SPEC), "--passes", "forward", "--no-tf32", "--json")
    assert [row["choice"] for row in run(*command)["results"]] == ["tuned", "tuned"]
    assert [row["choice"] for row in run(*command)["results"]] == ["cache", "cache"]
    assert [row["complete"] for row in run("cache", "list", "--json")["entries"]] == [True, True]


@pytest.mark.usefixtures("cache")
def test_the_interpreters_times_never_serve_a_gpu(run, tmp_path, monkeypatch):
    scripts.install(monkeypatch).model = "interpreter"
    options = (write_spec(tmp_path, SPEC), "--passes", "forward", "--json")
    run("tune", *options)
    assert {launch["choice"] for launch in run("compile", *options)["launches"]} == {"heuristic"}


MODEL = """
import torch, convgen
def step(place):
    nn = convgen.nn
    model = torch.nn.Sequential(nn.Conv2d(3, 16, 2, stride=2), nn.MaxPool2d(2), nn.Conv2d(16, 16, 2, bias=False))
    model[0].to(memory_format=torch.channels_last)  # so neither layer's weight lies like its input
    with convgen.trace() as calls:
        result = model.to(place, torch.float16)(torch.ones(2, 3, 12, 12, device=place, dtype=torch.float16))
        result.backward(torch.ones_like(result))
        with torch.no_grad():
            model(torch.ones(2, 3, 12, 12, device=place, dtype=torch.float16))
    return calls
"""
SERVE = """
import dataclasses, json, triton
from convgen.codegen.planning.target import TARGETS
from convgen.runtime.gpu import device
from convgen.runtime.gpu import triton_internals
class Gpu(device.Device):
    model, tunes_by_default, target = "scripted", True, dataclasses.replace(TARGETS["sm_90"], multiprocessors=3)
hits, grids = [], []
triton_internals.use_stand_in_driver(Gpu.target, grids.append)
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
device.device_for = lambda _: Gpu()
print(json.dumps([[(record.choice, record.config) for record in step("cpu")], hits, len(grids)]))
"""


@pytest.mark.usefixtures("cache")
def test_after_tune_export_import_and_compile_a_process_neither_tunes_nor_compiles(run, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    scope = {}
    exec(MODEL, scope)
    spec = write_spec(tmp_path, scope["step"]("meta").to_spec())
    gpu = scripts.install(monkeypatch, replace(TARGETS["sm_90"], multiprocessors=3))
    gpu.seconds = lambda *_, **__: gpu.timed.append(None) or 1 / len(gpu.timed)  # the model's last guess wins
    winners = [row["config"] for row in run("tune", spec, "--json")["results"]]
    run("cache", "export", tmp_path / "choices.json")

    monkeypatch.setenv("CONVGEN_CACHE_DIR", str(tmp_path / "image"))
    run("cache", "import", tmp_path / "choices.json")
    launches = run("compile", spec, "--json")["launches"]
    assert {launch["choice"] for launch in launches if launch["role"] == "main"} == {"cache"}

    done = python("-c", MODEL + SERVE, without=["TRITON_INTERPRET"])
    assert done.returncode == 0, done.stderr
    records, hits, launched = json.loads(done.stdout)
    assert len(records) == 10 and all(choice == "cache" and config in winners for choice, config in records)
    assert launched >= len(hits) >= 8 and all(hits)
