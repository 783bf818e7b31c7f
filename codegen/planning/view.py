"""What a plan knows of a tensor: its shape, strides and alignment, and never its memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from convgen.codegen.specs.values import DTYPES

ITEMSIZES = {
    **DTYPES,
    "uint8": 1,
    "int8": 1,
    "float8_e4m3fn": 1,
    "int32": 4,
    "int64": 8,
}  # also for choices, tables and results
VECTOR_BYTES = 16  # the widest load of one thread


@dataclass(frozen=True)
class View:
    """A way to address a named buffer from its first element. Activations are (batch, channels, *spatial)."""

    buffer: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    aligned: bool = True  # the first element lies on a multiple of VECTOR_BYTES

    @classmethod
    def of(cls, buffer: str, shape: Sequence[int], strides: Sequence[int], dtype: str, aligned: bool = True) -> "View":
        """An axis of one cell may have any stride. Zero makes equal layouts equal, and suits every alignment."""
        steps = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
        return cls(buffer, tuple(shape), steps, dtype, aligned)

    @classmethod
    def dense(cls, buffer: str, shape: Sequence[int], dtype: str, channels_last: bool = False) -> "View":
        return cls.of(buffer, shape, dense_strides(shape, channels_last), dtype)

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def span(self) -> int:
        """Elements from the first to the last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def cells(self) -> int:
        """`span`. Where there are no gaps it is a product, which for sizes that vary is the shorter formula."""
        span = self.span
        return span if isinstance(span, int) or float(span) != float(math.prod(self.shape)) else math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """What reading all of it moves."""
        return min(math.prod(self.shape), self.span) * self.itemsize

    @property
    def channels_last(self) -> bool:
        return self.strides[1] == 1

    def reshaped(self, shape: Sequence[int], strides: Sequence[int]) -> "View":
        return View.of(self.buffer, shape, strides, self.dtype, self.aligned)

    def swapped(self, first: int, second: int) -> "View":
        order = list(range(len(self.shape)))
        order[first], order[second] = order[second], order[first]
        return self.reshaped([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def renamed(self, buffer: str) -> "View":
        return replace(self, buffer=buffer)

    def unit(self, axis: int) -> int:
        """The elements, at most one vector, of which every other axis's stride is a multiple."""
        others = (stride for index, stride in enumerate(self.strides) if index != axis % len(self.strides))
        return math.gcd(VECTOR_BYTES // self.itemsize, *others)

    def vector(self, axis: int, run: int | None = None) -> int:
        """The elements along `axis` that one load can take, where they come in runs of `run`."""
        if self.strides[axis] != 1 or not self.aligned:
            return 1
        return math.gcd(self.unit(axis), self.shape[axis] if run is None else run)

    def merged(self, first: int) -> "View | None":
        """With the axes from `first` on as one axis, if their strides allow it."""
        size, step = 1, 0
        for cells, stride in zip(self.shape[first:][::-1], self.strides[first:][::-1], strict=True):
            if size == 1:
                step = stride
            elif cells > 1 and stride != size * step:
                return None
            size *= cells
        return self.reshaped((*self.shape[:first], size), (*self.strides[:first], step))


def dense_strides(shape: Sequence[int], channels_last: bool = False) -> tuple[int, ...]:
    order = [0, *range(2, len(shape)), 1] if channels_last else range(len(shape))
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1) if isinstance(shape[axis], int) else shape[axis]
    return tuple(strides)


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the channel stride is the smallest. Other axes that have one cell, or repeat one, do not count."""
    long = [axis for axis, size in enumerate(shape) if not isinstance(size, int) or size > 1]  # a symbol counts as long
    others = [strides[axis] for axis in long if axis != 1 and strides[axis]]
    if not others:
        return bool(shape[1] > 1) and bool(strides[1] > 0) and math.prod(shape[2:]) == 1
    return bool(strides[1] > 0) and all(strides[1] <= stride for stride in others)
