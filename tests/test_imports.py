"""Each folder imports only what docs/architecture.md allows it, wherever in a file the import stands."""

import ast
import graphlib
import os
import re
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

OWN = {"codegen", "generated", "runtime", "templates"}
ALLOWED = {
    "codegen": {"codegen", "jinja2"},
    "generated": {"triton"},
    "runtime": {"codegen", "runtime", "torch", "triton", "numpy", "filelock"},
}
# Lowest first. Each of these imports only itself and those before it.
LAYERS = [
    *(f"codegen.{name}" for name in ("errors", "files", "specs", "emit", "planning", "schedules")),
    *(f"codegen.{name}" for name in ("planner", "bucket", "step", "package", "any_size", "standalone")),
    *(f"runtime.{name}" for name in ("base", "tracing", "gpu", "torch_backend", "calls", "tuning", "passes")),
    *(
        f"runtime.{name}"
        for name in (
            "pytorch",
            "repeats",
            "restating",
            "entry",
            "chunks",
            "earlier_pads",
            "streams",
            "sparse",
            "package",
        )
    ),
]
# What other libraries do not promise is used in one file each.
KEEPERS = {"torch": "torch_internals.py", "triton": "triton_internals.py"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def home(name):
    first, _, rest = name.partition(".")
    return rest.partition(".")[0] if first == "convgen" and rest.partition(".")[0] in OWN else first


@pytest.mark.parametrize("folder", ALLOWED)
def test_a_folder_imports_only_what_lies_below_it(folder):
    found = {(home(name), path.name) for path in (ROOT / folder).rglob("*.py") for name in imports(path)}
    assert found and not [pair for pair in found if pair[0] not in ALLOWED[folder] | sys.stdlib_module_names]


@pytest.fixture(scope="module")
def graph():
    """Each module of convgen, with those that it imports."""
    paths = {}
    for folder, _, names in os.walk(ROOT / "convgen", followlinks=True):
        for path in (Path(folder, name) for name in names if name.endswith(".py")):
            paths[".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")] = path
    owners = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports(path)}
        for module, path in paths.items()
    }
    # `convgen` itself only names the others for a type checker, and loads them on first use.
    return {module: found & paths.keys() for module, found in owners.items() if module != "convgen"}


def test_no_modules_import_each_other_in_a_circle(graph):
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 200


def test_imports_go_down_the_layers(graph):
    def layer(module):
        return LAYERS.index(".".join(module.split(".")[1:3]))

    layered = [module for module in graph if module.startswith(("convgen.codegen.", "convgen.runtime."))]
    pairs = [(module, other) for module in layered for other in graph[module]]
    assert len(pairs) > 500 and [(module, other) for module, other in pairs if layer(other) > layer(module)] == []


def test_private_names_of_pytorch_and_triton_stay_in_one_file_each():
    paths = [path for folder in ("runtime", "convgen") for path in (ROOT / folder).rglob("*.py")]
    used = {(name, path.name) for path in paths for name in imports(path)}
    used |= {
        (ast.unparse(node), path.name)
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
    }
    private = {(name, file) for name, file in used if re.match(r"(torch|triton)\b[\w.]*\._[^_]", name)}
    assert private and not [pair for pair in private if KEEPERS[home(pair[0])] != pair[1]]
