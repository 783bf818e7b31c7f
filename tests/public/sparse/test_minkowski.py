"""`convgen.compat.minkowski`, against what MinkowskiEngine itself gave, and by its rules."""

import copy
import itertools
import json
import pickle

import numpy
import pytest
import torch

import convgen
import convgen.compat.minkowski as ME
from convgen.compat.minkowski.modules.resnet_block import BasicBlock, Bottleneck
from convgen.compat.minkowski.modules.senet_block import SEBasicBlock, SEBottleneck
from tests.support import DEVICE, ROOT, assert_close, python, tensor

CASES = json.loads((ROOT / "tests" / "golden" / "minkowski.json").read_text())["cases"]
Mode = ME.SparseTensorQuantizationMode


def wide(numbers):
    return torch.tensor(numbers, dtype=torch.float64, device=DEVICE)


def same(got, numbers):
    torch.testing.assert_close(got.double(), wide(numbers), rtol=1e-9, atol=1e-11)


def layer_of(step):
    keys = dict(step["kwargs"])
    if "region_type" in keys:
        window = {key: keys.pop(key) for key in ("kernel_size", "stride", "dilation")}
        region = ME.RegionType[keys.pop("region_type")]
        keys["kernel_generator"] = ME.KernelGenerator(**window, region_type=region, dimension=keys["dimension"])
    if "mode" in keys:
        keys["mode"] = ME.PoolingMode[keys["mode"]]
    layer = getattr(ME, step["op"])(**keys).to(DEVICE, torch.float64)
    layer.load_state_dict({key: wide(value) for key, value in step["state"].items()})
    return layer


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_recorded_outputs_and_gradients(case, backend):
    given, layers, outputs = case["input"], [], []
    features, mode = wide(given["features"]).requires_grad_(), Mode[given["quantization_mode"] or "RANDOM_SUBSAMPLE"]
    x = first = ME.SparseTensor(
        features, torch.tensor(given["coords"]).int(), given["tensor_stride"], quantization_mode=mode
    )
    with convgen.trace() as calls:
        for step in case["layers"]:
            if step["op"] in ("cat", "add"):
                other = [*outputs, first][step["kwargs"]["other"]]
                x = ME.cat(x, other) if step["op"] == "cat" else x + other
            else:
                layers.append((layer_of(step), step))
                x = layers[-1][0](x)
            assert (len(x), x.tensor_stride) == (step["out_rows"], step["out_tensor_stride"])
            outputs.append(x)
        order = sorted(range(len(x)), key=x.C.tolist().__getitem__)
        (x.F[order] * wide(case["grad_output"])).sum().backward()
    assert {call.backend for call in calls} == (
        set() if case["name"] == "conv3d_k1" or "global" in case["name"] else {backend}
    )
    assert x.C[order].tolist() == case["output"]["coords"] and x.C.dtype == torch.int32
    same(x.F[order], case["output"]["features"])
    same(features.grad, case["grad_input"])
    for layer, step in layers:
        assert dict(layer.named_parameters()).keys() == step["grads"].keys()
        for name, grad in step["grads"].items():
            same(layer.get_parameter(name).grad, grad)
        for name, value in step.get("state_after", {}).items():
            same(layer.state_dict()[name], value)


def line(*rows, values=None, **options):
    features = wide(values or range(1, len(rows) + 1))[:, None]
    return ME.SparseTensor(features, torch.tensor(rows), **options)


def by_site(x):
    return dict(zip(map(tuple, x.C.tolist()), x.F[:, 0].tolist(), strict=True))


def ones(layer):
    torch.nn.init.ones_(layer.kernel)
    return layer.to(DEVICE, torch.float64)


