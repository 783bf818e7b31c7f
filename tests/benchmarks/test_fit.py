"""The fit of the model of time, to times whose true constants are known."""

import json
from dataclasses import replace

import pytest

from benchmarks import fit
from benchmarks.gpu import stages
from convgen.codegen import planner
from convgen.codegen.planning.target import TARGETS

H100 = TARGETS["sm_90"]
TRUE = fit.todays(H100) | {"tensor_flops": 550e12, "bandwidth": 2.4e12, "launch_seconds": 4e-6}


@pytest.fixture(scope="module")
def races():
    steps = [step for name, step in stages.workloads().items() if name.startswith(("dense_resnet", "thin_resnet"))]
    races = [
        fit.Race(step.spec.name, f"{step.spec.name} {name}", planner.candidates(step.problem(name), H100), ())
        for step in steps
        for name in step.spec.passes
    ]
    return [replace(race, seconds=times) for race, times in zip(races, fit.modelled(races, H100, TRUE), strict=True)]


def test_the_fit_finds_the_rates_that_made_the_times(races):
    found = fit.fit(races, H100)
    for name in ("tensor_flops", "bandwidth", "launch_seconds"):
        assert found[name] == pytest.approx(TRUE[name], rel=0.12), name
    assert found["plain_flops"] == pytest.approx(H100.plain_flops, rel=0.12)  # of which these layers say little


def test_it_counts_the_first_choices_wins_and_what_it_lost(races):
    firsts = [1.0, 1.02, 1.5, 2.0]
    timed = [
        replace(race, seconds=[first * 1e-4] + [1e-4] * (len(race.plans) - 1))
        for race, first in zip(races, firsts, strict=False)
    ]
    lines = fit.lines(timed, H100)
    assert lines[1].split()[:6] == ["today", "4", "50%", "75%", "100%", "38%"]
    assert next(line for line in lines if timed[3].name in line).split()[3] == "100%"


@pytest.mark.parametrize("text", ["", "[]", "{}", json.dumps({"items": {}, "machine": {}})])
def test_a_file_with_no_races_is_refused(tmp_path, text, monkeypatch, capsys):
    (tmp_path / "gpu.json").write_text(text)
    monkeypatch.setattr("sys.argv", ["fit", str(tmp_path / "gpu.json")])
    assert fit.main() == 2 and "make gpu" in capsys.readouterr().err
