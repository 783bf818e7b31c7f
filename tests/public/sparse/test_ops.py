"""The sparse ops against the dense reference."""

import gc
import math
import random
import weakref

import pytest
import torch

import convgen
from convgen import sparse
from convgen.runtime.sparse import search
from convgen.tools import reference_sparse
from tests.support import DEVICE, assert_close, tensor

pytestmark = pytest.mark.usefixtures("checked")


def scattered(shape, share=0.3, dtype=torch.float64):
    """With its rows shuffled."""
    coords = (torch.rand(shape[0], *shape[2:]) < share).nonzero()
    coords = torch.cat(
        [coords, torch.zeros_like(coords[:1]) if len(coords) else coords.new_zeros(1, len(shape) - 1)]
    ).unique(dim=0)
    coords = coords[torch.randperm(len(coords))].to(DEVICE)
    return sparse.SparseTensor(tensor(len(coords), shape[1], dtype=dtype).requires_grad_(), coords, shape[2:], shape[0])


def check(op, x, sites="window", backend=None, **options):
    """The sites, the values and every gradient."""
    leaves = [x.features, *(one.requires_grad_() for one in options.values() if isinstance(one, torch.Tensor))]
    wanted = None if sites == "window" else x.coords if sites == "input" else sites.coords
    coords, expected = reference_sparse.evaluate(op, x.coords, x.features, x.shape, wanted, **options)
    with convgen.trace() as calls:
        result = getattr(sparse, op)(x, sites=sites, **options)
        if options.get("return_indices"):
            (result, indices), (expected, expected_indices) = result, expected
            assert torch.equal(indices, expected_indices)
        assert torch.equal(result.coords, coords)
        if not len(coords):
            return result, calls
        finite = expected.isfinite()
        assert torch.equal(result.features[~finite].double(), expected[~finite])
        assert_close(result.features.where(finite, 0), expected.where(finite, 0))
        grad = torch.randn_like(result.features)
        grads = torch.autograd.grad(result.features, leaves, grad)
    for got, want in zip(grads, torch.autograd.grad(expected, leaves, grad.double()), strict=True):
        assert_close(got, want.double(), "gradient")
    assert calls and {call.backend for call in calls} == {backend or "triton"}
    return result, calls


def draw(seed, backend):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dims, op = (
        1 + seed % 6,
        rng.choice(["conv"] * 3 + ["conv_transpose"] * 2 + ["max_pool", "min_pool", "avg_pool", "sum_pool"]),
    )
    kernel = [rng.randint(1, {1: 9, 2: 4, 3: 3}.get(dims, 2)) for _ in range(dims)]
    while math.prod(kernel) > 16:
        kernel[rng.randrange(dims)] = 1
    forms = ["valid", "same", "same_lower", "half", "full", "causal", 1, (0, 2), (-1, 1)]
    options = {
        "stride": [rng.choice([1, 1, 2, 3]) for _ in kernel],
        "dilation": [rng.choice([1, 1, 2]) for _ in kernel],
        "padding": [rng.choice(forms) for _ in kernel],
    }
    sites = rng.choice(["window", "window", "input", "given"])
    if sites == "input":
        options |= {"stride": 1, "padding": [rng.choice(["same", "causal"]) for _ in kernel]}
    groups, inputs, outputs = rng.choice([(1, 3, 5), (1, 16, 20), (2, 5, 4), (6, 1, 1), (3, 1, 2), (2, 2, 2)])
    side = {1: 150, 2: 12, 3: 5}.get(dims, 2 + (op == "conv_transpose"))
    sizes = [
        max(rng.randint(side, side + (dims < 5)), (size - 1) * apart + 1)
        for size, apart in zip(kernel, options["dilation"], strict=True)
    ]
    x = scattered((2, groups * inputs, *sizes), rng.choice([0.05, 0.3, 0.9]) / (1 + (dims > 4) * 3))
    if op.startswith("conv"):
        shape = (groups * inputs, outputs) if op == "conv_transpose" else (groups * outputs, inputs)
        options |= {
            "weight": tensor(*shape, *kernel, dtype=torch.float64),
            "groups": groups,
            "flip": rng.random() < 0.3,
        }
        options |= {"bias": tensor(groups * outputs, dtype=torch.float64)} if rng.random() < 0.5 else {}
        options["activation"] = rng.choice([None, None, "gelu", "tanh"])
    else:
        options |= {"kernel_size": kernel, "ceil_mode": sites != "input" and rng.random() < 0.3}
        options |= {"return_indices": True} if op.startswith("m") and rng.random() < 0.5 else {}
    if sites == "given":
        with convgen.backend("torch"):
            like = getattr(sparse, op)(x, **options)
        shape = (like[0] if isinstance(like, tuple) else like).shape
        sites = scattered(shape, min(0.4, 200 / math.prod(shape[2:])))
    check(op, x, sites, backend, **options)


