"""explain, compile, verify, tune and doctor, as a user runs them."""

import importlib
import json

import pytest
import torch

import convgen
from convgen.cli import main
from convgen.runtime.gpu import launcher
from tests.support import DEVICE, WORKLOADS, python, tensor, write_spec

SPEC = """
[ops.down]
op = "conv"
dims = 1
kernel_size = 3
stride = 2
padding = "same"
out_channels = 20
bias = true
activation = "relu"
dtype = "float16"
layout = "channels_last"
shapes = [[2, 8, 80]]
"""
BARE = (
    '[ops.bare]\nop = "conv_transpose"\ndims = 2\nkernel_size = 2\nstride = 2\ngroups = "depthwise"\noutput_size = 61\n'
)


@pytest.fixture
def run(tmp_path, capsys):
    def command(name, *options, text=SPEC, status=0):
        assert main([name, str(write_spec(tmp_path, text)), *map(str, options)]) == status
        printed = capsys.readouterr()
        return printed.err if status == 2 else json.loads(printed.out) if "--json" in options else printed.out

    return command


def test_explain_gives_shapes_padding_work_and_schedules(run):
    (entry,) = run("explain", "--json")["ops"][0]["shapes"]
    assert (entry["weight_shape"], entry["output_shape"], entry["padding"]) == ([20, 8, 3], [2, 20, 40], [[0, 1]])
    assert (entry["flops"], entry["bytes"]) == (
        2 * 2 * 40 * 20 * 8 * 3,
        2 * (2 * 8 * 80 + 20 * 8 * 3 + 2 * 20 * 40 + 20),
    )
    assert all(plan["modelled_seconds"] > plan["roofline_seconds"] > 0 for plan in entry["passes"].values())
    text = run("explain", text=SPEC + BARE)
    assert "(2, 20, 40)" in text and "gemm" in text and "Add shapes" in text and "none was measured" in text


def test_compile_writes_binaries_and_their_report_and_replaces_only_its_own(run, tmp_path):
    out = tmp_path / "out"
    printed = run("compile", "--target", "sm_80", "-o", out, "--json")
    assert printed == json.loads((out / "report.json").read_text()) and printed["target"] == "sm_80"
    mains = [launch for launch in printed["launches"] if launch["role"] == "main"]
    assert [launch["pass"] for launch in mains] == ["forward", "grad_input", "grad_weight"]
    assert all(launch["issued_flops"] >= launch["flops"] == 76_800 and launch["registers"] for launch in mains)
    assert all((out / launch["binary"]).read_bytes().startswith(b"\x7fELF") for launch in printed["launches"])

    (out / "mine.cubin").write_text("mine")
    printed = run("compile", "--target", "sm_80", "-o", out, "--passes", "forward")
    assert "registers" in printed and "0 of 1 passes have a tuned choice" in printed
    assert sorted(path.name for path in out.iterdir()) == ["down.0.forward.0.cubin", "mine.cubin", "report.json"]


