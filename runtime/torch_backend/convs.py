"""A convolution's three passes on PyTorch's own operators, at any rank. Each is differentiable by PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import grad

from convgen.codegen.planning.view import is_channels_last
from convgen.codegen.specs.geometry import Geometry
from convgen.codegen.specs.padding import Pair
from convgen.codegen.specs.window import Axis, covered_size
from convgen.runtime.base.tensors import is_known, may_need_grad, remainder, widened
from convgen.runtime.torch_backend.precision import NATIVE_DIMS, copies_often

_CONV: dict[int, Any] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_TRANSPOSE: dict[int, Any] = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}
_INPUT: dict[int, Any] = {1: grad.conv1d_input, 2: grad.conv2d_input, 3: grad.conv3d_input}
_WEIGHT: dict[int, Any] = {1: grad.conv1d_weight, 2: grad.conv2d_weight, 3: grad.conv3d_weight}


class TorchConvs:
    """PyTorch pads with equal numbers of zeros on up to three axes. What is left over is done around its operator."""

    def __init__(self, geometry: Geometry) -> None:
        self._factors = geometry.window.factors if geometry.window.upsamples else ()
        window, x = geometry.window.upsampled(geometry.x)
        self.geometry, self.axes = replace(geometry, window=window, x=x), window.axes
        dims = len(self.axes)
        self._flipped = tuple(range(2, dims + 2)) if geometry.window.flip else ()
        self._strides_matter = geometry.groups > 1 and 1 in geometry.weight
        self._native = tuple(
            max(min(pad), 0) if axis.mode == "zeros" and index >= dims - NATIVE_DIMS and is_known(pad) else 0
            for index, (axis, pad) in enumerate(zip(self.axes, geometry.pads, strict=True))
        )
        self._rest = tuple((pad[0] - own, pad[1] - own) for pad, own in zip(geometry.pads, self._native, strict=True))
        self._pads = any(not is_known(pad) or pad != (0, 0) for pad in self._rest)
        inner = self.axes[-NATIVE_DIMS:]
        self._stride, self._dilation = tuple(a.stride for a in inner), tuple(a.dilation for a in inner)
        self._padding, self._copies_often = self._native[-NATIVE_DIMS:], copies_often(geometry)

    def single_operator(self) -> tuple[Callable[..., Tensor], tuple[Any, ...]] | None:
        """If `forward` is one call of PyTorch's: the function, and its arguments after the bias."""
        if self._pads or self._factors or self._flipped or self._strides_matter or len(self.axes) > NATIVE_DIMS:
            return None
        options = [self._stride, self._padding, self._dilation, self.geometry.groups]
        defaults = [(1,) * len(self.axes), (0,) * len(self.axes), (1,) * len(self.axes), 1]
        while options and options[-1] == defaults[len(options) - 1]:  # each takes time to parse
            options.pop()
        return _CONV[len(self.axes)], tuple(options)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = self._prepared(weight)
        if self._copies_often and may_need_grad(x):
            x = widened(x)
        x = self._upsampled(x)
        if self._pads:
            x = self._pad(x)
        if len(self.axes) <= NATIVE_DIMS:
            y = self._conv(x, weight, bias)
        else:
            y = add_bias(self._by_taps(self._conv, x, weight), bias).to(weight.dtype)
        # An output_padding of a stride or more adds windows that the transposed op never had.
        return _leading(y, self.geometry.y[2:]) if self.geometry.transposed else y

    def grad_input(self, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        x = self._grad_input(y, weight, bias)
        if not self._factors:
            return x
        for dim, factor in reversed(list(enumerate(self._factors, start=2))):
            x = torch.unflatten(x, dim, (x.shape[dim] // factor, factor))
        return x.sum(list(range(3, x.ndim, 2)))

    def _upsampled(self, x: Tensor) -> Tensor:
        """In the layout that it has."""
        if not self._factors:
            return x
        first = 1 if is_channels_last(x.shape, x.stride()) else 2  # of the spatial axes
        x = x.movedim(1, -1) if first == 1 else x
        sizes, repeated = list(x.shape), list(x.shape)
        for dim, factor in reversed(list(enumerate(self._factors, start=first))):
            x, sizes[dim] = x.unsqueeze(dim + 1), sizes[dim] * factor
            repeated.insert(dim + 1, factor)
        x = x.expand(repeated).reshape(sizes)
        return x.movedim(-1, 1) if first == 1 else x

    def _grad_input(self, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weight = self._prepared(weight)
        sizes = self.geometry.x[2:]
        inside = [size + sum(pad) for size, pad in zip(sizes, self._rest, strict=True)]
        covered = [covered_size(n, a) - 2 * p for n, a, p in zip(y.shape[2:], self.axes, self._native, strict=True)]
        extra = [want - have for want, have in zip(inside, covered, strict=True)]
        fits = all(0 <= more < axis.stride for more, axis in zip(extra, self.axes, strict=True))
        if len(self.axes) <= NATIVE_DIMS and fits:
            if self.geometry.transposed:
                padded = self._transpose(y, weight, None if self._pads else bias, self._padding, extra)
            else:  # the operator that PyTorch's autograd calls, which has kernels that the transposed one lacks
                options = (self._stride, self._padding, self._dilation, self.geometry.groups)
                padded = _INPUT[len(self.axes)]((*self.geometry.x[:2], *inside), weight, y, *options)
            if not self._pads:
                return padded
            pads = self._rest
        else:
            wide = widened(y) if self._copies_often and may_need_grad(y) else y
            padded, pads = self._full_transpose(wide, weight), self.geometry.pads
        for dim, (axis, pad, size) in enumerate(zip(self.axes, pads, sizes, strict=True), start=2):
            padded = _unpad(padded, dim, axis, pad, size)
        return add_bias(padded, bias).to(y.dtype)

    def grad_weight(self, x: Tensor, y: Tensor) -> Tensor:
        x = self._upsampled(x)
        weight = self._weight(self._pad(x) if self._pads else x, y, self.geometry.weight)
        return weight.flip(self._flipped) if self._flipped else weight

    def _prepared(self, weight: Tensor) -> Tensor:
        if self._flipped:
            weight = weight.flip(self._flipped)
        # On a CPU, PyTorch computes wrong values from a grouped channels-last weight with an unusual stride on an
        # axis of one cell. Reshaping gives every axis its usual stride.
        if self._strides_matter and not weight.is_contiguous() and (moved := weight.movedim(1, -1)).is_contiguous():
            return moved.reshape(-1).view(moved.shape).movedim(-1, 1)
        return weight

    def _conv(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        x = x.to(weight.dtype) if self._copies_often else x
        y: Tensor = _CONV[x.ndim - 2](
            x, weight, bias, self._stride, self._padding, self._dilation, self.geometry.groups
        )
        return y

    def _transpose(self, y: Tensor, weight: Tensor, bias: Tensor | None, crop: Any, extra: Any) -> Tensor:
        x: Tensor = _TRANSPOSE[y.ndim - 2](
            y, weight, bias, self._stride, crop, extra, self.geometry.groups, self._dilation
        )
        return x

    def _pad(self, x: Tensor) -> Tensor:
        modes = {axis.mode for axis, pad in zip(self.axes, self._rest, strict=True) if not is_known(pad) or any(pad)}
        # PyTorch cannot trace its circular padding by symbolic amounts.
        has_operator = modes != {"zeros"} and (modes != {"circular"} or all(map(is_known, self._rest)))
        if len(modes) == 1 and has_operator and len(self.axes) <= NATIVE_DIMS:
            return F.pad(x, [cells for pad in reversed(self._rest) for cells in pad], modes.pop())
        zeros = []
        for dim, (axis, pad) in enumerate(zip(self.axes, self._rest, strict=True), start=2):
            if axis.mode != "zeros":
                x = x.index_select(dim, _sources(axis.mode, x.shape[dim], pad, x.device))
            zeros.append(pad if axis.mode == "zeros" else (0, 0))
        return pad_zeros(x, zeros)

    # Above three axes, the first one joins the batch, and its taps are added up here in at least float32.

    def _by_taps(self, conv: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor) -> Tensor:
        if x.ndim - 2 <= NATIVE_DIMS:
            return widened(conv(x, weight))
        axis, outputs = self.axes[2 - x.ndim], self.geometry.y[2 - x.ndim]
        parts = (
            self._by_taps(conv, _into_batch(x[:, :, _cells(axis, tap, outputs)]), weight[:, :, tap])
            for tap in range(axis.size)
        )
        return _out_of_batch(sum(parts, start=next(parts)), outputs)

    def _full_transpose(self, y: Tensor, weight: Tensor) -> Tensor:
        if y.ndim - 2 <= NATIVE_DIMS:
            return widened(self._transpose(y.to(weight.dtype), weight, None, 0, 0))
        axis, outputs, rows = self.axes[2 - y.ndim], y.shape[2], _into_batch(y)
        full = None
        for tap in range(axis.size):
            part = _out_of_batch(self._full_transpose(rows, weight[:, :, tap]), outputs)
            if full is None:
                full = part.new_zeros((*part.shape[:2], covered_size(outputs, axis), *part.shape[3:]))
            full[:, :, _cells(axis, tap, outputs)] += part
        assert full is not None
        return full

    def _weight(self, x: Tensor, y: Tensor, shape: tuple[int, ...]) -> Tensor:
        if x.ndim - 2 <= NATIVE_DIMS:
            axes, padding = self.axes[-NATIVE_DIMS:], self._padding
            covered = [covered_size(outputs, axis) for outputs, axis in zip(y.shape[2:], axes, strict=True)]
            # The operator insists that x has no room for more windows than y's.
            sizes = zip(x.shape[2:], padding, covered, axes, strict=True)
            if any(size + 2 * pad - cells >= axis.stride for size, pad, cells, axis in sizes):
                x, padding = _leading(pad_zeros(x, [(pad, pad) for pad in padding]), covered), (0,) * len(axes)
            groups = self.geometry.groups
            weight: Tensor = _WEIGHT[len(axes)](x, shape, y, self._stride, padding, self._dilation, groups)
            return weight
        axis, inner = self.axes[2 - x.ndim], partial(self._weight, y=_into_batch(y), shape=(*shape[:2], *shape[3:]))
        return torch.stack([inner(_into_batch(x[:, :, _cells(axis, tap, y.shape[2])])) for tap in range(axis.size)], 2)


def _cells(axis: Axis, tap: int, outputs: int) -> slice:
    first = tap * axis.dilation
    return slice(first, first + (outputs - 1) * axis.stride + 1, axis.stride)


def _leading(tensor: Tensor, sizes: Sequence[int]) -> Tensor:
    for dim, size in enumerate(sizes, start=2):
        tensor = tensor.narrow(dim, 0, size)
    return tensor


def _into_batch(tensor: Tensor) -> Tensor:
    return tensor.movedim(2, 1).flatten(0, 1)


def _out_of_batch(tensor: Tensor, cells: int) -> Tensor:
    return torch.unflatten(tensor, 0, (tensor.shape[0] // cells, cells)).movedim(1, 2)


def add_bias(tensor: Tensor, bias: Tensor | None) -> Tensor:
    return tensor if bias is None else tensor + bias.reshape(-1, *[1] * (tensor.ndim - 2))


def pad_zeros(x: Tensor, pads: Sequence[Pair]) -> Tensor:
    """Pads, then crops: a crop may take all of the input and some of the other end's padding."""
    if not all(map(is_known, pads)):
        return F.pad(x, [cells for pad in reversed(pads) for cells in pad])
    if any(max(pad) > 0 for pad in pads):
        x = F.pad(x, [max(cells, 0) for pad in reversed(pads) for cells in pad])
    for dim, (before, after) in enumerate(pads, start=2):
        if min(before, after) < 0:
            x = x.narrow(dim, -min(before, 0), x.shape[dim] + min(before, 0) + min(after, 0))
    return x


def _sources(mode: str, size: int, pad: Pair, device: torch.device) -> Tensor:
    """For each cell of the padded axis, the cell that it copies."""
    cells = torch.arange(-pad[0], size + pad[1], device=device)
    if mode == "reflect":
        return size - 1 - (size - 1 - cells.abs()).abs()
    return cells.clamp(0, size - 1) if mode == "replicate" else remainder(cells, size)


def _unpad(padded: Tensor, dim: int, axis: Axis, pad: Pair, size: int) -> Tensor:
    """The adjoint of padding one axis. `padded` may stop short of the end, where no window reaches."""
    pads = [(0, 0)] * (padded.ndim - 2)
    if axis.mode == "zeros":
        pads[dim - 2] = (-pad[0], size + pad[0] - padded.shape[dim])
        return pad_zeros(padded, pads)
    sources = _sources(axis.mode, size, pad, padded.device)[: padded.shape[dim]]
    shape = (*padded.shape[:dim], size, *padded.shape[dim + 1 :])
    wide = widened(padded)
    return wide.new_zeros(shape).index_add(dim, sources, wide)