class TestItsDefectsAreLeftOut:
    def test_global_pools_keep_samples_apart_and_skip_empty_ones(self):
        x = line([3, 0], [0, 0], [2, 2], [0, 2], [2, 0], values=[3, 0, 2, 0, 2])
        assert by_site(ME.MinkowskiGlobalAvgPooling()(x)) == {(0, 0): 0, (2, 0): 2, (3, 0): 3}

    def test_a_stride_counts_with_one_tap_on_one_axis(self):
        assert by_site(ones(ME.MinkowskiConvolution(1, 1, 1, 2, dimension=1))(line([0, -3], [0, 2]))) == {
            (0, -4): 0,
            (0, 2): 2,
        }

    def test_a_large_coordinate_keeps_its_feature(self):
        assert by_site(ones(ME.MinkowskiConvolution(1, 1, 2, 2, dimension=1))(line([0, 2**24 + 3]))) == {
            (0, 16777218): 1
        }

    def test_sites_given_as_a_tensor_have_the_results_stride(self):
        result = ones(ME.MinkowskiConvolution(1, 1, 3, 2, dimension=1))(
            line([0, 3]), torch.tensor([[0, 4], [0, 0]]).int()
        )
        assert result.tensor_stride == [2] and result.dense()[0].tolist() == [[[0, 0, 1]]]

    def test_an_empty_window_of_a_max_pool_has_no_gradient(self):
        x = line([0, 2], [0, 4]).requires_grad_()
        result = ME.MinkowskiMaxPooling(3, 4, dimension=1)(x)
        assert by_site(result) == {(0, 0): -torch.finfo(torch.float32).max, (0, 4): 2}
        assert torch.autograd.grad(result.F.sum(), x.F)[0].tolist() == [[0], [1]]


@pytest.mark.parametrize(
    ("mode", "value"),
    [(Mode.RANDOM_SUBSAMPLE, 1), (Mode.UNWEIGHTED_SUM, 4), (Mode.UNWEIGHTED_AVERAGE, 2), (Mode.MAX_POOL, 3)],
)
def test_duplicates_merge_in_order_of_first_appearance(mode, value):
    rows = ([0, 5.5], [0, -0.5], [0, 5.1])
    field = ME.TensorField(wide([[1], [2], [3]]), torch.tensor(rows), quantization_mode=mode)
    for x in (line(*rows, quantization_mode=mode), field.sparse()):
        assert list(by_site(x).items()) == [((0, 5), value), ((0, -1), 2)]
    assert x.slice(field).F.flatten().tolist() == [value, 2, value]
    assert ME.MinkowskiSumPooling(8, 8, dimension=1)(x).cat_slice(field).F.tolist() == [[value, 1], [2, 2], [value, 3]]


def test_dense_and_back():
    x = torch.zeros(2, 1, 3, 5, device=DEVICE)
    x[0, 0, 1, 1:4] = 1
    dense, least, stride = ME.MinkowskiOps.to_sparse(x).dense()
    assert (dense.shape, least.tolist(), stride.tolist()) == ((1, 1, 2, 4), [[1, 1]], [1, 1])
    assert torch.equal(ME.to_sparse(x.movedim(1, -1), "BXXC").dense(x.shape)[0], x)
    assert torch.equal(ME.MinkowskiToDenseTensor()(ME.MinkowskiToSparseTensor()(x)), x)
    shifted = line([0, -4], [0, 2], tensor_stride=2)
    assert shifted.dense(min_coordinate=torch.IntTensor([-4]))[0].tolist() == [[[1, 0, 0, 2]]]
    with pytest.raises(convgen.SpecError, match="negative"):
        shifted.dense()


@pytest.mark.parametrize(("padding", "stride"), [("valid", 1), ("same", 2), ([(2, 0), 1], (1, 3))])
def test_with_padding_a_layer_is_the_dense_op_in_minkowskis_tap_order(padding, stride, backend):  # noqa: ARG001
    x = tensor(2, 2, 7, 9) * (torch.rand(2, 1, 7, 9, device=DEVICE) < 0.3)
    x[1], x[:, :, -1] = 0, 0
    layer = ME.MinkowskiConvolution(2, 3, (2, 3), stride, padding=padding, dimension=2).to(DEVICE)
    expected = convgen.conv(x, layer.kernel.view(3, 2, 2, 3).permute(3, 2, 1, 0), stride=stride, padding=padding)
    result = ME.MinkowskiReLU()(layer(ME.to_sparse(x)))
    assert_close(result.dense()[0], expected.relu())
    assert result.tensor_stride == ([stride] * 2 if isinstance(stride, int) else list(stride))
    pooled = ME.MinkowskiSumPooling(2, 1, padding="valid", dimension=2)(result)
    assert_close(pooled.dense()[0], convgen.sum_pool(expected.relu(), 2, stride=1))


