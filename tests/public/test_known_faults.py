"""Inputs that broke other libraries. Here eager PyTorch in float64 is the reference, where no value is given."""

import numpy
import pytest
import torch
import torch.nn.functional as F

import convgen
from convgen.codegen import planner
from convgen.codegen.planning.target import TARGETS
from convgen.codegen.specs.ops import PASSES
from convgen.codegen.step import Step
from tests.support import DEVICE, assert_close, tensor


def against_pytorch(ours, theirs, tensors, **options):
    tensors = [value.requires_grad_() for value in tensors]
    wide = [value.detach().double().requires_grad_() for value in tensors]
    got, expected = ours(*tensors, **options), theirs(*wide, **options)
    grad = torch.randn_like(got)
    grads = torch.autograd.grad(got, tensors, grad)
    for a, b in zip((got, *grads), (expected, *torch.autograd.grad(expected, wide, grad.double())), strict=True):
        assert_close(a, b)
    return grads


@pytest.fixture
def poisoned(monkeypatch):
    """New tensors hold NaN, so a cell that no kernel writes shows."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.empty(4, device=DEVICE).new_empty_strided((2,), (1,)).isnan().all()
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("backend", "poisoned")
class TestValues:
    def test_odd_sizes_on_every_axis(self):
        tensors = [tensor(2, 33, 34, 41), tensor(34, 33, 3, 3), tensor(34)]
        against_pytorch(convgen.conv, F.conv2d, tensors, stride=(2, 3), padding=(4, 5))

    @pytest.mark.parametrize("channels", [1, 3])
    def test_a_cell_that_no_window_reaches_has_a_zero_gradient(self, channels):
        grad, _ = against_pytorch(convgen.conv, F.conv1d, [tensor(1, channels, 8), tensor(20, channels, 3)], stride=2)
        assert grad[..., -1].count_nonzero() == 0

    def test_padding_wider_than_the_window_reads_nothing_outside(self):
        moat = torch.full((3, 4, 9, 9), torch.nan, device=DEVICE)
        moat[1:2, 1:3, 2:7, 2:7] = tensor(1, 2, 5, 5)
        against_pytorch(convgen.conv, F.conv2d, [moat[1:2, 1:3, 2:7, 2:7], tensor(3, 2, 1, 1)], padding=1, dilation=2)

    def test_a_crop_beyond_the_kernel(self):
        options = {"padding": 3, "dilation": 2, "output_padding": 1}
        x, weight = tensor(1, 1, 5), tensor(1, 3, 2)
        assert_close(
            convgen.conv_transpose(x, weight, **options), F.conv_transpose1d(x.double(), weight.double(), **options)
        )

        def cropped(x, weight, **_):  # PyTorch's own backward pass has refused this input
            return F.conv_transpose1d(x, weight, dilation=2)[..., 3:5]

        against_pytorch(convgen.conv_transpose, cropped, [x, weight], **options)

    def test_strided_same_pads_after(self):
        x, weight = tensor(1, 2, 8), tensor(2, 2, 3)
        result = convgen.conv(x, weight, stride=2, padding="same")
        assert result.shape[-1] == 4
        assert_close(result, F.conv1d(F.pad(x.double(), (0, 1)), weight.double(), stride=2))


HUGE = {
    "past 2^31 elements": ((1, 2, 32800, 32800), {"kernel_size": 3, "padding": 1, "groups": "depthwise"}, 64),
    "past 2^31 bytes": (
        (1, 16, 124, 1282, 722),
        {"kernel_size": (1, 3, 3), "out_channels": 16, "dtype": "bfloat16"},
        32,
    ),
    "a huge batch": (
        (522240, 3, 2, 14, 14),
        {"kernel_size": (2, 14, 14), "stride": (2, 14, 14), "out_channels": 1280},
        32,
    ),
}


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize(("shape", "keys", "bits"), HUGE.values(), ids=HUGE)
def test_huge_tensors_get_wide_enough_indices_and_a_legal_grid(shape, keys, bits, layout):
    step = Step(convgen.Spec(dims=len(shape) - 2, layout=layout, **keys), shape)
    for pass_name in PASSES:
        candidates = planner.candidates(step.problem(pass_name), TARGETS["sm_90"])
        assert candidates[0].main.index_bits == bits
        for launch in (launch for plan in candidates for launch in plan.launches):
            assert 0 < launch.programs < 2**31
            assert all(view.span < 2 ** (launch.index_bits - 1) for view in launch.views())


@pytest.mark.parametrize(("shape", "keys", "bits"), HUGE.values(), ids=HUGE)
def test_huge_tensors_compile(compiler, shape, keys, bits):
    step = Step(convgen.Spec(dims=len(shape) - 2, **keys), shape)
    plans = [planner.candidates(step.problem(name), TARGETS["sm_90"])[0] for name in PASSES]
    for plan, binaries in zip(plans, compiler.compile(plans, TARGETS["sm_90"]), strict=True):
        assert isinstance(binaries, list), binaries
        assert plan.main.index_bits == bits


@pytest.mark.parametrize("groups", [1, 4])
def test_cells_more_than_2_31_elements_apart_are_reached(groups):
    # Memory that is never touched costs a CPU nothing.
    memory = torch.empty(2**31 + 2**20, dtype=torch.float16, device=DEVICE)
    x = memory.as_strided((2, 4, 6), (2**31 + 64, 6, 1))
    x.copy_(tensor(2, 4, 6))
    weight = tensor(4, 4 // groups, 3, dtype=torch.float16)
    against_pytorch(convgen.conv, F.conv1d, [x, weight], padding=1, groups=groups)


@pytest.mark.parametrize("options", [{"dilation": 2**31 - 1}, {"stride": 2**31 - 1}], ids=str)
def test_a_huge_dilation_or_stride_with_one_tap(options):
    x, weight = tensor(1, 3, 5).requires_grad_(), torch.eye(3, device=DEVICE)[..., None]
    result = convgen.conv(x, weight, **options)
    assert torch.equal(result, x[..., :: options.get("stride", 1)])
    assert torch.autograd.grad(result.sum(), x)[0].sum() == result.numel()


def test_a_huge_dilation_over_huge_padding():
    x, weight = tensor(1, 3, 5).requires_grad_(), tensor(3, 3, 3).requires_grad_()
    result = convgen.conv(x, weight, dilation=2**31 - 1, padding=2**31 - 1)
    expected = F.conv1d(x.double(), weight[..., 1:2].double())
    assert_close(result, expected)
    for got, want in zip(*(torch.autograd.grad(y.sum(), (x, weight)) for y in (result, expected)), strict=True):
        assert_close(got, want.double())


@pytest.mark.parametrize("op", [lambda x: convgen.conv(x, x, activation="silu"), lambda x: convgen.avg_pool(x, 2)])
def test_a_gradient_that_is_zero_by_formula_and_has_no_memory(op):
    x = tensor(2, 2, 4).requires_grad_()
    assert torch.equal(torch.autograd.grad(op(x).sgn().sum(), x)[0], torch.zeros_like(x))


@pytest.mark.parametrize("offset", [0, 16])
def test_a_weight_whose_memory_was_freed_is_refused(offset):
    weight = tensor(64)[offset : offset + 48].view(4, 4, 3)
    weight.untyped_storage().resize_(0)
    with pytest.raises(convgen.SpecError, match="conv: weight's memory has been freed"):
        convgen.conv(tensor(1, 4, 4), weight)


def test_arrays_that_print_alike_are_different_arguments():
    x = tensor(1, 1, 2, 6, 2)
    with numpy.printoptions(threshold=2, edgeitems=1):
        assert [convgen.max_pool(x, numpy.array([1, size, 1])).shape[3] for size in (2, 3)] == [3, 2]