@pytest.mark.parametrize("seed", range(36))
def test_a_random_op_equals_the_dense_one(seed, backend):
    draw(seed, backend)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(36, 600))
def test_many_more_random_ops(seed, backend):
    draw(seed, backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_narrow_types_across_several_tiles(dtype, backend):
    x = scattered((1, 32, 20, 20), 0.7, dtype)
    check("conv", x, "input", backend, weight=tensor(24, 32, 3, 3, dtype=dtype, scale=0.1), padding=1)
    check("avg_pool", x, backend=backend, kernel_size=2)


def test_hundreds_of_taps_and_the_other_pools(backend):
    check("conv", scattered((1, 1, 12, 14), 0.05), backend=backend, weight=tensor(2, 1, 11, 12, dtype=torch.float64))
    x = scattered((2, 3, 9))
    check("avg_pool", x, backend=backend, kernel_size=3, divisor_override=-2)
    check("lp_pool", x, backend=backend, kernel_size=3, p=4)


def test_a_table_built_in_many_parts_is_the_same(monkeypatch):
    monkeypatch.setenv("CONVGEN_BACKEND", "torch")
    monkeypatch.setitem(search._AT_ONCE, DEVICE.type == "cpu", 50)
    for options in ({"sites": "input", "padding": 1}, {"stride": 2}):
        check(
            "conv", scattered((2, 2, 9, 9)), backend="torch", weight=tensor(2, 2, 3, 3, dtype=torch.float64), **options
        )


def eeg():
    x = tensor(2, 1, 62, 1000)
    for start, end in ((100, 200), (300, 350), (500, 600)):
        x[..., start:end] = 0
    return x


@pytest.mark.parametrize(("kernel", "shape"), [((1, 10), (2, 1, 62, 991)), ((62, 1), (2, 1, 1, 1000))])
def test_the_eeg_recording_shrinks_as_a_dense_one_and_its_gaps_stay_empty(kernel, shape, backend):
    x, weight = eeg(), tensor(1, 1, *kernel)
    x = x if backend == "torch" or kernel[0] > 1 else x[:1, :, :4]  # the interpreter would take minutes for all of it
    result = sparse.conv(sparse.from_dense(x), weight)
    assert result.dense().shape == (len(x), 1, min(x.shape[2], shape[2]), shape[3])
    assert_close(result.dense(), torch.nn.functional.conv2d(x.double(), weight.double()))
    reach = kernel[1] - 1
    empty = {*range(100, 200 - reach), *range(300, 350 - reach), *range(500, 600 - reach)}
    assert set(result.coords[:, 2].tolist()) == set(range(shape[3])) - empty


def grid(rows):
    return sparse.from_dense(torch.tensor(rows, dtype=torch.float32, device=DEVICE)[None, None])


@pytest.mark.usefixtures("backend")
class TestWhatBrokeOtherLibraries:
    @pytest.mark.parametrize("shape", [None, (5, 5)])
    def test_an_empty_tensor(self, shape):
        x = sparse.SparseTensor(tensor(0, 1).requires_grad_(), torch.zeros(0, 3, dtype=torch.int32), shape)
        weight, bias = tensor(3, 1, 3, 3).requires_grad_(), tensor(3).requires_grad_()
        y = sparse.conv(x, weight, bias)
        assert y.features.shape == (0, 3)
        y = sparse.avg_pool(
            sparse.max_pool(sparse.conv_transpose(y, weight, sites=x), 2), 2, stride=1, padding="same", sites="input"
        )
        assert y.dense().numel() == sparse.global_max_pool(y).numel() == sparse.global_avg_pool(y).numel() == 0
        assert not any(grad.any() for grad in torch.autograd.grad(y.features.sum(), (x.features, weight, bias)))

    def test_sites_of_an_empty_input_get_the_bias(self):
        x, wanted = sparse.from_dense(torch.zeros(1, 1, 1, 2, device=DEVICE)), grid([[1, 0]])
        assert sparse.conv(x, tensor(1, 1, 1, 1), x.features.new_ones(1), sites=wanted).features.tolist() == [[1]]

    def test_zero_borders(self):
        assert grid([[0, 1, 2, 3, 0]] * 3).dense().shape == (1, 1, 3, 5)

    def test_pooling_keeps_the_extent(self):
        assert sparse.max_pool(grid([[-1, 0, 0, 0]] + [[0] * 4] * 3), 2).dense().tolist() == [[[[-1, 0], [0, 0]]]]

    def test_an_even_kernel(self):
        result = sparse.conv(grid([[0, 2], [1, 3]]), torch.ones(1, 1, 2, 2, device=DEVICE), padding="full")
        assert result.dense().tolist() == [[[[0, 2, 2], [1, 6, 5], [1, 4, 3]]]] and len(result.coords) == 8

    def test_large_coordinates(self):
        x = sparse.SparseTensor(torch.ones(1, 1, device=DEVICE), torch.tensor([[0, 2**24 + 3]]))
        result = sparse.conv(x, torch.tensor([[[2.0, 3.0]]], device=DEVICE), stride=2)
        assert (result.coords.tolist(), result.features.tolist()) == ([[0, 8388609]], [[3]])

    def test_a_huge_grid_costs_only_its_sites(self):
        coords = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0], [3, 2**20 - 1, 2**19, 2**18]])
        x = sparse.SparseTensor(torch.ones(3, 1, device=DEVICE), coords, (2**20,) * 3)
        result = sparse.sum_pool(x, 3, stride=1, padding=1, sites="input")
        assert result.features.flatten().tolist() == [2, 2, 1]

    def test_ties_and_nan_follow_the_dense_pool(self):
        x = grid([[2, 2, 1, math.nan, math.nan, 5, -math.inf, 0, 0]])
        x.features.requires_grad_()
        result, indices = sparse.max_pool(x, (1, 3), return_indices=True)
        assert indices.flatten().tolist() == [0, 4, 6]
        assert torch.autograd.grad(result.features.sum(), x.features)[0].flatten().tolist() == [1, 0, 0, 0, 1, 0, 1]


