"""How a run along w moves down the lines of h, with its channel's whole window in registers."""

from dataclasses import dataclass, replace

from convgen.codegen.emit.access import Weight
from convgen.codegen.emit.axes import Axes
from convgen.codegen.emit.axis import Axis
from convgen.codegen.emit.result import Result
from convgen.codegen.emit.runs import Run
from convgen.codegen.emit.text import block, linear, lines


@dataclass(frozen=True)
class Slide:
    run: Run

    @property
    def down(self) -> Axis:
        return self.run.others.last

    @property
    def outer(self) -> Axes:
        """The axes whose taps each need a line of cells of their own."""
        return self.run.others.outer

    @property
    def fixed(self) -> Axes:
        """Those on which a lane keeps its position."""
        return self.run.x.axes.where(lambda a: a != self.down)

    def weights(self) -> str:
        """Sets the tuple `weights`, which has every tap."""
        axes = self.run.x.axes
        weight = Weight("weight", axes)
        return lines(
            f"weight_ptrs = weight_ptr + channel * {weight.stride('IN' if self.down.backwards else 'OUT')}",
            f"weights = (tl.zeros((BLOCK,), SUM),) * {axes.taps}",
            block(
                f"for entry in range({axes.taps}):  # LLVM unrolls it. Triton would take far longer over so many loads",
                "tap = tl.cast(entry, INDEX)",
                axes.split_tap(),
                weight.offset("entries", axes.weight_taps()),
                "weights += (tl.load(weight_ptrs + entries).to(SUM),)",
                "weights = weights[1:]",
            ),
        )

    def span(self, tail: int) -> str:
        """Sets the steps' `begin` and `end`. The last `tail` lines before `bottom` may do without one."""
        a = self.down
        return lines(
            f"begin, bottom = top - {a.size - 1}, tl.minimum(top + length, y_size_h)",
            f"lag = {a.cell(position=None)}  # lines of zeros add nothing, so they need no step",
            "begin = tl.maximum(begin, tl.minimum(-lag, top))" * a.bounded,
            f"end = tl.minimum(tl.maximum(x_size_h - lag, tl.maximum(top, bottom - {tail})), bottom)"
            if tail
            else "end = bottom",
        )

    @property
    def cell(self) -> str:
        """Where position `r` of the run finds its tap `j` among the `cells`."""
        return linear(("r", self.run.hop), ("j", -1 if self.down.backwards else 1), self.run.reach)

    @property
    def weight(self) -> str:
        """Where that tap lies among the `weights`, for one `plane` and for the `line` of y that is so far ahead."""
        down, taps = self.down, self.run.taps
        plane = ("plane", down.size * taps) if self.outer.tapped else None
        if down.backwards:
            return linear(plane, ("line", taps), "j")
        return linear(plane, (down.size - 1) * taps, ("line", -taps), "j")

    def finish(self, y: Result, sums: str, exists: str) -> str:
        """Stores the run's line `h` of y."""
        y = replace(y, holds=True)
        return lines(
            f"y_limit = tl.where(channel_ok & ({exists}), y_size_w, 0)",
            block(
                "for r in tl.static_range(RUN):",
                f"acc, w = {sums}, {linear('start', ('r', self.run.spacing))}",
                "mask = w < y_limit",
                y.store(),
            ),
        )
