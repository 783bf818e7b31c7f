"""The cells that a max or min chose: as flat indices, or as tap numbers in a byte."""

import math

import torch
from torch import Tensor

from convgen.codegen.specs.geometry import Geometry
from convgen.codegen.specs.pooling import NO_TAP
from convgen.runtime.base.tensors import may_need_grad, remainder, widened


def as_indices(geometry: Geometry, choices: Tensor) -> Tensor:
    """Flat indices, from either form of choices."""
    if choices.dtype == torch.int64:
        return choices
    indices, later = torch.zeros_like(choices, dtype=torch.int64), geometry.window.taps
    for dim, axis in enumerate(geometry.window.axes):
        later //= axis.size
        cells = window_starts(geometry, dim, choices) + choices.long() // later % axis.size * axis.dilation
        indices = indices * geometry.x[dim + 2] + cells
    return indices.masked_fill(choices == NO_TAP, -1)


def as_taps(geometry: Geometry, indices: Tensor) -> Tensor:
    taps = torch.zeros_like(indices)
    for dim, axis in enumerate(geometry.window.axes):
        cells = remainder(indices // math.prod(geometry.x[dim + 3 :]), geometry.x[dim + 2])
        taps = taps * axis.size + (cells - window_starts(geometry, dim, indices)) // axis.dilation
    return taps.masked_fill(indices < 0, NO_TAP).to(torch.uint8)


def window_starts(geometry: Geometry, dim: int, like: Tensor) -> Tensor:
    """Each window's first cell on one axis, shaped to broadcast against the result."""
    outputs = torch.arange(geometry.y[dim + 2], device=like.device)
    starts = outputs * geometry.window.axes[dim].stride - geometry.pads[dim][0]
    return starts.reshape(-1, *[1] * (len(geometry.window.axes) - 1 - dim))


def gather(x: Tensor, indices: Tensor, missing: float) -> Tensor:
    """The cells at flat `indices`, and `missing` for -1."""
    cells = widened(x) if may_need_grad(x) else x  # the gradient of a cell that many windows chose is a long sum
    picked = _flat(cells).gather(2, _flat(indices).clamp(min=0)).reshape(indices.shape)
    return picked.masked_fill(indices < 0, missing).to(x.dtype)


def without_repeats(indices: Tensor, cells: int) -> Tensor:
    """-1 for each index that a later one of its plane repeats. Those out of range stay, to be refused."""
    flat = _flat(indices)
    inside = (flat >= 0) & (flat < cells)
    targets, order = flat.where(inside, cells), torch.arange(flat.shape[2], device=flat.device).expand_as(flat)
    last = flat.new_zeros(*flat.shape[:2], cells + 1).scatter_reduce(2, targets, order, "amax")
    return flat.masked_fill(inside & (last.gather(2, targets) != order), -1).reshape(indices.shape)


def scatter(x: Tensor, indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    """As in PyTorch, every element gets the gradient of its cell, even one that a repeated index overwrote."""
    # A cell in front takes -1, and scatter refuses any other index out of range.
    flat = x.new_zeros(*shape[:2], 1 + math.prod(shape[2:])).scatter(2, _flat(indices) + 1, _flat(x))
    return flat[..., 1:].reshape(shape).clone()


def _flat(tensor: Tensor) -> Tensor:
    """`flatten(2)`, which batched gradients have no rule for."""
    return tensor.reshape(*tensor.shape[:2], math.prod(tensor.shape[2:]))
