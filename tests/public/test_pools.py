"""The pools give the reference's values, indices and gradients, on both backends."""

import os

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import convgen
from convgen.tools import reference, samples
from tests import random_specs
from tests.support import DEVICE, assert_close, tensor

pytestmark = pytest.mark.usefixtures("backend")
INF = float("inf")


def check(op, x, **options):
    x, wide = x.detach().requires_grad_(), x.detach().double().requires_grad_()
    wanted = reference.evaluate(op, wide, **options)
    with convgen.trace() as calls:
        returned = getattr(convgen, op)(x, **options)
        result, expected = samples.result(returned), samples.result(wanted)
        grad = torch.randn_like(result)
        (got,) = torch.autograd.grad(result, x, grad)
    finite = expected.isfinite()
    torch.testing.assert_close(result[~finite].double(), expected[~finite], equal_nan=True)
    assert_close(result.where(finite, 0), expected.where(finite, 0))
    assert_close(got, torch.autograd.grad(expected, wide, grad.double())[0], "gradient")
    assert not options.get("return_indices") or torch.equal(returned[1], wanted[1])
    backend = os.environ["CONVGEN_BACKEND"]
    assert [(call.op, call.pass_name, call.backend) for call in calls] == [
        (op, name, backend) for name in ("forward", "grad_input")
    ]
    return returned


def sweep(op, seed):
    step = random_specs.draw(seed, op, dims=1 + seed % 6)
    arguments = samples.arguments(step, DEVICE, seed)
    if step.spec.pool.selects and seed % 2:  # ties, infinities and NaN
        x = arguments["x"].round_()
        for special, share in ((INF, 0.1), (-INF, 0.2), (torch.nan, 0.05)):
            x.masked_fill_(torch.rand(x.shape, device=DEVICE) < share, special)
    check(op, **arguments, **samples.options(step.spec))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("op", random_specs.POOLS)
def test_a_random_spec_matches_the_reference(op, seed):
    sweep(op, seed + 12 * random_specs.POOLS.index(op))


@pytest.mark.long
@pytest.mark.parametrize("seed", range(100, 220))
@pytest.mark.parametrize("op", random_specs.POOLS)
def test_many_more_random_specs_match_the_reference(op, seed):
    sweep(op, seed)


def row(*cells):
    return torch.tensor([[cells]], dtype=torch.float64, device=DEVICE, requires_grad=True)


def with_gradient(result, x):
    return result.flatten().tolist(), torch.autograd.grad(result.sum(), x)[0].flatten().tolist()


def test_ceil_modes_overhang_never_counts_in_an_average():
    x = row(1, 2, 3, 4)
    result, grad = with_gradient(convgen.avg_pool(x, 3, stride=2, ceil_mode=True), x)
    assert result == pytest.approx([2, 3.5]) and grad == pytest.approx([1 / 3, 1 / 3, 5 / 6, 1 / 2])


def test_ceil_mode_adds_no_window_that_lies_wholly_in_padding():
    assert convgen.max_pool(row(1, 2, 3, 4, 5), 2, stride=2, padding=1, ceil_mode=True).flatten().tolist() == [1, 3, 5]


def test_a_huge_dilation_with_one_tap_gives_the_input():
    x = tensor(1, 2, 5)
    assert torch.equal(convgen.max_pool(x, 1, dilation=2**31 - 1), x)


def test_padding_words_count_under_count_include_pad():
    options = {"stride": 1, "padding": "same"}
    assert convgen.avg_pool(row(1, 2), 2, **options).flatten().tolist() == [1.5, 1]
    assert convgen.avg_pool(row(1, 2), 2, **options, count_include_pad=False).flatten().tolist() == [1.5, 2]


def test_padding_never_wins_and_a_window_with_no_real_cell_has_no_gradient():
    x = row(-INF, -3)
    result, indices = convgen.max_pool(x, 2, stride=1, padding=2, return_indices=True)
    assert indices.flatten().tolist() == [-1, 0, 1, 1, -1]
    assert with_gradient(result, x) == ([-INF, -INF, -3, -3, -INF], [1, 2])
    assert convgen.min_pool(row(3), 2, stride=1, padding=[(2, 0)]).flatten().tolist() == [INF, 3]
    assert convgen.avg_pool(row(3), 2, stride=1, padding=[(2, 0)], count_include_pad=False).flatten().tolist() == [0, 3]
    x = row(7)  # here PyTorch's own operator leaks a gradient
    assert with_gradient(convgen.max_pool(x, 2, padding=1, dilation=2), x) == ([-INF], [0])


@pytest.mark.parametrize("pool", [convgen.max_pool, convgen.min_pool])
@pytest.mark.parametrize("return_indices", [False, True])
def test_the_first_tie_and_the_last_nan_win(pool, return_indices):
    x = torch.ones(2, 1, 2, 3, device=DEVICE)
    x[1, 0, 0, 2] = x[1, 0, 1, 0] = torch.nan
    result = samples.result(pool(x.requires_grad_(), (2, 3), return_indices=return_indices))
    assert result.isnan().flatten().tolist() == [False, True]
    assert torch.autograd.grad(result.sum(), x)[0].flatten(1).tolist() == [[1, 0, 0, 0, 0, 0], [0, 0, 0, 1, 0, 0]]


@pytest.mark.parametrize("p", [0.5, 1, 1.5, 2, 3])
def test_lp_pool_of_zeros_has_zero_gradient(p):
    x = row(0, 0, 3, 4)
    result, grad = with_gradient(convgen.lp_pool(x, 2, p=p), x)
    assert result == pytest.approx([0, (3**p + 4**p) ** (1 / p)]) and grad[:2] == [0, 0]


