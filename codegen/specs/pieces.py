"""A window over an axis that comes in pieces: which cells some positions need, and the op that gives just those."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from convgen.codegen.specs.geometry import Geometry
from convgen.codegen.specs.padding import Pair
from convgen.codegen.specs.spec import Spec
from convgen.codegen.specs.window import Axis, covered_size, output_size


@dataclass(frozen=True)
class Piece:
    cells: range  # of the input
    pads: Pair  # with which the op on those cells gives the positions


@dataclass(frozen=True)
class Line:
    """One spatial axis of an op. Its input has cells, and its result has positions."""

    axis: Axis
    pads: Pair  # a transposed op's are crops
    transposed: bool

    @staticmethod
    def of(sizes: Geometry, index: int) -> "Line":
        return Line(sizes.window.axes[index], sizes.pads[index], sizes.transposed)

    def positions(self, size: int) -> int:
        """Of an input of `size` cells, without ceil mode."""
        if self.transposed:
            count = covered_size(size, self.axis) - sum(self.pads)
        else:
            count = output_size(size * self.axis.upsample, self.axis, *self.pads)
        return max(count, 0) if size else 0

    def first_cell(self, position: int) -> int:
        """That the position or a later one needs. It is negative in the padding."""
        axis, before = self.axis, self.pads[0]
        if self.transposed:
            return -((axis.extent - 1 - before - position) // axis.stride)
        return (position * axis.stride - before) // axis.upsample

    def first_position(self, cell: int) -> int:
        """That needs nothing before the cell."""
        axis, before = self.axis, self.pads[0]
        if self.transposed:
            return covered_size(cell, axis) - before
        return -(-(cell * axis.upsample + before) // axis.stride)

    def piece(self, positions: range, size: int, within: range | None = None) -> Piece:
        """For an input of `size` cells, of which it takes at least one. What is not `within` becomes padding."""
        axis, (before, after), within = self.axis, self.pads, within or range(size)
        if self.transposed:
            start, end = positions.start + before, positions.stop + before
            stop = (end - 1) // axis.stride + 1
        else:
            start = positions.start * axis.stride - before
            # Past the padding lies only ceil mode's overhang, which the piece's op adds again.
            end = min(start + covered_size(len(positions), axis), size * axis.upsample + after)
            stop = -(-end // axis.upsample)
        first = min(max(self.first_cell(positions.start), within.start), within.stop - 1)
        cells = range(first, max(min(stop, within.stop), first + 1))
        if self.transposed:
            return Piece(cells, (start - first * axis.stride, covered_size(cells.stop, axis) - end))
        return Piece(cells, (first * axis.upsample - start, end - cells.stop * axis.upsample))


def restated(spec: Spec, pads: Mapping[int, Pair], folding: bool = False, prefix: int | None = None) -> Spec:
    """With that padding on those spatial axes, of zeros unless it keeps `folding`.

    A transposed op needs the crops of all its axes, since they take the place of its output padding and size.
    """
    modes = (mode if folding or index not in pads else "zeros" for index, mode in enumerate(spec.padding_mode))
    return replace(
        spec,
        padding=tuple(pads.get(index, own) for index, own in enumerate(spec.padding)),
        padding_mode=tuple(modes),
        prefix=spec.prefix if prefix is None else prefix,
        output_padding=0,
        output_size=None,
        shapes=(),
    )


def folded(cells: range, size: int, mode: str) -> list[range]:
    """The runs of an input's own cells that make up `cells`, where those past its ends follow a padding mode."""
    inside = range(max(cells.start, 0), min(cells.stop, size))
    ends = (range(cells.start, min(cells.stop, 0)), range(max(cells.start, size), cells.stop))
    before, after = ([range(one, one + 1) for one in (_fold(cell, size, mode) for cell in end)] for end in ends)
    runs: list[range] = []
    for run in filter(None, (*before, inside, *after)):
        runs.append(range(runs.pop().start, run.stop) if runs and runs[-1].stop == run.start else run)
    return runs


def _fold(cell: int, size: int, mode: str) -> int:
    if mode == "reflect":
        return -cell if cell < 0 else 2 * (size - 1) - cell
    return cell % size if mode == "circular" else min(max(cell, 0), size - 1)
