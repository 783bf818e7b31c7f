"""Theano's convolutions and pools. Convolutions flip their kernels by default. docs/shapes.md lists the differences."""

from typing import Any

from torch import Tensor

import convgen
from convgen.codegen.errors import SpecError, blame
from convgen.codegen.specs import values

__all__ = ["causal_conv1d", "conv2d", "conv2d_transpose", "conv3d", "dnn_conv", "pool_2d", "pool_3d"]

_MODES = ("max", "sum", "average_inc_pad", "average_exc_pad")


def conv2d(
    input: Tensor,
    filters: Tensor,
    input_shape: Any = None,
    filter_shape: Any = None,
    border_mode: Any = "valid",
    subsample: Any = (1, 1),
    filter_flip: bool = True,
    image_shape: Any = None,
    filter_dilation: Any = (1, 1),
    num_groups: int = 1,
) -> Tensor:
    """`border_mode` is "valid", "full", "half", a number, or per axis a number or a (before, after) pair."""
    with blame("theano.conv2d"):
        promised = image_shape if input_shape is None else input_shape
        _check_shapes(2, input=(input, promised), filters=(filters, filter_shape))
        padding = _border(border_mode, 2)
    return _conv(input, filters, padding, subsample, filter_dilation, num_groups, filter_flip)


def conv3d(
    input: Tensor,
    filters: Tensor,
    input_shape: Any = None,
    filter_shape: Any = None,
    border_mode: Any = "valid",
    subsample: Any = (1, 1, 1),
    filter_flip: bool = True,
    filter_dilation: Any = (1, 1, 1),
    num_groups: int = 1,
) -> Tensor:
    with blame("theano.conv3d"):
        _check_shapes(3, input=(input, input_shape), filters=(filters, filter_shape))
        padding = _border(border_mode, 3)
    return _conv(input, filters, padding, subsample, filter_dilation, num_groups, filter_flip)


def causal_conv1d(
    input: Tensor,
    filters: Tensor,
    filter_shape: Any = None,
    input_shape: Any = None,
    subsample: int = 1,
    filter_flip: bool = True,
    filter_dilation: int = 1,
    num_groups: int = 1,
) -> Tensor:
    """With the default flip, `filters[..., 0]` meets the current sample."""
    with blame("theano.causal_conv1d"):
        _check_shapes(1, input=(input, input_shape), filters=(filters, filter_shape))
    return _conv(input, filters, "causal", subsample, filter_dilation, num_groups, filter_flip)


def dnn_conv(
    img: Tensor,
    kerns: Tensor,
    border_mode: Any = "valid",
    subsample: Any = (1, 1),
    dilation: Any = (1, 1),
    conv_mode: str = "conv",
    num_groups: int = 1,
) -> Tensor:
    """`conv_mode="conv"` flips the kernel, and "cross" does not."""
    with blame("theano.dnn_conv"):
        _check_shapes(2, img=(img, None), kerns=(kerns, None))
        padding, flip = _border(border_mode, 2), values.word("conv_mode", conv_mode, ("conv", "cross")) == "conv"
    return _conv(img, kerns, padding, subsample, dilation, num_groups, flip)


def conv2d_transpose(
    input: Tensor,
    filters: Tensor,
    output_shape: Any,
    filter_shape: Any = None,
    border_mode: Any = "valid",
    input_dilation: Any = (1, 1),
    filter_flip: bool = True,
    filter_dilation: Any = (1, 1),
    num_groups: int = 1,
) -> Tensor:
    """`input_dilation` is the stride. `output_shape` is the whole shape; its first two entries may be None."""
    with blame("theano.conv2d_transpose"):
        _check_shapes(2, input=(input, None), filters=(filters, filter_shape))
        padding = _border(border_mode, 2)
        if not values.is_sequence(output_shape) or len(output_shape) != 4:
            raise SpecError(
                f"output_shape = {values.show(output_shape)} is not allowed. Give (batch, channels, rows, columns)."
            )
    options = {"stride": input_dilation, "dilation": filter_dilation, "groups": num_groups, "flip": bool(filter_flip)}
    result: Tensor = convgen.conv_transpose(input, filters, padding=padding, output_size=output_shape[2:], **options)
    with blame("theano.conv2d_transpose"):
        _check_shapes(2, output=(result, output_shape))
    return result