def test_the_spec_file_may_follow_the_passes(tmp_path, capsys):
    spec = str(write_spec(tmp_path, SPEC))
    assert main(["compile", "--json", "--target", "sm_89", "--passes", "forward", "grad_weight", spec]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["target"] == "sm_89" and {one["pass"] for one in printed["launches"]} == {"forward", "grad_weight"}


def test_compile_refuses_before_it_starts(run, tmp_path):
    (tmp_path / "report.json").write_text('{"launches": []}')
    assert "is not convgen's" in run("compile", "-o", tmp_path, status=2)
    assert "is not a folder" in run("compile", "-o", tmp_path / "report.json", status=2)
    assert "is not a folder" in run("compile", "-o", tmp_path / ("x" * 300), status=2)
    assert "Add shapes" in run("compile", text=BARE, status=2)
    assert "'backward' is not known" in run("compile", "--passes", "backward", status=2)
    assert (tmp_path / "report.json").read_text() == '{"launches": []}'


def test_verify_checks_every_pass_and_makes_up_a_shape_where_there_is_none(run):
    checks = run("verify", "--json", text=SPEC + BARE)["checks"]
    assert all(row["ok"] for row in checks)
    assert list(dict.fromkeys((row["op"], row["pass"]) for row in checks)) == [
        *(("down", name) for name in ("forward", "grad_input", "grad_weight", "grad_bias")),
        *(("bare", name) for name in ("forward", "grad_input", "grad_weight")),
    ]


def test_verify_fails_on_a_wrong_kernel(run, monkeypatch):
    monkeypatch.setenv("CONVGEN_TUNE", "on")  # the tuner must not hide it
    real = launcher.Launcher.__call__

    def spoiled(self, tensors):
        real(self, tensors)
        if "weight" in self.plan.main.kernel.template:
            tensors["weight"][0, 0, 0] += 1

    monkeypatch.setattr(launcher.Launcher, "__call__", spoiled)
    assert {line.split()[2] for line in run("verify", status=1).splitlines() if "WRONG" in line} == {"grad_weight"}


def test_verify_finds_its_own_way_to_run_a_large_layer():
    done = python("-m", "convgen", "verify", WORKLOADS, "--only", "dense_hifigan_up", without=["TRITON_INTERPRET"])
    assert done.returncode == 0 and "results match float64" in done.stdout, done.stderr


@pytest.mark.usefixtures("cache")
def test_tune_leaves_nothing_for_real_calls_to_tune(run):
    assert {row["choice"] for row in run("tune", "--json")["results"]} == {"tuned"}
    assert {row["choice"] for row in run("tune", "--json")["results"]} == {"cache"}
    shapes = ((2, 8, 80), (20, 8, 3), (20,))
    tensors = [tensor(*shape, dtype=torch.float16, channels_last=len(shape) > 1).requires_grad_() for shape in shapes]
    with convgen.trace() as calls:
        result = convgen.conv(*tensors, stride=2, padding="same", activation="relu")
        result.backward(torch.ones_like(result))
    assert [call.choice for call in calls] == ["cache"] * 3


def test_doctor_reports_what_works_and_fails_on_a_fault(capsys, monkeypatch):
    monkeypatch.setenv("CONVGEN_TUNE", "sometimes")
    assert main(["doctor", "--json"]) == 1
    printed = json.loads(capsys.readouterr().out)
    broken = {name for name, check in printed["checks"].items() if not check["works"]}
    assert broken == {"settings"} | ({"kernels on a GPU"} if DEVICE.type == "cpu" else set())
    assert printed["versions"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]


def test_tune_refuses_a_cache_that_cannot_be_written(run, cache):
    cache.write_text("a file where the folder should be")
    assert "CONVGEN_CACHE_DIR" in run("tune", status=2)


def test_verify_refuses_what_its_reference_cannot_hold(run):
    text = SPEC.replace('padding = "same"', "padding = 2000000000\ndilation = 2000000000")
    assert "too large for the reference" in run("verify", text=text, status=2)


POOLS = """
[ops.largest]
op = "max_pool"
dims = 2
kernel_size = 2
return_indices = true
shapes = [[2, 3, 6, 8]]

[ops.back]
op = "max_unpool"
dims = 2
output_size = [6, 8]
shapes = [[2, 3, 3, 4]]

[ops.norm]
op = "lp_pool"
dims = 1
kernel_size = 3
p = 3
dtype = "float16"
shapes = [[2, 3, 9]]
"""


@pytest.mark.usefixtures("cache")
def test_pools_are_spec_ops_like_any_other(run, tmp_path, monkeypatch):
    entry = run("explain", "--json", text=POOLS)["ops"][0]["shapes"][0]
    assert (entry["output_shape"], entry["weight_shape"], list(entry["passes"])) == (
        [2, 3, 3, 4],
        None,
        ["forward", "grad_input"],
    )
    assert {row["pass"] for row in run("verify", "--json", text=POOLS)["checks"]} == {
        "forward",
        "grad_input",
        "indices",
    }
    assert len(run("tune", "--json", text=POOLS)["results"]) == 6

    run("build", "-o", tmp_path / "my_pools", text=POOLS)
    monkeypatch.syspath_prepend(tmp_path)
    ops, x = importlib.import_module("my_pools"), tensor(2, 3, 6, 8).requires_grad_()
    with convgen.trace() as calls:
        kept = ops.back(*ops.largest(x))
        kept.backward(torch.ones_like(kept))
    assert torch.equal(kept, x * x.grad) and x.grad.sum() == 2 * 3 * 3 * 4
    assert [(call.origin, call.choice) for call in calls] == [("package", "cache")] * 4


@pytest.mark.parametrize("put", [lambda path: path.write_text("mine"), lambda path: path.symlink_to("nowhere")])
def test_compile_leaves_what_took_the_place_of_a_binary(run, tmp_path, put):
    options = ("compile", "--target", "sm_80", "--passes", "forward", "-o", tmp_path / "out")
    run(*options)
    (binary := tmp_path / "out" / "down.0.forward.0.cubin").unlink()
    put(binary)
    assert "convgen did not write it" in run(*options, status=2)
    assert binary.is_symlink() or binary.read_text() == "mine"


def test_compile_replaces_its_own_binary_that_was_cut_short(run, tmp_path):
    options = ("compile", "--target", "sm_80", "--passes", "forward", "-o", tmp_path / "out")
    run(*options)
    (binary := tmp_path / "out" / "down.0.forward.0.cubin").write_bytes(b"")
    run(*options)
    assert binary.read_bytes().startswith(b"\x7fELF")


def test_a_report_survives_its_terminal(tmp_path):
    spec = write_spec(tmp_path, BARE.replace("bare", '"卷积"'))
    done = python("-m", "convgen", "explain", spec, PYTHONIOENCODING="cp1252")
    assert done.returncode == 0 and done.stdout.startswith("\\u5377\\u79ef: conv_transpose")
    onto_a_full_disk = "import os, convgen.cli; os.dup2(os.open('/dev/full', os.O_WRONLY), 1); exit(convgen.cli.main())"
    done = python("-c", onto_a_full_disk, "explain", spec)
    assert done.returncode == 2 and done.stderr.startswith("convgen: the report cannot be written")
    closed = "import sys, convgen.cli; sys.stdout = sys.stderr = None; exit(convgen.cli.main())"
    assert [python("-c", closed, "explain", path).returncode for path in (spec, tmp_path / "none")] == [0, 2]
