"""Inputs on which PyTorch's own operators give a wrong value, an error or a crash. Each has the right value stated.

`sweeps/` draws many more of the same kinds.
"""

import math

import pytest
import torch
import torch.nn.functional as F

import convgen
from convgen import sparse
from convgen.codegen.specs.epilogue import ACTIVATIONS
from convgen.tools import verify
from tests import cases
from tests.cases import Case
from tests.support import DEVICE, assert_close, tensor


@pytest.fixture(params=["auto", "torch", "triton", "auto after a lost race"])
def each_backend(request, monkeypatch):
    monkeypatch.setenv("CONVGEN_BACKEND", request.param.split()[0])
    with cases.losing_every_race(request.param.endswith("race")):
        yield request.param


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, device=DEVICE, requires_grad=True)


def line(*values, dtype=torch.float32):
    return torch.tensor([[values]], dtype=dtype, device=DEVICE, requires_grad=True)


def gradient(result, leaf):
    return torch.autograd.grad(result.sum(), leaf)[0]


def assert_values(got, expected, rtol=0.0):
    wanted = torch.tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(got.detach().flatten().cpu().double(), wanted, rtol=rtol, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["auto", "torch"])
def test_pools_that_inductor_miscompiles(monkeypatch, name):
    """In one graph, since each compilation costs seconds."""
    monkeypatch.setenv("CONVGEN_BACKEND", name)
    torch.compiler.reset()
    given = [tensor(2, 2, 12, 12).transpose(2, 3), tensor(1, 3, 4, 4, 6, channels_last=True), tensor(1, 1, 5)]
    leaves, wide = [x.requires_grad_() for x in given], [x.detach().double().requires_grad_() for x in given]

    @torch.compile(fullgraph=True)
    def pools(a, b, c):
        return convgen.min_pool(a, 6), convgen.adaptive_max_pool(b, (2, 2, 3)), convgen.avg_pool(c, 2, ceil_mode=True)

    got = pools(*leaves)
    expected = (
        -F.max_pool2d(-wide[0], 6),
        F.adaptive_max_pool3d(wide[1], (2, 2, 3)),
        F.avg_pool1d(wide[2], 2, ceil_mode=True),
    )
    for results in (got, expected):
        sum(result.sum() for result in results).backward()
    for result, leaf, wanted, twin in zip(got, leaves, expected, wide, strict=True):
        assert_close(result, wanted)
        assert torch.equal(leaf.grad.double(), twin.grad)
    assert_values(leaves[2].grad, [0.5, 0.5, 0.5, 0.5, 1])


def test_a_window_of_25_taps_and_a_lone_result_which_inductor_does_not_unroll(monkeypatch):
    monkeypatch.setenv("CONVGEN_BACKEND", "torch")
    torch.compiler.reset()
    leaves = [tensor(*shape).transpose(2, 3).requires_grad_() for shape in ((2, 2, 10, 10), (1, 1, 4, 4))]
    got = torch.compile(lambda a, b: (convgen.max_pool(a, 5), convgen.min_pool(b, 4)), fullgraph=True)(*leaves)
    expected = F.max_pool2d(leaves[0], 5), -F.max_pool2d(-leaves[1], 4)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    grads = (torch.autograd.grad([one.sum() for one in results], leaves) for results in (got, expected))
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_a_compiled_adaptive_max_in_training_serves_every_size(monkeypatch):
    monkeypatch.setenv("CONVGEN_BACKEND", "torch")
    torch.compiler.reset()
    pool = torch.compile(lambda x: convgen.adaptive_max_pool(x, 1), dynamic=True, fullgraph=True, backend="aot_eager")
    for size in (12, 14, 17):
        x = tensor(3, 2, size, size + 1).requires_grad_()
        with torch.compiler.set_stance("default" if size == 12 else "fail_on_recompile"):
            assert torch.equal(pool(x), F.adaptive_max_pool2d(x, 1))


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("dims", [1, 2])
def test_a_divisor_that_equals_the_taps_also_divides_ceil_modes_overhang(dims):
    x, shares = ones(1, 1, *[3] * dims, dtype=torch.float32), [[1, 0.5], [1, 0.5, 0.5, 0.25]][dims - 1]
    result = convgen.avg_pool(x, 2, ceil_mode=True, divisor_override=2**dims)
    assert_values(result, shares)
    assert_values(gradient(result, x), [0.5**dims] * 3**dims)


