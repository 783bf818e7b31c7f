"""An upgrade keeps each tuned choice and built kernel whose code it did not change."""

import json
import shutil

import pytest

import convgen
from convgen.cli import main
from convgen.codegen import bucket, planner
from convgen.codegen.emit import kernel
from convgen.codegen.planning.target import TARGETS
from convgen.codegen.specs import specfile
from convgen.codegen.step import Step, steps
from convgen.runtime.tuning import cache as stored
from convgen.runtime.tuning import upgrades
from convgen.runtime.tuning.entries import Entry
from tests.scripted import call, candidates, sabotage
from tests.support import ROOT, python

PROGRAM = """
import json, pytest, torch, convgen, my_ops
from tests import scripted
from tests.support import tensor
torch.backends.cudnn.conv.fp32_precision = "ieee"
gpu = scripted.install(pytest.MonkeyPatch())
with convgen.trace() as calls:
    my_ops.block(*(tensor(*shape).requires_grad_() for shape in ((1, 5, 9), (4, 5, 3)))).sum().backward()
    convgen.avg_pool(tensor(1, 2, 30), 5)
print(json.dumps([convgen.__file__, len(gpu.timed), [[one.choice, one.origin, one.config] for one in calls]]))
"""
SPEC = '[ops.block]\nop = "conv"\ndims = 1\nkernel_size = 3\nin_channels = 5\nout_channels = 4\nactivation = "relu"\n'


def test_a_comment_in_every_template_and_source_file_loses_nothing(cache, tmp_path):
    upgraded = shutil.copytree(ROOT / "convgen", tmp_path / "new" / "convgen", ignore=shutil.ignore_patterns("*.pyc"))
    for path in upgraded.rglob("*.jinja"):
        path.write_text(
            "{# A remark. #}\n" + path.read_text().replace("\n    program = ", "\n    # More.\n    program = ")
        )
    for path in (upgraded / "codegen").rglob("*.py"):
        path.write_text(path.read_text() + "# A remark.\n")
    (tmp_path / "ops.toml").write_text(SPEC)
    build = ["build", str(tmp_path / "ops.toml"), "-o", str(tmp_path / "my_ops")]
    assert main(build) == 0

    def run(home, *arguments):
        done = python("-P", *arguments, PYTHONPATH=f"{home}:{tmp_path}:{ROOT}")
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    _, timed, before = json.loads(run(ROOT, "-c", PROGRAM))
    files = {path: path.read_bytes() for path in cache.rglob("*.*")}
    source, timed_again, after = json.loads(run(upgraded.parent, "-c", PROGRAM))
    assert source == str(upgraded / "__init__.py") and timed > 0 == timed_again
    assert after == [["cache", origin.replace("rendered", "cache"), config] for _, origin, config in before]
    assert [origin for _, origin, _ in after] == ["package"] * 3 + ["cache"]
    assert {path: path.read_bytes() for path in cache.rglob("*.*")} == files
    run(upgraded.parent, "-m", "convgen", *build, "--check")


@pytest.fixture
def change(monkeypatch):
    """As an upgrade that changes the code of one template, or of all."""

    def changed(only=None):
        real = kernel.Kernel.code.fget
        monkeypatch.setattr(
            kernel.Kernel, "code", property(lambda one: real(one)[:: -1 if only in (None, one.template) else 1])
        )

    return changed


def test_only_the_candidates_whose_code_changed_race_again(scripted, cache, change):
    winner = call().config
    repacking = [one["config"] for one in candidates(cache) if one["config"].get("repack")]
    assert repacking and winner not in repacking
    scripted.timed, scripted.fastest = [], None
    change("repack")
    assert call(fresh=True).config == winner and scripted.timed == repacking
    assert call(fresh=True).choice == "cache"


def test_a_winner_whose_code_changed_has_beaten_nobody(scripted, monkeypatch, change):
    with convgen.backend("auto"):
        assert call().backend == "triton"
        change()
        with monkeypatch.context() as patch:
            patch.setenv("CONVGEN_TUNE", "off")
            assert (call(fresh=True).backend, call().choice) == ("torch", "heuristic")
        count, scripted.torch_seconds = len(scripted.timed), 0.5
        assert (call(fresh=True).choice, call().backend, len(scripted.timed)) == ("tuned", "torch", 2 * count)


@pytest.mark.usefixtures("scripted")
def test_a_kernel_that_was_wrong_gets_another_chance_once_it_is_mended(monkeypatch, cache, change):
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="wrong values"):
        sabotage(patch, lambda _: None)
        call()
    assert call(fresh=True).choice == "cache" and "dropped" in candidates(cache)[0]
    change()
    assert call(fresh=True).choice == "tuned" and "seconds" in candidates(cache)[0]


def test_a_key_is_made_of_this_data_and_no_other(monkeypatch):
    """Users' entries are named by it. If it must change, they need a migration."""
    spec = convgen.Spec(dims=1, kernel_size=3, stride=2, padding=1, out_channels=4, bias=True, activation="relu")
    problem = Step(spec, (3, 2, 40), tf32=False).problem("forward")
    assert bucket.plain(bucket.bucket(problem)) == {
        "pass": "forward",
        "window": {"axes": [{"size": 3, "stride": 2, "before": 1, "after": 1}]},
        "epilogue": {"bias": True, "activation": {"name": "relu"}},
        "tf32": False,
        "groups": 1,
        "weight": {"buffer": "weight", "shape": [4, 2, 3], "strides": [6, 3, 1], "dtype": "float32"},
        "bias": {"buffer": "bias", "shape": [4], "strides": [1], "dtype": "float32"},
        "sizes": [4, 64],
        "tensors": [["x", 2, "float32", True, "rows"], ["y", 4, "float32", True, "rows"]],
        "whole_rows": True,
    }
    monkeypatch.setattr(stored, "versions", lambda: {"torch": "2.11.0", "triton": "3.6.0"})
    keys = stored.Keys(problem, "sm_90")
    assert (keys.bucket, keys.exact) == ("341ac8f387b1b1390d4582687b4e37b0", "2ba7f88dfa8c1f2ad0119a82c838a6ba")


@pytest.mark.parametrize(
    "name",
    ["narrow_workloads", "sparse_workloads"]
    + [pytest.param(name, marks=pytest.mark.long) for name in ("workloads", "models/efficientnet")],
)
def test_with_no_upgrade_nothing_counts_as_changed(name):
    target = TARGETS["sm_90"]
    for step in (step for spec in specfile.load(ROOT / "benchmarks" / f"{name}.toml") for step in steps(spec)):
        for pass_name, problem in step.needed_problems():
            plans = planner.candidates(problem, target)
            kernels = {launch.kernel.name: launch.kernel.code for plan in plans for launch in plan.launches}
            entry = Entry("", "", "", (), None, None, kernels=kernels)
            assert upgrades.without_changed(entry, problem, target) is entry, (step.spec.name, pass_name)
