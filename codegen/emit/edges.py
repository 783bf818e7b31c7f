"""The cells that a padding mode copies, and where their copies lie.

On each axis with a mode, `lows` cells near the start and `highs` near the end have copies. Those are its edge, and the
others are inner. A region is a choice between the two on each such axis, so all its cells have equally many copies.
"""

from dataclasses import dataclass

from convgen.codegen.emit.axes import Axes
from convgen.codegen.emit.axis import Axis
from convgen.codegen.emit.text import accumulate, block, linear, lines


@dataclass(frozen=True)
class Edges:
    axes: Axes  # with y's modes. Positions of the padded y count from the padding's start

    def leave_padding(self) -> str:
        """Turns positions of the padded y into the cells of y that they copy."""
        return lines(*(lines(f"{a} -= before_{a}", a.fold_in("{a}", "y")) for a in self.axes.folded))

    def take_tile(self) -> str:
        """Sets the `tile` within its region, and whether that is `on_edge_h` and so on. Corners go first."""
        folded = list(enumerate(self.axes.folded))
        counts = [f"(edge_{a} if one & {1 << bit} else y_size_{a} - edge_{a})" for bit, a in folded]
        return lines(
            *self.axes.folded.each("edge_{a} = lows_{a} + highs_{a}"),
            "region, tile = tl.zeros_like(program), program",
            block(
                f"for one in tl.static_range({(1 << len(folded)) - 1}, 0, -1):",
                accumulate("count", "*", ["batch.to(INDEX)", *counts, *self.axes.straight.each("y_size_{a}")]),
                "region, tile = tl.where(program >= 0, one, region), tl.where(program >= 0, program, tile)",
                "program -= tl.cdiv(count, BLOCK_M)",
            ),
            *(f"on_edge_{a} = region & {1 << bit} != 0" for bit, a in folded),
        )

    def positions(self, rows: str) -> str:
        """Sets the sample and the cells of y for those `rows` of the region."""
        counts = (
            f"count_{a} = tl.where(on_edge_{a}, edge_{a}, y_size_{a} - edge_{a})"
            if a.folds
            else f"count_{a} = y_size_{a}"
            for a in self.axes
        )
        return lines(*counts, self.axes.unravel(rows, "count_{a}"), *map(_cell, self.axes.folded))

    @property
    def copies(self) -> str:
        """How many a cell of the region has at most, with itself."""
        return " * ".join(self.axes.folded.each("copies_{a}"))

    def count_copies(self) -> str:
        most = {a: f"1 + tl.maximum(before_{a}, after_{a})" if a.mode == "replicate" else "2" for a in self.axes.folded}
        return lines(*(f"copies_{a} = tl.where(on_edge_{a}, {count}, 1)" for a, count in most.items()))

    def find_copy(self, index: str, exists: str) -> str:
        """Sets `padded_h` and so on to the copy number `index`. It clears `exists` where a cell has no such copy."""
        statements = [f"rest = {index}"]
        for a in self.axes.folded:
            low, high = {
                "replicate": ("-copy", f"{a} + copy"),
                "reflect": (f"-{a}", f"2 * (y_size_{a} - 1) - {a}"),
                "circular": (f"{a} + y_size_{a}", f"{a} - y_size_{a}"),
            }[a.mode]
            statements += [
                f"rest, copy = rest // copies_{a}, rest % copies_{a}",
                f"padded_{a} = tl.where(copy == 0, {a}, tl.where(is_low_{a}, {low}, {high})) + before_{a}",
                f"{exists} &= copy <= tl.where(is_low_{a}, before_{a}, after_{a})" * (a.mode == "replicate"),
            ]
        return lines(*statements, *self.axes.straight.each("padded_{a} = {a}"))


def _cell(a: Axis) -> str:
    """From its number on the edge, or among the inner ones. Reflection copies neither the first cell nor the last."""
    if a.mode == "reflect":
        inner = f"{a} + tl.where({a} > 0, lows_{a}, 0) + tl.where({a} == count_{a} - 1, highs_{a}, 0)"
    else:
        inner = f"{a} + lows_{a}"
    skip = int(a.mode == "reflect")
    edge = f"tl.where(is_low_{a}, {linear(a.name, skip)}, {linear(a.name, f'y_size_{a}', (f'edge_{a}', -1), -skip)})"
    return lines(f"is_low_{a} = {a} < lows_{a}", f"inner = {inner}", f"{a} = tl.where(on_edge_{a}, {edge}, inner)")
