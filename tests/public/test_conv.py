"""`convgen.conv` and `convgen.conv_transpose` give the reference's values and gradients, on both backends."""

import itertools

import pytest
import torch

import convgen
from convgen.codegen.specs.epilogue import ACTIVATIONS
from convgen.tools import reference, samples
from tests import random_specs
from tests.support import DEVICE, assert_close, check, tensor

pytestmark = pytest.mark.usefixtures("backend")


def sweep(seed):
    step = random_specs.draw(seed, dims=1 + seed % 6)
    check(step.spec.op, **samples.arguments(step, DEVICE, seed), **samples.options(step.spec))


@pytest.mark.parametrize("seed", range(60))
def test_a_random_spec_matches_the_reference(seed):
    sweep(seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(60, 1200))
def test_many_more_random_specs_match_the_reference(seed):
    sweep(seed)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("channels_last", [False, True])
def test_shapes_that_cross_tile_borders_in_rows_columns_and_depth(dtype, channels_last):
    x = tensor(2, 70, 13, 11, dtype=dtype, channels_last=channels_last)
    weight = tensor(264, 70, 2, 1, dtype=dtype, channels_last=channels_last, scale=0.1)
    _, calls = check("conv", x, weight, padding="same")
    if calls[0].backend == "triton":
        config = calls[0].config
        assert config["BLOCK_M"] < 2 * 13 * 11 and config["BLOCK_N"] < 264 and config["BLOCK_K"] < 140


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
@pytest.mark.parametrize("padding", [2, "valid", "same", "same_lower", "half", "full", "causal", [(0, 3)], [(-1, 2)]])
def test_every_padding_form(op, padding):
    check(op, tensor(2, 3, 10), tensor(3, 3, 4), stride=3, dilation=2, padding=padding)


@pytest.mark.parametrize(
    "modes", list(itertools.combinations_with_replacement(["zeros", "reflect", "replicate", "circular"], 2))
)
def test_every_padding_mode_at_its_widest(modes):
    check("conv", tensor(1, 2, 4, 5), tensor(3, 2, 3, 2), padding=[(3, 2), (1, 4)], padding_mode=modes, stride=(1, 2))


def test_replicated_padding_may_be_wider_than_the_input():
    check("conv", tensor(1, 2, 1, 3), tensor(2, 2, 2, 3), padding=[(5, 2), (4, 7)], padding_mode="replicate")


@pytest.mark.parametrize(("stride", "dilation"), [(2, 2), (4, 6), (3, 2), (2, 3), (5, 1), (6, 4)])
def test_strides_and_dilations_with_and_without_common_factors(stride, dilation):
    options = {"stride": (stride, 2), "dilation": (dilation, 1), "padding": [(3, 1), 1]}
    check("conv_transpose", tensor(1, 3, 4, 3), tensor(3, 2, 5, 3), **options)
    check("conv_transpose", tensor(1, 3, 3, 4), tensor(3, 2, 3, 5), stride=(2, stride), dilation=(1, dilation))


@pytest.mark.parametrize(
    "activation", [*ACTIVATIONS, ("leaky_relu", 0.2), ("leaky_relu", -0.5), ("elu", 2), ("elu", -1.0)], ids=str
)
def test_the_epilogue_and_its_gradients(activation):
    x, weight, bias, residual = (
        tensor(*shape, dtype=torch.float64) for shape in ((2, 3, 9), (4, 3, 3), (4,), (2, 4, 7))
    )
    check("conv", x, weight, bias, residual, activation=activation)


@pytest.mark.parametrize("activation", ["tanh", "elu"])
def test_activations_keep_their_digits_near_zero(activation):
    x = -torch.logspace(-8, 0, 64, device=DEVICE).reshape(1, 1, 64)
    got = convgen.conv(x, torch.ones(1, 1, 1, device=DEVICE), activation=activation)
    torch.testing.assert_close(got.double(), reference.activate(activation, x.double()), rtol=1e-4, atol=0)


