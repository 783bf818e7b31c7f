"""How a kernel spreads each cell of x over the few channels of y, on the last two axes. On the others it gathers.

On those two, cell `p` and tap `j` add to position `p * spread + j * dilation`, less a constant. Backwards, the spread
is the stride. Forwards it is 1, and the taps count from the window's end.
"""

from dataclasses import dataclass

from convgen.codegen.emit.access import Access, Weight
from convgen.codegen.emit.axes import Axes, Index
from convgen.codegen.emit.axis import Axis
from convgen.codegen.emit.entering import Entering
from convgen.codegen.emit.text import accumulate, linear, lines


@dataclass(frozen=True)
class Lines:
    x: Access
    entering: Entering
    by_sample: bool

    @property
    def outer(self) -> Axes:
        return self.x.axes.outer.outer

    @property
    def down(self) -> Axis:
        return self.x.axes.outer.last

    @property
    def across(self) -> Axis:
        return self.x.axes.last

    @property
    def spread(self) -> int:
        """How many lines of y a step finishes."""
        return self.down.stride

    @property
    def taps(self) -> int:
        """How many lines of y a step adds to."""
        return max(self.down.size, self.spread)

    @property
    def pairs(self) -> int:
        return -(-self.taps // 2)

    @property
    def carried(self) -> int:
        return self.taps - self.spread

    @property
    def warm_up(self) -> int:
        """The steps before a line has all its taps."""
        return (self.down.size - 1) // self.spread

    @property
    def halo(self) -> int:
        """The rows that a tile shares with the one before."""
        return (self.across.extent - 1) // self.across.stride

    @property
    def own_rows(self) -> str:
        return f"(BLOCK_M - {self.halo})" if self.halo else "BLOCK_M"

    def weights(self) -> str:
        """Appends the weight's tile for one `piece` of the sum and one `pair` of taps."""
        axes, weight = self.x.axes, Weight("weight", self.x.axes)
        is_mirrored = axes.flip == self.down.backwards
        own = [(self.down, "tap_h"), (self.across, "tap_w")]
        taps = [Index(a.name, f"({a.size - 1} - {tap})" if is_mirrored else tap) for a, tap in own if a.size > 1]
        exist = [f"({tap} < {a.size})" for a, tap in own] + self._exist("weight_c")
        return lines(
            "tap, weight_c = piece // IN_BLOCKS, piece % IN_BLOCKS * BLOCK_K + depth[:, None]",
            self._split_tap(),
            "tap_h, tap_w, out = 2 * pair + columns // BLOCK_N, columns % BLOCK_N // OUT, columns % BLOCK_N % OUT",
            weight.offset("entries", [*self.outer.weight_taps(), *taps], IN="weight_c", OUT="out"),
            accumulate("weight_ok", "&", exist),
            f"weights += ({weight.load('weight_ptr + entries', 'weight_ok')},)",
        )

    def locate(self, rows: str, prefix: str = "x_", exists: str = "x_exists") -> str:
        """Sets the sample, the outer positions and the `slot` of those rows, and whether each `exists`."""
        peeled = []
        for a in reversed(self.outer.members):
            extent = f"tl.cdiv(y_size_{a}, {a.stride})" if a.phased else f"y_size_{a}"
            peeled.append(f"{prefix}n, {prefix}{a} = {prefix}n // {extent}, {prefix}n % {extent}")
        return lines(
            f"rows = {rows}",
            f"{prefix}n, slot = rows // slots, rows % slots",
            *peeled,
            f"{exists}, {prefix}n = {prefix}n < 1, sample" if self.by_sample else f"{exists} = {prefix}n < batch",
        )

    def targets(self) -> str:
        """Sets the positions of y that a finished line has, and where among its sums each finds its taps."""
        a, halo = self.across, self.halo
        width, tap = linear(("BLOCK_M", _whole(a.stride))), linear(("index", a.stride), "rest" * (a.stride > 1) or None)
        return lines(
            "channel = tl.arange(0, BLOCK_C).to(INDEX)[:, None]",
            f"place = tl.arange(0, {width})[None, :]",
            f"row, rest = place // {_whole(a.stride)}, place % {_whole(a.stride)}" if a.stride > 1 else "row = place",
            self.locate("start + row", "", "row_ok"),
            f"w = {linear(('slot', a.stride), 'rest' * (a.stride > 1) or None)} - early_w",
            f"row_ok &= (row < {self.own_rows}) & (w.to(UNSIGNED) < y_size_w)",
            f"row_ok &= rest < {a.stride}" * (a.stride != _whole(a.stride)),
            self.outer.leave_phases("row_ok"),
            "channel_ok = channel < OUT",
            f"index = tl.arange(0, {_whole(a.taps)})[:, None, None]",
            f"is_tap = ({tap} < {a.size}) & channel_ok",
            f"sources = (({tap}) * OUT + channel.to(tl.int32)) * BLOCK_M",
            f"sources += {linear(f'tl.minimum(row, {self.own_rows} - 1)', halo, ('index', -a.dilation))}",
            f"sources = tl.where(is_tap, sources, 0).reshape({_whole(a.taps)} * BLOCK_C * {width})",
        )

    def read(self) -> str:
        """Loads the tile `x` for one `block` of the sum."""
        x, outer = self.x, self.outer
        return lines(
            "tap, c = block // IN_BLOCKS, block % IN_BLOCKS * BLOCK_K + depth[None, :]",
            self._split_tap(),
            *(lines(f"cell_{a} = {a.cell('x_{a}')}", a.fold_in()) for a in outer),
            accumulate(
                "x_ok", "&", ["x_exists", *self._exist("c"), *(f"({a.inside()})" for a in (*outer.bounded, self.down))]
            ),
            x.rows("x_rows", "cell_{a}", "x_n"),
            x.read(x.pointers("x_rows", "c"), "x_ok", "x_n", "c"),
            self.entering.tile("x_ok", "x_n", "c"),
        )

    def finish(self) -> str:
        """Sets `acc` and `mask` for the line `r` of those that this step has finished."""
        a = self.across
        shape = f"{_whole(a.taps)}, BLOCK_C, {linear(('BLOCK_M', _whole(a.stride)))}"
        # A line that no tap reaches has the sums of zero weights, which a NaN in x would spoil.
        reached = f"is_tap & (r < {self.down.size})" if self.down.size < self.spread else "is_tap"
        return lines(
            f"taps = tl.gather(sums[r].trans().reshape(BLOCK_N * BLOCK_M), sources, 0).reshape({shape})",
            f"acc = tl.sum(tl.where({reached}, taps, 0), 0)",
            f"h = {linear(('(top + step)', self.spread), 'r')} - early_h",
            "mask = row_ok & channel_ok & (h.to(UNSIGNED) < y_size_h)"
            + f" & (step >= {self.warm_up})" * (self.warm_up > 0),
        )

    def _split_tap(self) -> str:
        """By the most taps that a phase has, so that each is a constant."""
        return lines(*(f"tap, tap_{a} = tap // {a.taps}, tap % {a.taps}" for a in reversed(self.outer.tapped.members)))

    def _exist(self, channel: str) -> list[str]:
        taps = (f"({f'tap_{a}' if a.taps > 1 else 0} < taps_{a})" for a in self.outer.ragged)
        return [f"(({channel} < IN) | (IN % BLOCK_K == 0))", *taps]


def _whole(count: int) -> int:
    """The next power of two."""
    return 1 << (count - 1).bit_length()
