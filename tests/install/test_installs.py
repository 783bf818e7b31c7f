"""The last commit, installed as a user would and used from a folder outside the checkout.

`make installs` runs these. They see no uncommitted change, and pip fetches setuptools for each build.
"""

import os
import stat
import sys
import tarfile
import zipfile
from collections import Counter
from pathlib import Path

import pytest

from tests.install.environment import Environment, clean_variables, dependencies, succeed
from tests.support import ROOT, write_spec

pytestmark = pytest.mark.long

INTERPRETED = {"TRITON_INTERPRET": "1", "CONVGEN_BACKEND": "triton"}
SPEC = """
[ops.block]
op = "conv"
dims = 1
kernel_size = 5
padding = "causal"
bias = true
activation = "silu"
out_channels = 16
in_channels = 16
dtype = "float32"
shapes = [[2, 16, 20]]
"""
# A program defines `ours` and `theirs`. This prints the records of ours, once values and gradients agree.
COMPARE = """
import json, torch, convgen
import torch.nn.functional as F
torch.manual_seed(0)
x, weight, bias = tensors = [torch.randn(shape, requires_grad=True) for shape in ((2, 16, 20), (16, 16, 5), (16,))]
{program}
with convgen.trace() as calls:
    got = ours()
    got = [got, *torch.autograd.grad(got.square().mean(), tensors)]
expected = theirs()
expected = [expected, *torch.autograd.grad(expected.square().mean(), tensors)]
torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
print(json.dumps([dict(op=one.op, backend=one.backend, origin=one.origin) for one in calls]))
"""
BUILT = """
import my_ops
ours = lambda: my_ops.block(x, weight, bias)
theirs = lambda: F.silu(F.conv1d(F.pad(x, (4, 0)), weight, bias))
"""
DENSE = """
ours = lambda: convgen.max_pool(convgen.conv(x, weight, bias), 2)
theirs = lambda: F.max_pool1d(F.conv1d(x, weight, bias), 2)
"""
SPARSE = """
sites = torch.arange(20) % 3 == 0
from convgen import sparse
ours = lambda: sparse.conv(sparse.from_dense(x * sites), weight, bias, padding=2, sites="input").dense()
theirs = lambda: F.conv1d(x * sites, weight, bias, padding=2) * sites
"""
CONVERTED = """
model = convgen.convert(torch.nn.Sequential(torch.nn.Conv1d(16, 16, 5), torch.nn.MaxPool1d(2)))
weight, bias = tensors[1:] = model.parameters()
ours = lambda: model(x)
theirs = lambda: F.max_pool1d(F.conv1d(x, weight, bias), 2)
"""


def compared(environment, program, **variables):
    return environment.python(COMPARE.format(program=program), **variables)


def ran(records):
    return {(record["op"], record["backend"]) for record in records}


def package_files(folder):
    """Every file under `folder` with its bytes, through symlinks."""
    paths = [Path(parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths if path.suffix != ".pyc"}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    succeed("git", "clone", "--quiet", ROOT, folder)
    return folder


@pytest.fixture(scope="module")
def dist(clone, tmp_path_factory):
    """`build` makes the sdist, and then the wheel from that alone."""
    folder = tmp_path_factory.mktemp("dist")
    succeed(sys.executable, "-m", "build", "--outdir", folder, clone, cwd=folder, env=clean_variables())
    (sdist,), (wheel,) = folder.glob("*.tar.gz"), folder.glob("*.whl")
    return {"sdist": sdist, "wheel": wheel}


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, clone, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp(request.param), dependencies(clone))
    write_spec(environment.work, SPEC)
    source = request.getfixturevalue("dist")["wheel"] if request.param == "wheel" else f"git+{clone.as_uri()}"
    return environment.install(source)


@pytest.fixture(scope="module")
def without_triton(clone, dist, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("without_triton"), dependencies(clone), without=["triton"])
    write_spec(environment.work, SPEC)
    return environment.install("--no-deps", dist["wheel"])  # on Linux, pip would fetch Triton


def test_the_sdist_holds_each_file_of_the_package_once_and_no_link(dist, clone):
    with tarfile.open(dist["sdist"]) as archive:
        assert [member.name for member in archive if not (member.isfile() or member.isdir())] == []
        members = [member for member in archive if member.isfile() and ".egg-info/" not in member.name]
        in_folders = [archive.extractfile(member).read() for member in members if member.name.count("/") > 1]
    assert Counter(in_folders) == Counter(package_files(clone / "convgen").values())


def test_the_wheel_holds_each_file_of_the_package_once_and_no_link(dist, clone):
    with zipfile.ZipFile(dist["wheel"]) as archive:
        members = [member for member in archive.infolist() if ".dist-info/" not in member.filename]
    assert [member.filename for member in members if stat.S_ISLNK(member.external_attr >> 16)] == []
    expected = [f"convgen/{name}" for name in package_files(clone / "convgen")]
    assert sorted(member.filename for member in members) == sorted(expected)


def test_convgen_is_imported_from_the_environment_and_the_checkout_is_out_of_sight(installed):
    file, *path = installed.python("import convgen, json, sys; print(json.dumps([convgen.__file__, *sys.path[1:]]))")
    assert Path(file) == installed.site / "convgen" / "__init__.py"
    assert [entry for entry in path if Path(entry).is_relative_to(ROOT)] == []


