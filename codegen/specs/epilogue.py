"""What follows the sum inside a kernel: one expression over named operands, and its derivative.

A bias, a residual and an activation are parts of it. Schedules and kernels see only `expression` and `operands`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

from convgen.codegen.specs import pointwise
from convgen.codegen.specs.functions import FUNCTIONS, NARROW
from convgen.codegen.specs.pointwise import GRAD, Pointwise, Term

ACTIVATIONS = tuple(name for name, row in FUNCTIONS.items() if row.is_activation)
OWN, EARLY = "operand", "prologue"  # they start a pass's names for the operands of an epilogue and of a prologue
OPERANDS = f"{OWN}s."  # and this one a call's
_WORDS = {"+": "add", "-": "sub", "*": "mul", "/": "div", "**": "pow"}
SUM, SAVED = "y", "saved"  # in expressions: the convolution's own value, and what the forward pass kept
OUTCOME = "outcome"  # the result, where the derivative needs it besides `SAVED`
MOMENTS = {"batch": "channel", "instance": "sample"}  # with what each has one value per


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
    """A tensor that an expression reads. It has one value `per`:

    - "channel". Passes get it as (channels,).
    - "sample", and channel. Passes get it as (batch, channels, 1, ...).
    - "position", in each sample, or "cell". Passes get those broadcast to the whole shape.
    """

    name: str
    per: str = "cell"

    @property
    def per_channel(self) -> bool:
        return self.per == "channel"

    @property
    def is_summed(self) -> bool:
        """Whether kernels add up its gradient. Any other's they write whole."""
        return self.per in ("channel", "sample")

    def shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return {"channel": whole[1:2], "sample": (*whole[:2], *[1] * len(whole[2:]))}.get(self.per, whole)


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
    """activation(formula(sum + bias + residual)), in `out_dtype`, and that result's `moments`."""

    bias: bool = False
    residual: bool = False
    activation: Activation | None = None
    formula: Formula | None = None
    moments: str | None = None
    out_dtype: str | None = None

    def __repr__(self) -> str:
        """Tuning keys of 0.1.0 hash this text, and knew only the first three."""
        shown = (one.name for index, one in enumerate(fields(self)) if index < 3 or getattr(self, one.name))
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    @cached_property
    def addends(self) -> tuple[Operand, ...]:
        return (Operand("bias", "channel"),) * self.bias + (Operand("residual"),) * self.residual

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        return self.addends + (self.formula.operands if self.formula else ())

    def operand(self, name: str) -> Operand:
        """Also one that only the derivative reads."""
        of_moments = (Operand(one, MOMENTS[self.moments or "batch"]) for one in ("mean", "mean_grad", "variance_grad"))
        return next(one for one in (*self.operands, *of_moments, Operand(OUTCOME)) if one.name == name)

    @property
    def sums(self) -> Mapping[Operand, Term]:
        """What a kernel adds up beside its result, over the cells that share a value of that operand."""
        return {}

    @property
    def planes(self) -> int:
        """How many numbers a tile tallies for each channel. For moments: a count, a sum and squared deviations."""
        return 3 if self.moments else len(self.sums)

    @property
    def tallies_samples(self) -> bool:
        """Whether each sample has totals of its own."""
        return self.moments == "instance" or any(one.per == "sample" for one in self.sums)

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
        if self.activation:
            number = () if self.activation.parameter is None else (self.activation.parameter,)
            value = pointwise.apply(self.activation.name, value, *number)
        return pointwise.apply(f"as {self.out_dtype}", value) if self.narrows else value

    @property
    def narrows(self) -> bool:
        """To 8 bits. Such a result has no gradient."""
        return self.out_dtype in NARROW

    @property
    def stored_dtype(self) -> str | None:
        return NARROW.get(self.out_dtype or "", self.out_dtype)

    @property
    def only_adds(self) -> bool:
        return not (self.activation or self.formula or self.moments or self.out_dtype)

    @cached_property
    def without_moments(self) -> "Epilogue":
        return replace(self, moments=None) if self.moments else self

    @cached_property
    def of_total(self) -> "Epilogue":
        """What follows the bias."""
        return replace(self, bias=False)

    @cached_property
    def slope(self) -> Term:
        """`GRAD` taken back through that, for a pass that has the total itself as `SUM`."""
        return pointwise.gradients(self.of_total.expression)[SUM]

    @cached_property
    def derivative(self) -> Derivative:
        """From the result if that is enough, and else from the total.

        A value between the two would spare some work, but it may not survive being stored in 16 bits. Nor may a
        result of another type keep all that the derivative needs.
        """
        if self.moments:
            return _with_moments(self.without_moments.derivative, self.expression)
        gradients = self._gradients()
        if SUM not in pointwise.names(*gradients.values()):
            return Derivative(None, gradients, {})
        from_result = in_terms_of(self.expression, gradients)
        if SUM not in pointwise.names(*from_result.values()) and not self.out_dtype:
            return Derivative(self.expression, from_result, {})
        return Derivative(self.total, in_terms_of(self.total, gradients), pointwise.gradients(self.total))

    def _gradients(self) -> dict[str, Term]:
        gradients = pointwise.gradients(self.expression)
        for operand in self.formula.operands if self.formula and self.formula.frozen else ():
            del gradients[operand.name]
        return gradients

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
        kinds = {one.per for one in self.formula.operands} if self.formula else set()
        own = [*own[:4], *(f"by_{per}" for per in ("sample", "position") if per in kinds)]
        last = (
            self.activation.name if self.activation else None,
            self.out_dtype,
            self.moments and f"{self.moments}_moments",
        )
        return [*(one.name for one in self.addends), *own, *filter(None, last)]


PLAIN = Epilogue()


def _with_moments(plain: Derivative, expression: Term) -> Derivative:
    """Each cell has a share in its mean and variance. Their gradients come divided by the count of cells."""
    saved = plain.saved or expression
    apply = pointwise.apply
    deviation = apply("-", SAVED if saved == expression else OUTCOME, "mean")
    spread = apply("*", "variance_grad", apply("*", deviation, 2.0))
    # A variance that nothing uses has a gradient of zero, which must not turn an infinite cell into NaN.
    unless_unused = apply("where", apply("==", "variance_grad", 0.0), "variance_grad", spread)
    spread = apply("where", apply("==", apply("-", deviation, deviation), 0.0), spread, unless_unused)
    arriving: dict[Term, Term] = {GRAD: apply("+", GRAD, apply("+", "mean_grad", spread))}
    gradients = {name: pointwise.substituted(term, arriving) for name, term in plain.gradients.items()}
    return Derivative(saved, gradients, plain.of_saved)


def in_terms_of(saved: Term, gradients: Mapping[str, Term]) -> dict[str, Term]:
    return {name: pointwise.substituted(term, {saved: SAVED}) for name, term in gradients.items()}


def argument(name: object) -> str:
    """A user's operand among a call's tensors, where it must not meet "bias" or "weight"."""
    return f"{OPERANDS}{name}"
