"""How a thread gathers the whole window of its own position, from an x with few channels.

The window's cells are numbered by (taps of the outer axes, place in a run). A run has the last axis's taps and their
channels, from LEAD on, and is rounded out to RUN places so that it is made of whole loads of VECTOR.
"""

from dataclasses import dataclass

from convgen.codegen.emit.access import Access, Weight
from convgen.codegen.emit.text import accumulate, block, linear, lines


@dataclass(frozen=True)
class Windows:
    x: Access

    def parts(self) -> str:
        return lines(
            f"PARTS: tl.constexpr = ({self.x.axes.outer.taps_times('RUN')} + BLOCK_K - 1) // BLOCK_K",
            "# Of two axes that are not contiguous, Triton 3.6 gives threads the first, and later versions the last.",
            'ALONG: tl.constexpr = 0 if triton.__version__ >= "3.6" and triton.__version__ < "3.7" else 2',
        )

    def entries(self, k: str, prefix: str) -> str:
        """For the window's cells `k`, sets their channel, their taps, and whether they are the weight's at all."""
        outer, last = self.x.axes.outer, self.x.axes.last
        taps = [
            f"{prefix}outer, {prefix}{a} = {prefix}outer // {a.taps}, {prefix}outer % {a.taps}" for a in outer.tapped
        ]
        return lines(
            f"{prefix}outer, {prefix}place = {k} // RUN, {k} % RUN - LEAD",
            f"{prefix}ok = ({prefix}outer < {outer.taps}) & ({prefix}place >= 0) & ({prefix}place < {last.taps} * IN)",
            f"{prefix}{last}, {prefix}c = {prefix}place // IN, {prefix}place % IN",
            *reversed(taps),
        )

    def weights(self) -> str:
        """Sets the tuple `weights` to the right operand of each part."""
        axes = self.x.axes
        weight = Weight("weight", axes)
        return lines(
            "weights, columns = (), first_column + tl.arange(0, BLOCK_N)[None, :]",
            block(
                "for piece in tl.static_range(PARTS):",
                "entry = piece * BLOCK_K + tl.arange(0, BLOCK_K).to(INDEX)[:, None]",
                self.entries("entry", "entry_"),
                weight.offset("entries", axes.entries("entry_{a}"), IN="entry_c", OUT="columns"),
                f"weights += ({weight.load('weight_ptr + entries', 'entry_ok & (columns < OUT)')},)",
            ),
        )

    def begin(self, position: str = "{a}", exists: str = "row_ok") -> str:
        """From the positions, with a mask for those that exist."""
        axes = self.x.axes
        return lines(
            *(f"first_{a} = {_along(a.first_cell(position))}" for a in axes),
            f"limit = tl.where({exists}, x_size_{axes.last}, 0)  # an empty range masks the whole window",
            f"limit = {_along('limit')}",
            f"x_sample = {_along('n')} * {self.x.stride('n')}",
        )

    def flatten(self, by_sample: bool = False) -> str:
        """Restates the positions for y, whose tiles lie otherwise among the threads than those of x."""
        axes = self.x.axes
        return block(
            "if FLAT:  # one stride leads from each position to the next, so no thread has to divide again",
            *(f"{name} = tl.zeros_like(rows)" for name in ["n"] * (not by_sample) + axes.outer.each("{a}")),
            f"{axes.last} = rows",
        )

    def read(self) -> str:
        """Loads the (BLOCK_M, BLOCK_K) tile `x` for one `part` of the windows."""
        x, outer, last = self.x, self.x.axes.outer, self.x.axes.last
        return lines(
            "# Threads lie along the positions. So each load's tap is a constant, and so is most of its address.",
            "k = part * BLOCK_K + tl.expand_dims(tl.arange(0, BLOCK_K // VECTOR), (ALONG, 1)) * VECTOR",
            "tap, place = k // RUN, k % RUN // VECTOR * VECTOR",
            f"x_ok = tap < {outer.taps}",
            outer.split_tap(),
            *(lines(f"cell_{a} = {a.cell_from()}", a.fold_in()) for a in outer),
            *(f"x_ok &= {a.inside()}" for a in outer.bounded),
            accumulate("x_rows", "+", ["x_sample", *x.terms(outer.at("cell_{a}"))]),
            block(
                "if VECTOR > 1:  # runs are contiguous and aligned. Rounding only tells the compiler so",
                f"start = (first_{last} * IN - LEAD) // VECTOR * VECTOR",
                "x_ok &= (start + place).to(UNSIGNED) < limit * IN",
                "lane = tl.arange(0, VECTOR)[None, :, None]",
                f"x = {x.load('x_ptr + (x_rows * VECTOR + start) + (place + lane)', 'x_ok')}",
                f"is_own = (place + lane >= LEAD) & (place + lane < LEAD + {last.taps} * IN)",
                "x = tl.where(is_own, x, tl.full((), 0.0, tl.float32).to(x.dtype))",
            ),
            block(
                "else:",
                f"cell_{last} = {last.cell_from(tap='place // IN')}",
                last.fold_in(),
                f"x_ok &= cell_{last}.to(UNSIGNED) < limit",
                f"x_ptrs = {self._pointers()}",
                f"x = {x.load('x_ptrs + (place % IN).to(INDEX) * x_stride_c', 'x_ok')}",
            ),
            "x = (x if ALONG else x.permute(2, 1, 0)).reshape(BLOCK_K, BLOCK_M).trans()",
        )

    def _pointers(self) -> str:
        """Of a cell's first channel. A constant costs no instruction if it is added last."""
        last = self.x.axes.last
        if last.folds:
            return f"x_ptr + (x_rows + cell_{last} * X_STEP)"
        return f"x_ptr + (x_rows + first_{last} * X_STEP) + {linear(('place // IN * X_STEP', last.dilation))}"


def _along(vector: str) -> str:
    """With its positions on the axis that threads lie along."""
    return f"tl.expand_dims({vector}, (1, 2 - ALONG))"
