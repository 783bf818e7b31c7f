"""Index arithmetic along one axis. On axis h, a kernel has the position `h`, the tap `tap_h` and the cell `cell_h`."""

from dataclasses import dataclass

from convgen.codegen.emit.text import Term, bracketed, divided, linear, lines
from convgen.codegen.emit.walk import Walk


@dataclass(frozen=True)
class Axis(Walk):
    """It prints as its name."""

    upsample: int = 1

    def __str__(self) -> str:
        return self.name

    def fill(self, form: str) -> str:
        """`form` with the name for "{a}", and in upper case for "{A}"."""
        return form.replace("{a}", self.name).replace("{A}", self.name.upper())

    @property
    def backwards(self) -> bool:
        return self.tap_step < 0

    @property
    def folds(self) -> bool:
        """Whether its padding or its upsampling repeats cells of the tensor."""
        return self.mode != "zeros" or self.upsample > 1

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def pad(self) -> int | str:
        """The padding before: a number, or the argument that holds it."""
        return f"pad_{self}" if self.before is None else self.before

    def describe(self, flip: bool) -> str:
        facts = [f"{self.size} {'tap' if self.size == 1 else 'flipped taps' if flip else 'taps'}"]
        facts += [f"stride {self.stride}"] * (self.stride > 1) + [f"dilation {self.dilation}"] * (self.dilation > 1)
        facts += [f"each cell {self.upsample} times"] * (self.upsample > 1)
        if self.before != 0:
            facts.append("padding by the call" if self.before is None else f"padding {self.before} before")
        return f"Axis {self}: {', '.join(facts)}{f' ({self.mode})' if self.mode != 'zeros' else ''}."

    def first_cell(self, position: str = "{a}") -> str:
        """The cell that `position` reads at its first tap."""
        return linear((self.fill(position), self.step), self._origin)

    def cell(self, position: str | None = "{a}") -> str:
        """The cell that `position` reads at the current tap."""
        return linear((self.fill(position), self.step) if position else None, self._tap("tap_{a}"), self._origin)

    def cell_from(self, first: str = "first_{a}", tap: str = "tap_{a}") -> str:
        """The cell at `tap`, for a position whose first cell is known."""
        return linear(self.fill(first), self._tap(tap))

    def window_start(self, position: str) -> str:
        """The first cell of the window whose result is at `position`, whichever way the walk goes."""
        back = (f"pad_{self}", -1) if self.before is None else -self.before
        return linear((self.fill(position), self.stride), back)

    def inside(self, cell: str = "cell_{a}") -> str:
        """Unsigned, a negative cell is a huge one, so one comparison tests both ends."""
        return f"{self.fill(cell)}.to(UNSIGNED) < x_size_{self}"

    def fold_in(self, cell: str = "cell_{a}", tensor: str = "x") -> str:
        """Brings `cell` from the padding back into the tensor, by the axis's mode, and then undoes the upsampling."""
        cell, size = self.fill(cell), bracketed(linear((f"{tensor}_size_{self}", self.upsample)))
        undone = f"{cell} = tl.where({cell} < 0, -1, {cell} // {self.upsample})" if self.upsample > 1 else ""
        folded = {
            "zeros": "",
            "replicate": f"{cell} = tl.maximum(tl.minimum({cell}, {size} - 1), 0)",
            "reflect": f"{cell} = tl.minimum(tl.maximum({cell}, -{cell}), 2 * ({size} - 1) - {cell})",
            "circular": f"{cell} += tl.where({cell} < 0, {size}, tl.where({cell} >= {size}, -{size}, 0))",
        }[self.mode]
        return lines(folded, undone)

    def weight_tap(self, flip: bool) -> str:
        """The weight's index for the current tap."""
        sign = -1 if flip else 1
        first = (f"first_tap_{self}", sign) if self.phased else None
        return linear(
            self.size - 1 if flip else 0, first, (f"tap_{self}", sign * self.period) if self.taps > 1 else None
        )

    def take_phase(self) -> str:
        """Takes this program's phase from `program`, and finds the taps that reach it."""
        rest = self.pad if self.before is None else self.before % self.stride
        remainder = f"(phase_{self} + {rest}) % {self.stride}" if rest else f"phase_{self}"
        if self.period == 1:
            first, count = "0", str(self.size)
        else:
            first = linear((divided(remainder, self.spacing), self.inverse))
            first += "" if self.spacing == self.inverse == 1 else f" % {self.period}"
            count = f"({self.size + self.period - 1} - first_tap_{self}) // {self.period}"
        if self.spacing > 1:
            count = f"tl.where({remainder} % {self.spacing} == 0, {count}, 0)"
        origin = linear(f"phase_{self}", self.pad, (f"first_tap_{self}", -self.dilation))
        return lines(
            f"program, phase_{self} = program // phases_{self}, program % phases_{self}",
            f"first_tap_{self} = {first}",
            f"origin_{self} = ({origin}) // {self.stride}",
            f"taps_{self} = {count}",
        )

    def take_tap(self, rest: str) -> str:
        """Takes this axis's tap from the flat index `tap`, and sets `rest` to that of the axes before."""
        most = self.taps
        if not self.ragged:
            return f"{rest}, tap_{self} = tap // {most}, tap % {most}"
        # A phase has the most taps or one fewer, and dividing by a constant is cheap.
        count = f"taps_{self}" if self.spacing == 1 else f"tl.maximum(taps_{self}, {most - 1})"
        outer = "outer" if rest == "tap" else rest
        return lines(
            f"{outer} = tl.where(taps_{self} == {most}, tap // {most}, {divided('tap', most - 1)})",
            f"tap_{self} = tap - {outer} * {count}",
            f"tap = {outer}",
        )

    def taps_before(self) -> str:
        """How many taps of the window at `first_h` lie in the padding before the input."""
        return self._taps_in(f"tl.maximum(-first_{self}, 0)")

    def taps_below(self, end: str) -> str:
        """How many taps of the window at `first_h` lie below `end`."""
        return f"tl.minimum({self._taps_in(f'tl.maximum({self.fill(end)} - first_{self}, 0)')}, {self.size})"

    def _taps_in(self, cells: str) -> str:
        return cells if self.dilation == 1 else f"tl.cdiv({cells}, {self.dilation})"

    def _tap(self, tap: str) -> Term:
        return (self.fill(tap), self.tap_step) if self.taps > 1 else None

    @property
    def _origin(self) -> Term:
        if self.origin is not None:
            return self.origin
        if self.phased and self.dilation == 1 and self.before is not None:
            strides, rest = divmod(self.before, self.stride)
            if strides >= 0 and not rest:  # each phase starts at the tap with its own number
                return strides
        return f"origin_{self}" if self.phased else (f"pad_{self}", 1 if self.backwards else -1)
