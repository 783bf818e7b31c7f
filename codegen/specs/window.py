"""The window that slides over the spatial axes. Rank is the length of a tuple."""

import math
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Axis:
    """Output `o` and tap `t` meet input `o * stride + t * dilation - before`.

    `before` and `after` are None where they depend on the sizes of a call, and so cannot be part of a kernel's source.
    """

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int | None = 0
    after: int | None = 0
    mode: str = "zeros"
    # Each cell of the input counts this many times, before the padding. The repr is part of the keys of 0.1.0.
    upsample: int = field(default=1, repr=False)

    @property
    def extent(self) -> int:
        return extent(self.size, self.dilation)

    @property
    def padded(self) -> bool:
        """Whether a window can reach past an end of the input."""
        return any(cells is None or cells > 0 for cells in (self.before, self.after))

    @property
    def tap_period(self) -> int:
        """Taps this far apart meet the same inputs, from different outputs."""
        return self.stride // math.gcd(self.stride, self.dilation)


@dataclass(frozen=True)
class Window:
    axes: tuple[Axis, ...]
    flip: bool = False

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(self.sizes)

    @property
    def has_modes(self) -> bool:
        return any(axis.mode != "zeros" for axis in self.axes)

    @property
    def factors(self) -> tuple[int, ...]:
        return tuple(axis.upsample for axis in self.axes)

    @property
    def upsamples(self) -> bool:
        return any(axis.upsample > 1 for axis in self.axes)

    def upsampled(self, shape: tuple[int, ...]) -> tuple["Window", tuple[int, ...]]:
        """The window and the input's shape, once the larger tensor exists."""
        sizes = (
            size * axis.upsample if axis.upsample > 1 else size for size, axis in zip(shape[2:], self.axes, strict=True)
        )
        return replace(self, axes=tuple(replace(axis, upsample=1) for axis in self.axes)), (*shape[:2], *sizes)


def extent(size: int, dilation: int) -> int:
    """Cells from a window's first tap to its last."""
    return (size - 1) * dilation + 1


def output_size(size: int, axis: Axis, before: int, after: int) -> int:
    return (size + before + after - axis.extent) // axis.stride + 1


def covered_size(outputs: int, axis: Axis) -> int:
    """Cells from the first window's first tap to the last window's last: a transposed convolution's full result."""
    return (outputs - 1) * axis.stride + axis.extent