def test_scripted_layers_go_round_the_same_faults(monkeypatch):
    monkeypatch.setenv("CONVGEN_BACKEND", "auto")
    layer = convgen.nn.Conv3d(16, 16, 3, padding=1, bias=False).to(DEVICE, torch.bfloat16)
    result = torch.jit.script(layer)(ones(2, 16, 2, 8, 8))
    assert_values(gradient(result, layer.weight)[0, 0, :, 1, 1], [128, 256, 128])
    assert_values(torch.jit.script(convgen.nn.LPPool1d(100, 2))(line(3, 1, 0.1, 0.2)), [3, 0.2], rtol=1e-6)
    cube = ones(1, 1, 1, 1, 1, dtype=torch.float32)
    assert_values(torch.jit.script(convgen.nn.AvgPool3d(3, 1, 1))(cube), [1 / 27], rtol=1e-6)


@pytest.mark.filterwarnings("ignore")
def test_an_lp_pool_on_two_axes_can_be_traced(monkeypatch):
    monkeypatch.setenv("CONVGEN_BACKEND", "auto")
    x = tensor(2, 2, 6, 6)
    assert_close(torch.jit.trace(convgen.nn.LPPool2d(2, 2), x)(x), F.lp_pool2d(x.double(), 2, 2))


@pytest.mark.usefixtures("each_backend")
class TestLongSums:
    def test_the_gradient_of_a_cell_that_an_adaptive_average_spreads(self):
        x = ones(1, 1, 1, 1)
        assert_values(gradient(convgen.adaptive_avg_pool(x, (16, 32)), x), [512])

    def test_the_gradient_of_a_wide_average(self):
        x, wide = ones(1, 1, 40, 40), ones(1, 1, 40, 40, dtype=torch.float64)
        got = gradient(convgen.avg_pool(x, 31, stride=1, padding=15), x)
        assert_values(got, gradient(F.avg_pool2d(wide, 31, 1, 15), wide).flatten().tolist(), rtol=2**-8)

    def test_the_gradient_of_a_cell_that_padding_replicates(self):
        x = ones(1, 1, 2)
        result = convgen.conv(x, ones(1, 1, 1), padding=[(3000, 0)], padding_mode="replicate")
        assert_values(gradient(result, x), [3001, 1], rtol=2**-8)


@pytest.mark.usefixtures("each_backend")
class TestPowers:
    def test_those_out_of_range_with_a_result_in_range(self):
        x = line(3, 1, 0.1, 0.2)
        result = convgen.lp_pool(x, 2, p=100)
        assert_values(result, [3, 0.2], rtol=1e-6)
        assert_close(gradient(result, x), line(1, 0, 0, 1))

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
    @pytest.mark.parametrize("side", [1, -1], ids=["huge", "tiny"])
    def test_squares_of_extreme_cells(self, dtype, side):
        unit = 2.0 ** (side * round(0.8 * math.log2(torch.finfo(dtype).max)))
        x = line(3 * unit, -4 * unit, 0, 0, 12, 5, dtype=dtype)
        result = convgen.lp_pool(x, 2)
        assert_values(result, [5 * unit, 0, 13], rtol=torch.finfo(dtype).eps)
        assert_close(gradient(result, x), line(3 / 5, -4 / 5, 0, 0, 12 / 13, 5 / 13, dtype=torch.float64))

    @pytest.mark.parametrize(("cells", "p"), [((1000, 999), 8), ((0.58, 0.575), 100), ((1e-13, 3e-13), 2)])
    def test_second_derivatives(self, cells, p):
        x = line(*cells)
        got, wanted = (
            gradient(torch.autograd.grad(result.sum(), x, create_graph=True)[0][..., 0], x)
            for result in (convgen.lp_pool(x, 2, p=p), (x.double() ** p).sum() ** (1 / p))
        )
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=0)

    def test_those_that_fit_float64_stay_on_the_pools_kernels(self, each_backend):
        with convgen.trace() as calls:
            convgen.lp_pool(line(1e-30, 1, 2, 3), 2)
        assert each_backend != "triton" or [record.backend for record in calls] == ["triton"]
        assert [record.reason for record in calls if "range" in (record.reason or "")] == []

    def test_of_sparse_cells(self):
        x = line(3, 1, 0.1, 0.2)
        result = sparse.lp_pool(sparse.from_dense(x), 2, p=100).features
        assert_values(result, [3, 0.2], rtol=1e-6)
        assert_close(gradient(result, x), line(1, 0, 0, 1))

    def test_in_a_graph_which_cannot_look_at_the_values(self):
        torch.compiler.reset()
        pool = torch.compile(lambda x: convgen.lp_pool(x, 2, p=100), fullgraph=True, backend="aot_eager")
        for x, wanted in ((line(3, 1, 0.1, 0.2), [3, 0.2]), (line(1.25, 1, 0.8, 1), [1.25, 1])):
            assert_values(result := pool(x), wanted, rtol=1e-6)
            assert_close(gradient(result, x), line(1, 0, 0, 1))


