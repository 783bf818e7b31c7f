"""The functions of any rank. They gather their arguments into a spec; the runtime does the rest."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from convgen.codegen import values
from convgen.codegen.errors import SpecError
from convgen.codegen.spec import Spec
from convgen.runtime import entry
from convgen.runtime.call import Call, Facts

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | str | Sequence[int]]
Activation = str | tuple[str, float] | None

_KEYS = {
    "conv": ("stride", "padding", "dilation", "groups", "flip", "activation", "padding_mode"),
    "conv_transpose": (
        "stride",
        "padding",
        "dilation",
        "groups",
        "flip",
        "activation",
        "output_padding",
        "output_size",
    ),
}


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int | str = 1,
    padding_mode: str | Sequence[str] = "zeros",
    flip: bool = False,
    channel_axis: int = 1,
    residual: Tensor | None = None,
    activation: Activation = None,
) -> Tensor:
    """activation(convolution + bias + residual), over 1 to 6 spatial axes.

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
        residual: Of the result's shape and dtype.
        activation: A name such as "relu" or "silu", or a pair such as ("leaky_relu", 0.2).

    Raises:
        SpecError: The arguments do not fit together.
    """
    options = ("conv", channel_axis, stride, padding, dilation, groups, flip, activation, padding_mode)
    return _run(options, x, weight, bias, residual)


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
) -> Tensor:
    """The transpose of `conv`, with which it shares its other arguments.

    Args:
        weight: (in, out / groups, *kernel).
        padding: Crops the full result; a negative number extends it. "same", "same_lower" and "causal" give
            `stride` cells for each of the input's.
        output_padding: Taken off the crop at the end of each axis. Below max(stride, dilation).
        output_size: The spatial sizes, in place of `output_padding`. They must convolve back to the input's.
    """
    options = (stride, padding, dilation, groups, flip, activation, output_padding, output_size)
    return _run(("conv_transpose", channel_axis, *options), x, weight, bias, residual)


def _run(options: tuple[Any, ...], x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    given = {"x": x, "weight": weight}
    if bias is not None:
        given["bias"] = bias
    if residual is not None:
        given["residual"] = residual
    return entry.run(options[0], _resolve, _Options(options), given)


class _Options:
    """Arguments as a key. They compare by their text, since lists have no hash and 1 == 1.0 == True."""

    __slots__ = ("given", "text")

    def __init__(self, given: tuple[Any, ...]) -> None:
        self.given, self.text = given, repr(given)

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        # An object without a repr of its own shows as <... at address>, which says nothing of its value.
        return isinstance(other, _Options) and self.text == other.text and "<" not in self.text


def _resolve(options: _Options, given: dict[str, Facts]) -> Call:
    op, channel_axis, *arguments = options.given
    shape, weight = tuple(given["x"][0]), tuple(given["weight"][0])
    dims = len(shape) - 2
    if not 1 <= dims <= values.MAX_DIMS:
        raise SpecError(
            f"{op}: input {shape} has {len(shape)} axes. Give a batch axis, a channel axis and 1 to "
            f"{values.MAX_DIMS} spatial axes."
        )
    if type(channel_axis) is not int or channel_axis not in (1, -1):
        raise SpecError(f"{op}: channel_axis = {values.show(channel_axis)} is not allowed. Use 1 or -1.")
    if len(weight) != len(shape) or 0 in weight:
        raise SpecError(
            f"{op}: weight {weight} does not suit input {shape}, which has {values.spatial_axes(dims, channel_axis)}. "
            f"Give it {len(shape)} non-empty axes, and x a batch axis if it has none."
        )
    spec = Spec(
        op,
        dims=dims,
        kernel_size=weight[2:],
        bias="bias" in given,
        residual="residual" in given,
        _channel_axis=channel_axis,
        **dict(zip(_KEYS[op], arguments, strict=True)),
    )
    return Call(spec, None, channel_axis, given)
