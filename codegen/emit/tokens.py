"""How the sequence kernels hold a row's tokens: as a tuple, with one vector of lanes for each token."""

from dataclasses import dataclass

from convgen.codegen.emit import registers
from convgen.codegen.emit.access import Access
from convgen.codegen.emit.axes import Axes
from convgen.codegen.emit.pointwise import Printer
from convgen.codegen.emit.text import block, linear, lines
from convgen.codegen.specs.epilogue import SUM, Epilogue
from convgen.codegen.specs.pointwise import GRAD, Term

_SIGMOID = "tl.sigmoid(acc)"


@dataclass(frozen=True)
class Tokens:
    """A lane has RUN tokens from `start` on. The tuple of a tensor `x` is `x_cells`.

    Where tokens are contiguous, X_PIECE of them are one access, which is taken apart in registers.
    """

    axes: Axes
    epilogue: Epilogue

    @property
    def taps(self) -> int:
        return self.axes.last.size

    @property
    def kept(self) -> int:
        """The tokens before its own that a result needs."""
        return self.axes.last.extent - 1

    @property
    def tap(self) -> str:
        """How many tokens the current tap lies after the first."""
        return linear(("tap", self.axes.last.dilation))

    @property
    def entry(self) -> str:
        """The current tap's place in the weight."""
        return f"({self.taps - 1} - tap)" if self.axes.flip else "tap"

    def align(self, *names: str, size: str = "length") -> str:
        return lines(*(Access(name, self.axes).align(*[size] * bool(size)) for name in names))

    def locate(self, name: str, n: str = "n") -> str:
        """Sets the pointers to each lane's token 0."""
        tensor = Access(name, self.axes)
        row = f"{n} * {tensor.stride('n')}"
        return f"{name}_ptrs = {f'ids_ptr + {row}' if name == 'ids' else tensor.pointers(row, 'channel')}"

    def at(self, name: str, token: str) -> str:
        return f"{name}_ptrs + {token} * {name}_stride_w * {name.upper()}_UNIT"

    def read(self, name: str, behind: int = 0, ahead: int = 0) -> str:
        """With so many tokens on either side of the run. Outside the row, a value is zero and an id is padding."""
        ok, other = ("row_ok", "-1") if name == "ids" else ("exists", "0.0")
        inside = "(token.to(UNSIGNED) < length)"
        span = _Span("start", behind, linear("RUN", ahead), f"{ok} & {inside}", f"{ok}[:, None] & {inside}")
        return lines(self.locate(name), self._read(name, span, other))

    def read_all(self, name: str, count: object, ok: str) -> str:
        """All `count` tokens of a short tensor, whose pointers are set."""
        return self._read(name, _Span(None, 0, str(count), ok, f"{ok}[:, None]"), "0.0")

    def write(self, name: str) -> str:
        span = _Span("start", 0, "RUN", "exists & (token < length)", "exists[:, None] & (token < length)")
        return lines(self.locate(name), self._write(name, f"{name}_cells", span))

    def write_all(self, name: str, cells: str, count: str, ok: str) -> str:
        return self._write(name, cells, _Span(None, 0, count, ok, f"{ok}[:, None]"))

    def take_prefix(self, count: int, ids: bool) -> str:
        """Puts the prefix before a row's first run, which has `count` cells beside its own."""
        earlier = f"tl.load({self.at('prefix', 'entry')}, exists & (start == 0) & (entry >= 0), other=0.0)"
        return lines(
            self.locate("prefix"),
            "joined, joined_ids = (), ()" if ids else "joined = ()",
            block(
                f"for j in tl.static_range({self.kept}):",
                f"entry = prefix_size_w.to(INDEX) + (j - {self.kept})",
                f"joined += (tl.where(start == 0, {earlier}.to(SUM), x_cells[j]),)",
                f"joined_ids += (tl.where(start == 0, ids_cells[{self.kept}], ids_cells[j]),)" * ids,
            ),
            block(
                f"for j in tl.static_range({self.kept}, {linear('RUN', count)}):",
                "joined += (x_cells[j],)",
                "joined_ids += (ids_cells[j],)" * ids,
            ),
            "x_cells, ids_cells = joined, joined_ids" if ids else "x_cells = joined",
        )

    def total(self, ids: bool, at: str | None = "r") -> str:
        """Sets `acc` to the sum whose first tap meets the cell `at`."""
        product = f"x_cells[{linear(at, self.tap)}] * weight_cells[{self.entry}]"
        is_own = f"ids_cells[r + {self.tap}] == ids_cells[{linear('r', self.kept)}]"
        own = f"x_cells[{linear(at, self.kept)}] * weight_cells[{0 if self.axes.flip else self.taps - 1}]"
        earlier = block(
            f"for tap in tl.static_range({self.taps - 1}):",
            f"acc = tl.where({is_own}, acc + {product}, acc)" if ids else f"acc += {product}",
        )
        return lines(f"acc = {own}{' + bias' * self.epilogue.bias}", earlier * (self.taps > 1))

    def weights(self) -> str:
        """Sets `weight_cells` and `bias`, ahead of a loop."""
        load = f"tl.load({self.at('weight', 'tl.cast(tap, INDEX)')}, channel_ok, other=0.0)"
        return lines(
            "weight_ptrs, weight_cells = weight_ptr + channel * weight_stride_c, ()",
            block(f"for tap in tl.static_range({self.taps}):", f"weight_cells += ({load}.to(SUM),)"),
            self.bias(),
        )

    def bias(self) -> str:
        return "bias = tl.load(bias_ptr + channel * BIAS_STRIDE, channel_ok, other=0.0).to(SUM)" * self.epilogue.bias

    def activate(self) -> str:
        """Takes `acc` through the activation."""
        return _printed(self.epilogue.of_total.expression, "acc")

    def back(self) -> str:
        """Takes `grad` back through the activation at `acc`."""
        return _printed(self.epilogue.slope, GRAD)

    def _read(self, name: str, span: "_Span", other: str) -> str:
        piece, cells, rows = f"{name.upper()}_PIECE", f"{name}_cells", "BLOCK_RUNS" if name == "ids" else "BLOCK"
        first = f"-(({span.behind - 1} + {piece}) // {piece} * {piece})" if span.behind else "0"
        keep = f"{cells} += (parts[j].reshape({rows}),)"
        is_wanted = [f"at + j >= {-span.behind}"] * bool(span.behind)
        is_wanted += [f"at + j < {span.end}"] * span.end.startswith("RUN +")
        return lines(
            f"{cells} = ()",
            block(
                f"if {piece} > 1:",
                block(
                    f"for at in tl.static_range({first}, {span.end}, {piece}):",
                    span.piece(piece),
                    f"piece = tl.load({name}_ptrs[:, None] + token, {span.piece_mask}, other={other})",
                    "" if name == "ids" else registers.widen("piece"),
                    registers.halve("piece" if name == "ids" else "piece.to(SUM)", rows, piece, _bits(name)),
                    block(
                        f"for j in tl.static_range({piece}):",
                        block(f"if {' and '.join(is_wanted)}:", keep) if is_wanted else keep,
                    ),
                ),
            ),
            block(
                "else:",
                block(
                    f"for at in tl.static_range({-span.behind}, {span.end}):",
                    span.token,
                    f"value = tl.load({self.at(name, 'token')}, {span.mask}, other={other})",
                    f"{cells} += (value,)" if name == "ids" else registers.append_widened(cells),
                ),
            ),
        )

    def _write(self, name: str, cells: str, span: "_Span") -> str:
        piece = f"{name.upper()}_PIECE"
        return lines(
            block(
                f"if {piece} > 1:",
                block(
                    f"for at in tl.static_range(0, {span.end}, {piece}):",
                    registers.join(cells, piece, _bits(name), "at + r"),
                    span.piece(piece),
                    f"tl.store({name}_ptrs[:, None] + token, parts[0], {span.piece_mask})",
                ),
            ),
            block(
                "else:",
                block(
                    f"for at in tl.static_range({span.end}):",
                    span.token,
                    f"tl.store({self.at(name, 'token')}, {cells}[at], {span.mask})",
                ),
            ),
        )


@dataclass(frozen=True)
class _Span:
    """The tokens from `behind` before `start` up to `end` after it. With no start, they count from the row's."""

    start: str | None
    behind: int
    end: str
    mask: str
    piece_mask: str

    @property
    def token(self) -> str:
        return f"token = {f'{self.start} + at' if self.start else 'tl.cast(at, INDEX)'}"

    def piece(self, size: str) -> str:
        return f"token = {linear(self.start and f'{self.start}[:, None]', 'at', f'tl.arange(0, {size})[None, :]')}"


def _bits(name: str) -> str:
    return f"{name.upper()}_PIECE_BITS"


def _printed(term: Term, target: str) -> str:
    printer = Printer([term], {SUM: "acc", GRAD: GRAD}, lambda name: ("", name), target)
    value = printer.value(term)
    text = lines(printer.text(), f"{target} = {value}" * (value != target))
    if _SIGMOID not in text:
        return text
    # These kernels have few instructions to spare for each byte.
    root = "root = tl.rsqrt(1 + tl.exp2(acc * -1.4426950408889634))  # squared, the sigmoid in half of the instructions"
    return lines(root, text.replace(f"= {_SIGMOID}", "= root * root").replace(_SIGMOID, "(root * root)"))
