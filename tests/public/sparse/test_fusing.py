"""What a sparse convolution takes in: the batch norm after it, a residual, a ReLU, and autocast's casts."""

import copy
from unittest import mock

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import convgen
import convgen.compat.minkowski as ME
from convgen import sparse
from convgen.codegen import planner
from convgen.codegen.schedules.sparse.norms import Norm
from convgen.compat.minkowski.modules.resnet_block import BasicBlock
from convgen.compat.spconv import pytorch as spconv
from convgen.runtime.base.memo import Memo
from convgen.runtime.gpu.launcher import Launcher
from convgen.runtime.sparse import launching, norm_passes
from convgen.runtime.sparse.op import SparseOp
from tests.support import DEVICE, assert_close, tensor

pytestmark = pytest.mark.usefixtures("checked")


@pytest.fixture
def launched():
    """The template of each launch."""
    names, real = [], Launcher.__call__

    def watched(self, tensors):
        names.extend(launch.kernel.template for launch in self.plan.launches)
        real(self, tensors)

    with mock.patch.object(Launcher, "__call__", watched):
        yield names


def line(rows, channels, dtype=torch.float32):
    """Every cell of one axis, in order, so that the dense op is the reference."""
    return sparse.from_dense(tensor(1, channels, rows, dtype=dtype) + 3)


def by_pytorch(layer, features, skip):
    """In float64, on a copy of the layer."""
    conv, norm = layer.conv, layer.norm
    total = nn.BatchNorm1d.forward(norm, F.conv1d(features.T, conv.weight, conv.bias, padding=1).T)
    total = total if skip is None else total + skip
    return total.relu() if layer.relu else total


def block(channels=40, relu=True, **options):
    layer = sparse.nn.ConvNorm(
        sparse.nn.Conv(4, channels, 3, padding=1, dims=1, sites="input", bias=False),
        sparse.nn.BatchNorm(channels, **options),
        relu,
    )
    for one in (*layer.norm.parameters(), *(one for one in layer.norm.buffers() if one.ndim)):
        one.data.uniform_(0.5, 1.5)
    return layer.to(DEVICE)


@pytest.mark.parametrize(
    ("training", "relu", "with_skip", "options"),
    [
        (True, True, True, {}),
        (True, True, False, {"momentum": 0.3, "eps": 0.1}),
        (True, False, True, {"affine": False}),
        (False, True, False, {"track_running_stats": False}),
        (False, True, True, {}),
        (False, False, False, {"affine": False, "eps": numpy.float64(0.5)}),
    ],
)
def test_a_fused_norm_gives_pytorchs_values_gradients_and_statistics(training, relu, with_skip, options, launched):
    layer = block(relu=relu, **options).train(training)
    twin = copy.deepcopy(layer).double()
    for rows in (150, 67):  # the second repeats the first's plans
        x, skip = line(rows, 4), tensor(rows, 40).requires_grad_() if with_skip else None
        features = x.features.requires_grad_()
        got = layer(x, residual=x.replace_features(skip) if with_skip else None).features
        expected = by_pytorch(twin, features.double(), skip)
        assert_close(got, expected)
        grad, inputs = torch.randn_like(got), [features, *[skip] * with_skip]
        ours = torch.autograd.grad(got, [*inputs, *layer.parameters()], grad)
        for one, other in zip(
            ours, torch.autograd.grad(expected, [*inputs, *twin.parameters()], grad.double()), strict=True
        ):
            assert_close(one, other.double(), "gradient")
    torch.testing.assert_close(layer.state_dict(), twin.state_dict(), check_dtype=False, rtol=1e-5, atol=1e-6)
    assert launched.count("sparse_norm") == 2 * (training or "track_running_stats" in options)


def test_in_inference_all_of_it_is_one_launch(launched):
    layer, x = block().eval(), line(50, 4)
    skip = layer.conv(x)
    with torch.no_grad(), mock.patch.object(F, "batch_norm", None):
        launched.clear()
        layer(x, residual=skip)
    assert [name for name in launched if name != "repack"] == ["sparse_gemm"]


def test_a_layer_whose_residual_is_its_input_repeats_without_deciding_again():
    layer, x = block(4).eval(), line(9, 4)
    with torch.no_grad(), mock.patch.object(SparseOp, "_decide", autospec=True, side_effect=SparseOp._decide) as decide:
        for _ in range(3):
            assert_close(layer(x, residual=x).features, by_pytorch(layer, x.features, x.features).double())
    assert decide.call_count <= 1


@pytest.fixture
def unseen(scripted, monkeypatch):  # noqa: ARG001 - under it, `auto` runs kernels
    monkeypatch.setattr(launching, "_seen", Memo(64))
    with convgen.backend("auto"):
        yield


