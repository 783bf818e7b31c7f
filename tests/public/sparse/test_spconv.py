"""`convgen.compat.spconv`, against what spconv itself gave, and by its rules."""

import copy
import importlib.util
import json
import math
import os
import pickle
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convgen
from convgen.compat.spconv import pytorch as spconv
from convgen.compat.spconv.pytorch.utils import PointToVoxel, gather_features_by_pc_voxel_id
from tests.support import DEVICE, ROOT, assert_close, python, tensor

RECORDED = json.loads((ROOT / "tests" / "golden" / "spconv.json").read_text())["cases"]
NETWORKS = Path(__file__).with_name("spconv_networks.py")


def on_device(numbers, dtype=torch.float32):
    return torch.tensor(numbers, dtype=dtype, device=DEVICE)


def chain(layers):
    return spconv.SparseSequential(*map(layer_of, layers))


def layer_of(described):
    package, _, name = described["type"].rpartition(".")
    kind = Fork if name == "Branch" else getattr(nn if package else spconv, name)
    return kind(*described.get("args", ()), **described.get("kwargs", {}))


class Fork(spconv.SparseModule):
    def __init__(self, layers, join, shortcut=()):
        super().__init__()
        self.body, self.shortcut, self.join = chain(layers), chain(shortcut), join

    def forward(self, x):
        main, side = self.body(x), self.shortcut(x)
        if self.join != "flatten":
            return main + side if self.join == "add" else spconv.JoinTable()([main, side])
        main.indices[:, 1:] *= 2  # before the backward pass, which must not read them
        joined = side.replace_feature(torch.cat([side.features, main.features]))
        joined.indices = torch.cat([side.indices, main.indices])
        flat = spconv.SparseConvTensor(
            joined.features, joined.indices[:, [0, 2, 3]], side.spatial_shape[1:], x.batch_size
        )
        return spconv.functional.sparse_add(flat)


@pytest.mark.parametrize("case", [case for case in RECORDED if "layers" in case], ids=lambda case: case["name"])
def test_recorded_outputs_and_gradients(case, backend):
    given, recorded, model = case["input"], case["output"], chain(case["layers"]).to(DEVICE).train(case["training"])
    model.load_state_dict({name: on_device(values) for name, values in case["state"].items()})
    features = on_device(given["features"]).requires_grad_()
    x = spconv.SparseConvTensor(
        features, on_device(given["indices"], torch.int32), given["spatial_shape"], given["batch_size"]
    )
    with convgen.trace() as calls:
        y = model(x)
        cells, order = y.indices.tolist(), sorted(range(len(y.indices)), key=y.indices.tolist().__getitem__)
        y.features[order].backward(on_device(case["grad_output"]))
    has_no_window = case["name"] in ("subm3d_k1", "subm2d_k1_square", "conv3d_k1_s1")
    assert {call.backend for call in calls} == (set() if has_no_window else {backend})
    assert (y.spatial_shape, sorted(y.indice_dict), x.indice_dict) == (
        recorded["spatial_shape"],
        recorded["indice_keys"],
        {},
    )
    assert sorted(cells) == recorded["indices"] and y.indices.dtype == torch.int32
    assert cells == given["indices"] or not recorded["keeps_order"]
    got = {"features": y.features[order], "input": features.grad} | {
        name: one.grad for name, one in model.named_parameters()
    }
    for name, values in ({"features": recorded["features"], "input": case["grad_input"]} | case["grads"]).items():
        torch.testing.assert_close(
            got[name], on_device(values), rtol=1e-4, atol=1e-4, msg=lambda text, name=name: f"{name}: {text}"
        )
    if recorded["has_dense"]:
        assert torch.equal(y.dense().movedim(1, -1)[y.indices.unbind(1)], y.features) and y.dense().is_contiguous()
        assert y.dense(channels_first=False).count_nonzero() == y.features.count_nonzero()


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("case", [case for case in RECORDED if "voxelizer" in case], ids=lambda case: case["name"])
def test_recorded_voxels(case):
    results = PointToVoxel(**case["voxelizer"], device=DEVICE).generate_voxel_with_id(
        on_device(case["input"]["points"])
    )
    kinds = {"voxels": torch.float32, "indices": torch.int32, "counts": torch.int32, "ids": torch.int64}
    for got, (name, dtype) in zip(results, kinds.items(), strict=True):
        torch.testing.assert_close(got, on_device(case["output"][name], dtype))