def pool_2d(
    input: Tensor, ws: Any, ignore_border: bool | None = None, stride: Any = None, pad: Any = (0, 0), mode: str = "max"
) -> Tensor:
    """Over the last two axes. Unless `ignore_border`, a last window may hang over the end."""
    return _pool(2, input, ws, ignore_border, stride, pad, mode)


def pool_3d(
    input: Tensor,
    ws: Any,
    ignore_border: bool | None = None,
    stride: Any = None,
    pad: Any = (0, 0, 0),
    mode: str = "max",
) -> Tensor:
    """Over the last three axes."""
    return _pool(3, input, ws, ignore_border, stride, pad, mode)


def _conv(x: Tensor, weight: Tensor, padding: Any, stride: Any, dilation: Any, groups: int, flip: bool) -> Tensor:
    y: Tensor = convgen.conv(
        x, weight, stride=stride, padding=padding, dilation=dilation, groups=groups, flip=bool(flip)
    )
    return y


def _border(mode: Any, dims: int) -> Any:
    def read(key: str, entry: Any) -> Any:
        pair = entry if values.is_sequence(entry) else (entry, entry)
        return tuple(values.integer(key, cells, least=0) for cells in pair)

    if isinstance(mode, str):
        return values.word("border_mode", mode, ("valid", "full", "half"))
    return values.per_axis("border_mode", mode, dims, read)


def _check_shapes(dims: int, **tensors: tuple[Any, Any]) -> None:
    """Theano takes shapes as promises, in which None stands for any size."""
    for name, (tensor, promised) in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.ndim != dims + 2:
            given = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
            raise SpecError(
                f"{name} is {given}. Give a tensor of {dims + 2} axes, of which the last {dims} are spatial."
            )
        promised = [None] * tensor.ndim if promised is None else promised
        fits = values.is_sequence(promised) and len(promised) == tensor.ndim
        if not fits or any(size not in (None, real) for size, real in zip(promised, tensor.shape, strict=True)):
            raise SpecError(f"{name} has shape {tuple(tensor.shape)}, not {values.show(promised)}. Make them agree.")


def _pool(dims: int, x: Any, ws: Any, ignore_border: bool | None, stride: Any, pad: Any, mode: Any) -> Tensor:
    with blame(f"theano.pool_{dims}d"):
        if not isinstance(x, Tensor) or x.ndim < dims:
            raise SpecError(f"the input needs at least {dims} axes. Pass such a tensor.")
        mode, sizes = values.word("mode", mode, _MODES), x.shape[-dims:]
        ws, stride, pad = (
            _trailing(key, value, dims, key != "pad")
            for key, value in (("ws", ws), ("stride", ws if stride is None else stride), ("pad", pad))
        )
        if any(pad) and not ignore_border:
            raise SpecError(f"pad = {pad} needs ignore_border=True. Set it, or remove the padding.")
        if any(cells >= size for cells, size in zip(pad, ws, strict=True)):
            raise SpecError(f"pad = {pad} is not below ws = {ws}. Use less padding.")
    if not ignore_border:  # a window larger than the input still gives one result
        ws = tuple(map(min, ws, sizes))

    options: dict[str, Any] = {"stride": stride, "padding": pad, "ceil_mode": not ignore_border}
    options |= {"count_include_pad": mode == "average_inc_pad"} if mode.startswith("average") else {}
    pool: Any = {"max": convgen.max_pool, "sum": convgen.sum_pool}.get(mode, convgen.avg_pool)
    leading = x.shape[:-dims]
    y: Tensor = pool(x if len(leading) == 2 else x.reshape(leading.numel(), 1, *sizes), ws, **options)
    return y.reshape(*leading, *y.shape[2:])


def _trailing(key: str, value: Any, dims: int, positive: bool) -> tuple[int, ...]:
    if values.is_sequence(value) and len(value) != dims:
        raise SpecError(
            f"{key} = {values.show(value)} has {len(value)} entries, but the last {dims} axes are spatial. Give {dims}."
        )
    return values.per_axis(key, value, dims, lambda key, number: values.integer(key, number, least=int(positive)))
