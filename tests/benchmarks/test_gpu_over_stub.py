"""The paths of `make gpu` that the interpreter skips, rehearsed over the stub of libcuda."""

import json
import os

import pytest
import torch

from benchmarks.gpu import stages
from tests.runtime.stub_cuda import library
from tests.runtime.stub_cuda.whole_gpu import NAME
from tests.support import python

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(torch.version.hip is not None, reason="the stub is of NVIDIA's driver"),
]

FAMILY, SANITIZER = "family/sparse_max_pool_0", f"sanitizer/{[*stages.families()].index('sparse_max_pool_0')}"
# It watches nothing. It refuses another command line, and has the real tool's first and last words.
TOOL = """#!/bin/sh
for word in --tool memcheck --report-api-errors no --padding 4096 --launch-timeout 0; do
    [ "$1" = "$word" ] && shift || exit 2
done
[ "$PYTORCH_NO_CUDA_MEMORY_CACHING" = 1 ] || exit 2
echo "========= COMPUTE-SANITIZER"
"$@"
echo "========= ERROR SUMMARY: 0 errors"
"""


def gpu(folder, *items, computes=True):
    """With no binary built yet. Returns the process, its report and its workers' log."""
    (folder / "compute-sanitizer").write_text(TOOL)
    (folder / "compute-sanitizer").chmod(0o755)
    done = python(
        *("-m", "tests.benchmarks.stand_in", "--report", folder / "gpu.json", "--minutes", 60),
        *(word for item in items for word in ("--only", item)),
        without=["TRITON_INTERPRET", "CONVGEN_BACKEND", "CONVGEN_TUNE"],
        **library.build(folder),
        PATH=f"{folder}{os.pathsep}{os.environ['PATH']}",
        OMP_NUM_THREADS=1,
        CONVGEN_CACHE_DIR=folder / "cache",
        TRITON_CACHE_DIR=folder / "triton",
        STAND_IN_COMPUTES="1" * computes,
        STAND_IN_LOG=folder / "log",
    )
    assert "The report is" in done.stdout, done.stdout + done.stderr
    log = [json.loads(line) for line in (folder / "log").read_text().splitlines()]
    return done, json.loads((folder / "gpu.json").read_text()), log


def candidates(result):
    return [one for race in result["races"] for one in race["candidates"]]


def test_each_item_runs_once_on_binaries_that_were_built_ahead(tmp_path):
    items = ["limits", SANITIZER, "bench/sparse_max_pool"]
    done, data, log = gpu(tmp_path, *items)
    assert (done.returncode, list(data["items"])) == (0, items), done.stdout + done.stderr
    assert [line["item"] for line in log] == ["limits", FAMILY, *items[1:]]
    assert data["machine"]["device"] == NAME and f"Timed on {NAME}" in done.stdout

    assert log[0]["compiled"] == ["read_often", "through_pointers", "through_descriptors"]
    assert [name for line in log[1:] for name in line["compiled"]] == []
    assert log[1]["loaded"] and log[-1]["loaded"]

    limits, sanitizer, layer = data["items"].values()
    assert {"bandwidth", "l2_bandwidth", "tensor", "launch", "descriptor_on_host"} <= set(limits["limits"])
    assert sanitizer["said"] == "no access outside a tensor in 1 layers"
    assert layer["gpu"][:2] == ["sm_90", 132] and len(candidates(layer)) > 2
    assert all(one["seconds"] > 0 for one in candidates(layer))
    assert all(race["torch_seconds"] > 0 for race in layer["races"])


def test_every_kind_of_item_passes_and_the_report_can_be_fitted(tmp_path):
    items = ["limits", "family/tma_0", FAMILY, SANITIZER, "layer/sparse_minkunet_up", "ragged/stem/0"]
    items += ["bench/dense_resnet50_1x1", "step/small", "bench_inductor/pool_densenet_avg_pool"]
    done, data, log = gpu(tmp_path, *items)
    assert (done.returncode, set(data["items"])) == (0, set(items)), done.stdout + done.stderr
    assert sorted(line["item"] for line in log) == sorted([*items, FAMILY, "warm/small"])
    assert all(line["ok"] for line in log) and "Nothing is compiled ahead" not in done.stderr

    lines = {line["item"]: line for line in log}
    assert not [name for item in items[1:-2] for name in lines[item]["compiled"]]
    assert lines["step/small"]["cached_graphs"] > 0, "warm/small left nothing that the step could use"
    assert all(data["items"]["step/small"]["whole_step"][way]["speedup"] > 0 for way in ("eager", "compiled"))
    assert "seconds" in data["items"][items[-1]]["layer"]["parts"]["step"]["contenders"]["inductor"]

    fitted = python("-m", "benchmarks.fit", tmp_path / "gpu.json")
    assert fitted.returncode == 0 and f"Timed on {NAME}" in fitted.stdout, fitted.stderr


def test_nothing_passes_where_launches_compute_nothing(tmp_path):
    items = ["limits", FAMILY, SANITIZER, "layer/sparse_max_pool", "ragged/avg_pool/0", "bench/sparse_max_pool"]
    done, data, _ = gpu(tmp_path, *items, "step/small", computes=False)
    assert (done.returncode, data["failed"]) == (1, [*items, "step/small"]), done.stdout + done.stderr
    for item in (items[-1], "step/small"):
        assert {one["dropped"].partition(":")[0] for one in candidates(data["items"][item])} == {"wrong values"}
    assert "sparse_pool" in data["templates_not_checked"]


MIXING = """
import torch
from tests.runtime.stub_cuda import placement
placement.install()

class Makes(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 2)
    backward = staticmethod(lambda _, grad: grad + torch.ones(3))

x = torch.ones(3, device="cuda", requires_grad=True)
for work in (
    lambda: (x + torch.ones(3).to(x.device) + torch.tensor(1.0))[torch.arange(2)].device,
    lambda: x.cpu().sum(0, keepdim=True).device,
    lambda: x + torch.ones(3),
    lambda: torch.randn(3, device=x.device, generator=torch.Generator()),
    lambda: torch.autograd.grad(Makes.apply(x).sum(), x),
):
    try:
        print(work())
    except RuntimeError as error:
        print("refused" if "same device" in str(error) else error)
"""


def test_the_stand_ins_tensors_do_not_mix_with_the_hosts():
    done = python("-c", MIXING, CUDA_VISIBLE_DEVICES="")
    assert done.stdout.split() == ["cuda:0", "cpu", *["refused"] * 3], done.stdout + done.stderr
