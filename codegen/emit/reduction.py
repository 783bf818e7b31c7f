"""What a pool does with the cells of a window: how it picks one, and how it counts them."""

from dataclasses import dataclass

from convgen.codegen.emit.axes import Axes
from convgen.codegen.emit.axis import Axis
from convgen.codegen.emit.text import accumulate, linear, lines
from convgen.codegen.specs.pooling import Pool


@dataclass(frozen=True, kw_only=True)
class Reduction(Pool):
    axes: Axes

    @property
    def counted(self) -> bool:
        """Whether each sum is divided by a count of its own window's cells."""
        return isinstance(self.divisor, str)

    @property
    def scaled(self) -> bool:
        """Whether every sum is divided by one number."""
        return not self.counted and self.divisor != 1

    @property
    def start(self) -> str:
        """The value that any cell replaces, or that adds nothing."""
        return {"max": 'float("-inf")', "min": 'float("inf")'}.get(self.kind, "0.0")

    def beats(self, value: str, best: str) -> str:
        """Whether `value` replaces `best`: the first of equals stays, and any NaN takes over."""
        return f"({value} {'>' if self.kind == 'max' else '<'} {best}) | ({value} != {value})"

    def select(self, along: str) -> str:
        """Reduces `best` and its flat `index` along an axis of the tile, to the last NaN or the first of equals."""
        return lines(
            f"last_nan = tl.max(tl.where(best != best, index, -1), {along}, keep_dims=True)",
            f"top = tl.{self.kind}(tl.where(best != best, {self.start}, best), {along}, keep_dims=True)",
            f"latest = tl.max(index, {along}, keep_dims=True)",
            f"earliest = tl.min(tl.where((best == top) & (index >= 0), index, latest), {along}, keep_dims=True)",
            'best, index = tl.where(last_nan < 0, top, float("nan")), tl.where(last_nan < 0, earliest, last_nan)',
        )

    def any_real(self, target: str) -> str:
        """Sets `target` to whether a real cell follows the `skipped_h` taps, on every axis."""
        order = [*reversed(self.axes.outer.members), self.axes.last]
        return accumulate(target, "&", [f"(skipped_{a} < {a.taps_below('x_size_{a}')})" for a in order], width=70)

    def holds(self, target: str, mask: str) -> str:
        """Sets `target` to whether the window `cell_h`, at most `high_h`, has a tap at `padded_h`, on every axis."""
        tests = [mask]
        for a in reversed(self.axes.members):
            tests.append(f"(cell_{a} <= high_{a})")
            if a.dilation > 1:
                tests.append(f"(({linear(f'padded_{a}', (f'cell_{a}', -a.stride))}) % {a.dilation} == 0)")
        return accumulate(target, "&", tests)

    def count(self, a: Axis) -> str:
        """Sets `count_h` to the cells that count on that axis, for the window at `first_h`."""
        real = f"count_{a} = tl.maximum(count_{a} - {a.taps_before()}, 0)"
        return lines(f"count_{a} = {a.taps_below('end_{a}')}", real if self.divisor == "real" else "")

    def count_so_far(self, a: Axis) -> str:
        """`count`, times that of the axes before."""
        index = self.axes.members.index(a)
        return lines(self.count(a), f"count_{a} *= count_{self.axes.members[index - 1]}" if index else "")

    def flat_index(self, target: str, places: list[str], size: str) -> str:
        """Sets `target` to the flat index of a cell, from its place on each axis."""
        scaled = [None, *self.axes.inner.each(f"{target} * {size}")]
        return lines(*(f"{target} = {linear(*terms)}" for terms in zip(scaled, places, strict=True)))