def test_a_voxeliser_fills_in_means_drops_nan_and_takes_no_points():
    voxeliser = PointToVoxel([1], [0, 4], 2, 9, 3, DEVICE)
    voxels, cells, counts, ids = voxeliser.generate_voxel_with_id(
        on_device([[2, 1], [math.nan, 9], [2.5, 5]]), empty_mean=True
    )
    assert (voxels.tolist(), cells.tolist(), counts.tolist()) == ([[[2, 1], [2.5, 5], [2.25, 3]]], [[2]], [2])
    assert gather_features_by_pc_voxel_id(voxels[:, 0], ids, -1).tolist() == [[2, 1], [-1, -1], [2, 1]]
    assert [tuple(one.shape) for one in voxeliser(tensor(0, 2))] == [(0, 3, 2), (0, 1), (0,)]


def line(cells, values=None, size=8, samples=1):
    """One channel on one axis, in sample 0."""
    features = on_device(values or range(1, len(cells) + 1), torch.float64)[:, None].requires_grad_()
    return spconv.SparseConvTensor(
        features, on_device([[0, cell] for cell in cells], torch.int32).view(-1, 2), [size], samples
    )


def weighted(layer, *taps):
    layer.to(DEVICE, torch.float64).weight.data.copy_(on_device(taps).view(layer.weight.shape))
    return layer


def values_of(x):
    return x.features.flatten().tolist()


def gradient(y, x):
    return torch.autograd.grad(y.features.sum(), x.features)[0].flatten().tolist()


@pytest.mark.usefixtures("backend")
class TestRepeatedSites:
    def test_the_centre_reads_each_copy_and_other_taps_the_first(self):
        x = line([3, 4, 3])
        y = weighted(spconv.SubMConv1d(1, 1, 3, bias=False), 100, 10, 1)(x)
        assert values_of(y) == [12, 120, 32] and y.indices is x.indices and gradient(y, x) == [110, 12, 10]

    def test_a_step_down_sums_them_and_its_inverse_gives_each_its_row(self):
        x = line([3, 4, 3])
        coarse = weighted(spconv.SparseConv1d(1, 1, 2, 2, bias=False, indice_key="a"), 10, 1)(x)
        back = weighted(spconv.SparseInverseConv1d(1, 1, 2, "a", bias=False), 2, 3)(coarse)
        assert (values_of(coarse), values_of(back), gradient(back, x)) == ([4, 20], [12, 40, 12], [6, 20, 6])
        assert back.indices is x.indices

    def test_pools_see_every_copy(self):
        x = line([3, 2, 3, 3], [1, 2, 7, 7])
        peaks, means = spconv.SparseMaxPool1d(2)(x), spconv.SparseAvgPool1d(2)(x)
        assert (values_of(peaks), gradient(peaks, x)) == ([7], [0, 0, 1, 1])
        assert (values_of(means), gradient(means, x)) == ([17 / 4], [0.25] * 4)


@pytest.mark.usefixtures("backend")
def test_a_max_pool_stays_above_zero_skips_nan_and_credits_every_tie():
    x = line([5, 0, 1, 2, 4, 7], [math.nan, 3, 3, -1, 2, -5])
    y = spconv.SparseMaxPool1d(3, 2, 1)(x)
    assert values_of(y) == [3, 3, 2, 0] and gradient(y, x) == [0, 1, 2, 0, 1, 0]


def test_global_pools_have_a_row_for_each_sample():
    x = spconv.SparseConvTensor(on_device([[-1, 2], [-3, 4]]), on_device([[1, 0], [1, 5]], torch.int32), [8], 3)
    assert spconv.SparseGlobalMaxPool()(x).tolist() == [[0, 0], [-1, 4], [0, 0]]
    assert spconv.SparseGlobalAvgPool()(x).tolist() == [[0, 0], [-2, 3], [0, 0]]


