"""A call of a dense or sparse op with its tensors, which runs on convgen and on the reference."""

from contextlib import contextmanager
from dataclasses import dataclass, replace

import pytest
import torch

import convgen
from convgen import sparse
from convgen.runtime import entry
from convgen.runtime.gpu import device
from convgen.runtime.tuning import tuner
from convgen.tools import reference, reference_sparse, samples
from tests.support import DEVICE, assert_close

LAYOUTS = ("channels_first", "channels_last", "transposed", "shuffled", "gaps")


@dataclass(frozen=True, repr=False)
class Case:
    op: str
    tensors: dict
    options: dict
    coords: torch.Tensor | None = None  # with `shape`, of a sparse input, whose features are then x
    shape: tuple = ()

    def __repr__(self):
        described = {name: (tuple(one.shape), one.stride(), one.dtype) for name, one in self.tensors.items()}
        return f"{f'sparse {self.shape} ' if self.shape else ''}{self.op} {described} {self.options}"

    def with_tensors(self, **tensors):
        return replace(self, tensors=self.tensors | tensors)

    def leaves(self, dtype=None):
        return {
            name: one.detach().to(dtype or one.dtype).requires_grad_() if one.is_floating_point() else one
            for name, one in self.tensors.items()
        }

    def run(self, tensors):
        if self.coords is None:
            return getattr(convgen, self.op)(**tensors, **self.options)
        x = sparse.SparseTensor(tensors["x"], self.coords, self.shape[2:], self.shape[0])
        return getattr(sparse, self.op)(**tensors | {"x": x}, **self.options).features

    def refer(self, tensors):
        if self.coords is None:
            return reference.evaluate(self.op, **tensors, **self.options)
        others = {name: one for name, one in tensors.items() if name != "x"}
        return reference_sparse.evaluate(self.op, self.coords, tensors["x"], self.shape, **others, **self.options)[1]

    def outcome(self, draw_grad):
        leaves = self.leaves()
        return outcome(self.run(leaves), leaves, draw_grad)

    def expected(self, grad):
        leaves = self.leaves(torch.float64)
        return outcome(self.refer(leaves), leaves, lambda _: grad.double())[0]

    def check(self, draw_grad=torch.randn_like):
        got, grad = self.outcome(draw_grad)
        assert all(one.dtype == self.tensors["x"].dtype for one in got.values() if one.is_floating_point())
        assert_same(got, self.expected(grad), self)


def outcome(returned, leaves, draw_grad):
    """The result, any indices and each gradient under its tensor's name; and the result's gradient."""
    result, leaves = samples.result(returned), {name: one for name, one in leaves.items() if one.requires_grad}
    grad = draw_grad(result)
    found = dict(zip(leaves, torch.autograd.grad(result, list(leaves.values()), grad), strict=True))
    return {"result": result.detach()} | found | ({"indices": returned[1]} if result is not returned else {}), grad


def assert_same(got, expected, what):
    """With the very same indices, NaN and infinities."""
    assert got.keys() == expected.keys()
    for name, wanted in expected.items():
        is_close = wanted.isfinite() & wanted.is_floating_point()
        exact = got[name][~is_close].double(), wanted[~is_close].double()
        torch.testing.assert_close(*exact, rtol=0, atol=0, equal_nan=True, msg=f"{name} of {what}")
        if is_close.any():
            assert_close(got[name].where(is_close, 0), wanted.where(is_close, 0), f"{name} of {what}")


def of_step(step, seed):
    return Case(step.spec.op, samples.arguments(step, DEVICE, seed), samples.options(step.spec))


def made_sparse(case, share):
    """On that share of the cells, in a shuffled order, without the arguments that only dense ops have."""
    x = case.tensors["x"]
    present = torch.rand(x[:, 0].shape, device=DEVICE) < share
    present.view(-1)[torch.randint(present.numel(), ())] = True
    coords = present.nonzero()[torch.randperm(int(present.sum()))]
    tensors = {name: one for name, one in case.tensors.items() if name != "residual"}
    options = {key: value for key, value in case.options.items() if key not in ("padding_mode", "return_indices")}
    return Case(case.op, tensors | {"x": x.movedim(1, -1)[tuple(coords.T)]}, options, coords, tuple(x.shape))


def laid_out(tensor, layout, rng):
    """The same values."""
    axes = list(range(tensor.ndim))
    if layout == "gaps":
        return tensor.new_zeros([size * 2 + 1 for size in tensor.shape])[(slice(1, None, 2),) * len(axes)].copy_(tensor)
    order = {
        "channels_first": axes,
        "channels_last": [0, *axes[2:], 1],
        "transposed": [*axes[:-2], axes[-1], axes[-2]],
        "shuffled": rng.sample(axes, len(axes)),
    }[layout]
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in axes])


def in_odd_layouts(case, rng):
    moved = {name: laid_out(one, rng.choice(LAYOUTS), rng) for name, one in case.tensors.items() if one.ndim > 1}
    return case.with_tensors(**moved)


def positive(like):
    """Their sums never cancel, so a long one shows its rounding, and an infinity keeps its sign."""
    return torch.rand_like(like, dtype=torch.float32).add(0.5).to(like.dtype)


@contextmanager
def losing_every_race(loses=True):
    """As `auto` on a GPU where PyTorch is faster: each pass is then handed over by itself."""
    with pytest.MonkeyPatch.context() as patch:
        if loses:
            patch.setattr(device, "kernels_can_race", lambda _: True)
            patch.setattr(tuner, "choose", lambda *_: tuner.Choice(None, "heuristic"))
            patch.setattr(tuner, "foresee", lambda *_: False)
        entry.forget()
        try:
            yield
        finally:
            entry.forget()
