"""Each folder imports only what docs/architecture.md allows it, wherever in a file the import stands."""

import ast
import re
import sys

import pytest

from tests.support import ROOT

OWN = {"codegen", "generated", "runtime", "templates"}
ALLOWED = {
    "codegen": {"codegen", "jinja2"},
    "generated": {"triton"},
    "runtime": {"codegen", "runtime", "torch", "triton", "numpy", "filelock"},
}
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
