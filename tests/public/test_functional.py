"""`convgen.functional` beside `torch.nn.functional`."""

import pickle

import pytest
import torch
import torch.nn.functional as F

import convgen
from convgen import functional
from convgen.tools import samples
from tests.support import DEVICE, assert_close, tensor

pytestmark = pytest.mark.usefixtures("backend")

# Positional arguments after the input, so that their order is checked too. "w" is a weight, and "b" a bias.
CALLS = {
    "conv": ("w", "b", (2,), 1, 2, 2),
    "conv_transpose": ("w", "b", 2, (1,), 1, 2, 3),
    "max_pool": (3, 2, 1, 1, True, True),
    "avg_pool": (3, (2,), 1, True, False),
    "lp_pool": (2, 3, 2, True),
    "adaptive_avg_pool": (3,),
    "adaptive_max_pool": (3, True),
}


def arguments(name, dims, dtype=torch.float64, channels_last=False):
    made = {"w": tensor(4, 2, *[2] * dims, dtype=dtype, channels_last=channels_last), "b": tensor(4, dtype=dtype)}
    return [made.get(value, value) for value in CALLS[name]]


@pytest.mark.parametrize("batch", [(2,), ()], ids=["batched", "unbatched"])
@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients_are_pytorchs(name, dims, batch):
    x, rest = tensor(*batch, 4, *[4] * dims, dtype=torch.float64).requires_grad_(), arguments(name, dims)
    ours, theirs = (getattr(module, f"{name}{dims}d")(x, *rest) for module in (functional, F))
    assert not isinstance(theirs, tuple) or torch.equal(ours[1], theirs[1])
    ours, theirs = samples.result(ours), samples.result(theirs)
    assert_close(ours, theirs)
    grad = torch.randn_like(theirs)
    assert_close(torch.autograd.grad(ours, x, grad)[0], torch.autograd.grad(theirs, x, grad)[0])


@pytest.mark.parametrize(("x_last", "weight_last"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("name", CALLS)
def test_memory_formats_are_pytorchs(name, x_last, weight_last):
    x, rest = tensor(2, 4, 5, 5, channels_last=x_last), arguments(name, 2, torch.float32, weight_last)
    ours, theirs = (samples.result(getattr(module, f"{name}2d")(x, *rest)) for module in (functional, F))
    assert ours.stride() == theirs.stride()


POOLS = [("max_pool", 2), ("avg_pool", 2), ("lp_pool", 2, 2), ("adaptive_avg_pool", 2), ("adaptive_max_pool", 2)]


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("dims", [1, 3])
@pytest.mark.parametrize("call", POOLS, ids=lambda call: call[0])
def test_a_pools_memory_format_is_pytorchs_at_other_ranks(call, dims, requires_grad):
    x = tensor(2, 4, *[4] * dims, channels_last=True).requires_grad_(requires_grad)
    ours, theirs = (getattr(module, f"{call[0]}{dims}d")(x, *call[1:]) for module in (functional, F))
    assert ours.stride() == theirs.stride()
    assert_close(ours, theirs)


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("call", POOLS, ids=lambda call: call[0])
def test_a_pools_dtype_under_autocast_is_pytorchs(call, dims):
    x = tensor(1, 2, *[4] * dims, dtype=torch.bfloat16)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        ours, theirs = (getattr(module, f"{call[0]}{dims}d")(x, *call[1:]) for module in (functional, F))
    assert ours.dtype == theirs.dtype


def test_max_unpool_restores_an_input_that_was_mostly_padding():
    x = tensor(1, 1, 1)
    pooled, indices = F.max_pool1d(x, 2, 2, 1, return_indices=True)
    assert torch.equal(functional.max_unpool1d(pooled, indices, 2, 2, 1, output_size=(1,)), x)


def test_an_input_of_one_cell_stays_contiguous_as_in_pytorch():
    assert functional.conv_transpose2d(tensor(2, 4, 1, 1), tensor(4, 3, 2, 2)).is_contiguous()


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("size", [None, 5])
def test_max_unpool_is_pytorchs(dims, size):
    x = tensor(2, 2, *[size or 4] * dims)
    pooled, indices = getattr(F, f"max_pool{dims}d")(x, 2, return_indices=True)
    ours, theirs = (
        getattr(module, f"max_unpool{dims}d")(pooled, indices, 2, output_size=size and x.shape)
        for module in (functional, F)
    )
    assert torch.equal(ours, theirs)
    with pytest.raises(convgen.SpecError, match="within a stride"):
        getattr(functional, f"max_unpool{dims}d")(pooled, indices, 2, output_size=[9] * dims)


def test_complex_and_integer_tensors_go_to_pytorch():
    x, weight = (torch.randn(shape, dtype=torch.complex64, device=DEVICE) for shape in ((1, 2, 5), (3, 2, 2)))
    assert torch.equal(functional.conv1d(x, weight), F.conv1d(x, weight))
    whole = torch.arange(16).reshape(1, 1, 4, 4)
    assert torch.equal(functional.max_pool2d(whole, 2), F.max_pool2d(whole, 2))


def test_padding_takes_convgens_forms_too():
    x, weight = tensor(2, 8, 7), tensor(3, 2, 3, 3)
    expected = F.conv2d(F.pad(x.double(), (0, 3, 2, 0)), weight.double(), stride=2)
    assert_close(functional.conv2d(x, weight, stride=2, padding=("causal", (0, 3))), expected)
    assert functional.max_pool2d(x, 3, 2, "same").shape == (2, 4, 4)


def test_an_input_of_another_rank_is_refused():
    with pytest.raises(convgen.SpecError, match="max_pool2d: the input has shape"):
        functional.max_pool2d(tensor(1, 1, 2, 2, 2), 2)


def test_the_functions_can_be_pickled_by_name():
    assert all(
        pickle.loads(pickle.dumps(getattr(functional, name))) is getattr(functional, name)
        for name in functional.__all__
    )