STRIDED = {
    "every other cell": lambda *shape: tensor(*(2 * size for size in shape))[(slice(None, None, 2),) * len(shape)],
    "reversed axes": lambda *shape: tensor(*shape[::-1]).permute(*reversed(range(len(shape)))),
    "broadcast": lambda *shape: tensor(1, *shape[1:]).expand(shape),
    "misaligned": lambda *shape: (
        tensor(shape[0] + 1, *shape[1:]).flatten()[1:][: torch.Size(shape).numel()].view(shape)
    ),
    "lazily negated": lambda *shape: torch.complex(tensor(*shape), tensor(*shape)).conj().imag,
}


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("make", STRIDED.values(), ids=STRIDED)
def test_any_strides(make, groups):
    check("conv", make(2, 8, 6, 5), make(8, 8 // groups, 3, 2), make(8), make(2, 8, 6, 6), padding=1, groups=groups)


def test_a_slice_of_channels_is_read_where_it_lies():
    x = tensor(2, 40, 6, 6, dtype=torch.float16, channels_last=True)[:, 4:36]
    check("conv", x, tensor(16, 32, 3, 3, dtype=torch.float16, channels_last=True), padding=1)


def test_an_unusual_stride_on_an_axis_of_one_cell_changes_nothing():
    weight = tensor(32, 8, 1, 2, channels_last=True).as_strided((32, 8, 1, 2), (16, 1, 999, 8))
    for op in ("conv", "conv_transpose"):
        check(op, tensor(2, 32, 5, 9, channels_last=True), weight, groups=4)


def test_a_broadcast_gradient_is_read_where_it_lies():
    x, weight, bias = (tensor(*shape).requires_grad_() for shape in ((2, 3, 5, 5), (4, 3, 2, 2), (4,)))
    expected = torch.autograd.grad(reference.evaluate("conv", x, weight, bias).sum(), (x, weight, bias))
    for got, want in zip(
        torch.autograd.grad(convgen.conv(x, weight, bias).sum(), (x, weight, bias)), expected, strict=True
    ):
        assert_close(got, want.double())


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
def test_channel_axis_last(op):
    x, weight = tensor(2, 5, 6, 3).requires_grad_(), tensor(3, 3, 2, 3)
    residual = tensor(2, 5, 6, 3)
    got = getattr(convgen, op)(x, weight, padding="same", channel_axis=-1, residual=residual)
    expected = reference.evaluate(op, x.movedim(-1, 1), weight, None, residual.movedim(-1, 1), padding="same").movedim(
        1, -1
    )
    assert got.is_contiguous()
    assert_close(got, expected)
    assert_close(
        torch.autograd.grad(got.square().sum(), x)[0], torch.autograd.grad(expected.square().sum(), x)[0].double()
    )


@pytest.mark.parametrize("dims", [1, 2, 4])
@pytest.mark.parametrize(("x_last", "weight_last"), [(False, True), (True, False)])
def test_the_result_lies_like_the_input(dims, x_last, weight_last):
    x, weight = tensor(2, 3, *[3] * dims, channels_last=x_last), tensor(4, 3, *[2] * dims, channels_last=weight_last)
    result = convgen.conv(x, weight)
    assert (result.movedim(1, -1) if x_last else result).is_contiguous()


@pytest.mark.parametrize("groups", [1, 2, 4, 8, 16])
def test_groups_set_the_weights_shape(groups):
    spec = convgen.Spec(dims=2, kernel_size=3, in_channels=16, out_channels=32, groups=groups)
    assert spec.weight_shape == (32, 16 // groups, 3, 3)
    check("conv", tensor(1, 16, 5, 5), tensor(*spec.weight_shape), groups=groups)
    if groups > 1:
        with pytest.raises(convgen.SpecError, match=rf"\(32, 16, 3, 3\).*use \(32, {16 // groups}, 3, 3\)"):
            convgen.conv(tensor(1, 16, 5, 5), tensor(32, 16, 3, 3), groups=groups)


def test_a_3d_transposed_convolution_grows_each_side():
    assert check("conv_transpose", tensor(1, 4, 4, 4, 4), tensor(4, 1, 3, 3, 3))[0].shape == (1, 1, 6, 6, 6)


@pytest.mark.parametrize(
    ("padding", "size"), [(1, 7), (1, 8), ("same", 7), ("same", 8), ("same_lower", 8), ("causal", 7)]
)
def test_output_size(padding, size):
    result, _ = check("conv_transpose", tensor(1, 2, 4), tensor(2, 3, 3), stride=2, padding=padding, output_size=[size])
    assert result.shape == (1, 3, size)


def test_flip_is_true_convolution():
    x, weight = torch.tensor([[[1.0, 2, 3]]], device=DEVICE), torch.tensor([[[1.0, 10]]], device=DEVICE)
    assert convgen.conv(x, weight, padding="full", flip=True).flatten().tolist() == [1, 12, 23, 30]
    assert convgen.conv(x, weight, padding="full").flatten().tolist() == [10, 21, 32, 3]


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
def test_an_empty_batch_gives_an_empty_result_and_zero_gradients(op):
    x, weight, bias = (tensor(*shape).requires_grad_() for shape in ((0, 2, 4, 4), (2, 2, 3, 3), (2,)))
    result = getattr(convgen, op)(x, weight, bias, padding=1, activation="gelu")
    result.sum().backward()
    assert result.shape == x.grad.shape == (0, 2, 4, 4)
    assert weight.grad.count_nonzero() == bias.grad.count_nonzero() == 0


@pytest.mark.parametrize(
    ("op", "groups", "stride"), [("conv", 1, 1), ("conv", 4, 2), ("conv_transpose", 1, 2), ("conv_transpose", 4, 2)]
)
def test_nan_reaches_exactly_the_outputs_whose_window_holds_it(op, groups, stride):
    x, weight = tensor(3, 4, 9, 8), tensor(4, 4 // groups, 3, 5)
    x[1, 2, 8, 3] = torch.nan
    options = {"stride": stride, "padding": 1, "groups": groups, "activation": "relu"}
    got = getattr(convgen, op)(x, weight, **options)
    assert torch.equal(got.isnan(), reference.evaluate(op, x, weight, **options).isnan())
    assert got[1].isnan().any()


def test_a_long_sum_is_kept_in_float32():
    ones = torch.ones(1, 1024, 4, dtype=torch.bfloat16, device=DEVICE)
    assert convgen.conv(ones, ones).item() == 4096  # adding in bfloat16 would stop at 256


def test_autocast_casts_as_it_does_for_pytorch():
    x, weight = tensor(1, 2, 6, dtype=torch.bfloat16), tensor(3, 2, 3).requires_grad_()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        result = convgen.conv(x, weight)
    result.sum().backward()
    assert (result.dtype, weight.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_close(result, reference.evaluate("conv", x, weight.bfloat16()))


def test_a_call_works_under_torch_compile():
    x, weight = tensor(1, 2, 6), tensor(3, 2, 3)
    compiled = torch.compile(lambda x: convgen.conv(x + 1, weight, padding="causal") * 2, backend="eager")
    assert_close(compiled(x), reference.evaluate("conv", x + 1, weight, padding="causal") * 2)
