"""A run is RUN positions along one axis whose sums a thread holds in registers, so that they share their loads."""

from dataclasses import dataclass

from convgen.codegen.emit import registers
from convgen.codegen.emit.access import Access, Streamed
from convgen.codegen.emit.axes import Axes, Index
from convgen.codegen.emit.axis import Axis
from convgen.codegen.emit.entering import Entering
from convgen.codegen.emit.text import block, bracketed, divided, linear, lines


@dataclass(frozen=True)
class Run:
    """It prints as its axis's name. The fields from `index` on are those of the depthwise schedule's `Run`."""

    x: Access
    entering: Entering
    across: str | None  # the last axis, if a weight gradient holds the sums of its taps as well
    index: int
    name: str
    taps: int
    spacing: int
    pitch: int
    hop: int
    reach: int
    phases: int

    def __str__(self) -> str:
        return self.name

    @property
    def axis(self) -> Axis:
        return self.x.axes.members[self.index]

    @property
    def others(self) -> Axes:
        return self.x.axes.where(lambda a: a != self.axis)

    @property
    def unheld(self) -> Axes:
        """The axes whose taps a weight gradient leaves to different programs."""
        return self.others.where(lambda a: a.name != self.across)

    @property
    def held(self) -> int:
        """How many taps' sums a lane of a weight gradient holds."""
        return (self.x.axes - self.unheld).taps

    def held_taps(self) -> list[Index]:
        """The tap on each axis for the sum number `held`."""
        own = {self.name: f"held % {self.taps}", self.across: f"held // {self.taps}"} if self.across else {}
        return [Index(a.name, f"tap_{a}" if a in self.unheld else own.get(a.name, "held")) for a in self.x.axes.tapped]

    def first_position(self, target: str) -> str:
        """Sets `target` to the run's first position, from its number in the axis's own name."""
        if self.spacing == 1:
            return f"{self} *= RUN" if target == self.name else f"{target} = {self} * RUN"
        return lines(
            f"# Positions {self.spacing} apart share cells under the dilation, so those form a run.",
            f"{target} = {self} // {self.spacing} * (RUN * {self.spacing}) + {self} % {self.spacing}",
        )

    def first_cell(self, position: str) -> str:
        a, behind = self.axis, self.reach * self.pitch
        if not a.backwards:
            return a.first_cell(position)
        if a.before is None:
            return linear(divided(position, a.stride), divided(f"pad_{a}", a.stride), -behind)
        return linear(divided(position, a.stride), a.before // a.stride - behind)

    @property
    def early(self) -> int | str:
        """How far the first sum lies before the run's first position, backwards through a stride."""
        if self.phases == 1:
            return 0
        return f"pad_{self} % {self.phases}" if self.axis.before is None else self.axis.before % self.phases

    def read(self, mask: str, channel: str) -> str:
        """Sets the tuple `cells` to those that the run reads from `first` on, at the current taps of the other axes."""
        x, a = self.x, self.axis
        return lines(
            self._locate(mask, channel),
            x.locate_prefix(self.others, "n", channel) if isinstance(x, Streamed) else "",
            f"x_ptrs = x_ptr + (x_offsets + first * x_stride_{a} * X_UNIT)",
            self.entering.operands("n", channel),
            f"cells, limit = (), tl.where(x_ok, x_size_{a}, 0)  # an empty range masks the whole run",
            block(
                f"for j in tl.static_range({self._cell_count()}):",
                f"cell = {linear('first', ('j', self.pitch))}",
                a.fold_in("cell"),
                f"cell_ptrs = {self._cell_pointers()}",
                self._load("cell.to(UNSIGNED) < limit"),
                self._keep("cell.to(UNSIGNED) < limit"),
            ),
        )

    def multiply_by_gradients(self) -> str:
        """Adds the products of `cells` and `grads` to a weight gradient's `acc`, for each of the run's taps."""
        first, gradient = (f"(tap_w - column) * {self.taps}", "r * COLUMNS + column") if self.across else (None, "r")
        return lines(
            "sums = ()",
            block(
                f"for j in tl.static_range({self.taps}):",
                f"total = acc[{linear(first, 'j')}]",
                block(
                    "for r in tl.static_range(RUN):",
                    "# Past the end the gradient is zero, but the cell may be NaN.",
                    f"more = total + cells[{linear(('r', self.hop), 'j')}] * grads[{gradient}]",
                    "total = tl.where(row_ok[r], more, total) if RAGGED else more",
                ),
                "sums += (total,)",
            ),
            f"acc = acc[: {first}] + sums + acc[{first} + {self.taps} :]" if first else "acc = sums",
        )

    @property
    def _shifted(self) -> Axes:
        """The axis, if any, whose tap is a constant offset. That costs no instruction if it is added last."""
        return self.others.straight.where(lambda a: a.name == self.across and not isinstance(self.x, Streamed))

    def _locate(self, mask: str, channel: str) -> str:
        """Sets `x_offsets` and `x_ok` from the cells on the other axes."""
        at = [Index(a.name, bracketed(a.first_cell()) if a in self._shifted else f"cell_{a}") for a in self.others]
        return lines(
            *(lines(f"cell_{a} = {a.cell()}", a.fold_in()) for a in self.others),
            self.others.all_inside("x_ok", mask),
            self.x.offset("x_rows", at, n="n"),
            f"x_offsets = {self.x.element('x_rows', channel)}",
        )

    def _cell_count(self) -> str:
        if self.phases > 1:
            return linear(f"RUN // {self.phases}", self.reach)
        return linear("RUN", self.taps - 1) if self.hop == 1 else linear(("(RUN - 1)", self.hop), self.taps)

    def _cell_pointers(self) -> str:
        if self.axis.folds:
            return f"x_ptr + (x_offsets + cell * x_stride_{self} * X_UNIT)"
        return f"x_ptrs + {linear((f'x_stride_{self}.to(INDEX)', self.pitch))} * (j * X_UNIT)"

    def _keep(self, mask: str) -> str:
        if not self.entering:
            return registers.append_widened("cells")
        return lines(self.entering.value("value"), f"cells += (tl.where({mask}, entered, 0.0),)")

    def _load(self, mask: str) -> str:
        x = self.x
        if not isinstance(x, Streamed):
            return f"value = {x.load(linear('cell_ptrs', *self._shifted.each('tap_{a} * TAP_STEP')), mask)}"
        cell = "cell" if self.index == 0 else f"cell_{x.axes.first}"
        return lines(
            f"before_ptrs = prefix_ptrs + cell * {x.prefix.stride(self.name)} * {x.prefix.unit}",
            x.choose("value", cell, "before_ptrs", "cell_ptrs", mask),
        )
