"""Index arithmetic over several axes, and the subsets of them that kernels treat alike."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from convgen.codegen.emit.axis import Axis
from convgen.codegen.emit.text import accumulate, bracketed, linear, lines


class Index(NamedTuple):
    """`value * factor` along one dimension of a tensor."""

    dimension: str
    value: str
    factor: int = 1


@dataclass(frozen=True)
class Axes:
    members: tuple[Axis, ...] = ()
    flip: bool = False

    def __iter__(self) -> Iterator[Axis]:
        return iter(self.members)

    def __len__(self) -> int:
        return len(self.members)

    def __add__(self, other: "Axes") -> "Axes":
        return replace(self, members=self.members + other.members)

    def __sub__(self, other: "Axes") -> "Axes":
        return self.where(lambda a: a not in other)

    def where(self, holds: Callable[[Axis], bool]) -> "Axes":
        return replace(self, members=tuple(filter(holds, self)))

    @property
    def first(self) -> Axis:
        return self.members[0]

    @property
    def last(self) -> Axis:
        return self.members[-1]

    @property
    def outer(self) -> "Axes":
        return replace(self, members=self.members[:-1])

    @property
    def inner(self) -> "Axes":
        return replace(self, members=self.members[1:])

    @property
    def tapped(self) -> "Axes":
        """Those on which a position meets several taps."""
        return self.where(lambda a: a.taps > 1)

    @property
    def phased(self) -> "Axes":
        return self.where(lambda a: a.phased)

    @property
    def ragged(self) -> "Axes":
        return self.where(lambda a: a.ragged)

    @property
    def bounded(self) -> "Axes":
        return self.where(lambda a: a.bounded)

    @property
    def folded(self) -> "Axes":
        return self.where(lambda a: a.folds)

    @property
    def straight(self) -> "Axes":
        """Those on which an address is linear in the position and the tap."""
        return self - self.folded

    @property
    def padded(self) -> "Axes":
        """Those on which a cell must be tested or folded."""
        return self.where(lambda a: a.bounded or a.folds)

    @property
    def taps(self) -> int:
        """That one position meets, at most."""
        return math.prod(a.taps for a in self)

    @property
    def tap_count(self) -> str:
        """The taps that this program visits, as an expression."""
        fixed = (self - self.ragged).taps
        return linear((" * ".join(self.ragged.each("taps_{a}")), fixed)) if self.ragged else str(fixed)

    def taps_times(self, factor: str, most: bool = False) -> str:
        """With `most`, a constant: the taps of the phase that has the most."""
        count = str(self.taps) if most else self.tap_count
        return factor if count == "1" else f"{count} * {factor}"

    def each(self, form: str) -> list[str]:
        return [a.fill(form) for a in self]

    def at(self, form: str) -> list[Index]:
        return [Index(a.name, a.fill(form)) for a in self]

    def first_cells(self) -> list[Index]:
        return [Index(a.name, bracketed(a.first_cell())) for a in self]

    def cells_from_first(self) -> list[str]:
        return [a.cell_from() for a in self]

    def tap_moves(self) -> list[Index]:
        """From the first cell to that of the current tap, on the axes where that is linear."""
        return [Index(a.name, f"tap_{a}", a.tap_step) for a in self.straight.tapped]

    def weight_taps(self) -> list[Index]:
        return [Index(a.name, bracketed(a.weight_tap(self.flip))) for a in self if a.size > 1]

    def entries(self, form: str) -> list[Index]:
        """The weight's indices for the taps `form`, which count in the order in which a forward pass meets cells."""
        mirrored = "({last} - {tap})" if self.flip else "{tap}"
        return [Index(a.name, mirrored.format(last=a.size - 1, tap=a.fill(form))) for a in self if a.size > 1]

    def describe(self) -> str:
        """Lines for a docstring that state the window."""
        return lines(*(a.describe(self.flip) for a in self))

    def unravel(self, index: str, extent: str, prefix: str = "") -> str:
        """Splits a flat index into the sample `n` and one position per axis, each named with `prefix`."""
        return lines(*(self._peel(a, index, a.fill(extent), prefix) for a in reversed(self.members)))

    def positions(self, index: str, runs: str | None = None) -> str:
        """`unravel` for the positions of y in this program's phase. On the axis named `runs`, it counts runs."""
        statements = []
        for a in reversed(self.members):
            extent = "runs" if a.name == runs else f"per_phase_{a}" if a.phased else f"y_size_{a}"
            if a.phased and a.name != runs:
                statements.append(f"{extent} = tl.cdiv(y_size_{a}.to(INDEX), {a.stride})")
            statements.append(self._peel(a, index, extent, ""))
        return lines(*statements)

    def take_phases(self) -> str:
        if not self.phased:
            return ""
        return lines(
            "# Positions with the same remainder modulo the stride form a phase: "
            "a stride-1 convolution over its own taps.",
            *(a.take_phase() for a in reversed(self.phased.members)),
        )

    def leave_phases(self, mask: str) -> str:
        """Turns positions within a phase into those of y, and clears `mask` for those past its end."""
        return lines(*(f"{a} = {a} * {a.stride} + phase_{a}\n{mask} &= {a} < y_size_{a}" for a in self.phased))

    def split_tap(self, wrap: bool = False) -> str:
        """Splits the flat index `tap` into `tap_h`, `tap_w`, ... Axes that have a single tap get none.

        With `wrap`, an index past the last tap still gives taps that exist.
        """
        if not (tapped := self.tapped):
            return ""
        first, *others = tapped
        if wrap or not others:
            rest = f"tap % {first.taps}" if wrap else "tap"
            return lines(*(a.take_tap("tap") for a in reversed(others)), f"tap_{first} = {rest}")
        return lines(*(a.take_tap(f"tap_{first}" if a == others[0] else "tap") for a in reversed(others)))

    def flat_tap(self, target: str, taps: list[Index]) -> str:
        """Sets `target` to the number of a tap in the whole window, from its index on each axis."""
        apart = {a.name: math.prod(later.size for later in self.members[i + 1 :]) for i, a in enumerate(self)}
        return accumulate(target, "+", [linear((tap.value, apart[tap.dimension])) for tap in taps] or ["0"])

    def all_inside(self, target: str, *masks: str) -> str:
        """Sets `target` to whether the `masks` hold and the cells lie in x."""
        return accumulate(target, "&", [*masks, *(f"({a.inside()})" for a in self.bounded)])

    def margins(self) -> list[str]:
        """Numbers of which one is negative if a cell lies outside x."""
        return [margin for a in self.bounded for margin in (f"cell_{a}", f"(x_size_{a} - 1 - cell_{a})")]

    def _peel(self, a: Axis, index: str, extent: str, prefix: str) -> str:
        rest = index if a == self.last else f"{prefix}n"
        return f"{prefix}n, {prefix}{a} = {rest} // {extent}, {rest} % {extent}"
