"""Pools that PyTorch has no operator for: one axis after another, through a table of each window's cells."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from convgen.codegen.geometry import Geometry
from convgen.codegen.pooling import Pool
from convgen.runtime.choices import window_starts
from convgen.runtime.tensors import widened


def summed(geometry: Geometry, pool: Pool, x: Tensor) -> Tensor:
    total = widened(x)
    for dim in range(len(geometry.window.axes)):
        cells, count = _table(geometry, pool, dim, x)
        total = _windows(total, dim + 2, cells, 0).sum(-1)
        total = (total / count if isinstance(pool.divisor, str) else total).movedim(-1, dim + 2)
    return (total if isinstance(pool.divisor, str) else total / pool.divisor).to(x.dtype)


def spread(geometry: Geometry, pool: Pool, y: Tensor) -> Tensor:
    grad = widened(y) if isinstance(pool.divisor, str) else widened(y) / pool.divisor
    for dim, size in enumerate(geometry.x[2:]):
        cells, count = _table(geometry, pool, dim, y)
        shares = grad.movedim(dim + 2, -1) / (count if isinstance(pool.divisor, str) else 1)
        shares = shares[..., None].expand(*shares.shape, cells.shape[1]).flatten(-2)
        grad = shares.new_zeros(*shares.shape[:-1], size + 1).index_add(-1, cells.flatten(), shares)
        grad = grad[..., :size].movedim(-1, dim + 2)
    return grad.to(y.dtype)


def argmax(geometry: Geometry, pool: Pool, best: Tensor) -> Tensor:
    """From the last axis to the first, which keeps the first of equals and the last NaN in flat order."""
    index = torch.arange(math.prod(best.shape[2:]), device=best.device).reshape(best.shape[2:]).expand(best.shape)
    for dim in reversed(range(len(geometry.window.axes))):
        cells, _ = _table(geometry, pool, dim, best)
        best, index = _windows(best, dim + 2, cells, -math.inf), _windows(index, dim + 2, cells, -1)
        ties = ((best == best.amax(-1, keepdim=True)) & (index >= 0)).byte().argmax(-1, keepdim=True)
        nans = best.isnan() * torch.arange(1, cells.shape[1] + 1, device=best.device)
        tap = torch.where(nans.amax(-1, keepdim=True) > 0, nans.argmax(-1, keepdim=True), ties)
        best, index = (values.gather(-1, tap).squeeze(-1).movedim(-1, dim + 2) for values in (best, index))
    return index


def _table(geometry: Geometry, pool: Pool, dim: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Per output and tap on one axis, the cell, or the axis's size for none; and per output, what counts."""
    size, outputs, axis = geometry.x[dim + 2], geometry.y[dim + 2], geometry.window.axes[dim]
    after = geometry.pads[dim][1]
    if pool.adaptive:
        output = torch.arange(outputs, device=like.device)[:, None]
        cells = output * size // outputs + torch.arange(-(-size // outputs) + 1, device=like.device)
        real = cells * outputs < (output + 1) * size
    else:
        cells = (
            window_starts(geometry, dim, like).reshape(-1, 1)
            + torch.arange(axis.size, device=like.device) * axis.dilation
        )
        real = (cells >= 0) & (cells < size + min(after, 0))
    counted = cells < size + after if pool.divisor == "padded" else real
    return cells.masked_fill(~real, size), counted.sum(1).clamp(min=1)


def _windows(x: Tensor, dim: int, cells: Tensor, missing: float) -> Tensor:
    """With `dim` moved to the end, and split there into outputs and taps."""
    extended = F.pad(x.movedim(dim, -1), (0, 1), value=missing)
    return torch.unflatten(extended.index_select(-1, cells.flatten()), -1, cells.shape)
