"""Rendered source: current in generated/, keyed by what shapes it, and as tidy as if written by hand."""

import dataclasses
import re
import shutil
import subprocess

import pytest

from convgen import Spec
from convgen.codegen import package, step
from convgen.codegen.emit import code, kernel
from convgen.codegen.specs import specfile
from convgen.codegen.specs.epilogue import ACTIVATIONS
from tests import random_specs
from tests.support import ROOT, python


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    specs = [random_specs.draw(seed, dims=1 + seed % 6).spec for seed in range(60)]
    specs += [random_specs.draw(seed, "few", dims=1 + seed % 4).spec for seed in range(12)]
    specs += [random_specs.draw(seed, op, dims=1 + seed % 6).spec for op in random_specs.POOLS for seed in range(12)]
    activations = [*ACTIVATIONS, ("elu", 1e20), *[None] * len(specs)]
    specs = [dataclasses.replace(s, name=f"op{i}", activation=activations[i]) for i, s in enumerate(specs)]
    folder = tmp_path_factory.mktemp("built") / "varied"
    package.write(folder, package.sources(specs))
    return folder


def test_generated_is_not_stale():
    wanted = package.sources(specfile.load(ROOT / "codegen" / "catalogue.toml"), bind=False)
    assert package.differences(ROOT / "generated", wanted) == [], "run `make generated`"


@pytest.mark.parametrize("command", [["check"], ["format", "--check"]], ids=["linter", "formatter"])
def test_kernels_of_every_rank_pass_ruff(varied, command):
    ruff = pytest.importorskip(
        "ruff.__main__", reason="a machine that only runs the tests may lack ruff"
    ).find_ruff_bin()
    arguments = [ruff, *command, "--no-cache", "--config", ROOT / "pyproject.toml", varied]
    done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-3000:]


def test_kernels_import_only_triton_and_hold_no_idle_arithmetic(varied):
    for path in varied.glob("[!_]*.py"):
        text = path.read_text()
        assert re.findall(r"^(?:import|from) (\w+)", text, re.M) == ["triton", "triton"]
        assert not re.search(r"(\* 1|[+-] 0|// 1|% 1)(?![\d./e]| /)", text), path.name


def test_source_stays_as_short_for_4096_taps_as_for_9():
    def lengths(size):
        spec = Spec(dims=2, kernel_size=size, padding="same", groups="depthwise")
        return {item.template: item.render().count("\n") for item in step.kernels(spec)}

    small, large = lengths(3), lengths(64)
    assert all(large[template] <= lines + 5 for template, lines in small.items() if template in large)
    assert {"gemm", "gemm_weight", "depthwise"} <= large.keys()


@pytest.mark.parametrize(
    ("edited", "changed"),
    [
        ("templates/gemm/gemm.py.jinja", {"gemm"}),
        ("codegen/emit/pointwise.py", {"gemm", "reduce"}),
        ("codegen/specs/epilogue.py", {"gemm", "reduce"}),
        ("codegen/emit/kernel.py", {"gemm", "reduce"}),
        ("codegen/planner.py", set()),
    ],
)
def test_a_key_changes_with_all_that_shapes_the_text(monkeypatch, tmp_path, edited, changed):
    def keys():
        kernel._generator_digest.cache_clear()
        kernel._python_digest.cache_clear()
        return {template: kernel.Kernel.of(template).key for template in ("gemm", "reduce")}

    before = keys()
    for folder in ("templates", "codegen"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    with (tmp_path / edited).open("a") as file:
        file.write("\n")
    with monkeypatch.context() as patch:
        patch.setattr(kernel, "TEMPLATES", tmp_path / "templates")
        patch.setattr(kernel, "_CODEGEN", tmp_path / "codegen")
        after = keys()
    assert keys() == before
    assert {template for template in before if after[template] != before[template]} == changed


@pytest.mark.parametrize(
    ("edit", "is_same"),
    [
        (lambda text: text.replace("\n", "  # a remark\n\n"), True),
        (lambda text: text.replace('"""', '"""More. ', 1), True),
        (lambda text: text.replace("tl.store(", "tl.store(\n"), True),
        (lambda text: text.replace(" + ", " - "), False),
        (lambda text: text.replace("@triton.jit", "@triton.other"), False),
        (lambda text: text + "print()\n", False),
        (lambda text: text[: text.index("tl.store") + 9], False),
    ],
)
def test_a_kernel_is_known_by_its_code_alone(edit, is_same):
    one = kernel.Kernel.of("reduce")
    assert edit(one.render()) != one.render() and (code.digest(edit(one.render())) == one.code) == is_same


@pytest.mark.parametrize(
    ("exempt", "parameters", "is_same"),
    [
        ("range(1, 3)", "x_ptr, size, rows, stride, BLOCK: tl.constexpr", True),
        ("range(0, 2)", "rows, size, BLOCK: tl.constexpr, stride, x_ptr", True),
        ("range(1, 3)", "x_ptr, rows, stride, size, BLOCK: tl.constexpr", False),
        ("range(1, 4)", "x_ptr, rows, size, stride, BLOCK: tl.constexpr", False),
        ("range(1, 3)", "x_ptr, rows, size, stride, BLOCK", False),
        ("range(1, 3)", "x_ptr, rows, size, stride, BLOCK: tl.constexpr, unused", False),
        ("range(1, 3)", "x_ptr, rows, size, stride, BLOCK: tl.constexpr = 1", False),
        ("range(1, 3), debug=True", "x_ptr, rows, size, stride, BLOCK: tl.constexpr", False),
    ],
)
def test_the_kinds_of_parameters_count_and_their_order_does_not(exempt, parameters, is_same):
    form = "@triton.jit(do_not_specialize={})\ndef one({}):\n    tl.store(x_ptr + rows * stride, size + BLOCK)\n"
    usual = code.digest(form.format("range(1, 3)", "x_ptr, rows, size, stride, BLOCK: tl.constexpr"))
    other = code.digest(form.format(exempt, parameters))
    assert usual and other and (other == usual) == is_same


def test_the_generator_needs_neither_torch_nor_triton(tmp_path):
    program = (
        "import sys; from convgen.cli import main; "
        f"assert main(['build', {str(ROOT / 'examples' / 'ops.toml')!r}, '-o', {str(tmp_path / 'ops')!r}]) == 0; "
        f"assert main(['explain', {str(ROOT / 'examples' / 'ops.toml')!r}]) == 0; "
        "assert not {'torch', 'triton'} & set(sys.modules)"
    )
    assert (done := python("-c", program)).returncode == 0, done.stderr
