"""What comes before the sum: an expression over the op's input. It is an epilogue to which the input is the sum."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from convgen.codegen.specs import pointwise
from convgen.codegen.specs.epilogue import SAVED, SUM, Derivative, Epilogue, Operand, in_terms_of
from convgen.codegen.specs.pointwise import GRAD, Term


@dataclass(frozen=True, repr=False)
class Prologue(Epilogue):
    """It has only a formula."""

    @cached_property
    def derivative(self) -> Derivative:
        """From the input, since its own value is never kept."""
        gradients = in_terms_of(SUM, self._gradients())
        return Derivative(SUM if SAVED in pointwise.names(*gradients.values()) else None, gradients, {})

    @cached_property
    def backwards(self) -> dict[bool, "Backwards"]:
        """By whether it sums the operands' gradients too."""
        has_sums = any(one.is_summed for one in self.operands)
        return {sums: Backwards(formula=self.formula, summing=sums and has_sums) for sums in (False, True)}


@dataclass(frozen=True, repr=False)
class Backwards(Epilogue):
    """The derivative of the prologue with this formula, as the epilogue of the input's gradient.

    The op's input is then one more operand, `SAVED`.
    """

    summing: bool = field(kw_only=True)

    @cached_property
    def _slopes(self) -> dict[str, Term]:
        gradients = Prologue(formula=self.formula).derivative.gradients
        return {name: pointwise.substituted(term, {GRAD: SUM}) for name, term in gradients.items()}

    @cached_property
    def expression(self) -> Term:
        return self._slopes[SUM]

    @cached_property
    def sums(self) -> Mapping[Operand, Term]:
        own = self.formula.operands if self.formula and self.summing else ()
        return {one: self._slopes[one.name] for one in own if one.is_summed}

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        read = pointwise.names(self.expression, *self.sums.values())
        known = (Operand(SAVED), *(self.formula.operands if self.formula else ()))
        return tuple(one for one in known if one.name in read)

    @cached_property
    def has_extra(self) -> bool:
        """It runs only where no further derivative is recorded."""
        return False

    @property
    def words(self) -> list[str]:
        return ["back", *super().words, *["sums"] * self.summing]
