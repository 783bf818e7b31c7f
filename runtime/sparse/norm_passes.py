"""The two passes of a batch norm in training, given the moments. What the layer lacks is None among those `read`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.schedules.sparse import norms
from convgen.codegen.schedules.sparse.norms import Norm
from convgen.runtime.base.tensors import DTYPE_NAMES, TORCH_DTYPES, Tensors, without_autocast
from convgen.runtime.sparse import launching

Gradients = tuple[Tensor, Tensor, Tensor, Tensor]  # of x, the shift, the gain and the skip

_EPS, _MOMENTUM = 0.125, 0.25  # of a trial, where both must matter


def forward(norm: Norm, eps: float, momentum: float, read: Mapping[str, Any], running: Tensors) -> Tensor:
    """It updates the `running` statistics, if there are any."""
    y = torch.empty_like(read["x"], memory_format=torch.contiguous_format)
    arguments = (norm, _tracked(running))
    launching.launch(norms.forward, arguments, **_prepared(read), y=y, **running, eps=eps, momentum=momentum)
    return y


def backward(norm: Norm, eps: float, grad: Tensor, read: Mapping[str, Any]) -> Gradients:
    x = read["x"]
    x_grad, sums = torch.empty_like(x, memory_format=torch.contiguous_format), read["mean"].new_empty(2, norm.channels)
    skip_grad = torch.empty_like(x_grad) if norm.reads_result else grad
    tensors = _prepared({**read, "grad": grad}) | {"x_grad": x_grad, "skip_grad": skip_grad, "sums": sums}
    launching.launch(norms.backward, (norm,), **tensors, eps=eps, **norms.parts(norm, len(x)))
    of_shift, of_gain = sums.unbind()
    return x_grad, of_shift, of_gain, skip_grad


def backward_on_torch(norm: Norm, eps: float, grad: Tensor, read: Mapping[str, Any]) -> Gradients:
    """The same gradients, so that they can be differentiated again."""
    x, gain, shift, y = (read[name] for name in ("x", "gain", "shift", "y"))
    with without_autocast(x.device):
        variance, mean = torch.var_mean(x.float(), 0, correction=0)
        scale = (variance + eps).rsqrt()
        normal = (x - mean) * scale
        if norm.relu:
            grad = grad.masked_fill((y if y is not None else normal if gain is None else normal * gain + shift) <= 0, 0)
        of_shift, of_gain = grad.float().sum(0), (grad * normal).sum(0)
        x_grad = (grad - (of_shift + normal * of_gain) / len(x)) * (scale if gain is None else scale * gain)
    return x_grad.to(x.dtype), of_shift, of_gain, grad


def are_right(norm: Norm, running: Tensors, place: torch.device) -> bool:
    """Whether the kernels may run. Under `auto`, both passes are first tried on rows that are made up."""
    tracked = _tracked(running)
    return launching.passes((norm, tracked), place, "a sparse batch norm", lambda: _trial(norm, tracked, place))


@torch.no_grad()
def _trial(norm: Norm, tracked: str | None, place: torch.device) -> bool:
    rows = 2 * norm.block[0] + 3
    seeded = torch.Generator().manual_seed(0)

    def drawn(dtype: str | None, *shape: int) -> Any:
        values = torch.rand(*shape, norm.channels, generator=seeded, dtype=torch.float32, device="cpu") * 3 - 1
        return None if dtype is None else values.to(place, TORCH_DTYPES[dtype])

    x, grad, skip = (drawn(dtype, rows) for dtype in (norm.dtype, norm.dtype, norm.dtype if norm.has_skip else None))
    gain, shift = drawn(norm.affine), drawn(norm.affine)
    variance, mean = torch.var_mean(x.float(), 0, correction=0)
    total = (x - mean) * (variance + _EPS).rsqrt()
    total = (total if gain is None else total * gain + shift) + (0 if skip is None else skip)
    grad.masked_fill_(total.abs() < 0.01, 0)  # rounding may put those on either side of a ReLU

    running: Tensors = {}
    expected = [total.relu() if norm.relu else total]
    if tracked:
        running = {"running_mean": drawn(tracked), "running_variance": drawn(tracked)}
        moments = zip(running.values(), (mean, variance * rows / (rows - 1)), strict=True)
        expected += [*(old.float().lerp(new, _MOMENTUM) for old, new in moments), mean.new_ones(())]
        running["batches"] = x.new_zeros((), dtype=torch.int64)
    read = {"x": x, "mean": mean, "variance": variance, "gain": gain, "shift": shift}
    y = forward(norm, _EPS, _MOMENTUM, read | {"skip": skip}, running)
    read["y"] = y if norm.reads_result else None
    got = (y, *running.values(), *backward(norm, _EPS, grad, read)[: 3 + norm.has_skip])
    return all(map(_is_close, got, (*expected, *backward_on_torch(norm, _EPS, grad, read))))


def _is_close(got: Tensor, expected: Tensor) -> bool:
    rounding = 2 * torch.finfo(got.dtype).eps if got.is_floating_point() else 0
    return bool((got.float() - expected.float()).abs().max() <= max(rounding, 1e-4) * expected.abs().max().clamp(min=1))


def _tracked(running: Tensors) -> str | None:
    return DTYPE_NAMES[running["running_mean"].dtype] if running else None


def _prepared(tensors: Mapping[str, Tensor | None]) -> Tensors:
    return {name: launching.prepared(one) for name, one in tensors.items() if one is not None}
