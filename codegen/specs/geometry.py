"""A spec applied to one input shape: every size, with the checks that need sizes.

Under `torch.compile` sizes are symbols, and each comparison becomes a condition for reusing the compiled code. So
nothing here compares one size with another, or branches on a remainder.
"""

import math
from dataclasses import dataclass

from convgen.codegen.errors import SpecError
from convgen.codegen.specs import padding, values
from convgen.codegen.specs.description import Description
from convgen.codegen.specs.window import Axis, Window, covered_size, output_size

Shape = tuple[int, ...]

# A convolution relates three tensors, and each pass computes one of them from the other two.
RESULT_OF = {"forward": "y", "grad_input": "x", "grad_weight": "weight"}
FACTORS_OF = {"forward": ("x", "weight"), "grad_input": ("y", "weight"), "grad_weight": ("x", "y")}
PASS_FOR = {tensor: name for name, tensor in RESULT_OF.items()}


@dataclass(frozen=True)
class Geometry:
    """The sizes of y = conv(x, weight). A transposed op takes y and gives x. A pool has no weight."""

    window: Window
    pads: tuple[padding.Pair, ...]
    groups: int
    x: Shape
    weight: Shape
    y: Shape
    transposed: bool = False
    prefix: int = 0  # cells of x's first spatial axis that come in a tensor of their own, in place of padding

    @property
    def input_shape(self) -> Shape:
        if self.prefix:
            return (*self.x[:2], self.x[2] - self.prefix, *self.x[3:])
        return self.y if self.transposed else self.x

    @property
    def result_shape(self) -> Shape:
        return self.x if self.transposed else self.y

    def shape_of(self, tensor: str) -> Shape:
        return {"x": self.x, "weight": self.weight, "y": self.y}[tensor]

    def swap(self, pass_name: str) -> str:
        """The op's name for a pass of the convolution, and the reverse."""
        if not self.transposed or pass_name == "grad_weight":
            return pass_name
        return "grad_input" if pass_name == "forward" else "forward"


def resolve(
    spec: Description, shape: Shape, weight: Shape | None = None, channel_axis: int = 1, wanted: Shape | None = None
) -> Geometry:
    """`shape` is (batch, channels, *spatial); `channel_axis` only makes messages show it as the caller has it.

    `wanted` stands in for the spec's `output_size`, which cannot hold symbols.
    """
    wanted = wanted or spec.output_size
    shown = shape if channel_axis == 1 or len(shape) < 2 else (shape[0], *shape[2:], shape[1])
    if len(shape) != spec.dims + 2:
        raise SpecError(
            f"input {values.show(shown)} has {len(shape)} axes, but dims = {spec.dims} needs {spec.dims + 2}. "
            "Give a batch axis, a channel axis and the spatial axes."
        )
    batch, channels, *sizes = shape
    if any(size < 1 for size in shape[1:]) or batch < 0:
        raise SpecError(f"input {shown} has no channel or an empty spatial axis. Only the batch may be empty.")
    if any(map(_is_too_long, shape)):
        raise SpecError(f"input {shown} has an axis past {values.MAX_EXTENT} cells. Split it.")
    groups, out_channels = _channels(spec, channels, weight, shown)

    pads, result = [], []
    for index, size in enumerate(sizes):
        place = _Place(spec, index, shown, index + (2 if channel_axis == 1 else 1))
        if spec.kernel_size is None:
            pair, cells = (0, 0), wanted[index]
        else:
            pair, cells = _transposed_axis(place, size, wanted) if spec.transposed else _direct_axis(place, size)
        if _is_too_long(cells):
            raise SpecError(
                f"input {shown} gives {cells} cells on axis {place.number}, past {values.MAX_EXTENT}. "
                "Use a smaller input, stride or padding."
            )
        pads.append(pair)
        result.append(cells)
    result_shape = (batch, out_channels, *result)
    joined = (batch, channels, sizes[0] + spec.prefix, *sizes[1:])
    x, y = (result_shape, shape) if spec.transposed else (joined, result_shape)
    weight = () if spec.pool else weight_shape(spec, channels, out_channels)
    return Geometry(spec.window, tuple(pads), groups, x, weight, y, spec.transposed, spec.prefix)


