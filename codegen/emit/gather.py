"""How the implicit GEMM finds a (rows, k) tile of x, and which of its cells are padding."""

from dataclasses import dataclass

from convgen.codegen.emit.access import Access
from convgen.codegen.emit.axes import Axes
from convgen.codegen.emit.entering import Entering
from convgen.codegen.emit.text import accumulate, lines


@dataclass(frozen=True)
class Gather:
    x: Access
    entering: Entering
    by_sample: bool

    @property
    def masked(self) -> Axes:
        """The axes whose padding is found before the loop, and kept in `outside` as one bit per tap."""
        return self.x.axes.where(lambda a: a.bit is not None)

    @property
    def channel(self) -> str:
        """With a single tap, the sum's index is the channel."""
        return "c" if self.x.axes.tapped else "k"

    def read(self) -> str:
        """Loads the tile `x`, from the rows' first cells and the taps and channels of this step."""
        x, axes = self.x, self.x.axes
        compared = axes.bounded - self.masked
        pointers = "x_ptr + (x_cells * X_UNIT + x_steps[None, :])" if axes.folded else "x_ptrs + x_steps[None, :]"
        channel = f"(group * IN + {self.channel}[None, :])"
        return lines(
            self._cells(compared + axes.folded),
            self._steps(),
            self._mask(compared),
            self._cells(axes.straight - compared),
            x.read(pointers, "x_ok", "n[:, None]", channel),
            f"source = {channel[1:-1]}",
            self.entering.tile("x_ok", "sample" if self.by_sample else "n[:, None]", "source", not axes.bounded),
        )

    @staticmethod
    def _cells(axes: Axes) -> str:
        found = (
            lines(f"cell_{a} = {a.cell_from('first_{a}[:, None]', 'tap_{a}[None, :]')}", a.fold_in()) for a in axes
        )
        return lines(*found)

    def _steps(self) -> str:
        """Sets `x_steps`, the part of an address that all rows share, and `x_cells` for the axes that fold."""
        x, axes = self.x, self.x.axes
        moves = [move._replace(factor=abs(move.factor)) for move in axes.tap_moves()]
        taps = f" {'-' if axes.first.backwards else '+'} x_taps * X_UNIT" if moves else ""
        return lines(
            accumulate("x_cells", "+", ["x_rows[:, None]", *x.terms(axes.folded.at("cell_{a}"))]),
            x.offset("x_taps", moves) if moves else "",
            f"x_steps = {self.channel} * x_stride_c{taps}",
        )

    def _mask(self, compared: Axes) -> str:
        """Sets `x_ok`. The axes whose bits did not fit are `compared` at every step."""
        values = {a: 1 << a.bit for a in self.masked if a.bit is not None}
        if not values:
            return compared.all_inside("x_ok", "k_ok[None, :]")
        bits = [f"{value} << tap_{a}" if a.taps > 1 else str(value) for a, value in values.items()]
        wanted = "bits" if self.masked.tapped else sum(values.values())
        return lines(
            accumulate("bits", "|", bits),
            compared.all_inside("x_ok", f"((outside[:, None] & tl.where(k_ok, {wanted}, -1)[None, :]) == 0)"),
        )