def test_global_pools_see_each_samples_sites():
    features = torch.tensor([[1, -1], [5, -2], [5, math.nan], [7, 3.0]], device=DEVICE, requires_grad=True)
    x = sparse.SparseTensor(features, torch.tensor([[2, 0], [2, 5], [2, 3], [0, 1]]), batch_size=4)
    peaks, nothing = sparse.global_max_pool(x), [-math.inf] * 2
    assert peaks.nan_to_num(9, neginf=-math.inf).tolist() == [[7, 3], nothing, [5, 9], nothing]
    assert torch.autograd.grad(peaks, features, torch.ones_like(peaks))[0].tolist() == [[0, 0], [0, 0], [1, 1], [1, 1]]
    assert sparse.global_avg_pool(x)[:, 0].tolist() == pytest.approx([7, 0, 11 / 3, 0])
    assert sparse.global_sum_pool(x)[:, 0].tolist() == [7, 0, 11, 0]


@pytest.mark.usefixtures("backend")
def test_second_derivatives():
    x = scattered((1, 1, 5), 0.6)

    def network(features, weight):
        y = sparse.conv(x.replace_features(features), weight, padding=1, activation="silu")
        return sparse.avg_pool(sparse.max_pool(y, 2, stride=1), 2).features

    assert torch.autograd.gradgradcheck(network, (x.features, tensor(1, 1, 2, dtype=torch.float64).requires_grad_()))


