"""Pointwise expressions as frozen trees, and their derivatives."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

from convgen.codegen.specs.functions import FUNCTIONS

CONSTANT = "constant"  # the function that makes a tensor of a number
GRAD = "grad"  # in a derivative, the gradient that arrives
PARAMETER = re.compile(r"\b(?:grad|a|b|c|result)\b")


@dataclass(frozen=True)
class Pointwise:
    """A function of `FUNCTIONS` applied to terms, or with `slope` one of that function's slopes."""

    function: str
    arguments: tuple["Term", ...]  # for `parameters`, in their order
    slope: str | None = None  # its formula
    _hash: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # A derivative has each subtree many times over.
        object.__setattr__(self, "_hash", hash((self.function, self.arguments, self.slope)))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Pointwise, (self.function, self.arguments, self.slope)  # another process hashes text otherwise

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names that its formula has for its arguments."""
        return _parameters(self.slope) if self.slope else tuple("abc"[: len(self.arguments)])

    @property
    def is_test(self) -> bool:
        return self.function != CONSTANT and FUNCTIONS[self.function].is_test

    def back(self, index: int, grad: "Term") -> "Term | None":
        """`grad` taken back to one argument, if any of it gets there."""
        if self.function == CONSTANT:
            return None
        row, number = FUNCTIONS[self.function], self.arguments[-1]
        keeps_sign = row.from_result and index == 0 and isinstance(number, float) and number >= 0
        slope = row.from_result if keeps_sign else row.slopes[index]
        if slope is None or slope == GRAD:
            return slope and grad
        known = {GRAD: grad, "result": self, **dict(zip(self.parameters, self.arguments, strict=True))}
        return _shared(Pointwise(self.function, tuple(known[name] for name in _parameters(slope)), slope))


Term = Pointwise | str | float  # text names a tensor


def apply(function: str, *arguments: Term) -> Pointwise:
    return _shared(Pointwise(function, arguments))


@lru_cache(maxsize=2**16)
def _shared(node: Pointwise) -> Pointwise:
    """Equal trees are then mostly one object, and compare without being walked."""
    return node


def terms(*roots: Term) -> list[Term]:
    """Every part of them once, each after its own parts."""
    found: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in found:
            for argument in term.arguments if isinstance(term, Pointwise) else ():
                visit(argument)
            found[term] = None

    for root in roots:
        visit(root)
    return list(found)


def names(*roots: Term) -> list[str]:
    """The tensors that they read."""
    return [term for term in terms(*roots) if isinstance(term, str)]


def substituted(root: Term, changes: Mapping[Term, Term]) -> Term:
    new = dict(changes)
    for term in terms(root):
        if isinstance(term, Pointwise) and term not in new:
            arguments = tuple(new.get(argument, argument) for argument in term.arguments)
            new[term] = _shared(replace(term, arguments=arguments))
    return new.get(root, root)


def gradients(root: Term) -> dict[str, Term]:
    """For each tensor that it reads, `GRAD` taken back to that one, cell by cell."""
    arriving: defaultdict[Term, list[Term]] = defaultdict(list, {root: [GRAD]})
    for term in reversed(terms(root)):
        if isinstance(term, Pointwise) and arriving[term]:
            grad = _sum(arriving[term])
            for index, argument in enumerate(term.arguments):
                if not isinstance(argument, float) and (share := term.back(index, grad)):
                    arriving[argument].append(share)
    zero = Pointwise("round", (GRAD,), "tl.zeros_like(grad)")
    return {name: _sum(arriving[name] or [zero]) for name in names(root)}


def _sum(parts: list[Term]) -> Term:
    """In halves, which keeps the tree shallow."""
    half = len(parts) // 2
    return apply("+", _sum(parts[:half]), _sum(parts[half:])) if half else parts[0]


def _parameters(slope: str) -> tuple[str, ...]:
    used = PARAMETER.findall(re.sub("#.*", "", slope))
    return tuple(name for name in (GRAD, "a", "b", "c", "result") if name in used)