def test_union_pruning_and_the_default_sites_of_a_stride():
    x = line([0, 0], [0, 1], [0, 2])
    other = line([0, 2], [0, 7], coordinate_manager=x.coordinate_manager)
    assert by_site(x + other) == {(0, 0): 1, (0, 1): 2, (0, 2): 4, (0, 7): 2}
    pruned = ME.MinkowskiPruning()(x, torch.tensor([False, True, True]))
    coarse = ME.MinkowskiSumPooling(2, 2, dimension=1)(pruned)
    assert by_site(coarse) == {(0, 0): 2, (0, 2): 3}
    back = ME.MinkowskiPoolingTranspose(2, 2, dimension=1)(coarse)
    assert back.coordinate_map_key == x.coordinate_map_key and by_site(back) == {(0, 0): 2, (0, 1): 2, (0, 2): 3}
    with pytest.raises(convgen.SpecError, match="same coordinate_map_key"):
        ME.cat(x, pruned)
    with pytest.raises(convgen.SpecError, match="does not divide the tensor stride"):
        ME.MinkowskiConvolutionTranspose(1, 1, 2, 2, dimension=1)(x)


def summing(size, stride, **options):
    return ME.MinkowskiSumPooling(size, stride, dimension=1, **options)


def test_a_padded_layers_shape_survives_sums_and_given_sites():
    x = ME.to_sparse(wide([[[0, 0, 0, 1, 0, 0, 0, 0]], [[0] * 8]]))
    y = summing(3, 1, padding="same")(x)
    assert [one.dense()[0].shape for one in (y + x, summing(3, 1, padding="same")(x, x))] == [(2, 1, 8)] * 2
    assert summing(3, 1, padding="valid")(y + x).dense()[0].shape == (2, 1, 6)
    assert ME.cat(x + y, y + x).F.tolist() == [[1, 1], [2, 2], [1, 1]]
    assert ME.MinkowskiUnion()(x, y).F.tolist() == [[1], [2], [1]]


def test_one_branch_does_not_decide_the_sites_of_another():
    x, prune = line(*([0, cell] for cell in range(8))), ME.MinkowskiPruning()
    summing(3, 2, padding="valid")(x)
    coarse = summing(2, 2)(x)
    coarse.C[:, 1:] //= 2
    assert (
        by_site(summing(2, 2)(x)) == {(0, 0): 3, (0, 2): 7, (0, 4): 11, (0, 6): 15} and coarse.dense()[0].numel() == 4
    )
    prune(coarse, torch.arange(4) < 1)
    assert by_site(summing(2, 2)(prune(x, torch.arange(8) >= 4))) == {(0, 4): 11, (0, 6): 15}


def test_what_programs_rely_on_besides():
    x = line([0, 2], [1, 4], tensor_stride=2)
    assert not issubclass(ME.MinkowskiConvolutionTranspose, ME.MinkowskiConvolution)
    assert [len(rows) for rows in ME.MinkowskiPruning()(x, torch.tensor([True, False]))._batchwise_row_indices] == [
        1,
        0,
    ]
    assert x.sparse()[0].to_dense().flatten().tolist() == [1, 0, 0, 2]
    assert [getattr(ME, name)(x, x * 3).F.flatten().tolist() for name in ("sum", "mean", "var")] == [
        [4, 8],
        [2, 4],
        [1, 4],
    ]
    with pytest.raises(convgen.SpecError, match="range of int32"):
        summing(3, 3)(line([0, -(2**31)])).C.tolist()


