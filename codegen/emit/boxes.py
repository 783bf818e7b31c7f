"""A box is a block of positions, BOX_BATCH by BOX_H by BOX_W and so on, that a kernel takes in one step."""

from collections.abc import Collection
from dataclasses import dataclass

from convgen.codegen.emit.axes import Axes, Index
from convgen.codegen.emit.axis import Axis
from convgen.codegen.emit.text import block, lines


@dataclass(frozen=True)
class Boxes:
    axes: Axes
    split: tuple[str, ...] = ()  # strided axes that x's descriptor has as two: the stride's multiples, and the rest
    joined: bool = False  # x has a prefix

    def corner(self, box: str) -> str:
        """Sets the corner of the box with the flat index `box`."""
        peeled = self.axes.each(f"{box}, corner_{{a}} = {box} // boxes_{{a}}, {box} % boxes_{{a}} * BOX_{{A}}")
        return lines(*reversed(peeled), f"corner_n = {box} * BOX_BATCH")

    def advance(self) -> str:
        """Moves the corner to the next box, like an odometer: a division would cost ten times as much."""
        statements = []
        for a in reversed(self.axes.members):
            statements += [
                a.fill("corner_{a} += BOX_{A}" if a == self.axes.last else "corner_{a} += tl.where(carry, BOX_{A}, 0)"),
                f"carry = corner_{a} >= y_size_{a}",
                f"corner_{a} = tl.where(carry, 0, corner_{a})",
            ]
        return lines(*statements, "corner_n += tl.where(carry, BOX_BATCH, 0)")

    @staticmethod
    def moves(axes: Axes) -> list[Index]:
        """From the cells of the first box to those of this one. On a folded axis, that is the whole cell."""
        return [*(Index(a.name, f"corner_{a}", a.step) for a in axes.straight), *axes.folded.at("cell_{a}")]

    def begin(self) -> str:
        a = self.axes.first
        return f"x_size_{a} += prefix_size_{a}" if self.joined else ""

    def find_cells(self) -> str:
        """Sets the corner of x's box at the current tap. On an axis that folds, that box has one cell."""
        found = [lines(f"cell_{a} = {self._cell(a)}", a.fold_in(), self._parted(a)) for a in self.axes]
        skip = self._skip("rest_{a}", self.split, "IN")
        return lines(*found, skip, self._chosen() if self.joined else "")

    def load_x(self, channel: str, batch_inward: bool = False) -> str:
        at, channel = self._coordinates("cell_{a}", "rest_{a}", self.split, channel)
        at = [*at, "corner_n"] if batch_inward else ["corner_n", *at]
        return f"{'source' if self.joined else 'x_boxes'}.load([{', '.join(at)}, {channel}])"

    def store(self, name: str, channel: str, tile: str) -> str:
        """Of a (positions, channels) tile. TMA leaves out what lies past the tensor's end."""
        phased = self.axes.phased.each("{a}")
        at, channel = self._coordinates("corner_{a}", "phase_{a}", phased, channel)
        return lines(
            self._skip("phase_{a}", phased, "OUT"),
            f"at_c = {channel}",
            f"leaving = {tile}.to({name}_boxes.dtype).reshape({name}_boxes.block_shape)",
            f"{name}_boxes.store([corner_n, {', '.join(at)}, at_c], leaving)",
        )

    def _skip(self, rest: str, split: Collection[str], per_group: str) -> str:
        """The last axis's rest counts in channels, which spares the descriptor an axis."""
        last = self.axes.last
        return f"skip = {last.fill(rest)} * (GROUPS * {per_group})" if last.name in split else ""

    def _coordinates(self, index: str, rest: str, split: Collection[str], channel: str) -> tuple[list[str], str]:
        at = [a.fill(form) for a in self.axes.outer for form in (index, rest)[: 1 + (a.name in split)]]
        last = self.axes.last
        return [*at, last.fill(index)], "skip + " * (last.name in split) + channel

    def _cell(self, a: Axis) -> str:
        """A strided axis that is not split has one tap, and its descriptor has the stride."""
        return a.cell("corner_{a}") if a.step == 1 or a.name in self.split else f"corner_{a}"

    def _parted(self, a: Axis) -> str:
        """It must round down in the padding too, and `//` would not."""
        if a.name not in self.split:
            return ""
        if a.step.bit_count() == 1:
            return f"cell_{a}, rest_{a} = cell_{a} >> {a.step.bit_length() - 1}, cell_{a} & {a.step - 1}"
        return lines(
            f"rest_{a} = (cell_{a} % {a.step} + {a.step}) % {a.step}", f"cell_{a} = (cell_{a} - rest_{a}) // {a.step}"
        )

    def _chosen(self) -> str:
        a = self.axes.first
        return lines(
            "source = prefix_boxes",
            block(f"if cell_{a} >= prefix_size_{a}:", f"source, cell_{a} = x_boxes, cell_{a} - prefix_size_{a}"),
        )
