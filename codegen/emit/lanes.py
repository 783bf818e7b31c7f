"""How a pool's threads share its tensors. A lane is a thread's share of a tile."""

from dataclasses import dataclass

from convgen.codegen.emit import registers
from convgen.codegen.emit.access import Access
from convgen.codegen.emit.axes import Axes
from convgen.codegen.emit.text import block, lines


@dataclass(frozen=True)
class Lanes:
    axes: Axes

    def take_runs(self) -> str:
        """Lanes take SLAB channels, then runs along the last axis, then positions on the others, as memory does."""
        return lines(
            "lanes = program * BLOCK + tl.arange(0, BLOCK)",
            "n, w = lanes // SLAB // runs, lanes // SLAB % runs * RUN",
            self.axes.outer.positions("n"),
            "n, channel = n // (CHANNELS // SLAB), n % (CHANNELS // SLAB) * SLAB + lanes % SLAB",
            "exists = n < batch",
        )

    def take_elements(self, extent: str | None) -> str:
        """Splits `lanes`, the offsets into a dense tensor, into `n`, `channel` and, given their extent, positions."""
        return lines(
            "n = lanes // CHANNELS if CHANNELS_LAST else lanes",
            self.axes.unravel("n", extent) if extent else "",
            "n, channel = (n, lanes % CHANNELS) if CHANNELS_LAST else (n // CHANNELS, n % CHANNELS)",
        )

    def read_row(self, operand: Access, values: str, other: str, dtype: str = "SUM") -> str:
        """Sets the tuple `values` to COUNT cells along w from `first` on, in the row that `cell_h`, ... name.

        Channels first, each lane loads VECTOR of them at once and takes them apart in its registers.
        """
        stride = operand.stride("w")
        one_by_one = block(
            "if VECTOR == 1:",
            f"cell_ptrs = row_ptrs + {stride}.to(INDEX) * (j * {operand.unit})",
            f"value = {operand.load('cell_ptrs', 'cell_ok', other)}",
            registers.append_widened(values) if dtype == "SUM" else f"{values} += (value.to({dtype}),)",
        )
        as_vectors = block(
            "else:",
            f"tile = {operand.load('row_ptrs[:, None] + (j + tl.arange(0, VECTOR))', 'cell_ok[:, None]', other)}",
            registers.halve(f"tile.to({dtype})", "BLOCK", "VECTOR", "VECTOR_BITS"),
            block("for part in tl.static_range(VECTOR):", f"{values} += (parts[part].reshape(BLOCK),)"),
        )
        return lines(
            operand.offset("rows", self.axes.outer.at("cell_{a}"), n="n"),
            f"offsets = {operand.element(f'(rows + first * {stride})', 'channel')}",
            f"{values}, row_ptrs = (), {operand.name}_ptr + offsets // VECTOR * VECTOR",
            block(
                "for j in tl.static_range(0, COUNT, VECTOR):",
                "cell_ok = row_ok & ((first + j).to(UNSIGNED) < x_size_w)",
                one_by_one,
                as_vectors,
            ),
        )

    def store_run(self, operand: Access, values: str) -> str:
        """Stores the tuple `values`, a lane's RUN results, at `y_offsets`: channels first, as one vector."""
        pointer = f"{operand.name}_ptr"
        return lines(
            "if RUN_BITS == 0:",
            "    for r in tl.static_range(RUN):",
            "        y_step = y_stride_w.to(INDEX) * (r * Y_UNIT)",
            f"        tl.store({pointer} + y_offsets + y_step, {values}[r], exists & (w + r < y_size_w))",
            block(
                "else:",
                registers.join(values),
                f"tl.store({pointer} + ((y_offsets // RUN * RUN)[:, None] + tl.arange(0, RUN)), parts[0], "
                "exists[:, None])",
            ),
        )
