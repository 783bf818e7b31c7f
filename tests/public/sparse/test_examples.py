import runpy
import sys

import pytest

import convgen
from tests.support import ROOT


def example(name):
    return runpy.run_path(ROOT / "examples" / f"{name}.py")["main"]


def test_the_eeg_recording_both_ways_with_its_plot(tmp_path, capsys):
    with convgen.backend("auto"):
        example("eeg")(tmp_path / "eeg.png")
    # Of 247 windows of 4 steps, 22 + 9 + 22 hold nothing but a gap.
    assert capsys.readouterr().out.splitlines() == [
        "kernel (1, 10): (2, 1, 62, 1000) -> (2, 1, 62, 991)",
        "kernel (62, 1): (2, 1, 62, 1000) -> (2, 1, 1, 1000)",
        "native network: (2, 2, 1, 247), with sites at 193 time steps",
        "Minkowski network: (2, 2, 1, 247), with sites at 193 time steps",
    ]
    assert (tmp_path / "eeg.png").read_bytes().startswith(b"\x89PNG")


def test_the_eeg_networks_on_generated_kernels():
    with convgen.trace() as calls:
        example("eeg")(electrodes=2)
    assert [call.backend for call in calls] == ["triton"] * 18


@pytest.fixture
def minkunet():
    yield example("minkunet")
    for name in [name for name in sys.modules if name.startswith("MinkowskiEngine")]:
        del sys.modules[name]


def test_a_minkunet_learns(minkunet):
    with convgen.backend("auto"):
        losses = minkunet(steps=10, side=12)
    assert losses[-1] < losses[0] / 3


def test_a_minkunet_on_generated_kernels_follows_pytorchs_operators(minkunet):
    small = {"steps": 2, "side": 4, "widths": (16, 16), "stem": 3}
    with convgen.trace() as calls:
        losses = minkunet(**small)
    assert {call.backend for call in calls} == {"triton"}
    with convgen.backend("torch"):
        assert losses == pytest.approx(minkunet(**small), rel=1e-3)
