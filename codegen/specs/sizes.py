"""A size that stands for any value. Planning on it gives a launch's numbers as formulas.

Arithmetic is exact. A question gets the answer for a large size with no special property: two formulas differ unless
they are the same, a division leaves a remainder, and an order is that of the examples.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import total_ordering
from typing import Any


@dataclass(frozen=True)
class Factor:
    """A name, a sum in brackets, or one of "//", "cdiv", "%" and "max" on two numbers."""

    kind: str
    parts: tuple[Any, ...]
    example: int = field(compare=False, repr=False)


Terms = Mapping[tuple[Factor, ...], int]  # each product with its coefficient. The empty one is the constant


@total_ordering
class Size:
    """A sum of products. One that comes to a constant is an int instead."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.example = sum(count * math.prod(one.example for one in product) for product, count in terms.items())

    @staticmethod
    def named(name: str, example: int) -> Any:
        return _of(Factor("name", (name,), example))

    def __add__(self, other: Any) -> Any:
        if isinstance(other, float):
            return self.example + other
        total = Counter(self.terms)
        total.update(_terms(other))
        return _sum(total)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, float):
            return self.example * other
        if not isinstance(other, Size):
            return _sum({product: count * other for product, count in self.terms.items()})
        (first, left), (second, right) = self.as_product(), other.as_product()
        return Size({tuple(sorted(first + second, key=repr)): left * right})

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _quotient(other, self)

    def __mod__(self, other: Any) -> Any:
        return _remainder(self, other)

    def __rmod__(self, other: Any) -> Any:
        return _remainder(other, self)

    def __abs__(self) -> Any:
        return at_least(self, -self)

    def __truediv__(self, other: Any) -> float:
        """Floats serve only estimates."""
        return self.example / float(other)

    def __rtruediv__(self, other: float) -> float:
        return other / self.example

    def __float__(self) -> float:
        return float(self.example)

    def __round__(self) -> Any:
        return self

    def bit_length(self) -> int:
        """For the side of a tile, which suits any size."""
        return self.example.bit_length()

    def __index__(self) -> int:
        """What `math.gcd` asks for: the greatest number that divides every value."""
        return math.gcd(*self.terms.values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and dict(self.terms) == dict(other.terms)

    def __lt__(self, other: Any) -> bool:
        return bool(self.example < _example(other))

    def __gt__(self, other: Any) -> bool:
        return bool(self.example > _example(other))

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __repr__(self) -> str:
        return text(self)

    def as_product(self) -> tuple[tuple[Factor, ...], int]:
        """A sum stays in brackets, so that formulas do not grow."""
        if len(self.terms) == 1:
            return next(iter(self.terms.items()))
        shared = self.__index__() * (-1 if _falls(self) else 1)
        inner = Size({product: count // shared for product, count in self.terms.items()})
        return (Factor("sum", (inner,), inner.example),), shared


def at_least(number: Any, bound: Any) -> Any:
    """`max`, for where the choice decides a value and not just the speed."""
    if isinstance(number, Size) or isinstance(bound, Size):
        return _of(Factor("max", (number, bound), max(_example(number), _example(bound))))
    return max(number, bound)


def text(number: Any, names: Mapping[Size, str] = {}) -> str:
    """As Python, in which `cdiv` rounds up. `names` stand for formulas that are there already."""
    if not isinstance(number, Size):
        return str(number)
    if number in names:
        return names[number]
    rest = number - number.terms.get((), 0)
    for known, name in names.items():  # as in `out_w - 1`
        if len(known.terms) > 1 and known - known.terms.get((), 0) == rest:
            return f"{name} {'+' if number > known else '-'} {abs(number - known)}"
    signed = []
    for product, count in sorted(number.terms.items(), key=lambda term: (not term[0], term[1] < 0, repr(term[0]))):
        is_alone = len(product) == count == 1
        words = [_factor_text(one, names, is_alone) for one in product] + [str(abs(count))] * (
            abs(count) > 1 or not product
        )
        signed.append(f" {'-' if count < 0 else '+'} {' * '.join(words)}")
    joined = "".join(signed)
    return joined[3:] if joined.startswith(" +") else f"-{joined[3:]}"


def value(number: Any, given: Mapping[str, Any], larger: Callable[[Any, Any], Any] = max) -> Any:
    """With the `given` numbers for its names. They may be another library's symbols, which have their own `max`."""
    if not isinstance(number, Size):
        return number

    def of(factor: Factor) -> Any:
        if factor.kind == "name":
            return given[factor.parts[0]]
        first, *others = (value(part, given, larger) for part in factor.parts)
        if factor.kind in ("sum", "max"):
            return larger(first, *others) if others else first
        (second,) = others
        return first % second if factor.kind == "%" else (first + (second - 1) * (factor.kind == "cdiv")) // second

    return sum(count * math.prod(map(of, product)) for product, count in number.terms.items())


def _factor_text(factor: Factor, names: Mapping[Size, str], is_alone: bool) -> str:
    if factor.kind == "name" or (factor.kind != "sum" and _of(factor) in names):
        return names.get(_of(factor)) or factor.parts[0]
    parts = [text(part, names) for part in factor.parts]
    if factor.kind in ("cdiv", "max"):
        return f"{factor.kind}({', '.join(parts)})"
    whole = f" {factor.kind} ".join(f"({part})" if " " in part else part for part in parts)
    return whole if factor.kind == "sum" or is_alone else f"({whole})"


def _quotient(number: Any, divisor: Any) -> Any:
    """The divisor is positive."""
    if isinstance(divisor, Size):
        if (exact := _exactly(number, divisor)) is not None:
            return exact
    elif all(count % divisor == 0 for product, count in number.terms.items() if product):
        return _sum({product: count // divisor for product, count in number.terms.items()})
    if _falls(number):
        return -_of(Factor("cdiv", (-number, divisor), -(_example(number) // _example(divisor))))
    return _of(Factor("//", (number, divisor), _example(number) // _example(divisor)))


def _exactly(number: Any, divisor: Size) -> Any:
    if not isinstance(number, Size):
        return None if number else 0
    (above, top), (below, bottom) = number.as_product(), divisor.as_product()
    left = Counter(above)
    left.subtract(below)
    if top % bottom or min(left.values()) < 0:
        return None
    return math.prod((one.parts[0] if one.kind == "sum" else _of(one) for one in left.elements()), start=top // bottom)


def _remainder(number: Any, divisor: Any) -> Any:
    """Numbers that leave the same remainder give the same formula."""
    if not isinstance(divisor, Size):
        number = _sum({product: count % divisor for product, count in number.terms.items()})
        if not isinstance(number, Size):
            return number
    return _of(Factor("%", (number, divisor), max(_example(divisor) - 1, 1)))


def _falls(number: Any) -> bool:
    return all(count < 0 for product, count in _terms(number).items() if product or not isinstance(number, Size))


def _of(factor: Factor) -> Size:
    return Size({(factor,): 1})


def _terms(number: Any) -> Terms:
    return number.terms if isinstance(number, Size) else {(): int(number)}


def _sum(terms: Terms) -> Any:
    kept = {product: count for product, count in terms.items() if count}
    return Size(kept) if any(kept) else kept.get((), 0)


def _example(number: Any) -> Any:
    return number.example if isinstance(number, Size) else number
