"""Every form of padding, and what each comes to as (before, after) on one axis."""

from typing import Any

from convgen.codegen.errors import SpecError
from convgen.codegen.specs import values
from convgen.codegen.specs.sizes import at_least

Pair = tuple[int, int]
Padding = Pair | str

WORDS = ("valid", "same", "same_lower", "half", "full", "causal")
MODES = ("zeros", "reflect", "replicate", "circular")
SAME = ("same", "same_lower")
# Under these a transposed convolution gives exactly n * stride cells.
SIZE_FIXING = (*SAME, "causal")


def read(value: Any, dims: int, channel_axis: int = 1) -> tuple[Padding, ...]:
    if dims == 1 and values.is_sequence(value) and len(value) == 2 and all(type(cells) is int for cells in value):
        raise SpecError(
            f"padding = {values.show(value)} has 2 entries, but there is {values.spatial_axes(1, channel_axis)}. "
            f"To pad before and after it, write [{values.show(tuple(value))}]."
        )
    return values.per_axis("padding", value, dims, _read_entry, channel_axis)


def _read_entry(key: str, entry: Any) -> Padding:
    if isinstance(entry, str):
        return values.word(key, entry, WORDS)
    pair = entry if values.is_sequence(entry) else (entry, entry)
    if len(pair) != 2:
        raise SpecError(f"{key} = {values.show(entry)} is not allowed. Use a number, a word or (before, after).")
    before, after = (values.integer(key, cells, least=-values.MAX_EXTENT) for cells in pair)
    return before, after


def fixed(padding: Padding, extent: int, stride: int) -> Pair | None:
    """The padding of a convolution, or None where it depends on the input's size."""
    if not isinstance(padding, str):
        return padding
    if padding in SAME:
        return same(padding, 1, extent, 1) if stride == 1 or extent == 1 else None
    reach = extent - 1
    return {"valid": (0, 0), "half": (extent // 2, extent // 2), "full": (reach, reach), "causal": (reach, 0)}[padding]


def same(word: Padding, size: int, extent: int, stride: int) -> Pair:
    """What gives ceil(size / stride) outputs."""
    total = (size - 1) // stride * stride + extent - size
    total = total if extent >= stride else at_least(total, 0)  # a symbolic size is compared only where it must be
    # A symbolic size is expanded, and ONNX's exporter rounds a negative quotient up. So no term here is negative.
    return _split(word, (total + 2 * size) // 2 - size, total)


def crop(padding: Padding, extent: int, stride: int) -> Pair:
    """What a transposed convolution cuts from its full result."""
    surplus = extent - stride
    if padding in SAME:
        return _split(padding, max(surplus, 0) // 2, surplus)
    if padding == "causal":
        return 0, surplus
    pair = fixed(padding, extent, stride)
    assert pair is not None
    return pair


def _split(word: Padding, share: int, total: int) -> Pair:
    return (share, total - share) if word == "same" else (total - share, share)
