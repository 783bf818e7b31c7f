"""Haiku's pools and convolutions. Channels come last unless said otherwise. docs/shapes.md lists the differences."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

import convgen
from convgen.codegen.errors import SpecError, blame
from convgen.codegen.specs import values
from convgen.codegen.specs.window import extent

__all__ = ["AvgPool", "MaxPool", "avg_pool", "conv", "conv_transpose", "max_pool", "pad"]

Shape = int | Sequence[int]

# Each takes a window's extent to (before, after). Unlike "SAME", `pad.same` ignores the stride.
pad = SimpleNamespace(
    valid=lambda _extent: (0, 0),
    same=lambda extent: ((extent - 1) // 2, extent // 2),
    full=lambda extent: (extent - 1, extent - 1),
    causal=lambda extent: (extent - 1, 0),
    reverse_causal=lambda extent: (0, extent - 1),
)


def max_pool(value: Tensor, window_shape: Shape, strides: Shape, padding: str, channel_axis: int | None = -1) -> Tensor:
    """A tuple with one entry per spatial axis means those axes. In Haiku it would pool the channels."""
    return _pool("max_pool", convgen.max_pool, value, window_shape, strides, padding, channel_axis)


def avg_pool(value: Tensor, window_shape: Shape, strides: Shape, padding: str, channel_axis: int | None = -1) -> Tensor:
    """As `max_pool`. Under "SAME" it divides by the real cells of each window."""
    return _pool(
        "avg_pool", convgen.avg_pool, value, window_shape, strides, padding, channel_axis, count_include_pad=False
    )


class _Pool(nn.Module):
    def __init__(
        self, window_shape: Shape, strides: Shape, padding: str, channel_axis: int | None = -1, name: str | None = None
    ) -> None:
        super().__init__()
        self.window_shape, self.strides, self.padding = window_shape, strides, padding
        self.channel_axis, self.name = channel_axis, name


class MaxPool(_Pool):
    def forward(self, value: Tensor) -> Tensor:
        return max_pool(value, self.window_shape, self.strides, self.padding, self.channel_axis)


class AvgPool(_Pool):
    def forward(self, value: Tensor) -> Tensor:
        return avg_pool(value, self.window_shape, self.strides, self.padding, self.channel_axis)


def conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    stride: Shape = 1,
    rate: Shape = 1,
    padding: Any = "SAME",
    feature_group_count: int = 1,
    data_format: str = "channels_last",
) -> Tensor:
    """`hk.ConvND`, with its weight of (*kernel, in / groups, out). A flat `padding=(a, b)` applies to every axis."""
    with blame("haiku.conv"):
        axis, weight = _channel_axis(data_format), _weight(x, w).movedim((-1, -2), (0, 1))
        dims = weight.ndim - 2
        stride, rate = (
            values.per_axis(key, values.repeated(value, dims), dims, values.integer, axis)
            for key, value in (("stride", stride), ("rate", rate))
        )
        if not isinstance(padding, str):
            entries, extents = _per_axis_padding(padding, dims, axis), map(extent, weight.shape[2:], rate)
            padding = [
                entry(cells) if callable(entry) else entry for entry, cells in zip(entries, extents, strict=True)
            ]
        else:
            padding = values.word("padding", padding, ("same", "valid"))
    options: dict[str, Any] = {"stride": stride, "dilation": rate, "groups": feature_group_count}
    y: Tensor = convgen.conv(x, weight, _bias(b), padding=padding, channel_axis=axis, **options)
    return y


def conv_transpose(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    stride: Shape = 1,
    padding: Any = "SAME",
    output_shape: Shape | None = None,
    data_format: str = "channels_last",
) -> Tensor:
    """`hk.ConvNDTranspose`, with its weight of (*kernel, out, in). Pairs pad the stretched input, as in JAX."""
    with blame("haiku.conv_transpose"):
        axis, weight = _channel_axis(data_format), _weight(x, w).movedim((-1, -2), (0, 1))
        kernel, dims = weight.shape[2:], weight.ndim - 2
        stride = values.per_axis("stride", values.repeated(stride, dims), dims, values.integer, axis)
        crop: Any
        if isinstance(padding, str):
            crop = values.word("padding", padding, ("same", "valid"))
            if crop == "valid" and output_shape is None:  # a stride beyond the kernel leaves zeros at the end
                crop = [(0, min(size - step, 0)) for size, step in zip(kernel, stride, strict=True)]
        else:
            pairs = _per_axis_padding(padding, dims, axis)
            if output_shape is not None or any(map(callable, pairs)):
                raise SpecError(
                    f'padding = {values.show(padding)} is refused. Use "SAME", "VALID", or pairs without output_shape.'
                )
            crop = [(size - 1 - before, size - 1 - after) for size, (before, after) in zip(kernel, pairs, strict=True)]
    options: dict[str, Any] = {"stride": stride, "padding": crop, "output_size": values.repeated(output_shape, dims)}
    y: Tensor = convgen.conv_transpose(x, weight, _bias(b), flip=True, channel_axis=axis, **options)
    return y


def _pool(
    name: str,
    pool: Callable[..., Tensor],
    value: Tensor,
    window: Any,
    strides: Any,
    padding: Any,
    channel_axis: Any,
    **more: Any,
) -> Tensor:
    with blame(f"haiku.{name}"):
        if not isinstance(value, Tensor) or value.ndim == 0:
            raise SpecError(f"value = {values.show(value)} has no axes. Pass a tensor.")
        rank, word = value.ndim, values.word("padding", padding, ("same", "valid"))
        channels = values.integer("channel_axis", channel_axis or 0, -rank, rank - 1) % rank
        spatial = [axis for axis in range(1, rank) if axis != channels]
        window, strides = (
            _for_every_axis(key, given, rank, spatial)
            for key, given in (("window_shape", window), ("strides", strides))
        )

    # Haiku can pool any axis, so one that is left alone plays the batch and another the channels, or a new one does.
    alone = [axis for axis in dict.fromkeys((0, channels, *range(rank))) if window[axis] == strides[axis] == 1]
    idle = alone[: min(2, rank - 1)]
    pooled = [axis for axis in range(rank) if axis not in idle]
    added = (None,) * (2 - len(idle))
    x = value.permute(*idle, *pooled)[added]
    y = pool(x, [window[axis] for axis in pooled], stride=[strides[axis] for axis in pooled], padding=word, **more)
    return y[(0,) * len(added)].movedim(tuple(range(rank)), (*idle, *pooled))


def _for_every_axis(key: str, given: Any, rank: int, spatial: list[int]) -> list[int]:
    if not values.is_sequence(given):
        given = [given] * len(spatial)
    numbers = [values.integer(key, number) for number in given]
    if len(numbers) == len(spatial):
        return [numbers[spatial.index(axis)] if axis in spatial else 1 for axis in range(rank)]
    if len(numbers) not in (rank - 1, rank):
        raise SpecError(
            f"{key} = {values.show(given)} has {len(numbers)} entries, but the spatial axes are {spatial} of {rank}. "
            "Give one number, one entry per spatial axis, or one for every axis."
        )
    return [1] * (rank - len(numbers)) + numbers


def _per_axis_padding(padding: Any, dims: int, channel_axis: int) -> tuple[Any, ...]:
    def read(key: str, entry: Any) -> Any:
        if callable(entry):
            return entry
        if not values.is_sequence(entry) or len(entry) != 2:
            raise SpecError(
                f'{key} = {values.show(entry)} is not allowed. Use "SAME", "VALID", a pair or a function of `pad`.'
            )
        return tuple(values.integer(key, cells, -values.MAX_EXTENT) for cells in entry)

    flat = values.is_sequence(padding) and not any(callable(entry) or values.is_sequence(entry) for entry in padding)
    return values.per_axis(
        "padding", [padding] * dims if flat else values.repeated(padding, dims), dims, read, channel_axis
    )


def _channel_axis(data_format: Any) -> int:
    name = data_format.strip().lower() if isinstance(data_format, str) else ""
    if len(name) > 2 and name[0] == "n" and "c" in (name[1], name[-1]):  # NHWC, NCDHW, N...C
        return 1 if name[1] == "c" else -1
    return 1 if values.word("data_format", data_format, ("channels_last", "channels_first")) == "channels_first" else -1


def _weight(x: Any, w: Any) -> Tensor:
    if not isinstance(x, Tensor) or not isinstance(w, Tensor) or w.ndim != x.ndim or w.ndim < 3:
        shapes = [tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__ for value in (x, w)]
        raise SpecError(
            f"x is {shapes[0]} and w is {shapes[1]}. Give tensors of one rank, each with 2 axes besides the spatial."
        )
    return w


def _bias(b: Any) -> Any:
    """Channels first, Haiku's bias is (out, 1, ...)."""
    return b.flatten() if isinstance(b, Tensor) and b.ndim > 1 and b.numel() == len(b) else b