def grid(*shape, share=0.3):
    dense = tensor(*shape, dtype=torch.float64) * (torch.rand(*shape[:-1], 1, device=DEVICE) < share)
    return spconv.SparseConvTensor.from_dense(dense)


@pytest.mark.usefixtures("backend")
def test_a_dilated_transposed_layer_is_pytorchs_and_can_be_inverted():
    x, window = grid(2, 5, 6, 2), {"stride": 2, "padding": 1, "dilation": 2}
    up = spconv.SparseConvTranspose2d(2, 3, 3, **window, bias=False, indice_key="a").to(DEVICE).double()
    back = spconv.SparseInverseConv2d(3, 4, 3, "a", bias=False).to(DEVICE).double()
    y = up(x)
    assert_close(y.dense(), F.conv_transpose2d(x.dense(), up.weight.movedim(-1, 0), **window))
    whole = F.conv2d(y.dense(), back.weight.movedim(-1, 1), **window)
    assert_close(back(y).features, whole.movedim(1, -1)[x.indices.unbind(1)])


@pytest.mark.usefixtures("backend")
def test_an_inverse_returns_through_a_window_that_is_all_padding_but_for_its_last_tap():
    x = spconv.SparseConvTensor(on_device([[3]], torch.float64), on_device([[0, 0]], torch.int32), [1], 1)
    coarse = weighted(spconv.SparseConv1d(1, 1, 2, 3, 1, bias=False, indice_key="a"), 1, 10)(x)
    assert values_of(weighted(spconv.SparseInverseConv1d(1, 1, 2, "a", bias=False), 1, 2)(coarse)) == [60]


def test_an_inverse_of_one_tap_restores_the_sites():
    x, inverse = line([1, 2]), spconv.SparseInverseConv1d(1, 1, 1, "a", bias=False)
    coarse = weighted(spconv.SparseConv1d(1, 1, 1, 2, bias=False, indice_key="a"), 3)(x)
    assert values_of(weighted(inverse, 10)(coarse)) == [0, 60] and values_of(inverse(x)) == [10, 20]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_changed_indices_are_seen_by_the_next_layer_and_not_by_a_key(mode):
    plain, keyed = (weighted(spconv.SubMConv1d(1, 1, 3, bias=False, indice_key=key), 1, 0, 1) for key in (None, "a"))
    with mode():
        x = line([1, 2])
        y = keyed(x)
        y.indices[:, 1:] *= 2
        assert [values_of(one) for one in (y, plain(y), keyed(y))] == [[2, 1], [0, 0], [1, 2]]
        x.indices[:, 1] = on_device([0, 5])
        assert values_of(plain(x)) == [0, 0]
        y.indices = on_device([[0, 9, 7, 0], [0, 9, 6, 0]], torch.int32)[:, ::2]
        assert values_of(plain(y)) == [1, 2]


@pytest.mark.usefixtures("backend")
def test_an_empty_tensor_passes_through_every_kind_of_layer():
    layers = spconv.SparseSequential(
        spconv.SubMConv1d(1, 2, 3, indice_key="s"),
        norm := nn.BatchNorm1d(2),
        spconv.SparseConv1d(2, 2, 3, 2, indice_key="a"),
        spconv.SparseMaxPool1d(2, 1, indice_key="b"),
        spconv.SparseInverseConv1d(2, 2, 2, "b"),
        spconv.SparseInverseConv1d(2, 2, 3, "a"),
        spconv.SubMConv1d(2, 2, 1),
        spconv.SparseAvgPool1d(2),
        spconv.SparseConvTranspose1d(2, 3, 2, 2),
    ).to(DEVICE, torch.float64)
    y = layers(line([], samples=2))
    assert y.dense().shape == (2, 3, 8) and y.indices.shape == (0, 2) and norm.num_batches_tracked == 0
    (y.dense().sum() + spconv.SparseGlobalMaxPool()(y).sum()).backward()
    assert not layers[0].weight.grad.any()


