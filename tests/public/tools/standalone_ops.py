"""Builds and imports standalone packages, for their tests."""

import importlib
import itertools
import shutil

from convgen.codegen import package
from convgen.runtime.gpu import device
from convgen.tools import standalone
from tests import covering
from tests.support import DEVICE

_numbers = itertools.count()
FUSED = covering.AROUND | {
    "operands of every kind": covering.FUSED | {"bias": True, "residual": True},
    "a prefix and a prologue": covering.NORMED | {"padding": "causal", "prefix": 1, "activation": "tanh"},
    "only added": {"epilogue": "y + skip", "operands": {"skip": ["batch", "channel", "spatial"]}, "residual": True},
    "a bias and a residual": {"bias": True, "residual": True, "padding": "same", "stride": 3},
    "one in both": {"prologue": "x * gain", "epilogue": "y / gain", "operands": {"gain": "channel"}},
}


def imported(folder, monkeypatch):
    """Under a name that no other test has used."""
    name = f"standalone_{next(_numbers)}"
    shutil.copytree(folder, folder.with_name(name))
    monkeypatch.syspath_prepend(folder.parent)
    return importlib.import_module(name)


def built_op(spec, tmp_path, monkeypatch):
    """Of a spec named "op"."""
    package.write(tmp_path / "made", standalone.sources([spec], [device.device_for(DEVICE).target])[0])
    return imported(tmp_path / "made", monkeypatch).op
