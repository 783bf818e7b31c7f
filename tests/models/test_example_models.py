"""The spec files in benchmarks/models are those of examples/models.py."""

from dataclasses import replace

import pytest
import torch

from convgen.codegen.specs import specfile
from tests.support import ROOT, python

pytestmark = pytest.mark.long


def tables(path):
    specs = specfile.load(path)
    if torch.cuda.is_available():  # its group norm gives another layout than a CPU's
        specs = [replace(spec, layout=None, weight_layout=None) for spec in specs]
    return [(spec.name, spec.table(), spec.runs) for spec in specs]


@pytest.mark.parametrize("name", ["resnet50", "convnext", "efficientnet", "decoder"])
def test_a_models_stored_layers_are_those_that_it_runs(tmp_path, name):
    done = python("-m", "convgen", "spec", f"{ROOT / 'examples' / 'models.py'}:{name}", "-o", tmp_path / "ops.toml")
    assert done.returncode == 0, done.stderr
    assert tables(tmp_path / "ops.toml") == tables(ROOT / "benchmarks" / "models" / f"{name}.toml")
    assert name != "resnet50" or "23 convolutions" in done.stdout
