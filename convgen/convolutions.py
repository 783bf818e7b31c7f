"""The convolutions, of any rank."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from convgen import calling
from convgen.codegen.specs.sequences import TENSORS

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | str | Sequence[int]]
Activation = str | tuple[str, float] | None

_ZEROS = "zeros"


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int | str = 1,
    padding_mode: str | Sequence[str] = _ZEROS,
    flip: bool = False,
    channel_axis: int = 1,
    upsample: PerAxis = 1,
    prefix: Tensor | None = None,
    return_prefix: bool = False,
    sequence_ids: Tensor | None = None,
    state: Tensor | None = None,
    state_slots: Tensor | None = None,
    state_positions: Tensor | None = None,
    recompute: bool = False,
    residual: Tensor | None = None,
    activation: Activation = None,
    prologue: str | None = None,
    epilogue: str | None = None,
    operands: Mapping[str, Tensor] | None = None,
    moments: str | None = None,
    out_dtype: torch.dtype | str | None = None,
) -> Any:
    """activation(epilogue(conv(pad(upsample(prologue(x)))) + bias + residual)), over 1 to 6 spatial axes.

    Args:
        x: (batch, channels, *spatial), or (batch, *spatial, channels) with `channel_axis=-1`. Any strides.
        weight: (out, in / groups, *kernel).
        bias: (out,).
        stride, dilation: One number for all spatial axes, or one for each.
        padding: One entry for all spatial axes, or one for each: a number, a (before, after) pair, or "valid",
            "same", "same_lower", "half", "full" or "causal". A negative number crops.
        groups: A number that divides both channel counts, or "depthwise".
        padding_mode: "zeros", "reflect", "replicate" or "circular", for all axes or for each.
        flip: True convolution. The default is cross-correlation, as in PyTorch.
        channel_axis: 1 or -1. The result has its channels there too.
        upsample: Repeats each cell so many times, on all spatial axes or on each. The larger tensor is not written.
        prefix: For streaming: the cells just before x on the first spatial axis. They replace that much padding.
        return_prefix: It then returns (result, the `prefix` for the cells that follow x). For causal padding.
        sequence_ids: (batch, cells of the first spatial axis), for packed rows. A tap counts only between cells of one
            id, and the result is zero where the id is negative.
        state: For decoding: the latest cells before x, like a prefix. It is brought up to date in place.
        state_slots: (batch,). The state is then a pool, and this is each row's place in it. One outside it gives zeros.
        state_positions: (batch,). The state is then a ring, and this is where each row's first cell goes.
        recompute: For a short causal depthwise layer: the backward pass needs only x, and gives all gradients at once.
        residual: Of the result's shape and dtype.
        activation: A name such as "relu" or "silu", or a pair such as ("leaky_relu", 0.2).
        prologue: An expression in `x` and the operands' names, such as "silu(x * scale + shift)".
        epilogue: An expression in `y` and the operands' names, such as "y * gain + skip".
        operands: Their tensors by name. Each broadcasts against `x` or `y`, and may be float32 beside 16-bit ones.
        moments: "batch" or "instance". It then returns (result, mean, biased variance): for each channel, or for
            each sample and channel.
        out_dtype: The result's. One of 8 bits rounds to nearest and saturates, and has no gradient. It is required if
            x and the weight are both int8 or both float8_e4m3fn, which is for inference only.

    Raises:
        SpecError: The arguments do not fit together.
    """
    keys: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if padding_mode is not _ZEROS or flip is not False or activation is not None:  # the usual call has a shorter key
        keys |= {"padding_mode": padding_mode, "flip": flip, "activation": activation}
    tensors = calling.conv_tensors(x, weight, bias, residual, prefix)
    if type(upsample) is not int or upsample != 1:
        keys["upsample"] = upsample
    if return_prefix is not False or recompute is not False:
        keys |= {"return_prefix": return_prefix, "recompute": recompute}
    if not (sequence_ids is None and state is None and state_slots is None and state_positions is None):
        named = zip(TENSORS, (sequence_ids, state, state_slots, state_positions), strict=True)
        tensors |= {name: tensor for name, tensor in named if tensor is not None}
    if not (prologue is None and epilogue is None and operands is None and moments is None and out_dtype is None):
        calling.add_fused(
            "conv", tensors, keys, operands, prologue=prologue, epilogue=epilogue, moments=moments, out_dtype=out_dtype
        )
    return calling.call("conv", tensors, channel_axis, keys)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    output_size: PerAxis | None = None,
    dilation: PerAxis = 1,
    groups: int | str = 1,
    flip: bool = False,
    channel_axis: int = 1,
    residual: Tensor | None = None,
    activation: Activation = None,
    prologue: str | None = None,
    epilogue: str | None = None,
    operands: Mapping[str, Tensor] | None = None,
    moments: str | None = None,
    out_dtype: torch.dtype | str | None = None,
) -> Any:
    """The transpose of `conv`, with which it shares its other arguments.

    Args:
        weight: (in, out / groups, *kernel).
        padding: Crops the full result; a negative number extends it. "same", "same_lower" and "causal" give
            `stride` cells for each of the input's.
        output_padding: Taken off the crop at the end of each axis. Below max(stride, dilation).
        output_size: The spatial sizes, in place of `output_padding`. They must convolve back to the input's.
    """
    keys: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    keys |= {"output_padding": output_padding, "output_size": output_size, "flip": flip, "activation": activation}
    tensors = calling.conv_tensors(x, weight, bias, residual)
    if not (prologue is None and epilogue is None and operands is None and moments is None and out_dtype is None):
        calling.add_fused(
            "conv_transpose",
            tensors,
            keys,
            operands,
            prologue=prologue,
            epilogue=epilogue,
            moments=moments,
            out_dtype=out_dtype,
        )
    return calling.call("conv_transpose", tensors, channel_axis, keys)
