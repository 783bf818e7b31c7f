"""How a kernel takes the cells that it has loaded through the prologue. Padding comes after that, so it stays zero."""

from dataclasses import dataclass

from convgen.codegen.emit.access import Access
from convgen.codegen.emit.axes import Axes
from convgen.codegen.emit.pointwise import Printer
from convgen.codegen.emit.text import lines
from convgen.codegen.specs.epilogue import SUM, Operand
from convgen.codegen.specs.prologue import Prologue


@dataclass(frozen=True)
class Entering:
    """With no prologue, it is false and adds nothing."""

    prologue: Prologue | None
    axes: Axes

    def __bool__(self) -> bool:
        return self.prologue is not None

    def zeros(self, dtype: str = "SUM") -> str:
        """The sums of a matrix product whose rows are those of `x`."""
        if not self:
            return f"acc = tl.zeros((BLOCK_M, BLOCK_N), {dtype})"
        return lines(
            "# The prologue leaves x in registers. As a left operand, the next step would overwrite it there while",
            "# the product still runs. A right one goes through shared memory, so the transpose is computed.",
            f"acc = tl.zeros((BLOCK_N, BLOCK_M), {dtype})",
        )

    def factors(self, other: str) -> str:
        return f"{other}.trans(), x.trans()" if self else f"x, {other}"

    def turn_back(self) -> str:
        return "acc = acc.trans()" if self else ""

    def tile(self, mask: str, n: str, channel: str, cells_exist: bool = False) -> str:
        """Changes the tile `x`, whose place on each axis is `cell_h` and so on.

        With `cells_exist`, only its channels can lie outside the tensor.
        """
        if not self:
            return ""
        return lines(
            self.operands(n, channel, mask, cells_exist),
            self.value("x"),
            f"x = tl.where({mask}, entered, 0.0).to(x.dtype)",
        )

    def operands(self, n: str, channel: str, mask: str = "", cells_exist: bool = False) -> str:
        """Loads each into a variable of its name. Without `mask`, none may vary in space."""
        own = self.prologue.operands if self.prologue else ()
        return lines(*(self._load(one, n, channel, mask, cells_exist) for one in own))

    def value(self, source: str) -> str:
        """Sets `entered`."""
        assert self.prologue is not None
        variables = {SUM: "entered"} | {one.name: one.name for one in self.prologue.operands}
        printer = Printer([self.prologue.expression], variables, lambda name: ("", name), "entered")
        printer.add(f"entered = {source}.to(SUM)")
        result = printer.value(self.prologue.expression)
        return lines(printer.text(), f"entered = {result}" * (result != "entered"))

    def _load(self, one: Operand, n: str, channel: str, mask: str, cells_exist: bool) -> str:
        name, access, finding = one.name, Access(one.name, self.axes), ""
        if one.per == "channel":
            arguments = f"{name}_ptr + {channel} * {name.upper()}_STRIDE, {channel} < GROUPS * IN"
        elif one.per == "sample":
            pointers = access.pointers(f"{n} * {access.stride('n')}", channel)
            arguments = f"{pointers}, ({n} < batch) & ({channel} < GROUPS * IN)"
        else:
            finding = access.rows(f"{name}_rows", "cell_{a}", n)
            arguments = f"{access.pointers(f'{name}_rows', channel)}, {mask}"
            if one.per == "position":
                arguments = f"{name}_ptr + {name}_rows * {access.unit}" + f", {mask}" * (not cells_exist)
        return lines(finding, f"{name} = tl.load({arguments}).to(SUM)")
