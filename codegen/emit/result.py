"""How a kernel writes its result: it takes `acc` through the epilogue, and stores."""

from dataclasses import dataclass

from convgen.codegen.emit import registers, tally
from convgen.codegen.emit.access import Access
from convgen.codegen.emit.boxes import Boxes
from convgen.codegen.emit.pointwise import Printer
from convgen.codegen.emit.text import block, lines
from convgen.codegen.specs.epilogue import PLAIN, SUM, Epilogue


@dataclass(frozen=True)
class Result(Access):
    epilogue: Epilogue = PLAIN
    by_sample: bool = False  # a tile lies within one sample, whose number is `sample`
    stores: bool = True  # else it only tallies
    boxes: Boxes | None = None  # with which it stores tiles by TMA
    holds: bool = False  # `hold` has loaded the operands that vary only by channel

    @property
    def tallies(self) -> tally.Lanes:
        """Those of `store`. A kernel that does not begin and end them cannot have totals."""
        return tally.Lanes(self.epilogue)

    @property
    def products(self) -> str:
        """The type in which a matrix product adds. Only a result of another type can come from 8-bit factors."""
        return "PRODUCTS" if self.epilogue.out_dtype else "SUM"

    def dot(self, factors: str, sums: str = "acc") -> str:
        """An H100 adds FP8 products with fewer digits than float32 has, so each step's are summed by themselves."""
        precise = ", max_num_imprecise_acc=BLOCK_K" if self.epilogue.out_dtype else ""
        return f"tl.dot({factors}, {sums}, input_precision=PRECISION{precise}, out_dtype={self.products})"

    def widen(self, sums: str) -> str:
        """From the products' type to the epilogue's."""
        return f"{sums} = {sums}.to(SUM)" if self.epilogue.out_dtype else ""

    def hold(self) -> str:
        """The compiler would load them again after each store, which might have changed them."""
        names = (one.name for one in self.epilogue.operands if one.per == "channel")
        return lines(*(f"{name}_held = tl.load({_by_channel(name)}, channel_ok).to(SUM)" for name in names))

    def store(self, channel_ok: str | None = "channel_ok") -> str:
        """`n`, the positions, `channel` and `mask` must broadcast against `acc`."""
        return self._finish(self.locate(), channel_ok, self.tallies)

    def store_rows(self) -> str:
        """`store` for a sparse result, at the rows `target`. Its operands lie as it does."""
        tallies = tally.Tile(self.epilogue, "0")
        return lines(
            "y_offsets, mask = target * (GROUPS * OUT) + channel, (target >= 0) & channel_ok",
            "row_ok = target >= 0",
            tallies.begin("(first // BLOCK_M)"),
            self._finish("", "channel_ok", tallies, offsets="y_offsets"),
        )

    def store_tile(self, tile: str = "(tl.program_id(0) // (COLUMN_BLOCKS * GROUPS))", third: str = "") -> str:
        """`store` for a (rows, columns) tile whose rows' positions are vectors, with `row_ok` for those that exist.

        `tile` numbers it among those that tally. `third` names further columns, half as many as `acc` has.
        """
        tallies = tally.Tile(self.epilogue, "1 - ACROSS")
        return lines(
            self.axes.leave_phases("row_ok"),
            "# Neighbouring threads take the last axis of a tile, "
            "so that should be the one along which y is contiguous.",
            "ACROSS: tl.constexpr = 0 if Y_CHANNELS_FIRST else 1",
            "n, row_ok = tl.expand_dims(n, ACROSS), tl.expand_dims(row_ok, ACROSS)",
            *self.axes.each("{a} = tl.expand_dims({a}, ACROSS)"),
            tallies.begin(tile),
            "\n# A large tile is finished in parts, so that its addresses and temporaries fit the registers.",
            lines(registers.halve(third, "BLOCK_M", "BLOCK_N // 2", "HALVINGS - 1"), "last_parts = parts")
            if third
            else "",
            registers.halve("acc", "BLOCK_M", "BLOCK_N", "HALVINGS"),
            "parts += last_parts" if third else "",
            "WIDTH: tl.constexpr = BLOCK_N >> HALVINGS",
            block(
                f"for part in tl.static_range({'3 << (HALVINGS - 1)' if third else '1 << HALVINGS'}):",
                "acc = tl.trans(parts[part]) if Y_CHANNELS_FIRST else parts[part]",
                "column = tl.expand_dims(first_column + part * WIDTH + tl.arange(0, WIDTH), 1 - ACROSS)",
                "channel, channel_ok = group * OUT + column, (column < OUT) | (OUT % BLOCK_N == 0)",
                "mask = row_ok & channel_ok",
                self._finish(self.locate(), "channel_ok", tallies),
            ),
        )

    def locate(self) -> str:
        """Sets `y_offsets`."""
        return lines(self.rows("y_rows"), f"y_offsets = {self.element('y_rows', 'channel')}")

    def _finish(
        self, locate: str, channel_ok: str | None, tallies: tally.Tile | tally.Lanes, offsets: str | None = None
    ) -> str:
        """`offsets` are those of an operand's elements, where they are already known."""
        epilogue = self.epilogue

        def load(name: str) -> tuple[str, str]:
            finding, per, access = "", epilogue.operand(name).per, Access(name, self.axes)
            if per == "channel" and self.holds:
                return "", f"{name}_held"
            if per == "channel":
                arguments = [_by_channel(name), channel_ok]
            elif offsets:
                arguments = [f"{name}_ptr + {offsets}", "mask"]
            elif per == "sample":
                n, mask = ("sample", channel_ok) if self.by_sample else ("n", "mask")
                arguments = [access.pointers(f"{n} * {access.stride('n')}", "channel"), mask]
            else:
                finding, arguments = access.rows(f"{name}_rows"), [access.pointers(f"{name}_rows", "channel"), "mask"]
            return finding, f"tl.load({', '.join(filter(None, arguments))}).to(SUM)"

        printer = Printer([epilogue.expression, *epilogue.sums.values()], {SUM: "acc"}, load, "acc")
        total = printer.value(epilogue.total)  # first, so that its addresses and the result's need not both be held
        for plane, term in enumerate(epilogue.sums.values()):
            printer.add(tallies.add(plane, printer.value(term)))
        printer.add(locate)
        if epilogue.has_extra:
            absent = f"preactivation_{'boxes' if self.boxes else 'ptr'}"
            printer.add(
                block(f"if {absent} is not None:  # a backward pass will follow", self._put("preactivation", total))
            )
        result = printer.value(epilogue.expression)
        printer.add(self._put("y", result) * self.stores)
        printer.add(tallies.moments(result) if epilogue.moments else "")
        return printer.text()

    def _put(self, name: str, value: str) -> str:
        if self.boxes:
            return self.boxes.store(name, "first_channel + part * WIDTH", value)
        return f"tl.store({name}_ptr + y_offsets, {value}, mask)"


def _by_channel(name: str) -> str:
    return f"{name}_ptr + channel * {name.upper()}_STRIDE"