def test_a_u_net_shares_tables_between_layers_and_passes_and_frees_them(monkeypatch):
    built, real = [], search.neighbours
    monkeypatch.setattr(search, "neighbours", lambda *all: built.append(weakref.ref((found := real(*all))[0])) or found)
    x, same = scattered((1, 2, 7, 7), dtype=torch.float32), {"padding": "same", "dims": 2, "sites": "input"}
    first, second = (sparse.nn.Conv(2, 2, 3, device=DEVICE, **same) for _ in range(2))
    down, up = (kind(2, 2, 3, 2, 1, dims=2, device=DEVICE) for kind in (sparse.nn.Conv, sparse.nn.ConvTranspose))
    gc.disable()
    try:
        skip = sparse.nn.ReLU()(first(x))
        result = second(sparse.SparseTensor(up(down(skip), skip).features, x.coords, x.spatial_shape)) + skip
        result.features.sum().backward()
        assert len(built) == 2 and result.sites is x.sites and all(table() is not None for table in built)
        del x, skip, result
        assert [table() for table in built] == [None, None]
    finally:
        gc.enable()


def test_layers_and_cat_give_what_the_features_say():
    x = sparse.SparseTensor(torch.tensor([[3.0], [-4], [2]], device=DEVICE), torch.tensor([[0, 0], [0, 1], [0, 3]]))
    assert sparse.nn.MinPool(2)(x).features.flatten().tolist() == [-4, 2]
    assert sparse.nn.LPPool(2, p=2)(x).features.flatten().tolist() == pytest.approx([5, 2])
    joined = sparse.cat([x, sparse.nn.LeakyReLU(0.5)(x), sparse.nn.SiLU()(x)])
    assert joined.sites is x.sites and joined.features[1].tolist() == pytest.approx([-4, -2, -4 / (1 + math.exp(4))])
    assert sparse.nn.GlobalSumPool()(joined)[0, :2].tolist() == [1, 3]


def test_a_given_tensor_restores_an_odd_size_and_a_residual_joins_in():
    x, weight = scattered((1, 2, 7), 0.8), tensor(2, 2, 2, dtype=torch.float64)
    coarse = sparse.conv(x, weight, stride=2)
    result = sparse.conv_transpose(coarse, weight, stride=2, sites=x, residual=x, activation="relu")
    dense = convgen.conv_transpose(
        coarse.dense(), weight, stride=2, output_size=7, residual=x.dense(), activation="relu"
    )
    assert_close(result.dense(), dense * (x.dense() != 0))


def test_changed_coordinates_are_not_mistaken_for_the_old_ones():
    coords = torch.tensor([[0, 0], [0, 1]])
    first = sparse.SparseTensor(tensor(2, 1), coords)
    coords[1, 1] = 4
    assert sparse.SparseTensor(tensor(2, 1), coords).spatial_shape == (5,) and first.coords.tolist() == [[0, 0], [0, 1]]


def test_tables_from_inference_mode_serve_training_and_autocast_applies(backend):
    x, weight = scattered((1, 4, 9), dtype=torch.float32), tensor(4, 4, 3).requires_grad_()
    with torch.inference_mode():
        sparse.conv(x, weight)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert sparse.conv(x, weight).dtype == torch.bfloat16
    check("conv", x, backend=backend, weight=weight)