@pytest.mark.usefixtures("unseen")
@pytest.mark.parametrize("spoiled", ["y", "running_variance", "batches", "x_grad", "skip_grad", "sums"])
def test_auto_tries_a_norms_kernels_once_and_refuses_wrong_ones(spoiled, monkeypatch):
    def faulty(self, tensors):
        real(self, tensors)
        if any(view.buffer == spoiled for launch in self.plan.launches for view in launch.writes):
            faults.append(tensors[spoiled].view(-1)[-1].add_(1))

    real, faults, running = Launcher.__call__, [], {"running_mean": tensor(64)}
    monkeypatch.setattr(Launcher, "__call__", faulty)
    with pytest.warns(match="wrong values for a sparse batch norm") as warned:
        verdicts = [norm_passes.are_right(Norm(64, "float32", None, True, True), running, DEVICE) for _ in range(2)]
    assert verdicts == [False, False] and len(faults) == len(warned) == 1


@pytest.mark.usefixtures("unseen")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_right_kernels_pass_their_trial_and_draw_no_random_number(dtype):
    running, before = {"running_mean": tensor(1, dtype=getattr(torch, dtype))}, torch.get_rng_state()
    assert norm_passes.are_right(Norm(64, dtype, dtype, False, True), running, DEVICE)
    assert norm_passes.are_right(Norm(3, dtype, "float32", True, False), {}, DEVICE)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.usefixtures("unseen")
@pytest.mark.parametrize("is_right", [False, True])
def test_the_trials_verdict_decides_what_normalises_and_the_batch_counts_once(is_right, launched, recwarn):
    layer, x = block(32), line(9, 4)
    twin, first = copy.deepcopy(layer).double(), lambda *given, real=planner.candidates: real(*given)[:1]
    with (
        mock.patch.object(norm_passes, "_is_close", return_value=is_right),
        mock.patch.object(planner, "candidates", first),
    ):
        assert_close(layer(x).features, by_pytorch(twin, x.features.double(), None))
    torch.testing.assert_close(layer.state_dict(), twin.state_dict(), check_dtype=False, rtol=1e-5, atol=1e-6)
    assert launched.count("sparse_norm") == 1 + is_right and len(recwarn) == (not is_right)


def test_with_no_site_a_norm_still_has_gradients_as_the_other_ranks_do():
    none, nowhere = tensor(0, 4), torch.zeros(0, 2, dtype=torch.int32, device=DEVICE)
    chain = spconv.SparseSequential(spconv.SubMConv1d(4, 4, 3), spconv.SparseBatchNorm(4))
    for model, x in (
        (block(4), sparse.SparseTensor(none, nowhere, [5], 1)),
        (BasicBlock(4, 4, dimension=1), ME.SparseTensor(none, nowhere)),
        (chain, spconv.SparseConvTensor(none, nowhere, [5], 1)),
    ):
        model.to(DEVICE)(x).features.sum().backward()
        assert all(one.grad is not None and not one.grad.any() for one in model.parameters())
        assert all(one.isfinite().all() for one in model.buffers())


def test_a_layer_takes_pytorchs_own_norm_and_survives_conversion_to_a_synchronised_one(launched):
    layer, x = block(4), line(9, 4)
    expected = by_pytorch(layer.eval(), x.features, None).double()
    assert_close(nn.SyncBatchNorm.convert_sync_batchnorm(layer)(x).features, expected)
    own = sparse.nn.ConvNorm(layer.conv, nn.BatchNorm1d(4, device=DEVICE))
    assert_close(own(x).features, by_pytorch(own, x.features, None).double())
    assert isinstance(layer.norm, nn.SyncBatchNorm) and launched.count("sparse_norm") == 1


def test_second_derivatives_pass_through_a_fused_norm():
    layer, x = block(3), line(9, 4)
    twin, features, slopes = copy.deepcopy(layer).double(), x.features.requires_grad_(), []
    for y, weight in (
        (layer(x).features, layer.conv.weight),
        (by_pytorch(twin, features.double(), None), twin.conv.weight),
    ):
        (slope,) = torch.autograd.grad(y.pow(3).sum(), features, create_graph=True)
        slopes += torch.autograd.grad(slope.square().sum(), weight)
    assert_close(*slopes)