def test_lp_pool_does_not_overflow_float16_on_the_way():
    assert convgen.lp_pool(torch.tensor([[[300, 400]]], dtype=torch.float16, device=DEVICE), 2).item() == 500


def test_max_unpool_inverts_max_pool_skips_minus_one_and_refuses_the_rest():
    x = row(1, 5, 7, 2)
    pooled, indices = convgen.max_pool(x, 2, padding=[(0, 2)], return_indices=True)
    assert with_gradient(convgen.max_unpool(pooled, indices, [4]), x) == ([0, 5, 7, 0], [0, 1, 1, 0])
    for wrong, said in (
        (indices - 1, "index -2"),
        (indices + 2, "index 4"),
        (indices.int(), "int64"),
        (indices[..., 1:], "shape"),
    ):
        with pytest.raises(convgen.SpecError, match=f"^max_unpool: .*{said}"):
            convgen.max_unpool(pooled, wrong, [4])


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("op", ["adaptive_avg_pool", "adaptive_max_pool"])
def test_a_global_pool_over_many_cells(op, channels_last):
    x = tensor(1, 2, 70, 72, channels_last=channels_last).round_()
    expected = x.flatten(2).double().mean(2) if "avg" in op else x.flatten(2).double().amax(2)
    assert_close(getattr(convgen, op)(x, 1).flatten(1), expected)


def test_none_keeps_an_axis_of_an_adaptive_pool():
    x = tensor(1, 2, 5, 6)
    assert torch.equal(convgen.adaptive_max_pool(x, (None, 2)), convgen.max_pool(x, (1, 3)))


@pytest.mark.parametrize("op", ["max_pool", "avg_pool"])
def test_any_strides(op):
    check(op, tensor(4, 6, 12, 20)[::2, 1:4, 1::2, 3:19], kernel_size=(2, 3), stride=2, padding=1)
    check(op, tensor(1, 8, 1, 8, channels_last=True).expand(2, 8, 4, 8), kernel_size=2)


def test_a_window_never_lands_on_the_channel_axis():
    x = tensor(2, 16, 16, 5)
    result, indices = convgen.max_pool(x, (2, 2), channel_axis=-1, return_indices=True)
    expected = reference.evaluate("max_pool", x.movedim(-1, 1), kernel_size=2, return_indices=True)
    assert (
        result.is_contiguous()
        and torch.equal(result.movedim(-1, 1), expected[0])
        and torch.equal(indices.movedim(-1, 1), expected[1])
    )
    assert convgen.max_unpool(result, indices, 16, channel_axis=-1).count_nonzero() == result.numel()
    with pytest.raises(convgen.SpecError, match=r"2 spatial axes \(axes 1 and 2"):
        convgen.max_pool(x, (2, 2, 1), channel_axis=-1)


@pytest.mark.parametrize("op", ["max_pool", "avg_pool", "lp_pool", "adaptive_max_pool", "adaptive_avg_pool"])
def test_an_empty_batch(op):
    x = tensor(0, 3, 4, 4).requires_grad_()
    result = getattr(convgen, op)(x, 2)
    assert result.shape == (0, 3, 2, 2) and torch.autograd.grad(result.sum(), x)[0].shape == x.shape


@pytest.mark.parametrize("checker", [gradcheck, gradgradcheck])
@pytest.mark.parametrize(
    "op", ["max_pool", "avg_pool", "lp_pool", "adaptive_max_pool", "adaptive_avg_pool", "max_unpool"]
)
def test_derivatives_match_finite_differences(checker, op):
    x = tensor(1, 2, 4, 5, dtype=torch.float64).requires_grad_()
    arguments = (torch.arange(-1, 39, device=DEVICE).reshape(x.shape), 7) if op == "max_unpool" else (3,)
    options = {} if op.startswith(("adaptive", "max_un")) else {"stride": 2, "padding": "same"}
    assert checker(lambda x: getattr(convgen, op)(x, *arguments, **options), [x], fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize(
    ("op", "options", "said"),
    [
        ("max_pool", {"kernel_size": 9}, "does not fit"),
        (
            "max_pool",
            {"kernel_size": 2, "padding": "smae"},
            '"valid", "same", "same_lower", "half", "full" or "causal"',
        ),
        ("avg_pool", {"kernel_size": 2, "divisor_override": 0}, "any other whole number"),
        ("lp_pool", {"kernel_size": 2, "p": 0}, "other than 0"),
        ("adaptive_avg_pool", {"output_size": (1, 1, 1)}, "2 spatial axes"),
        ("adaptive_max_pool", {"output_size": 0}, "from 1 to"),
    ],
)
def test_refusals(op, options, said):
    with pytest.raises(convgen.SpecError, match=f"^{op}: ") as caught:
        getattr(convgen, op)(tensor(1, 2, 8, 8), **options)
    assert said in str(caught.value)


@pytest.mark.parametrize("op", ["max_pool", "min_pool"])
def test_inference_which_keeps_no_choices_gives_the_same_values(op):
    x, window = tensor(2, 8, 5, 6, channels_last=True), {"kernel_size": 3, "stride": 2, "padding": [(4, 0), 1]}
    x[0, 3, 2, 2] = torch.nan
    torch.testing.assert_close(
        getattr(convgen, op)(x, **window).double(), reference.evaluate(op, x, **window), equal_nan=True
    )


@pytest.mark.parametrize("op", ["max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool"])
def test_autocast_leaves_a_pools_dtype_alone(op):
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert getattr(convgen, op)(tensor(1, 2, 4, 4, 4, dtype=torch.bfloat16), 2).dtype == torch.bfloat16


def test_a_window_of_minus_infinity_keeps_its_gradient_in_its_own_plane():
    x = tensor(1, 32, 4, 2, 2, dtype=torch.bfloat16, channels_last=True).fill_(-INF)
    check("max_pool", x, kernel_size=2)
