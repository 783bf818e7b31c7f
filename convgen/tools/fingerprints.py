"""Inputs that every machine makes alike, and two numbers for each tensor that an op gives for them.

A standalone package's test holds a copy of these functions, so they use only torch.
"""

from collections.abc import Callable
from typing import Any

import torch


def filled(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    """Eighths from -1 to 1, which every type holds exactly."""
    index = torch.arange(torch.Size(shape).numel()) % 1009
    return (((index * index * 31 + index * (17 + 2 * seed) + seed) % 1009 // 64 - 8) / 8).reshape(shape)


def fingerprints(op: Callable[..., Any], shapes: dict[str, Any], **like: Any) -> list[tuple[float, float]]:
    """Of each result and each gradient: the product with a fixed tensor, and the norm."""
    given = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        values = filled(shape, seed)
        if name == "weight":  # so that sums stay near 1
            values /= 2 ** (values[0].numel().bit_length() // 2)
        elif name not in ("x", "bias", "residual", "prefix"):  # it may be a divisor
            values = values / 2 + 1
        given[name] = values.to(**like).requires_grad_()
    found = op(**given)
    results = [one for one in (found if isinstance(found, tuple) else (found,)) if one.requires_grad]
    grads = torch.autograd.grad(results, list(given.values()), [filled(one.shape, 50).to(one) for one in results])
    wide = (one.detach().cpu().double().nan_to_num(0, 0, 0) for one in (*results, *grads))
    return [(float((one * filled(one.shape, 51)).sum()), float(one.norm())) for one in wide]