@pytest.mark.parametrize("change", ["hook", "cumulative", "float64", "torch"])
def test_what_cannot_be_fused_runs_layer_by_layer(change, launched):
    layer, x, seen = block(momentum=None if change == "cumulative" else 0.1), line(20, 4), []
    twin = copy.deepcopy(layer).double()
    if change == "hook":
        layer.norm.register_forward_hook(lambda *_: seen.append(change))
    if change == "float64":
        layer, x = layer.double(), x.to(torch.float64)
    with convgen.backend("torch" if change == "torch" else "triton"):
        assert_close(layer(x).features, by_pytorch(twin, x.features.double(), None))
    assert_close(layer.norm.running_var, twin.norm.running_var)
    assert "sparse_norm" not in launched and len(seen) == (change == "hook")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_a_fused_norm(reentrant):
    layer, x = block(8), line(30, 4)
    features, grad = x.features.requires_grad_(), tensor(30, 8)
    checkpoint(lambda own: layer(x.replace_features(own)).features, features, use_reentrant=reentrant).backward(grad)
    assert_close(features.grad, torch.autograd.grad(layer(x).features, features, grad)[0].double())


def test_a_residual_on_other_sites_is_refused():
    x = line(20, 4)
    for other in (line(19, 40), sparse.SparseTensor(tensor(20, 40), x.coords.flip(0))):
        with pytest.raises(convgen.SpecError, match="residual has"):
            block()(x, residual=other)


def minkowski_block():
    down = nn.Sequential(ME.MinkowskiConvolution(4, 8, 1, 2, dimension=2), ME.MinkowskiBatchNorm(8))
    return BasicBlock(4, 8, 2, downsample=down, dimension=2), lambda x: ME.to_sparse(x), lambda y: y.F


def spconv_chain():
    layers = [spconv.SparseConv2d(4, 8, 2, 2, bias=False, indice_key="a"), nn.BatchNorm1d(8), nn.ReLU(inplace=True)]
    layers += [spconv.SparseInverseConv2d(8, 4, 2, "a", bias=False), spconv.SparseBatchNorm(4), nn.Tanh()]
    return (
        spconv.SparseSequential(*layers),
        lambda x: spconv.SparseConvTensor.from_dense(x.movedim(1, -1)),
        lambda y: y.features,
    )


@pytest.mark.parametrize("make", [minkowski_block, spconv_chain])
def test_the_drop_ins_containers_fuse_and_give_what_their_layers_give(make, launched):
    (model, enter, leave), x = make(), tensor(2, 4, 8, 8) * (torch.rand(2, 1, 8, 8, device=DEVICE) < 0.6)
    twin = copy.deepcopy(model.to(DEVICE)).double()
    got = leave(model(enter(x)))
    with convgen.backend("torch"):
        expected = leave(twin(enter(x.double())))
    assert_close(got, expected)
    got.backward(grad := torch.randn_like(got))
    expected.backward(grad.double())
    for one, other in zip(model.parameters(), twin.parameters(), strict=True):
        assert_close(one.grad, other.grad)
    assert (launched.count("sparse_norm"), launched.count("sparse_norm_grad")) == (2, 4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.long)])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 1, 0)], ids=["PyTorch's", "spconv's", "MinkowskiEngine's"])
def test_autocast_rounds_the_weight_once_and_gives_its_gradient_in_float32(order, dtype, launched):
    weight = tensor(24, 16, 3).permute(order).contiguous().permute(order).requires_grad_()
    bias = tensor(24).requires_grad_()
    for rows in (140, 33):
        x = line(rows, 16)
        features = x.features.requires_grad_()
        with torch.autocast(DEVICE.type, dtype):
            got = sparse.conv(x, weight, bias, padding=1, sites="input").features
        wide = [one.detach().to(dtype).double().requires_grad_() for one in (features, weight)]
        expected = F.conv1d(wide[0].T, wide[1], bias.double(), padding=1).T
        assert_close(got, expected)
        grad = torch.randn_like(got)
        of_x, *ours = torch.autograd.grad(got, (features, weight, bias), grad)
        theirs = torch.autograd.grad(expected, (*wide, bias), grad.double())
        assert_close(of_x.to(dtype), theirs[0])
        for one, other in zip(ours, theirs[1:], strict=True):
            assert_close(one, other.double())  # to float32's tolerance
        assert got.dtype == dtype and ours[0].stride() == weight.stride()
        weight.data.mul_(2)  # which no copy may outlive
    assert launched.count("repack") == 2


def test_second_derivatives_and_norms_under_autocast():
    layer, x, results = block(16), line(40, 4), []
    features = x.features.requires_grad_()
    for name in ("triton", "torch"):
        with convgen.backend(name), torch.autocast(DEVICE.type, torch.float16):
            y, normal = layer.conv(x).features, layer(x).features
        (slope,) = torch.autograd.grad(y.float().sin().sum(), layer.conv.weight, create_graph=True)
        results.append((normal, torch.autograd.grad(slope.square().sum() / 1e3, features)[0].half()))
    for got, expected in zip(*results, strict=True):
        assert_close(got, expected.double())
