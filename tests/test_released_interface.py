"""A program that was written against a release keeps working: names stay, and parameters keep their meaning."""

# ruff: noqa: ARG005 - the lambdas are there for their signatures

import importlib
import json
import pickle
import runpy
import sys

import pytest

from convgen import old_paths
from convgen.cli import main
from convgen.codegen.specs import specfile
from tests import signatures
from tests.support import ROOT

FIXTURES = ROOT / "tests" / "fixtures" / "release_5b7a48b"
RELEASED = json.loads((FIXTURES / "interface.json").read_text())


def still_takes(old, new):
    """A parameter may be added with a default: by keyword, or after the positional ones."""
    if old is None or new is None:
        return old is None
    positional = [one for one in old if "POSITIONAL" in one[1]]
    kept = {one[0]: one for one in new}
    added = [one for one in new if one[0] not in {name for name, *_ in old}]
    return (
        [one[0] for one in new[: len(positional)]] == [one[0] for one in positional]
        and all(name in kept and default in (None, kept[name][2]) for name, _, default in old)
        and all(kept[name][1] in (kind, "POSITIONAL_OR_KEYWORD") for name, kind, _ in old)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def test_every_released_name_takes_the_same_arguments():
    today = signatures.public()
    assert len(RELEASED["names"]) > 500
    assert [
        name for name, old in RELEASED["names"].items() if name not in today or not still_takes(old, today[name])
    ] == []


@pytest.mark.parametrize(
    ("changed", "holds"),
    [
        (lambda x, stride=1, *, flip=False, more=None: 0, True),
        (lambda x, stride=2, *, flip=False: 0, False),
        (lambda x, more=0, stride=1, *, flip=False: 0, False),
        (lambda x, stride=1, *, flip=False, more: 0, False),
        (lambda x, *, stride=1, flip=False: 0, False),
        (lambda x, stride=1: 0, False),
    ],
)
def test_the_comparison_notices_a_break(changed, holds):
    old = signatures.parameters(lambda x, stride=1, *, flip=False: 0)
    assert still_takes(old, signatures.parameters(changed)) == holds


def test_every_released_flag_is_still_offered(capsys):
    for *command, flag in map(str.split, RELEASED["flags"]):
        with pytest.raises(SystemExit):
            main([*command, "--help"])
        assert flag in capsys.readouterr().out.replace(",", " ").split(), (command, flag)


@pytest.mark.parametrize(("old", "new"), old_paths.MOVED.items())
def test_a_module_that_has_moved_is_the_same_one_under_its_old_name(old, new):
    assert importlib.import_module(old) is importlib.import_module(new) and sys.modules[new].__spec__.name == new


@pytest.mark.parametrize("fused", ["", ", residual=True", ", bias=True, residual=True, activation='relu'"])
def test_the_released_manuals_own_schedule_still_runs(fused, tmp_path):
    source = (FIXTURES / "own_schedule.py").read_text()  # it ends in two assertions
    assert "in_channels=4)" in source
    (tmp_path / "schedule.py").write_text(source.replace("in_channels=4)", f"in_channels=4{fused})"))
    runpy.run_path(tmp_path / "schedule.py")


def test_released_specs_and_traces_open_from_a_pickle():
    specs, records = pickle.loads((FIXTURES / "specs.pickle").read_bytes())
    assert specs == specfile.load(FIXTURES.parent / "spec_format_1.toml")
    assert [(one.pass_name, one.spec.table()["activation"], one.spec.epilogue.bias) for one in records] == [
        ("forward", "relu", True)
    ]
