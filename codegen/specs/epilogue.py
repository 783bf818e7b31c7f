"""What follows the sum inside a kernel: one expression over named operands, and its derivative.

A bias, a residual and an activation are parts of it. Schedules and kernels see only `expression` and `operands`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from convgen.codegen.specs import pointwise
from convgen.codegen.specs.functions import FUNCTIONS
from convgen.codegen.specs.pointwise import GRAD, Pointwise, Term

ACTIVATIONS = tuple(name for name, row in FUNCTIONS.items() if row.is_activation)
OWN = "operand"  # starts the name of a formula's operand, both in a pass and in a call
OPERANDS = f"{OWN}s."
_WORDS = {"+": "add", "-": "sub", "*": "mul", "/": "div", "**": "pow"}
SUM, SAVED = "y", "saved"  # in expressions: the convolution's own value, and what the forward pass kept


@dataclass(frozen=True)
class Activation:
    name: str
    parameter: float | None = None

    @property
    def plain(self) -> str | list[str | float]:
        """As a spec file writes it."""
        if self.parameter is None or self.parameter == FUNCTIONS[self.name].number:
            return self.name
        return [self.name, self.parameter]


@dataclass(frozen=True)
class Operand:
    """A tensor that the epilogue reads. Passes get it as (channels,), or else broadcast to the result's shape."""

    name: str
    per_channel: bool = False


@dataclass(frozen=True)
class Formula:
    """A user's own expression. Its operands are numbered, so that no name of a user's gets into a kernel."""

    expression: Term
    operands: tuple[Operand, ...]
    frozen: bool = False  # its operands need no gradients, so the derivative may do with less
    text: str = field(default="", repr=False, compare=False)


@dataclass(frozen=True)
class Derivative:
    """In `GRAD`, `SAVED` and the operands."""

    saved: Term | None  # the one part of the expression that the forward pass must keep
    gradients: Mapping[str, Term]  # of `SUM` and of each operand
    of_saved: Mapping[str, Term]  # the same, for a gradient that arrives at a saved value other than the result

    @cached_property
    def reads(self) -> list[str]:
        return [name for name in pointwise.names(*self.gradients.values(), *self.of_saved.values()) if name != GRAD]

    def source(self, name: str) -> str:
        """The first that has the same gradient. What is only added shares the sum's."""
        return next(other for other in (SUM, *self.gradients) if self.gradients[other] == self.gradients[name])


@dataclass(frozen=True, repr=False)
class Epilogue:
    """activation(formula(sum + bias + residual))."""

    bias: bool = False
    residual: bool = False
    activation: Activation | None = None
    formula: Formula | None = None

    def __repr__(self) -> str:
        """Tuning keys of 0.1.0 hash this text, and knew no formula."""
        formula = f", formula={self.formula}" if self.formula else ""
        return f"Epilogue(bias={self.bias}, residual={self.residual}, activation={self.activation}{formula})"

    @cached_property
    def addends(self) -> tuple[Operand, ...]:
        return (Operand("bias", per_channel=True),) * self.bias + (Operand("residual"),) * self.residual

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        return self.addends + (self.formula.operands if self.formula else ())

    def operand(self, name: str) -> Operand:
        return next(one for one in self.operands if one.name == name)

    @cached_property
    def total(self) -> Term:
        """The sum with the addends: what a formula calls y."""
        total: Term = SUM
        for operand in self.addends:
            total = pointwise.apply("+", total, operand.name)
        return total

    @cached_property
    def expression(self) -> Term:
        value = pointwise.substituted(self.formula.expression, {SUM: self.total}) if self.formula else self.total
        if not self.activation:
            return value
        number = () if self.activation.parameter is None else (self.activation.parameter,)
        return pointwise.apply(self.activation.name, value, *number)

    @property
    def only_adds(self) -> bool:
        return not (self.activation or self.formula)

    @cached_property
    def derivative(self) -> Derivative:
        """From the result if that is enough, and else from the total.

        A value between the two would spare some work, but it may not survive being stored in 16 bits.
        """
        gradients = pointwise.gradients(self.expression)
        for operand in self.formula.operands if self.formula and self.formula.frozen else ():
            del gradients[operand.name]
        if SUM not in pointwise.names(*gradients.values()):
            return Derivative(None, gradients, {})
        from_result = _in_terms_of(self.expression, gradients)
        if SUM not in pointwise.names(*from_result.values()):
            return Derivative(self.expression, from_result, {})
        return Derivative(self.total, _in_terms_of(self.total, gradients), pointwise.gradients(self.total))

    def training(self, names: Iterable[str]) -> "Epilogue":
        """As a backward pass sees it, if only the tensors of those names need gradients."""
        return self if not self.formula or any(name.startswith(OWN) for name in names) else self._frozen

    @cached_property
    def _frozen(self) -> "Epilogue":
        """Itself, unless that spares the extra."""
        frozen = replace(self, formula=self.formula and replace(self.formula, frozen=True))
        return frozen if self.has_extra and not frozen.has_extra else self

    @cached_property
    def has_extra(self) -> bool:
        """Whether a backward pass needs a value besides the result."""
        return self.derivative.saved not in (None, self.expression)

    @property
    def words(self) -> list[str]:
        """For a kernel's name."""
        parts = pointwise.terms(self.formula.expression) if self.formula else []
        functions = dict.fromkeys(part.function for part in parts if isinstance(part, Pointwise) and not part.is_test)
        own = [_WORDS.get(name.partition(" ")[0], name) for name in functions if name != pointwise.CONSTANT]
        return [*(one.name for one in self.addends), *own[:4], *([self.activation.name] if self.activation else [])]


PLAIN = Epilogue()


def _in_terms_of(saved: Term, gradients: Mapping[str, Term]) -> dict[str, Term]:
    return {name: pointwise.substituted(term, {saved: SAVED}) for name, term in gradients.items()}


def argument(name: object) -> str:
    """A user's operand among a call's tensors, where it must not meet "bias" or "weight"."""
    return f"{OPERANDS}{name}"