def weight_shape(spec: Description, in_channels: int, out_channels: int) -> Shape:
    groups = in_channels if spec.groups == "depthwise" else spec.groups
    first, second = (in_channels, out_channels) if spec.transposed else (out_channels, in_channels)
    return (first, second // groups, *spec.kernel_size)


def check_groups(spec: Description, in_channels: int | None, out_channels: int | None) -> None:
    if spec.groups == "depthwise":
        if in_channels and out_channels and out_channels % in_channels:
            raise SpecError(
                f"out_channels = {out_channels} does not suit a depthwise op on {in_channels} channels. "
                f"Use a multiple of {in_channels}."
            )
        return
    for key, count in (("in_channels", in_channels), ("out_channels", out_channels)):
        if count and count % spec.groups:
            common = math.gcd(in_channels or 0, out_channels or 0)
            divisors = [groups for groups in range(1, common + 1) if common % groups == 0]
            raise SpecError(
                f"{key} = {count} cannot be split into groups = {spec.groups}. Use {values.either(divisors)}."
            )


def check_same_shape(sizes: Geometry) -> None:
    if sizes.x[2:] != sizes.y[2:]:
        raise SpecError(
            f'sites = "input" needs a result of the input\'s shape, but {sizes.input_shape[2:]} gives '
            f'{sizes.result_shape[2:]}. Use padding = "same" and no stride, or sites = "window".'
        )


def check_prefix(cells: int, before: int) -> int:
    if cells and cells > before:
        raise SpecError(
            f"a prefix of {cells} cells is more than the padding that it replaces, which is {max(before, 0)} before "
            'the first spatial axis. Pass only its last cells, or pad more, as with padding = "causal".'
        )
    return cells


def _is_too_long(size: int) -> bool:
    """A symbol may be unbounded, so it is held to the limit only when the op runs."""
    return isinstance(size, int) and size > values.MAX_EXTENT


def _channels(spec: Description, channels: int, weight: Shape | None, shown: Shape) -> tuple[int, int]:
    """The groups and the result's channels."""
    if spec.in_channels not in (None, channels):
        raise SpecError(
            f"input {shown} has {channels} channels, but in_channels = {spec.in_channels}. Make them agree."
        )
    if spec.pool:
        if isinstance(channels, int):
            values.integer("in_channels", channels, most=values.MAX_CHANNELS)
        return 1, channels
    groups = channels if spec.groups == "depthwise" else spec.groups
    layout = "(in, out / groups, *kernel)" if spec.transposed else "(out, in / groups, *kernel)"
    if weight is not None and (len(weight) != spec.dims + 2 or 0 in weight):
        raise SpecError(
            f"weight {weight} does not suit input {shown}. It needs {spec.dims + 2} non-empty axes: {layout}."
        )

    if spec.out_channels is not None:
        out_channels = spec.out_channels
    elif weight is not None:
        out_channels = weight[1] * groups if spec.transposed else weight[0]
    elif spec.groups == "depthwise":
        out_channels = channels
    else:
        raise SpecError(f"out_channels is missing, and input {shown} needs it. Add it to the spec.")
    channels = values.integer("in_channels", channels, most=values.MAX_CHANNELS)
    out_channels = values.integer("out_channels", out_channels, most=values.MAX_CHANNELS)
    check_groups(spec, channels, out_channels)

    expected = weight_shape(spec, channels, out_channels)
    if weight not in (None, expected):
        raise SpecError(
            f"weight {weight} does not suit input {shown} with {channels} channels and groups = {groups}. "
            f"Its layout is {layout}: use {expected}."
        )
    return int(groups), out_channels


@dataclass(frozen=True)
class _Place:
    """One spatial axis of one input, with what a message says about it."""

    spec: Description
    spatial: int
    shown: Shape
    number: int

    @property
    def axis(self) -> Axis:
        return self.spec.window.axes[self.spatial]

    @property
    def form(self) -> padding.Padding:
        form: padding.Padding = self.spec.padding[self.spatial]
        return form


def _direct_axis(place: _Place, size: int) -> tuple[padding.Pair, int]:
    axis, form = place.axis, place.form
    if axis.upsample > 1 and _is_too_long(size := size * axis.upsample):
        raise SpecError(f"upsampled, input {place.shown} has an axis past {values.MAX_EXTENT} cells. Split it.")
    pair = padding.fixed(form, axis.extent, axis.stride) or padding.same(form, size, axis.extent, axis.stride)
    if place.spec.prefix and not place.spatial:
        pair, size = (pair[0] - check_prefix(place.spec.prefix, pair[0]), pair[1]), size + place.spec.prefix
    widest = {"reflect": size - 1, "circular": size}.get(axis.mode, values.MAX_EXTENT)
    if any(cells > widest for cells in pair):
        raise SpecError(
            f'padding {pair} is too wide for padding_mode = "{axis.mode}" on input {place.shown}: '
            f"axis {place.number} has {size} cells. Pad by at most {widest}, or use another mode."
        )
    after = pair[1]
    # A window is added if cells remain, and if it starts on a real cell or before one. Under "same", none would.
    if place.spec.ceil_mode and form not in padding.SAME:
        after = max(after, min(after + axis.stride, min(after, 0) + axis.extent) - 1)
    cells = output_size(size, axis, pair[0], after)
    if cells < 1:
        raise SpecError(
            f"kernel {place.spec.kernel_size} does not fit input {place.shown}: axis {place.number} has "
            f"{max(size + sum(pair), 0)} cells after padding, the window needs {axis.extent}. "
            "Use more padding, a larger input or a smaller window."
        )
    return pair, cells


def _transposed_axis(place: _Place, size: int, sizes: Shape | None) -> tuple[padding.Pair, int]:
    axis, form, spec = place.axis, place.form, place.spec
    full = covered_size(size, axis)
    before, after = padding.crop(form, axis.extent, axis.stride)
    cells = full - before - after
    if sizes is None:
        extra = spec.output_padding[place.spatial]
        if cells + extra < 1:
            raise SpecError(
                f"padding {(before, after)} leaves nothing of input {place.shown}: axis {place.number} has "
                f"{full + extra} cells before the crop. Use less padding."
            )
        return (before, after - extra), cells + extra

    # The sizes that convolve back: under a word as the forward op reads it, or under the crop taken as padding.
    least = cells - axis.stride + 1 if form in padding.SIZE_FIXING else cells
    most = cells if form in padding.SAME else cells + axis.stride - 1
    wanted = sizes[place.spatial]
    if not least <= wanted <= most:
        remedy = f"Use {max(least, 1)} to {most} there." if most > 0 else "Use less padding."
        raise SpecError(
            f"output_size = {sizes} does not convolve back to input {place.shown} on axis {place.number}. {remedy}"
        )
    if form in padding.SAME:
        before, _ = padding.same(form, wanted, axis.extent, axis.stride)
    return (before, full - before - wanted), wanted
