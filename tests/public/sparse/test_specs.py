"""Sparse ops as spec ops: built, explained, verified, tuned, cached and compiled."""

import importlib
import json

import pytest
import torch

import convgen
import convgen.compat.minkowski as ME
from convgen import sparse
from convgen.cli import main
from convgen.codegen import planner
from convgen.codegen.specs import specfile
from convgen.codegen.step import steps
from convgen.runtime.gpu import device
from convgen.runtime.gpu.launcher import Launcher
from convgen.runtime.tuning.trial import Trial
from convgen.sparse import functions
from convgen.tools import samples, sparse_samples
from tests.support import DEVICE, assert_close, tensor, write_spec

SPEC = """
[ops.down]
op = "sparse_conv"
dims = 2
kernel_size = 3
stride = 2
padding = "same"
bias = true
activation = "relu"
out_channels = 5
shapes = [[2, 3, 9, 12]]
rows = 60

[ops.up]
op = "sparse_conv_transpose"
dims = 1
kernel_size = 2
stride = 2
sites = "given"
in_channels = 8
groups = "depthwise"
weight_layout = "taps_first"
dtype = "bfloat16"
rows = 30

[ops.peaks]
op = "sparse_max_pool"
dims = 3
kernel_size = 2
return_indices = true
shapes = [[1, 2, 4, 5, 6]]
"""