def test_what_programs_rely_on_besides():
    torch.manual_seed(1)
    dense = nn.Conv3d(2, 4, 3)
    torch.manual_seed(1)
    layer = spconv.SparseConv3d(2, 4, 3, algo=spconv.ConvAlgo.MaskImplicitGemm, record_voxel_count=True)
    assert torch.equal(layer.weight.flatten(), dense.weight.flatten()) and torch.equal(layer.bias, dense.bias)
    rows = len(layer.to(DEVICE).double()(x := grid(1, 4, 4, 4, 2)).features)
    assert layer.state_dict()["max_num_voxels_during_training"].tolist() == [rows] and layer.stride == [1, 1, 1]
    assert_close(layer(x, layer(x)).features, 2 * layer(x).features)
    kinds = [spconv.SubMConv3d, spconv.SparseConv3d, spconv.SparseConvTranspose3d, spconv.SparseInverseConv3d]
    assert sum(issubclass(one, other) for one in kinds for other in kinds) == 4
    own = (base for kind in kinds for base in kind.__mro__[: kind.__mro__.index(spconv.SparseModule)])
    assert not any({"_version", "_load_from_state_dict"} & vars(base).keys() for base in own)

    named = spconv.SparseSequential(OrderedDict(a=spconv.Identity(), b=spconv.ToDense()), c=nn.Flatten())
    assert len(named) == 3 and isinstance(named[-1], nn.Flatten) and named(x).shape == (1, 128)
    keyed = spconv.SparseSequential(spconv.SparseMaxPool3d(2, indice_key="a")).to(DEVICE)(x)
    inverse = spconv.SparseInverseConv3d(2, 1, 2, "a").to(DEVICE).double()
    for twin in (copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))):
        assert torch.equal(twin(inverse)(twin(keyed)).dense(), inverse(keyed).dense())
    assert keyed.find_indice_pair("a").indices is x.indices and keyed.shadow_copy().indice_dict is keyed.indice_dict
    assert values_of(spconv.functional.sparse_add(line([4, 1]), line([1, 6]))) == [3, 1, 2]
    assert values_of(
        spconv.SparseSequential(spconv.ConcatTable().add(nn.Identity()).add(nn.Identity()), spconv.AddTable())(
            line([2])
        )
    ) == [2]


def after(*layers, x=None):
    return spconv.SparseSequential(*layers).to(DEVICE, torch.float64)(x or line([1, 2]))


def shortened(x):
    return x.replace_feature(x.features[:1])


def with_one_index(x):
    x.indices = x.indices[:1]
    return x


def subm(size=3, **keys):
    return spconv.SubMConv1d(1, 1, size, indice_key="a", **keys)


