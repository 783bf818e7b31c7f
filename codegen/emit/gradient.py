"""How the helper that starts a backward pass takes a tile of `grad` back through the epilogue."""

from dataclasses import dataclass

from convgen.codegen.emit.pointwise import Printer
from convgen.codegen.emit.text import block, lines
from convgen.codegen.specs.epilogue import SAVED, SUM, Epilogue
from convgen.codegen.specs.pointwise import GRAD


@dataclass(frozen=True)
class Gradient:
    """Addends have the sum's gradient, so the kernel is the same with and without them."""

    epilogue: Epilogue

    @property
    def changes(self) -> bool:
        """Whether the sum's gradient is another than the one that arrives."""
        return self.epilogue.derivative.gradients[SUM] != GRAD or bool(self.epilogue.out_dtype)

    @property
    def by_sample(self) -> bool:
        """Whether each program keeps to one sample, so that it can load and sum what has a value for each."""
        derivative = self.epilogue.derivative
        names = {*derivative.reads, *derivative.gradients} - {SUM, SAVED}
        return any(self.epilogue.operand(name).per == "sample" for name in names)

    @property
    def saves(self) -> bool:
        return self.epilogue.derivative.saved is not None

    @property
    def summed(self) -> list[str]:
        """The operands whose gradients have sums of their own."""
        return self._sources(summed=True)

    def sums(self) -> str:
        return lines(*(f"{name}_acc = tl.zeros((BLOCK_C, BLOCK_ROWS), SUM)" for name in self.summed))

    def tile(self) -> str:
        """Loads a tile, stores the gradients that are whole tensors, and adds to the sums."""
        gradients = self.epilogue.derivative.gradients
        stored = self._sources(summed=False)
        roots = (gradients[name] for name in (SUM, *self.summed, *stored))
        printer = Printer(roots, {GRAD: GRAD, SAVED: SAVED}, self._load, GRAD)
        for name in (GRAD, SAVED) if self.saves else (GRAD,):
            printer.add(_offsets("offsets", name), f"{name} = tl.load({name}_ptr + offsets, mask, other=0.0).to(SUM)")
        if not self.saves and (self.changes or stored):  # else all results lie as the saved value does
            printer.add(_offsets("offsets", "result"))
        for name in stored:
            store = f"tl.store({name}_grad_ptr + offsets, {printer.value(gradients[name])}, mask)"
            printer.add(block(f"if {name}_grad_ptr is not None:", store))
        for name in self.summed:
            printer.add(f"{name}_acc += {self._masked(printer.value(gradients[name]))}")
        grad = printer.value(gradients[SUM])
        printer.add(f"tl.store(result_ptr + offsets, {grad}, mask)" * self.changes, f"acc += {self._masked(grad)}")
        return printer.text()

    def _sources(self, summed: bool) -> list[str]:
        derivative = self.epilogue.derivative
        trained = (one for one in self.epilogue.operands if one.name in derivative.gradients)
        names = (derivative.source(one.name) for one in trained if one.is_summed == summed)
        own = (name for name in dict.fromkeys(names) if name != SUM)
        return [name for name in own if summed or derivative.gradients[name] != GRAD]

    def _masked(self, value: str) -> str:
        """Past the tensor's end, a user's formula may give anything."""
        return f"tl.where(mask, {value}, 0.0)" if self.epilogue.formula or self.epilogue.moments else value

    def _load(self, name: str) -> tuple[str, str]:
        if self.epilogue.operand(name).per_channel:
            return "", f"tl.load({name}_ptr + c * {name.upper()}_STRIDE, c < CHANNELS).to(SUM)"
        if self.epilogue.operand(name).per == "sample":
            offsets = f"n * {name}_stride_n * {name.upper()}_UNIT + c * {name}_stride_c"
            return "", f"tl.load({name}_ptr + ({offsets}), c < CHANNELS).to(SUM)"
        return _offsets(f"{name}_offsets", name), f"tl.load({name}_ptr + {name}_offsets, mask).to(SUM)"


def _offsets(target: str, name: str) -> str:
    return f"{target} = (n * {name}_stride_n + w * {name}_stride_w) * {name.upper()}_UNIT + c * {name}_stride_c"
