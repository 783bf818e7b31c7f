"""Lp norms whose powers neither overflow nor vanish: a window's cells are divided by the one that counts most.

A norm grows in step with its cells, so the scale needs no derivative.
"""

import math

import torch
from torch import Tensor


def raised(x: Tensor, power: float) -> Tensor:
    """x ** power. Up to 1, the slope at zero is taken as zero, as PyTorch's lp_pool has it."""
    if not 0 < power <= 1:
        return x**power
    return torch.where(x == 0, 0, torch.where(x == 0, 1, x) ** power)


def root(total: Tensor, power: float) -> Tensor:
    return raised(total, 1 / power)


def absent(power: float) -> float:
    """A cell that adds nothing to a sum of powers."""
    return 0.0 if power > 0 else math.inf


def precise(x: Tensor) -> Tensor:
    """In float64 where there is any, since a power multiplies the rounding of a quotient."""
    return x if x.is_mps else x.double()


def peaks(windows: Tensor, dim: int, power: float) -> Tensor:
    """The size of the cell that counts most in each window. A window lies along `dim`, which stays."""
    sizes = windows.detach().abs().nan_to_num(nan=1)
    return sizes.amax(dim, keepdim=True) if power > 0 else sizes.amin(dim, keepdim=True)


def scale(peak: Tensor) -> Tensor:
    return peak.masked_fill(peak == 0, 1)


def unscaled(total: Tensor, peak: Tensor, power: float) -> Tensor:
    """The norm, from a sum of scaled powers. An infinity's peak would only make the gradient overflow."""
    return root(total, power) * scale(peak).where(total.isfinite(), 1)