def test_transforms_run_on_pytorchs_operators_and_triton_refuses_them():
    x, weight = scattered((1, 2, 9)), tensor(2, 2, 3, dtype=torch.float64)

    def total(features):
        return sparse.max_pool(sparse.conv(x.replace_features(features), weight), 2).features.square().sum()

    (expected,) = torch.autograd.grad(total(x.features), x.features)
    with convgen.backend("auto"):
        assert_close(torch.func.grad(total)(x.features), expected)
        assert_close(torch.func.jacfwd(total)(x.features), expected)
        assert_close(torch.autograd.functional.jacobian(total, x.features, vectorize=True), expected)
    with pytest.raises(convgen.SpecError, match=r"torch\.func"):
        torch.func.jvp(total, (x.features,), (x.features,))
    torch.compiler.reset()
    assert_close(torch.autograd.grad(torch.compile(total, backend="aot_eager")(x.features), x.features)[0], expected)


def sites(*rows, **options):
    return sparse.SparseTensor(tensor(len(rows), 1), torch.tensor(rows), **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sites([0, 1], [0, 2], [0, 1]), r"\[0, 1\] twice, in rows 0 and 2"),
        (lambda: sites([0, 1.5]), "not whole numbers"),
        (lambda: sites([0, math.nan]), "not whole numbers"),
        (lambda: sites([0, -1]), "coordinate -1 on spatial axis 0"),
        (lambda: sites([0, 4], spatial_shape=4), "coordinate 4 on spatial axis 0 lies outside 0 to 3"),
        (lambda: sites([2, 0], batch_size=2), "batch index 2"),
        (lambda: sites([0, 2**31]), "lies outside"),
        (lambda: sites([0]), "its batch index, then 1 to 6"),
        (lambda: sites([0, 0], spatial_shape=(3, 3)), "has 2 entries"),
        (lambda: sites([0, 0, 0, 0], [0, *[2**21] * 3]), "64-bit keys"),
        (
            lambda: sparse.sum_pool(sites([0, 0, 0, 0]), 2, stride=1, dilation=2**21, padding="same", sites="input"),
            "64-bit keys",
        ),
        (lambda: sparse.SparseTensor(tensor(2, 1), torch.tensor([[0, 0]])), "2 rows, but there are 1 sites"),
        (lambda: sites([0, 0]).replace_features(tensor(2, 1)), "2 rows, but there are 1 sites"),
        (lambda: sparse.conv(tensor(1, 1, 4), tensor(1, 1, 3)), "x is a Tensor"),
        (lambda: sparse.conv(sites([0, 4]), tensor(1, 2, 3)), "does not suit input"),
        (lambda: sparse.conv(sites([0, 4]), tensor(1, 1, 3), tensor(2)), r"bias has shape \(2,\)"),
        (lambda: sparse.conv(sites([0, 4]), tensor(1, 1, 3).double()), "dtype"),
        (lambda: sparse.conv(sites([0, 4]), tensor(1, 1, 3), sites="input"), r"\(5,\) gives \(3,\)"),
        (lambda: sparse.conv(sites([0, 4]), tensor(1, 1, 3), sites=sites([0, 3])), "sites does not fit the result"),
        (lambda: sparse.conv(sites([0, 4]), tensor(1, 1, 3), sites=None), "sites is a NoneType"),
        (lambda: sparse.conv(sites([0, 4]), tensor(1, 1, 3), residual=sites([0, 1])), "residual has other sites"),
        (lambda: sparse.max_pool(sites([0, 4]), 2**15 + 1), "too many taps"),
        (lambda: sparse.cat([sites([0, 4]), sites([0, 1])]), r"tensors\[1\] has other sites"),
        (lambda: sparse.cat([]), "Pass a list of SparseTensors"),
        (lambda: sparse.nn.Conv(1, 1, 1, dims=1, sites=sites([0, 4])), r"layer\(x, sites=other\)"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(convgen.SpecError, match=message):
        make()
