"""How a kernel reads one operand. Templates spell no stride of an axis, so they serve every rank."""

from dataclasses import dataclass

from convgen.codegen.emit.axes import Axes, Index
from convgen.codegen.emit.text import accumulate, block, linear, lines


@dataclass(frozen=True)
class Access:
    """A tensor of (n, c, *axes). All its parameters are named after it, so using one is what declares it."""

    name: str
    axes: Axes

    @property
    def unit(self) -> str:
        """Strides other than the channel's count in this many elements, which proves loads aligned."""
        return f"{self.name.upper()}_UNIT"

    def stride(self, dimension: str) -> str:
        return f"{self.name}_stride_{dimension}"

    def terms(self, at: list[Index], **leading: str) -> list[str]:
        """Each index times its stride. `leading` has further indices by dimension, which come first."""
        indices = [*(Index(*pair) for pair in leading.items()), *at]
        return [linear((f"{index.value} * {self.stride(index.dimension)}", index.factor)) for index in indices]

    def offset(self, target: str, at: list[Index], **leading: str) -> str:
        """Sets `target` to the sum of those terms."""
        return accumulate(target, "+", self.terms(at, **leading))

    def rows(self, target: str, at: str = "{a}", n: str = "n") -> str:
        """`offset` of a sample and a place on every axis."""
        return self.offset(target, self.axes.at(at), n=n)

    def element(self, rows: str, channel: str) -> str:
        """The offset in elements, from that of `rows` in units."""
        return f"{rows} * {self.unit} + {channel} * {self.stride('c')}"

    def pointers(self, rows: str, channel: str) -> str:
        return f"{self.name}_ptr + ({self.element(rows, channel)})"

    def align(self, *sizes: str) -> str:
        """Tells the compiler of aligned, contiguous runs along the last axis, where the planner found them.

        Rounding a multiple of the run down to one changes nothing, and is how the compiler learns of it.
        """
        run, last = f"{self.name.upper()}_RUN", self.axes.last.name
        multiples = [*map(self.stride, ["n", "c", *self.axes.outer.each("{a}")]), *sizes]
        return block(
            f"if {run} > 1:  # channels first, in aligned runs: "
            f"restating that lets accesses be vectorised along {last}",
            f"{self.stride(last)} = 1",
            *(f"{number} = {number} // {run} * {run}" for number in multiples),
        )

    def load(self, pointers: str, mask: str, other: str = "0.0") -> str:
        return f"tl.load({pointers}, {mask}, other={other})"

    def load_box(self, *corner: str) -> str:
        """Through the tensor's descriptor. A coordinate with "{a}" in it stands for one per axis."""
        coordinates = [one for form in corner for one in (self.axes.each(form) if "{a}" in form else [form])]
        return f"{self.name}_boxes.load([{', '.join(coordinates)}])"

    def begin(self) -> str:
        """What must come before any address is formed."""
        return ""

    def read(self, pointers: str, mask: str, n: str, channel: str) -> str:  # noqa: ARG002
        """Loads a tile into a variable named after the operand. `n` and `channel` say what `pointers` point at."""
        return f"{self.name} = {self.load(pointers, mask)}"


class Weight(Access):
    """Its strides are constants. Its dimensions are IN, OUT and the axes."""

    def stride(self, dimension: str) -> str:
        return f"W_STRIDE_{dimension.upper()}"


@dataclass(frozen=True)
class Streamed(Access):
    """On the first axis, the cells of `prefix` come before the operand's own, and count from the prefix's first.

    Each load chooses between two pointers, so the two tensors are never joined in memory.
    """

    sized: bool  # whether the kernel uses the size of the first axis

    @property
    def prefix(self) -> Access:
        return Access("prefix", self.axes)

    def begin(self) -> str:
        a = self.axes.first
        size = f"{self.name}_size_{a}"
        moved = lines(
            f"# The prefix comes first on axis {a}, so {self.name}'s cells count from its end.",
            f"{self.name}_ptr -= prefix_size_{a}.to(INDEX) * {self.stride(a.name)} * {self.unit}",
            f"{size} = {size}.to(INDEX) + prefix_size_{a}" if self.sized else "",
        )
        return moved + "\n"

    def read(self, pointers: str, mask: str, n: str, channel: str) -> str:
        chosen = self.choose(self.name, f"cell_{self.axes.first}", "prefix_ptrs", pointers, mask)
        return lines(self.locate_prefix(self.axes, n, channel), chosen)

    def locate_prefix(self, axes: Axes, n: str, channel: str) -> str:
        """Sets `prefix_ptrs` from the cells on `axes`."""
        cells = self.prefix.offset("prefix_cells", axes.at("cell_{a}"), n=n)
        return lines(cells, f"prefix_ptrs = {self.prefix.pointers('prefix_cells', channel)}")

    def choose(self, value: str, cell: str, prefix_pointers: str, pointers: str, mask: str) -> str:
        """Loads `value` from one tensor or the other. `cell` is the one on the first axis."""
        return lines(
            f"own_ptrs, exists_here = {pointers}, {mask}",
            f"is_before = {cell} < prefix_size_{self.axes.first}",
            "if TWO_LOADS:  # AMD's compiler cannot always choose between pointers into two tensors",
            f"    before = {self.load(prefix_pointers, 'exists_here & is_before')}",
            f"    {value} = tl.where(is_before, before, {self.load('own_ptrs', 'exists_here & ~is_before')})",
            "else:",
            f"    {value} = {self.load(f'tl.where(is_before, {prefix_pointers}, own_ptrs)', 'exists_here')}",
        )
