"""Row counts change with every batch. One plan serves them all, so nothing races or compiles after the first steps."""

import enum
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import convgen
from benchmarks import sparse_counts, sparse_models
from convgen import sparse
from convgen.codegen import planner
from convgen.codegen.planning.target import TARGETS
from convgen.codegen.step import steps
from convgen.compat.spconv import pytorch as spconv
from convgen.runtime.gpu import device
from convgen.runtime.gpu.launcher import Launcher
from convgen.runtime.sparse.op import SparseOp
from convgen.runtime.sparse.tiers import Tiers
from convgen.sparse import functions
from tests.support import DEVICE, assert_close, tensor


@pytest.fixture(autouse=True)
def new_ops():
    functions._ops.clear()
    yield
    functions._ops.clear()


def choosing(wanted):
    """The planner offers only such plans, where there are any."""
    real = planner.candidates

    def candidates(problem, target):
        return [plan for plan in planner.plans(problem, TARGETS["sm_90"]) if wanted(plan)][-1:] or real(problem, target)

    return mock.patch.object(planner, "candidates", mock.Mock(side_effect=candidates))


def is_a_stem(plan):
    return plan.schedule == "sparse_stem"


PLANS = {
    "whole": (16, 16, 3, 1, lambda plan: plan.schedule == "sparse_gemm"),
    "split": (96, 10, 9, 1, lambda plan: plan.schedule == "sparse_split"),
    "stem": (3, 20, 19, 1, is_a_stem),
    "wider stem": (6, 70, 9, 1, is_a_stem),
    "depthwise": (8, 8, 3, 8, lambda plan: plan.schedule == "sparse_depthwise"),
}


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name == "wider stem")) for name in PLANS]
)
def test_the_plans_of_a_first_call_serve_more_rows_and_fewer(name):
    inputs, outputs, size, groups, wanted = PLANS[name]
    weight, bias = tensor(outputs, inputs // groups, size).requires_grad_(), tensor(outputs).requires_grad_()
    with (
        choosing(wanted) as asked,
        mock.patch.object(Launcher, "__call__", autospec=True, side_effect=Launcher.__call__) as launched,
    ):
        for rows in (40, 290, 1):
            dense = tensor(1, inputs, 2 * rows + 1) * (torch.arange(2 * rows + 1, device=DEVICE) % 2)
            order, sorted_x = torch.randperm(rows), sparse.from_dense(dense)
            x = sparse.SparseTensor(sorted_x.features[order].requires_grad_(), sorted_x.coords[order], dense.shape[2:])
            keys = {"padding": "same", "dilation": 2, "groups": groups}
            y, mean, _ = sparse.conv(x, weight, bias, **keys, activation="silu", moments="batch", sites="input")
            expected = F.silu(F.conv1d(x.dense().double(), weight.double(), bias.double(), **keys))[0].T[x.coords[:, 1]]
            assert_close(y.features, expected)
            assert_close(mean, expected.mean(0))
            grad, leaves = torch.randn_like(y.features), (x.features, weight, bias)
            ours, theirs = (
                torch.autograd.grad(y.features, leaves, grad),
                torch.autograd.grad(expected, leaves, grad.double()),
            )
            for one, other in zip(ours, theirs, strict=True):
                assert_close(one, other.double(), "gradient")
    assert asked.call_count == 3 and any(wanted(call.args[0].plan) for call in launched.call_args_list)


@pytest.mark.usefixtures("checked")
def test_in_a_stems_weight_gradient_a_nan_reaches_only_the_taps_that_meet_it():
    x, weight = sparse.from_dense(torch.ones(1, 1, 3, device=DEVICE)), tensor(1, 1, 9).requires_grad_()
    with choosing(is_a_stem), convgen.trace() as calls:
        y = sparse.conv(x, weight, padding=4, sites="input").features
        y.backward(y.new_tensor([[math.nan], [1], [1]]))
    assert (
        weight.grad.flatten().nan_to_num(9).tolist() == [0, 0, 1, 2, 9, 9, 9, 0, 0]
        and calls[1].schedule == "sparse_stem"
    )


@pytest.mark.parametrize(
    ("keys", "schedules"),
    [
        (
            {"in_channels": 3, "out_channels": 32, "kernel_size": 5, "rows": 200_000},
            ["sparse_stem", "sparse_gemm", "sparse_stem"],
        ),
        (
            {"in_channels": 256, "out_channels": 256, "kernel_size": 3, "rows": 2_000},
            ["sparse_split", "sparse_split", "sparse_gemm"],
        ),
        ({"in_channels": 256, "out_channels": 256, "kernel_size": 3, "rows": 70_000}, ["sparse_gemm"] * 3),
    ],
)
def test_the_first_choice_on_an_h100(keys, schedules):
    (step,) = steps(convgen.Spec("sparse_conv", dims=3, padding="same", sites="input", dtype="bfloat16", **keys))
    plans = [planner.candidates(step.problem(name), TARGETS["sm_90"])[0] for name in step.spec.passes]
    assert [plan.schedule for plan in plans] == schedules


def test_a_networks_levels_get_tiers_of_their_own_and_later_counts_get_none():
    tiers = Tiers()
    assert [tiers.serving(rows).rows for rows in (100_000, 25_000, 130_000, 6_000)] == [100_000, 25_000, 100_000, 6_000]
    assert [tiers.serving(rows).rows for rows in (1, 900_000, 20_000, 10**7)] == [6_000, 100_000, 25_000, 10**7]


def test_training_stops_racing_though_its_rows_pass_into_other_buckets(scripted):
    weight, timed = tensor(16, 16, 1).requires_grad_(), []
    for rows in (900, 1100, 2500, 50):
        dense = tensor(1, 16, rows)
        with convgen.backend("auto"):
            y = sparse.conv(sparse.from_dense(dense), weight).dense()
        assert_close(y, F.conv1d(dense.double(), weight.double()))
        y.sum().backward()
        timed.append(len(scripted.timed))
    assert timed[0] > 2 and len(set(timed)) == 1


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the counts come from the interpreter")
def test_after_a_few_steps_a_network_launches_no_new_binary():
    model, known, news = sparse_models.spconv_minkunet(spconv, 16, ((16, 1), (64, 1), (64, 1), (16, 1))), set(), []
    with mock.patch.object(Launcher, "__call__", autospec=True, side_effect=Launcher.__call__) as launched:
        for seed, sites in enumerate((3000, 5000, 2500, 4000, 200, 14_000, 900)):
            coords, shape = sparse_models.rooms(sites, seed)
            with sparse_counts.counting():
                model(torch.zeros(len(coords), 3), coords, shape).sum().backward()
            binaries = {
                repr(launch.variant) for call in launched.call_args_list for launch in call.args[0].plan.launches
            }
            news.append(len(binaries - known))
            known |= binaries
    assert news[0] > 20 and not any(news[4:])


def test_where_results_must_repeat_no_earlier_count_decides(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    weight, problems = tensor(16, 16, 1).requires_grad_(), []
    for counts in ((100, 130), (40, 200)):
        functions._ops.clear()
        with choosing(lambda _: False) as asked:
            for rows in counts:
                x = sparse.from_dense(dense := tensor(1, 16, rows).requires_grad_())
                got = sparse.max_pool(sparse.conv(x, weight, residual=x), 1).dense()
                assert_close(got, expected := F.conv1d(dense.double(), weight.double()) + dense)
                ours, theirs = (torch.autograd.grad(y.sum(), (dense, weight)) for y in (got, expected))
                for one, other in zip(ours, theirs, strict=True):
                    assert_close(one, other.double(), "gradient")
        problems.append([call.args[0].views for call in asked.call_args_list])
    assert problems[0] == problems[1] and [views[0].shape[0] for views in problems[0]] == [128] * 5 + [256] * 5


def test_arguments_that_cannot_be_keys_do_not_get_an_earlier_calls_op():
    x, weight = sparse.from_dense(tensor(1, 1, 12)), tensor(1, 1, 1)
    with convgen.backend("torch"):
        assert [sparse.conv(x, weight, stride=one).shape[2] for one in enum.IntEnum("Stride", "A B C")] == [12, 6, 4]


class TestARepeatedCall:
    """It skips the checks and the choice, so all that could change either must bring them back."""

    @pytest.fixture(autouse=True)
    def warm(self, checked):  # noqa: ARG002
        self.weight, self.bias, self.x = tensor(16, 16, 3), tensor(16), sparse.from_dense(tensor(1, 16, 20))
        assert self.decisions() == 1

    def decisions(self, **changes):
        given = {"x": self.x, "weight": self.weight, "bias": self.bias, "residual": self.x.features} | changes
        x, weight, bias, residual = given.values()
        with mock.patch.object(SparseOp, "_decide", autospec=True, side_effect=SparseOp._decide) as decided:
            got = sparse.conv(x, weight, bias, padding=1, sites="input", residual=residual).features
        assert_close(got, F.conv1d(x.features.T.double(), weight.double(), bias.double(), padding=1).T + residual)
        assert got.requires_grad == weight.requires_grad
        return decided.call_count

    def test_other_sites_and_values_repeat(self):
        x = sparse.from_dense(tensor(1, 16, 150))
        assert self.decisions(x=x, residual=tensor(150, 16), weight=tensor(16, 16, 3)) == 0

    def test_other_layouts_and_needs_do_not(self):
        shifted, turned = tensor(20 * 16 + 1)[1:].view(20, 16), tensor(16, 20).T
        for features in (shifted, turned, torch._neg_view(tensor(20, 16))):
            assert self.decisions(x=self.x.replace_features(features)) == self.decisions(residual=features) == 1
        assert self.decisions(weight=tensor(16, 16, 3, channels_last=True)) == 1
        assert [self.decisions(weight=self.weight.requires_grad_()) for _ in range(2)] == [1, 0]

    def test_another_backend_does_not(self, monkeypatch):
        with convgen.backend("torch"):
            monkeypatch.setattr(device, "device_for", None)
            assert self.decisions() == 1

    @pytest.mark.parametrize("wrong", [{"residual": (19, 16)}, {"residual": (20, 15)}, {"bias": (15,)}])
    def test_bad_input_is_still_refused(self, wrong):
        with pytest.raises(convgen.SpecError, match="has shape"):
            self.decisions(**{name: tensor(*shape) for name, shape in wrong.items()})


def test_a_race_under_autocast_shares_its_buckets_with_16_bit_weights(scripted):
    x, weight, bias = sparse.from_dense(tensor(1, 3, 30)), tensor(16, 3, 9, channels_last=True), tensor(16)
    for dtype, choice in ((torch.float32, "tuned"), (torch.float16, "cache")):
        own = [one.to(dtype).detach().requires_grad_() for one in (weight, bias)]
        with convgen.backend("auto"), convgen.trace() as calls, torch.autocast(DEVICE.type, torch.float16):
            sparse.conv(x, *own).features.sum().backward()
        assert [(call.backend, call.choice) for call in calls] == [("triton", choice)] * 2
    assert len(scripted.timed) > 4


@pytest.mark.usefixtures("checked")
def test_repeated_pools_and_transposed_layers_give_new_values_and_gradients():
    weight = tensor(4, 4, 2).requires_grad_()
    for rows in (9, 150, 20):
        dense = tensor(1, 4, rows).requires_grad_()
        with mock.patch.object(SparseOp, "_decide", autospec=True, side_effect=SparseOp._decide) as decided:
            up = sparse.conv_transpose(sparse.from_dense(dense), weight, stride=2, activation="gelu")
            got = sparse.avg_pool(sparse.max_pool(up, 3, stride=1), 2).dense()
        up = F.gelu(F.conv_transpose1d(dense.double(), weight.double(), stride=2))
        assert_close(got, expected := F.avg_pool1d(F.max_pool1d(up, 3, 1), 2))
        for one, other in zip(*(torch.autograd.grad(y.sum(), (dense, weight)) for y in (got, expected)), strict=True):
            assert_close(one, other.double(), "gradient")
        assert decided.call_count == 3 * (rows == 9)