def down():
    return spconv.SparseConv1d(1, 1, 2, 2, indice_key="a")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: after(subm(), subm(5)), r"'a' was made with kernel_size of \[3\], not \[5\]"),
        (lambda: after(subm(), subm(dilation=2)), "made with dilation"),
        (lambda: after(subm(), spconv.SparseMaxPool1d(2), subm()), "made with spatial_shape"),
        (lambda: after(subm(), x=shortened(after(subm()))), "a count of rows of 2, not 1"),
        (lambda: after(down(), subm()), "a layer that changed the sites"),
        (lambda: after(subm(), down()), "'a' is taken"),
        (lambda: after(down(), spconv.SparseMaxPool1d(2, indice_key="a")), "'a' is taken"),
        (lambda: after(down(), spconv.SparseInverseConv1d(1, 1, 2, "b")), r"indice_key = 'b'.* has \['a'\]"),
        (lambda: after(subm(), spconv.SparseInverseConv1d(1, 1, 3, "a")), "no layer that changed"),
        (lambda: after(down(), spconv.SparseInverseConv1d(1, 1, 3, "a")), "kernel_size of"),
        (lambda: after(spconv.SparseInverseConv1d(1, 1, 2, "a"), x=shortened(after(down()))), "count of rows of 2"),
        (lambda: after(subm(), x=line([8])), r"spatial_shape = \[8\]: coordinate 8 on spatial axis 0"),
        (lambda: after(down(), x=line([-1])), "coordinate -1"),
        (lambda: line([1], samples=0).dense(), "batch index 0"),
        (lambda: after(subm(), x=shortened(line([1, 2]))), "features has 1 rows, but indices has 2"),
        (lambda: after(subm(1), x=shortened(line([1, 2]))), "features has 1 rows, but indices has 2"),
        (lambda: after(subm(), x=with_one_index(after(subm()))), "features has 2 rows, but indices has 1"),
        (lambda: after(spconv.SparseInverseConv1d(1, 1, 2, "a"), x=with_one_index(after(down()))), "indices has 1"),
        (lambda: line([1]) + line([1, 2]), "1 and 2 rows"),
        (lambda: after(subm(2)), "no centre"),
        (lambda: after(spconv.SubMConv1d(2, 1, 3)), "1 channels. Give it 2"),
        (lambda: after(spconv.SubMConv2d(1, 1, 3)), "1 spatial axes"),
        (lambda: subm()(tensor(2, 1)), "the input is a Tensor"),
        (lambda: subm(groups=2), "groups = 2"),
        (lambda: spconv.SparseConv1d(1, 1, 1, padding=1), "cannot pad"),
        (lambda: spconv.SparseConvTensor(tensor(1, 1), torch.zeros(1, 2).long(), [4], 1), "torch.int32"),
        (lambda: spconv.SparseConvTensor(tensor(1, 1), torch.zeros(1, 2).int(), [4, 4], 1), "Give 1 sizes"),
        (lambda: setattr(line([1]), "features", tensor(1, 1)), "replace_feature"),
        (lambda: line([1]).__iadd__(line([1])), "x = x . other"),
        (lambda: PointToVoxel([1, 1], [0, 4, 0, 4], 2, 9, 3), "all lows first"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(convgen.SpecError, match=message):
        make()


def test_install_comes_before_an_installed_spconv_and_not_after_an_imported_one(tmp_path):
    (tmp_path / "spconv.py").touch()
    code = f"""
import importlib.metadata, importlib.util, sys
sys.path.insert(0, {str(tmp_path)!r})
import convgen.compat.spconv as own, spconv
try:
    own.install()
    raise SystemExit("it replaced an imported spconv")
except ValueError:
    del sys.modules["spconv"]
own.install()
own.install()
import spconv, spconv.pytorch, spconv.utils
from spconv.pytorch.conv import SparseConvolution
from spconv.core import ConvAlgo
assert spconv is own and float(spconv.__version__[2:]) == 3.8 and importlib.metadata.version("spconv") == "2.3.8"
assert importlib.util.find_spec("spconv") and importlib.util.find_spec("cumm")
assert spconv.constants.SPCONV_USE_DIRECT_TABLE and not hasattr(spconv.utils, "VoxelGenerator")
assert not spconv.pytorch.modules.is_spconv_module(spconv.pytorch.Identity())
"""
    assert (done := python("-c", code)).returncode == 0, done.stderr


def trained(path, library, backend, steps, dtype, *checkpoint):
    folders = os.pathsep.join([str(ROOT), *sys.path])
    done = python(NETWORKS, library, steps, dtype, path, *checkpoint, CONVGEN_BACKEND=backend, PYTHONPATH=folders)
    assert done.returncode == 0, done.stderr
    return torch.load(path)


def test_a_backbone_and_a_u_net_train_through_install(tmp_path):
    for done in trained(tmp_path / "ours.pt", "ours", "auto", 8, "float32").values():
        assert done["losses"][-1] < done["losses"][0] / 2


@pytest.mark.long
@pytest.mark.skipif(importlib.util.find_spec("spconv") is None, reason="spconv is not installed")
@pytest.mark.skipif(DEVICE.type != "cpu", reason="the networks stay on the CPU")
@pytest.mark.parametrize(
    ("chosen", "steps", "dtype", "error"), [("torch", 8, "float64", 1e-9), ("triton", 1, "float32", 1e-4)]
)
def test_with_the_same_weights_they_train_as_on_spconv_itself(tmp_path, chosen, steps, dtype, error):
    theirs = trained(tmp_path / "real.pt", "real", "auto", steps, dtype)
    ours = trained(tmp_path / "ours.pt", "ours", chosen, steps, dtype, tmp_path / "real.pt")
    torch.testing.assert_close(ours, theirs, rtol=error, atol=error)
