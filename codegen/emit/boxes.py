"""A box is a block of positions, BOX_BATCH by BOX_H by BOX_W and so on, that a kernel takes in one step."""

from dataclasses import dataclass

from convgen.codegen.emit.axes import Axes, Index
from convgen.codegen.emit.text import lines


@dataclass(frozen=True)
class Boxes:
    axes: Axes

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
