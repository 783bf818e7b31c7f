"""A sparse convolution with the batch norm, the residual and the ReLU after it, in as few passes as they allow.

In training the convolution tallies the moments, and one more launch does the rest. Otherwise all is its epilogue.
"""

from typing import Any

import torch
from torch import Tensor, nn

from convgen.codegen.errors import SpecError
from convgen.codegen.schedules.sparse import norms
from convgen.codegen.specs.epilogue import argument
from convgen.codegen.specs.epilogue_keys import AXES
from convgen.codegen.specs.geometry import Geometry
from convgen.runtime.base import torch_internals
from convgen.runtime.base.tensors import DTYPE_NAMES, Tensors, have_memory, is_aligned
from convgen.runtime.base.untraced import untraced
from convgen.runtime.sparse import launching, norm_passes
from convgen.runtime.sparse.op import Runner, SparseOp
from convgen.runtime.sparse.table import Table

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def are_plain(*layers: tuple[Any, tuple[type, ...]]) -> bool:
    """Whether each layer is exactly of one of its kinds, and nothing would notice if it were not called."""
    return all(type(layer) in kinds and torch_internals.is_only_its_forward(layer) for layer, kinds in layers)


def normalising(op: SparseOp, norm: nn.BatchNorm1d, skip: Tensor | None, relu: bool, if_rows: bool = False) -> Runner:
    """In the place of `op.run`, gives relu(norm(result) + skip). With `if_rows`, an empty result skips the norm."""

    def run(sizes: Geometry, found: Table, tensors: Tensors) -> tuple[Tensor, ...]:
        shape = (found.x_rows if sizes.transposed else found.y_rows, sizes.result_shape[1])
        if skip is not None and skip.shape != shape:
            raise SpecError(f"the residual has shape {tuple(skip.shape)}, but the result has {shape}. Make them agree.")
        if not _can_fuse(op, norm, skip, shape, found, tensors["x"]):
            (features,) = op.run(sizes, found, tensors)
            return (apart(features, norm, skip, relu, if_rows),)
        if not (norm.training or norm.running_mean is None):
            return _as_epilogue(op, norm, skip, relu, sizes, found, tensors)
        x, mean, variance = op.variant("moments", lambda: {"moments": "batch"}).run(sizes, found, tensors)
        gain, shift = norm.weight, norm.bias
        affine = None if gain is None else DTYPE_NAMES[gain.dtype]
        kind = norms.Norm(shape[1], DTYPE_NAMES[x.dtype], affine, skip is not None, relu)
        if not norm_passes.are_right(kind, _running(norm), x.device):
            return (apart(x, norm, skip, relu),)
        return (_Norm.apply(kind, norm, x, mean.detach(), variance.detach(), gain, shift, skip),)

    return run


def _can_fuse(op: SparseOp, norm: Any, skip: Tensor | None, shape: tuple[int, int], found: Table, x: Any) -> bool:
    """What cannot is left to PyTorch's layer, which also has the errors."""
    if not (op.spec.epilogue.only_adds and shape[0] > 1 and found.x_rows and found.y_rows and isinstance(x, Tensor)):
        return False
    dtype, place, kind = x.dtype, x.device, "cuda" if x.is_cuda else "cpu"
    if dtype != torch.float64 and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
    if dtype not in _DTYPES or not isinstance(norm.eps, float):
        return False
    if skip is not None and (skip.dtype != dtype or skip.device != place):
        return False
    gain, shift, mean, variance = norm.weight, norm.bias, norm.running_mean, norm.running_var
    if (gain is None) != (shift is None) or (mean is None) != (variance is None):
        return False
    own = [one for one in (gain, shift, mean, variance) if one is not None]
    wanted = (shape[1:], dtype if own and own[0].dtype == dtype else torch.float32, place)
    if any((one.shape, one.dtype, one.device) != wanted for one in own):
        return False
    if not launching.kernels_serve(x, *own, *(() if skip is None else (skip,))):
        return False
    if mean is None:
        return True
    # These are updated where they lie, and a flat buffer can leave them anywhere.
    batches = norm.num_batches_tracked
    is_counted = norm.momentum is not None and batches is not None and batches.device == place
    return is_counted and all(one.is_contiguous() and is_aligned(one) for one in (mean, variance, batches))


def apart(features: Tensor, norm: nn.BatchNorm1d, skip: Tensor | None, relu: bool, if_rows: bool = False) -> Tensor:
    """On PyTorch's operators."""
    normal = features if if_rows and not len(features) else nn.BatchNorm1d.forward(norm, features)
    total = normal if skip is None else normal + skip
    return total.relu() if relu else total


def _as_epilogue(
    op: SparseOp, norm: Any, skip: Tensor | None, relu: bool, sizes: Geometry, found: Table, tensors: Tensors
) -> tuple[Tensor, ...]:
    named = {"mean": norm.running_mean, "variance": norm.running_var, "gain": norm.weight, "shift": norm.bias}
    skip = skip[:] if skip is not None and skip is tensors["x"] else skip  # a repeat's guard takes no tensor twice
    operands = {name: one for name, one in (named | {"skip": skip}).items() if one is not None}

    def changes() -> dict[str, Any]:
        scale = f"rsqrt(variance + {float(norm.eps)!r})"
        formula = f"(y - mean) * ({scale} * gain) + shift" if "gain" in operands else f"(y - mean) * {scale}"
        axes = {name: list(AXES) if name == "skip" else ["channel"] for name in operands}
        formula += " + skip" * (skip is not None)
        return {"epilogue": formula, "operands": axes, "activation": "relu" if relu else None}

    fused = op.variant((norm.eps, relu, *operands), changes)
    return fused.run(sizes, found, tensors | {argument(name): one for name, one in operands.items()})


class _Norm(torch.autograd.Function):
    """Its gradient for x includes what passes through the moments."""

    @staticmethod
    def forward(ctx: Any, norm: norms.Norm, layer: Any, x: Tensor, *others: Any) -> Tensor:
        mean, variance, gain, shift, skip = others
        ctx.norm, ctx.eps = norm, float(layer.eps)
        read = {"x": x, "mean": mean, "variance": variance, "gain": gain, "shift": shift, "skip": skip}
        y = norm_passes.forward(norm, ctx.eps, float(layer.momentum or 0), read, _running(layer))
        ctx.save_for_backward(x, mean, variance, gain, shift, y if norm.reads_result else None)
        return y

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor) -> Any:
        read = dict(zip(("x", "mean", "variance", "gain", "shift", "y"), ctx.saved_tensors, strict=True))
        is_watched = torch.is_grad_enabled() or torch_internals.is_transforming() or not have_memory([grad])
        norm, backward = ctx.norm, norm_passes.backward_on_torch if is_watched else norm_passes.backward
        x_grad, of_shift, of_gain, skip_grad = backward(norm, ctx.eps, grad, read)
        of_affine = (of_gain, of_shift) if norm.affine else (None, None)
        return None, None, x_grad, None, None, *of_affine, skip_grad if norm.has_skip else None


def _running(layer: Any) -> Tensors:
    """What this call updates."""
    if not (layer.training and layer.track_running_stats and (mean := layer.running_mean) is not None):
        return {}
    return {"running_mean": mean, "running_variance": layer.running_var, "batches": layer.num_batches_tracked}