@pytest.fixture
def run(capsys):
    def command(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return command


def test_explain_and_verify(tmp_path, run):
    spec = write_spec(tmp_path, SPEC)
    (down,) = run("explain", spec)["ops"][0]["shapes"]
    assert (down["rows"], down["output_shape"], down["passes"]["grad_weight"]["schedule"][:6]) == (
        60,
        [2, 5, 5, 6],
        "sparse",
    )
    checks = run("verify", spec)["checks"]
    assert len(checks) >= 10 and all(check["ok"] for check in checks)


def test_a_built_package(tmp_path, run, monkeypatch):
    run("build", write_spec(tmp_path, SPEC), "-o", tmp_path / "sparse_ops")
    monkeypatch.syspath_prepend(tmp_path)
    ops, weight, bias = importlib.import_module("sparse_ops"), tensor(5, 3, 3, 3).requires_grad_(), tensor(5)
    x, coarse = sparse.from_dense(tensor(1, 3, 4, 4)), sparse.from_dense(tensor(1, 8, 3, dtype=torch.bfloat16))
    with convgen.trace() as calls:
        result = ops.down(x, weight, bias)
        result.features.sum().backward()
        fine = sparse.from_dense(tensor(1, 1, 6))
        assert ops.up(coarse, tensor(8, 1, 2, dtype=torch.bfloat16), fine).sites is fine.sites
    assert [call.origin for call in calls] == ["package"] * 3
    assert_close(result.dense(), convgen.conv(x.dense(), weight, bias, stride=2, padding="same", activation="relu"))
    with pytest.raises(convgen.SpecError, match="bias is None"):
        ops.down(x, weight, None)


def test_a_trace_of_minkowski_layers_is_a_spec_whose_tuning_serves_them(scripted, tmp_path, run):
    layer = ME.MinkowskiConvolution(16, 20, 3, dimension=1).to(DEVICE)

    def call(rows):
        coords = torch.stack([torch.zeros(rows), torch.arange(rows) * 1.5 - 9], 1)
        x = ME.SparseTensor(tensor(rows, 16), coords)
        with convgen.trace() as calls, torch.no_grad():
            result = layer(x).F
            with convgen.backend("torch"):
                assert_close(result, layer(x).F)
        return calls

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONVGEN_TUNE", "off")
        spec = write_spec(tmp_path, call(100).to_spec())
    assert [row["choice"] for row in run("tune", spec, "--passes", "forward", "--no-tf32")["results"]] == ["tuned"]
    timed = len(scripted.timed)
    functions._ops.clear()
    assert {call(rows)[0].choice for rows in (1, 90, 127, 128, 129, 300)} == {"cache"} and len(scripted.timed) == timed


def test_a_first_call_tunes_on_its_own_table(scripted):
    x, weight = sparse.from_dense(tensor(1, 16, 30)), tensor(20, 16, 3)
    functions._ops.clear()
    with convgen.backend("auto"), convgen.trace() as calls:
        result = sparse.max_pool(sparse.conv(x, weight.requires_grad_()), 2)
        result.features.sum().backward()
    assert [(call.backend, call.choice) for call in calls] == [("triton", "tuned")] * 4 and scripted.timed
    assert_close(result.dense(), torch.max_pool1d(torch.conv1d(x.dense(), weight), 2))
    functions._ops.clear()


def test_one_plan_serves_other_row_counts_with_their_bias_and_activation():
    weight, bias = tensor(3, 2, 3).requires_grad_(), tensor(3).requires_grad_()
    for length in (1, 100, 37):
        x = tensor(1, 2, length)
        got = sparse.conv(sparse.from_dense(x), weight, bias, padding=1, activation="silu").features
        expected = torch.nn.functional.silu(torch.conv1d(x, weight, bias, padding=1))
        for one, other in zip(*(torch.autograd.grad(y.sum(), (weight, bias)) for y in (got, expected)), strict=True):
            assert_close(one, other)


LAYERS = {
    "whole steps": {"op": "sparse_conv", "in_channels": 32, "out_channels": 40, "dtype": "float16", "residual": True},
    "folded": {"op": "sparse_conv", "in_channels": 6, "out_channels": 18, "groups": 2, "bias": True},
    "depthwise": {"op": "sparse_conv", "in_channels": 20, "out_channels": 40, "groups": "depthwise"},
    "mean": {"op": "sparse_avg_pool", "in_channels": 40, "stride": 1},
    "max": {"op": "sparse_max_pool", "in_channels": 40, "stride": 1},
}


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("name", LAYERS)
def test_every_candidate_on_a_ragged_table(name):
    (step,) = steps(convgen.Spec(**LAYERS[name], dims=2, kernel_size=2, rows=90), tf32=False)
    step, call = samples.realised(step, DEVICE), samples.call(step, DEVICE)
    assert step.result_rows > 128
    for pass_name in step.spec.passes:
        trial = Trial(call, problem := step.problem(pass_name))
        for plan in planner.candidates(problem, device.device_for(DEVICE).target):
            assert trial.error(Launcher(plan)) <= 1, (pass_name, plan.config)


@pytest.mark.parametrize("shape", [(1, 1, 50), (2, 1, 5, 5), (1, 1, 2, 100, 3), (1, 1, 2**20, 2**20, 9)])
def test_drawn_sites_are_distinct_even_where_they_fill_the_shape(shape):
    assert len(sparse_samples.surface(shape, 50, DEVICE).coords.unique(dim=0)) == 50


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('op = "conv"\nrows = 5', "rows = 5 does not apply to conv"),
        ('op = "sparse_conv"\npadding_mode = "reflect"', "does not apply to sparse_conv"),
        ('op = "sparse_max_pool"\nshapes = [[1, 1, 4]]\nrows = 5', "rows = 5 do not fit"),
        ('op = "sparse_max_pool"\nshapes = [[1, 1, 4]]\nsites = "input"', "needs a result of the input's shape"),
    ],
)
def test_a_bad_spec_names_its_cause(tmp_path, keys, message):
    with pytest.raises(convgen.SpecError, match=message):
        specfile.load(write_spec(tmp_path, f"[ops.a]\ndims = 1\nkernel_size = 3\n{keys}\n"))


def test_sites_that_no_window_meets_are_not_tuned(tmp_path, capsys):
    keys = "dims = 2\nkernel_size = 1\nstride = 50\npadding = [[-20, 0], 0]\nshapes = [[1, 2, 100, 100]]\nrows = 5"
    assert main(["tune", str(write_spec(tmp_path, f'[ops.a]\nop = "sparse_max_pool"\n{keys}'))]) == 2
    assert "no window meets the 5 sites" in capsys.readouterr().err
