"""Batch norm in training, from statistics that are known already, with PyTorch's own backward pass.

Where no prologue takes the norm in, a compiler makes fewer passes of that than of the gradient through the moments.
"""

from typing import Any

import torch
from torch import Tensor


def batch_norm(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Any:
    wide = (None if one is None else one.to(mean.dtype) for one in (weight, bias))
    return _BatchNorm.apply(x, *wide, mean.detach(), (variance.detach() + eps).rsqrt(), eps)


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, mean: Tensor, scale: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight, mean, scale)
        ctx.eps, shape = eps, (-1, *[1] * (x.ndim - 2))
        result = (x - mean.view(shape)) * (scale if weight is None else scale * weight).view(shape)
        normal: Tensor = result if bias is None else result + bias.view(shape)
        return normal.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, *statistics = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:3]
        grads = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, None, None, *statistics, True, ctx.eps, wanted
        )
        return *(one if is_wanted else None for one, is_wanted in zip(grads, wanted, strict=True)), None, None, None
