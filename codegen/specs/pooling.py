"""What a pool does with the cells of its window."""

from dataclasses import dataclass

from convgen.codegen.specs.window import Window

NO_TAP = 255  # in a byte: the window has no real cell
_MOST_EXTENT, _MOST_STRIDE = 32, 8


@dataclass(frozen=True)
class Pool:
    kind: str  # "max", "min", "sum", or "unpool", which puts cells back where a max found them
    adaptive: bool = False  # windows follow from the sizes of the input and the result
    # Of a sum: a number, or which cells count: "real" ones, or "padded" ones, which leave out ceil mode's overhang.
    divisor: int | str = 1
    returns_indices: bool = False

    @property
    def selects(self) -> bool:
        return self.kind in ("max", "min")

    def is_small(self, window: Window) -> bool:
        """Whether a thread can hold the window's last axis in registers."""
        last = window.axes[-1]
        fits = last.extent <= _MOST_EXTENT and last.stride <= _MOST_STRIDE and window.taps < NO_TAP
        return fits and not self.adaptive and self.kind != "unpool"

    def choice_dtype(self, window: Window) -> str:
        """How the chosen cells are kept for the backward pass: as tap numbers in a byte, or as flat indices."""
        return "uint8" if self.is_small(window) and not self.returns_indices else "int64"