def test_samples_interpolation_broadcast_and_instance_norm():
    x = line([2, 0], [0, 0], [2, 2], [0, 4], tensor_stride=2)
    assert [one.flatten().tolist() for one in x.decomposed_features] == [[2, 4], [], [1, 3]]
    assert [one.flatten().tolist() for one in x.decomposed_coordinates] == [[0, 4], [], [0, 2]]
    assert x.features_at_coordinates(wide([[2, 0.5], [0, 3], [1, 0]])).flatten().tolist() == [1.5, 2, 0]
    scaled = ME.MinkowskiBroadcastMultiplication()(x, ME.MinkowskiSigmoid()(ME.MinkowskiGlobalMaxPooling()(x)))
    assert_close(scaled.F, x.F * wide([[3], [4], [3], [4]]).sigmoid())
    assert ME.MinkowskiInstanceNorm(1).to(DEVICE)(x).F.flatten().tolist() == pytest.approx([-1, -1, 1, 1])
    assert ME.MinkowskiFunctional.relu(x - 2).F.flatten().tolist() == [0, 0, 1, 2]


@pytest.mark.usefixtures("backend")
def test_an_empty_tensor_passes_through_every_kind_of_layer():
    x = ME.SparseTensor(tensor(0, 2), torch.zeros(0, 3).int())
    layers = [
        ME.MinkowskiConvolution(2, 2, 3, 2, bias=True, dimension=2),
        ME.MinkowskiGenerativeConvolutionTranspose(2, 2, 2, 2, dimension=2),
        ME.MinkowskiConvolution(2, 2, 3, padding="valid", dimension=2),
        ME.MinkowskiMaxPooling(2, 2, dimension=2),
        ME.MinkowskiInstanceNorm(2),
        ME.MinkowskiGlobalMaxPooling(),
    ]
    for layer in layers:
        x = layer.to(DEVICE)(x)
        assert x.F.shape == (0, 2) and x.dense()[0].numel() == 0 and x.decomposed_features == []


def test_quantisation_and_collation():
    points, labels = numpy.array([[0.26, -0.01], [0.9, 0.9], [0.29, -0.09]]), numpy.array([1, 2, 3])
    cells, features, merged, kept, inverse = ME.utils.sparse_quantize(
        points, points * 2, labels, return_index=True, return_inverse=True, quantization_size=0.25
    )
    assert [one.tolist() for one in (cells, merged, kept, inverse)] == [[[1, -1], [3, 3]], [-100, 2], [0, 1], [0, 1, 0]]
    assert features.tolist() == (points[:2] * 2).tolist()
    assert ME.utils.sparse_quantize(torch.tensor(points), return_maps_only=True).tolist() == [0, 1]
    coords, features, labels = ME.utils.SparseCollation(5)([(points, points, labels), (cells, features, merged)] * 2)
    assert coords.tolist() == [[0, 0, -1], [0, 0, 0], [0, 0, -1], [1, 1, -1], [1, 3, 3]] and coords.dtype == torch.int32
    assert features.shape == (5, 2) and labels.tolist() == [1, 2, 3, -100, 2]
    assert ME.utils.batched_coordinates([points], torch.float64)[:, 1:].tolist() == points.tolist()
    assert ME.utils.batched_coordinates([torch.tensor([[300]])], torch.int16).tolist() == [[0, 300]]
    with pytest.raises(convgen.SpecError, match="does not fit"):
        ME.utils.batched_coordinates([torch.tensor([[40_000]])], torch.int16)
    assert ME.utils.sparse_quantize(torch.tensor([[1001.0]]).half(), quantization_size=0.3).item() == 3336
    spread = ME.utils.kaiming_normal_(torch.empty(27, 8, 64), mode="fan_out", nonlinearity="relu").std()
    assert spread == pytest.approx((2 / (27 * 64)) ** 0.5, rel=0.05)