def test_the_only_name_that_it_claims_is_convgen(installed):
    (info,) = installed.site.glob("convgen-*.dist-info")
    assert {path.name for path in installed.site.iterdir()} == {"convgen", info.name, "borrowed.pth"}
    assert (info / "top_level.txt").read_text().split() == ["convgen"]
    outside = [line for line in (info / "RECORD").read_text().splitlines() if line.startswith("..")]
    assert [Path(line.partition(",")[0]).name for line in outside] == ["convgen"]  # the command


def test_every_module_template_and_generated_kernel_is_installed(installed, clone):
    files = package_files(installed.site / "convgen")
    assert files == package_files(clone / "convgen")
    assert {"py.typed", "codegen/catalogue.toml", "templates/gemm/gemm.py.jinja", "generated/reduce.py"} <= files.keys()


def test_the_command_builds_a_package_whose_kernels_match_pytorch(installed):
    installed.convgen("build", "ops.toml", "-o", "my_ops")
    records = compared(installed, BUILT, **INTERPRETED)
    assert [(record["backend"], record["origin"]) for record in records] == [("triton", "package")] * 3


def test_the_command_explains_a_spec(installed):
    assert "(16, 16, 5)" in installed.run("convgen", "explain", "ops.toml").stdout


def test_the_command_compiles_for_a_gpu(installed):
    report = installed.convgen("compile", "ops.toml", "--target", "sm_90", "--passes", "forward", "-o", "binaries")
    binaries = [installed.work / "binaries" / launch["binary"] for launch in report["launches"]]
    assert {binary.read_bytes()[:4] for binary in binaries} == {b"\x7fELF"}


def test_a_sparse_call_matches_pytorch(installed):
    assert ran(compared(installed, SPARSE, **INTERPRETED)) == {("sparse_conv", "triton")}


def test_a_converted_model_matches_pytorch(installed):
    assert ran(compared(installed, CONVERTED, **INTERPRETED)) == {("conv", "triton"), ("max_pool", "triton")}


def test_torch_compile_finds_the_backend_before_anything_imports_convgen(installed):
    program = """
import json, torch
compiled = torch.compile(lambda model, x: model(x).relu(), backend="convgen")
import convgen
model, x = convgen.convert(torch.nn.Conv1d(4, 4, 3)), torch.randn(1, 4, 9)
with torch.no_grad(), convgen.trace() as calls:
    torch.testing.assert_close(compiled(model, x), torch.conv1d(x, model.weight, model.bias).relu())
print(json.dumps([(one.backend, one.spec.activation.name) for one in calls]))
"""
    assert installed.python(program, **INTERPRETED) == [["triton", "relu"]]  # only that backend fuses the two


def test_triton_is_asked_for_on_linux_only(clone):
    (triton,) = (requirement for requirement in dependencies(clone) if requirement.name == "triton")
    assert [name for name in ("linux", "darwin", "win32") if triton.marker.evaluate({"sys_platform": name})] == [
        "linux"
    ]


@pytest.mark.parametrize("setting", ["torch", "auto"])
@pytest.mark.parametrize(
    ("program", "ops"),
    [(DENSE, ["conv", "max_pool"]), (SPARSE, ["sparse_conv"]), (CONVERTED, ["conv", "max_pool"])],
    ids=["dense", "sparse", "converted"],
)
def test_without_triton_calls_match_pytorch(without_triton, setting, program, ops):
    assert ran(compared(without_triton, program, CONVGEN_BACKEND=setting)) == {(op, "torch") for op in ops}


def test_without_triton_a_package_builds_and_runs(without_triton):
    without_triton.convgen("build", "ops.toml", "-o", "my_ops")
    assert ran(compared(without_triton, BUILT)) == {("conv", "torch")}


def test_without_triton_the_command_explains_a_spec(without_triton):
    assert "(16, 16, 5)" in without_triton.run("convgen", "explain", "ops.toml").stdout


def test_without_triton_doctor_says_what_works(without_triton):
    report = without_triton.convgen("doctor")
    assert report["versions"]["triton"] == "not installed" and report["checks"]["torch backend"]["works"]
    assert "Triton is not installed" in report["checks"]["compiling for sm_90"]["reason"]


def test_without_triton_a_cache_is_imported_and_listed(without_triton):
    without_triton.convgen("cache", "import", ROOT / "tests" / "fixtures" / "cache_export_format_1.json")
    assert len(without_triton.convgen("cache", "list")["entries"]) == 4


@pytest.mark.parametrize("program", [DENSE, SPARSE, CONVERTED], ids=["dense", "sparse", "converted"])
def test_without_triton_its_backend_names_the_cause(without_triton, program):
    said = without_triton.run("python", "-c", COMPARE.format(program=program), status=1, **INTERPRETED).stderr
    assert "SpecError" in said.splitlines()[-1] and "needs Triton, which is not installed" in said.splitlines()[-1]


def test_without_triton_compile_names_the_cause_and_writes_nothing(without_triton):
    said = without_triton.run("convgen", "compile", "ops.toml", "-o", "binaries", status=2).stderr
    assert "needs Triton, which is not installed" in said and "Traceback" not in said
    assert not (without_triton.work / "binaries").exists()
