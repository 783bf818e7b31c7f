"""The way to a GPU, without one: calls go through `Gpu` and Triton's real NVIDIA driver to a stub of libcuda."""

import json
import os

import pytest
import torch
from filelock import FileLock

from tests.covering import TEMPLATES
from tests.runtime.stub_cuda import library
from tests.support import python

pytestmark = pytest.mark.skipif(torch.version.hip is not None, reason="the stub is of NVIDIA's driver")

WARM = ["here", "on_new_stream", "in_new_thread", "from_other_gpu"]
COLD = ["first", "first_in_new_thread"]
OF_TABLES = ("sparse_tiles", "sparse_pairs", "sparse_reverse", "sparse_ranks")


def run_over_stub(job, folder, **variables):
    child = python(
        *("-m", "tests.runtime.stub_cuda.child", job, folder / "report.json"),
        without=["TRITON_INTERPRET"],
        **library.build(folder),
        OMP_NUM_THREADS=1,
        CONVGEN_BACKEND="triton",
        CONVGEN_TUNE="off",
        CONVGEN_CACHE_DIR=folder / "cache",
        **variables,
    )
    assert child.returncode == 0, child.stderr
    return json.loads((folder / "report.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One for all of xdist's workers, so that the child runs once."""
    own = tmp_path_factory.getbasetemp()
    shared = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "stub_cuda"
    shared.mkdir(exist_ok=True)
    return shared.resolve()


@pytest.fixture(scope="module")
def report(folder):
    with FileLock(folder / "lock"):
        path = folder / "report.json"
        return json.loads(path.read_text()) if path.exists() else run_over_stub("launches", folder)


def records(report, way):
    return [record for rounds in report["layers"].values() for record in rounds[way]["launches"]]


def passed(done):
    """A tensor map counts as its address."""
    values = (value for record in done["launches"] for value in record["received"]["parameters"])
    return [value["address"] if isinstance(value, dict) else value for value in values]


def test_the_stub_is_the_only_driver_in_the_process(report, folder):
    assert report["drivers"] == [str(folder / "libcuda.so.1")]


@pytest.mark.parametrize("way", COLD + WARM)
def test_every_template_reaches_the_driver_as_planned(report, way):
    assert {record["template"] for record in records(report, way)} == TEMPLATES
    for record in records(report, way):
        assert {key: record["received"][key] for key in record["planned"]} == record["planned"]


@pytest.mark.parametrize("way", COLD + WARM)
def test_only_a_first_launch_searches_for_its_binary(report, way):
    assert {record["warm"] for record in records(report, way)} == {way in WARM}


@pytest.mark.parametrize("way", WARM)
def test_a_relaunch_runs_the_binary_that_triton_would_choose(report, way):
    for again, anew in zip(records(report, way), records(report, "first_in_new_thread"), strict=True):
        for key in ("function", "grid", "block", "shared"):
            assert again["received"][key] == anew["received"][key], again["received"]["name"]


def test_a_relaunch_gets_the_new_result(report):
    for name, rounds in report["layers"].items():
        assert rounds["here"]["result"] != rounds["first"]["result"], name
        assert rounds["here"]["result"] in passed(rounds["here"]), name


def test_a_sparse_relaunch_gets_the_new_count_of_rows(report):
    sparse = [rounds for name, rounds in report["layers"].items() if name.startswith("sparse")]
    assert sparse
    for rounds in sparse:
        assert rounds["first"]["rows"] in passed(rounds["first"])
        assert rounds["first"]["rows"] not in passed(rounds["here"])
        assert rounds["here"]["rows"] in passed(rounds["here"])


def test_the_kernels_of_sites_tables_and_norms_get_each_calls_grid_and_numbers(report):
    own = report["around_passes"]
    assert sum(record["warm"] for record in own) * 2 == len(own) > 30
    for record in own:
        assert {key: record["received"][key] for key in record["planned"]} == record["planned"]


def test_a_launch_takes_the_current_stream_of_its_own_gpu(report):
    streams = {way: {record["received"]["stream"] for record in records(report, way)} for way in WARM}
    assert 0 not in streams.pop("on_new_stream")
    assert set().union(*streams.values()) == {0}


def test_some_kernel_opts_in_to_more_shared_memory(report):
    assert max(record["received"]["shared"] for record in records(report, "first")) > 48 * 1024


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("no_guard_in_new_thread", "CUDA_ERROR_INVALID_CONTEXT"),
        ("only_pytorchs_guard", "CUDA_ERROR_INVALID_CONTEXT"),
        ("no_guard_from_other_gpu", "function->context == current"),
        ("too_little_shared_memory", "dynamic_shared_limit"),
        ("sound", "no error"),
        ("misaligned", "address % 16"),
        ("odd_stride", "strides[axis] % 16"),
        ("empty_axis", "shape[axis] >= 1"),
        ("long_box", "box[axis] <= 256"),
        ("narrow_box", "row_bytes % 16"),
        ("box_wider_than_swizzle", "<< swizzle"),
    ],
)
def test_the_stub_names_each_planted_fault(report, fault, complaint):
    assert complaint in report["faults"][fault]


@pytest.mark.long
def test_the_real_driver_finds_what_the_compilers_processes_built(tmp_path):
    found = run_over_stub("precompiled", tmp_path, TRITON_CACHE_DIR=tmp_path / "triton")
    missed = {name for name, hit in found if not hit}
    # The helper that starts a backward pass does not race, so it compiles where it is called. So do a table's.
    assert missed and all(name.startswith(("epilogue_grad", "reduce", *OF_TABLES)) for name in missed), missed
    assert len(found) > len(TEMPLATES)