def test_a_column_of_labels_comes_back_flat_and_the_other_utilities_agree():
    points, labels = numpy.array([[1, 2], [-1, 0], [1, 2]], numpy.int32), numpy.array([[4], [5], [6]], numpy.int32)
    assert ME.utils.sparse_quantize(points, labels=labels)[1].tolist() == [-100, 5]
    assert [one.tolist() for one in ME.utils.quantize_label(points, labels, 9)] == [[0, 1], [0, 1, 0], [9, 5]]
    assert [one.tolist() for one in ME.utils.quantize(points)] == [[0, 1], [0, 1, 0]]
    assert ME.utils.ravel_hash_vec(points).tolist() == [8, 0, 8]
    assert ME.utils.fnv_hash_vec(numpy.array([[ord("a")]])).tolist() == [0xAF63BD4C8601B7BE]  # FNV-1's published value


def off_grid(stride, count=14):
    coords = torch.cat([torch.randint(2, (count, 1)), torch.randint(-4, 5, (count, 2))], 1).unique(dim=0)
    return ME.SparseTensor(tensor(len(coords), 1, dtype=torch.float64), coords[torch.randperm(len(coords))], stride)


def offsets(size, unit):
    """In the order of a kernel's taps."""
    steps = [(tap - size // 2 * (size % 2)) * unit for tap in range(size)]
    return [(0, first, second) for second, first in itertools.product(steps, steps)]


def moved(cell, offset):
    return tuple(map(sum, zip(cell, offset, strict=True)))


def floored(cell, stride):
    return (cell[0], *(at // stride * stride for at in cell[1:]))


@pytest.mark.usefixtures("backend")
class TestCoordinatesOffTheGrid:
    @pytest.mark.parametrize(("size", "stride", "expands"), [(3, 1, False), (2, 2, False), (3, 2, False), (3, 2, True)])
    def test_a_convolution_reads_at_multiples_of_the_tensor_stride(self, size, stride, expands):
        x = off_grid(2, 60)
        layer = ME.MinkowskiConvolution(1, 1, size, stride, expand_coordinates=expands, dimension=2).to(DEVICE).double()
        given, taps = by_site(x), list(zip(offsets(size, 2), layer.kernel.flatten().tolist(), strict=True))
        sites = set(given) if stride == 1 else {floored(cell, 4) for cell in given}
        if expands:
            sites = {one for cell in given for offset, _ in taps if (one := moved(cell, offset)) == floored(one, 4)}
        expected = {cell: sum(given.get(moved(cell, offset), 0) * weight for offset, weight in taps) for cell in sites}
        assert by_site(layer(x)) == pytest.approx(expected) and any(expected.values())

    def test_a_transposed_one_writes_there_and_takes_any_given_sites(self):
        x, expected = off_grid(4), {}
        layer = ME.MinkowskiConvolutionTranspose(1, 1, 3, 2, dimension=2).to(DEVICE).double()
        for cell, value in by_site(x).items():
            for offset, weight in zip(offsets(3, 2), layer.kernel.flatten().tolist(), strict=True):
                expected[moved(cell, offset)] = expected.get(moved(cell, offset), 0) + value * weight
        assert by_site(layer(x)) == pytest.approx(expected)
        wanted = off_grid(1).C
        assert by_site(layer(x, wanted)) == pytest.approx(
            {cell: expected.get(cell, 0) for cell in map(tuple, wanted.tolist())}
        )

    def test_a_pool_as_wide_as_its_stride_takes_whole_cells_and_gives_them_back(self):
        x, sums = off_grid(2, 40), {}
        for cell, value in by_site(x).items():
            sums[floored(cell, 4)] = sums.get(floored(cell, 4), 0) + value
        coarse = ME.MinkowskiSumPooling(2, 2, dimension=2)(x)
        assert by_site(coarse) == pytest.approx(sums)
        back = ME.MinkowskiPoolingTranspose(2, 2, dimension=2)(coarse)
        assert by_site(back) == pytest.approx({cell: sums[floored(cell, 4)] for cell in by_site(x)})

    def test_unions_pruning_slices_and_interpolation(self):
        x = line([0, 3], [0, 4], [0, 3], tensor_stride=2)
        other = line([0, 4], [0, 8], tensor_stride=2, coordinate_manager=x.coordinate_manager)
        assert by_site(ME.MinkowskiPruning()(x + other, torch.tensor([True, True, False]))) == {(0, 3): 1, (0, 4): 3}
        assert (
            x.slice(x).F.flatten().tolist() == [1, 2, 1] and x.features_at_coordinates(wide([[0, 3.5]])).item() == 1.5
        )
        with pytest.raises(convgen.SpecError, match="padding needs a grid"):
            summing(3, 1, padding="same")(x)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("stride", [1, 2], ids=["on the grid", "off it"])
def test_a_kernel_map_lists_the_rows_that_each_tap_joins(stride):
    x = off_grid(stride, 40)
    manager, y = x.coordinate_manager, ME.MinkowskiSumPooling(3, 2, dimension=2)(x)
    keys, rows = (x.coordinate_map_key, y.coordinate_map_key), {cell: row for row, cell in enumerate(by_site(x))}
    pairs = (
        {(rows[one], row) for row, cell in enumerate(by_site(y)) if (one := moved(cell, offset)) in rows}
        for offset in offsets(3, stride)
    )
    expected = {tap: own for tap, own in enumerate(pairs) if own}

    def listed(found, order=1):
        assert all(one.dtype == torch.int32 for one in found.values())
        return {tap: set(zip(*one.tolist()[::order], strict=True)) for tap, one in found.items()}

    assert listed(manager.kernel_map(*keys, stride=2)) == listed(manager.kernel_map(stride, 2 * stride)) == expected
    assert listed(manager.kernel_map(*keys[::-1], 2, is_transpose=True), -1) == expected
    parents = {(row, list(by_site(y)).index(floored(cell, 2 * stride))) for cell, row in rows.items()}
    assert listed(manager.kernel_map(*keys, 2, 2, is_pool=True)) == {0: parents}
    assert set(zip(*(one.tolist() for one in manager.stride_map(*keys)), strict=True)) == parents


def test_a_splat_shares_each_point_among_its_corners_and_is_the_transpose_of_interpolation():
    features = wide([[8], [4]]).requires_grad_()
    field = ME.TensorField(features, wide([[0, 0.25, -0.5], [0, 1, 0]]))
    x = field.splat()
    shares = {(0, -1): 3, (0, 0): 3, (1, -1): 1, (1, 0): 5, (1, 1): 0, (2, 0): 0, (2, 1): 0}
    assert list(by_site(x).items()) == [((0, *cell), share) for cell, share in shares.items()]
    probe = x.with_features(torch.randn_like(x.F))
    assert_close(torch.autograd.grad(x.F, features, probe.F)[0], probe.interpolate(field).F)
    _, (sites, points), weights = ME.MinkowskiInterpolation(True, True)(x, field.C)
    assert_close(torch.zeros_like(x.F).index_add(0, sites, features[points] * weights[:, None]), x.F)


def test_stacks_sinusoids_and_gated_blocks():
    x, members = line([0, 0], [1, 1], values=[-1, 3]), (torch.nn.Identity(), ME.MinkowskiReLU())
    stacks = (getattr(ME, f"MinkowskiStack{kind}")(*members) for kind in ("Cat", "Sum", "Mean", "Var"))
    assert [stack(x).F.flatten().tolist() for stack in stacks] == [[-1, 0, 3, 3], [-1, 6], [-0.5, 3], [0.25, 0]]
    wave = ME.MinkowskiSinusoidal(1, 2).to(DEVICE).double()
    wave.load_state_dict({"kernel": wide([[1, 2]]), "bias": wide([[0, 1]]), "coef": wide([[1, 5]])})
    assert_close(wave(x).F, wide([[-1, -1], [3, 7]]).sin() * wide([1, 5]))
    assert x.coordinate_manager.number_of_unique_batch_indices() == 2
    for kind, planes in ((SEBasicBlock, 4), (SEBottleneck, 1)):
        block, y = kind(4, planes, reduction=2, D=1).to(DEVICE).double(), ME.cat([x] * 4)
        block.se.fc[2].linear.bias.data.fill_(-1e3)  # the gate is shut, so only the shortcut is left
        assert_close(block(y).F, y.F.relu())


def test_tensors_can_share_a_manager_without_being_given_it():
    with pytest.raises(AssertionError, match="same coordinate_manager"):
        line([0, 0]) + line([0, 1])
    ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SHARE_COORDINATE_MANAGER)
    try:
        assert by_site((first := line([0, 0])) + line([0, 1])) == {(0, 0): 1, (0, 1): 1}
        ME.clear_global_coordinate_manager()
        assert line([0, 0]).coordinate_manager is ME.global_coordinate_manager() is not first.coordinate_manager
    finally:
        ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER)
        ME.clear_global_coordinate_manager()


NORM = ["bn.weight", "bn.bias", "bn.running_mean", "bn.running_var", "bn.num_batches_tracked"]


@pytest.mark.parametrize(
    ("block", "kernels"), [(BasicBlock, [(9, 4, 1), (9, 1, 1)]), (Bottleneck, [(4, 1), (9, 1, 1), (1, 4)])]
)
def test_blocks_have_its_checkpoint_keys_and_can_be_copied(block, kernels):
    down = ME.MinkowskiConvolution(4, block.expansion, 1, 2, dimension=2)
    model = block(4, 1, stride=2, downsample=down, dimension=2).to(DEVICE)
    keys = [key for n in range(1, len(kernels) + 1) for key in (f"conv{n}.kernel", *(f"norm{n}.{key}" for key in NORM))]
    assert list(model.state_dict()) == [*keys, "downsample.kernel"]
    assert [value.shape for key, value in model.state_dict().items() if "kernel" in key] == [
        *kernels,
        (1, 4, block.expansion),
    ]
    x = ME.to_sparse(tensor(2, 4, 4, 4))
    twins = (copy.deepcopy(model), pickle.loads(pickle.dumps(model)))
    assert all(torch.equal(twin(pickle.loads(pickle.dumps(x))).F, model(x).F) for twin in twins)
    synced = ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(model)
    assert isinstance(synced.norm1.bn, torch.nn.SyncBatchNorm) and list(synced.state_dict())[:-1] == keys


def test_the_margin_losses_read_the_features_and_to_sparse_ignores_coordinates():
    dense, target = tensor(1, 3, 4), torch.zeros(4, 3, dtype=torch.int64, device=DEVICE)
    x = ME.to_sparse(dense, coordinates=ME.dense_coordinates(dense.shape))
    for name, own in (("multi", target[:, 0]), ("multilabel", target), ("multilabel_soft", target)):
        ours, theirs = (getattr(one, f"{name}_margin_loss") for one in (ME.MinkowskiFunctional, torch.nn.functional))
        assert_close(ours(x, own), theirs(dense[0].T.double(), own))


def test_install_serves_the_imports_that_programs_make():
    code = """
import convgen.compat.minkowski as own
own.install()
own.install()
import MinkowskiEngine as ME, MinkowskiEngine.MinkowskiFunctional as MEF, MinkowskiEngine.MinkowskiOps as me
from MinkowskiEngine import MinkowskiNetwork, MinkowskiReLU, SparseTensor
from MinkowskiEngine.MinkowskiPooling import MinkowskiAvgPooling
from MinkowskiEngine.MinkowskiConvolution import MinkowskiConvolution
from MinkowskiEngine.modules.resnet_block import BasicBlock
from MinkowskiEngine.utils import sparse_quantize
assert ME is own and me.cat is ME.cat and MEF.relu and ME.MinkowskiConvolution is MinkowskiConvolution
assert BasicBlock is own.modules.resnet_block.BasicBlock and isinstance(ME.MinkowskiConvolution, type)
"""
    assert (done := python("-c", code)).returncode == 0, done.stderr