@pytest.mark.parametrize("p", [200, 2000])
@pytest.mark.parametrize("keys", [{"op": "lp_pool"}, {"op": "sparse_lp_pool", "rows": 30}], ids=["dense", "sparse"])
def test_verify_passes_a_high_power(keys, p):
    report = verify.verify([convgen.Spec(**keys, dims=2, kernel_size=3, stride=2, p=p, shapes=[(2, 3, 9, 9)])])
    assert [(row["pass"], row["ok"]) for row in report.data["checks"]] == [("forward", True), ("grad_input", True)]


@pytest.mark.usefixtures("each_backend")
class TestRepeatedIndices:
    def test_a_cell_that_is_put_back_twice_counts_once(self):
        x = line(1, 5, 2)
        result = convgen.max_unpool(*convgen.max_pool(x, 2, stride=1, return_indices=True), 3)
        assert_values(result, [0, 5, 0])
        assert_values(gradient(result, x), [0, 1, 0])

    def test_the_element_that_stays_gets_the_gradient(self):
        x = line(1, 2, 3, 4, 5)
        result = convgen.max_unpool(x, torch.tensor([[[2, 0, 2, -1, 2]]], device=DEVICE), 3)
        assert_values(result, [2, 0, 5])
        assert_values(gradient(result, x), [0, 1, 0, 0, 1])

    def test_functional_keeps_pytorchs_gradient(self):
        x = line(1, 5, 2)
        result = convgen.functional.max_unpool1d(*convgen.max_pool(x, 2, stride=1, return_indices=True), 2, 1)
        assert_values(gradient(result, x), [0, 2, 0])


@pytest.mark.usefixtures("each_backend")
class TestAFirstAxisShorterThanTheWindow:
    def test_two_frames_under_three_taps(self):
        weight = ones(16, 16, 3, 3, 3)
        result = convgen.conv(ones(2, 16, 2, 8, 8).detach(), weight, padding=1)
        assert_values(gradient(result, weight)[0, 0, :, 1, 1], [128, 256, 128])

    def test_one_frame_under_five_taps(self):
        weight = ones(16, 16, 5, 3, 3)
        result = convgen.conv(ones(2, 16, 1, 8, 8).detach(), weight, padding=(4, 1, 1))
        assert_values(gradient(result, weight)[0, 0, :, 1, 1], [128] * 5)


@pytest.mark.usefixtures("each_backend")
class TestNaN:
    def test_it_reaches_only_the_output_whose_window_holds_it(self):
        x = line(*[1] * 7, math.nan, dtype=torch.bfloat16)
        assert_values(convgen.conv(x, ones(3, 1, 3)), [3, 3, 3, 3, 3, math.nan] * 3)

    def test_it_reaches_only_the_sparse_tap_that_meets_it(self):
        coords, weight = torch.tensor([[0, 0], [0, 1], [0, 2]], device=DEVICE), ones(1, 1, 2, dtype=torch.float32)
        x = sparse.SparseTensor(line(math.nan, 1, 1).reshape(3, 1), coords)
        assert_values(gradient(sparse.conv_transpose(x, weight, padding=[(1, 0)]).features, weight), [2, math.nan])


def test_a_sum_is_not_rounded_before_its_epilogue(each_backend):
    place = DEVICE if each_backend == "triton" else "cpu"  # cuDNN does round it, as the manual says
    x = torch.full((1, 2, 1), 40000, dtype=torch.float16, device=place)
    assert_values(convgen.conv(x, torch.ones_like(x), residual=x.new_full((1, 1, 1), -60000)), [20000])


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_gradient_whose_elements_overlap(activation):
    case = Case(
        "conv", {"x": tensor(2, 3, 6), "weight": tensor(4, 3, 3), "bias": tensor(4)}, {"activation": activation}
    )
    case.check(lambda result: tensor(sum(result.shape)).as_strided(result.shape, (1, 1, 1)))
