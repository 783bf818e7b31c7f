"""Each norm as its statistics, a few operators on those, and pointwise ones that a prologue can take in.

These run on proxies, and so write their operators into the graph.
"""

from typing import Any

import torch

from convgen.fusion import batch_norm as whole
from convgen.fusion import nodes


def _spread(values: Any, dims: int) -> Any:
    return values[(..., *[None] * dims)]


def mean_of(_x: Any, mean: Any, _variance: Any, dims: int, keepdim: bool) -> Any:
    return (_spread(mean, dims) if keepdim else mean).clone()  # the backward pass keeps the moment itself


def normalised(x: Any, mean: Any, variance: Any, dims: int, weight: Any, bias: Any, eps: Any) -> Any:
    """The mean comes off first, which keeps the digits of cells that lie far from zero."""
    scale = (variance + eps).rsqrt()
    result = (x - _spread(mean, dims)) * _spread(scale if weight is None else scale * weight, dims)
    return result if bias is None else result + _spread(bias, dims)


def batch_norm_whole(x: Any, mean: Any, variance: Any, _dims: int, *affine: Any) -> Any:
    return nodes.called(whole.batch_norm, x, mean, variance, *affine)


def batch_norm(x: Any, mean: Any, variance: Any, dims: int, *arguments: Any, finish: Any = normalised) -> Any:
    running_mean, running_variance, momentum, *affine = arguments
    if running_mean is not None:
        count = x.numel() // x.size(1)
        for running, value in (
            (running_mean, mean.detach()),
            (running_variance, variance.detach() * count / (count - 1)),
        ):
            running.copy_(running.to(value.dtype) * (1 - momentum) + value * momentum)
    return finish(x, mean, variance, dims, *affine)


def group_norm(x: Any, mean: Any, variance: Any, dims: int, groups: int, *affine: Any) -> Any:
    mean, variance = mean.unflatten(1, (groups, -1)), variance.unflatten(1, (groups, -1))
    centre = mean.mean(2, keepdim=True)
    spread = (variance + (mean - centre).square()).mean(2, keepdim=True)
    return normalised(x, centre.expand_as(mean).flatten(1), spread.expand_as(mean).flatten(1), dims, *affine)


def by_reduction(function: Any, kind: str, wide: torch.dtype, x: Any, dims: int, *arguments: Any) -> Any:
    moments = torch.var_mean(x.to(wide), [0, *range(2, dims + 2)][kind == "instance" :], correction=0)
    return function(x, moments[1], moments[0], dims, *arguments)


def unit_length(x: Any, wide: torch.dtype, _dims: int, eps: Any) -> Any:
    return x * torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=wide).clamp_min(eps).reciprocal()


def layer_norm(x: Any, wide: torch.dtype, dims: int, weight: Any, bias: Any, eps: Any, centres: bool) -> Any:
    if centres:
        moments = torch.var_mean(x.to(wide), 1, correction=0, keepdim=True)
        result = (x - moments[1]) * (moments[0] + eps).rsqrt()
    else:
        result = x * (x.to(wide).square().mean(1, keepdim=True) + eps).rsqrt()
    result = result if weight is None else result * _spread(weight, dims)
    return result if bias is None else result + _spread(bias, dims)
