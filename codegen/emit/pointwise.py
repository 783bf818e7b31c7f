"""Prints `Pointwise` expressions as Triton, one function to a statement."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from convgen.codegen.emit.text import lines
from convgen.codegen.specs import pointwise
from convgen.codegen.specs.functions import FUNCTIONS
from convgen.codegen.specs.pointwise import CONSTANT, PARAMETER, Pointwise, Term

Load = Callable[[str], tuple[str, str]]  # for an operand: the statements that locate it, and the load itself

_IN_PLACE = {ast.Add: "+=", ast.Sub: "-=", ast.Mult: "*=", ast.Div: "/="}


class Printer:
    """Each part is computed once. A variable is used again as soon as nothing needs its value."""

    def __init__(self, roots: Iterable[Term], variables: Mapping[str, str], load: Load, spare: str) -> None:
        """`variables` hold tensors that are there already. Of those, only the variable `spare` may be overwritten."""
        listed = list(roots)
        nodes = [term for term in pointwise.terms(*listed) if isinstance(term, Pointwise)]
        self._uses = Counter([*listed, *(argument for node in nodes for argument in node.arguments)])
        self._held: dict[Term, str] = dict(variables.items())
        self._load, self._writable = load, {spare}
        self._statements: list[str] = []

    def add(self, *statements: str) -> None:
        self._statements += statements

    def text(self) -> str:
        return lines(*self._statements)

    def value(self, term: Term, inline: bool = False) -> str:
        """The variable that now holds it. With `inline`, an operand that nothing else needs is its load."""
        if isinstance(term, float):
            return str(term).replace("e+", "e")  # as the formatter spells it
        if term in self._held:
            return self._held[term]
        if isinstance(term, Pointwise):
            return self._held.setdefault(term, self._compute(term))
        locate, load = self._load(term)
        self.add(locate)
        if inline and self._uses[term] == 1:
            return load
        self.add(f"{term} = {load}")
        return self._held.setdefault(term, term)

    def _compute(self, node: Pointwise) -> str:
        if node.function == CONSTANT:
            return f"tl.full((), {self.value(node.arguments[0])}, SUM)"
        formula = node.slope or FUNCTIONS[node.function].triton
        texts = {
            name: self.value(argument, inline=PARAMETER.findall(formula).count(name) == 1)
            for name, argument in zip(node.parameters, node.arguments, strict=True)
        }
        self._uses.subtract(node.arguments)
        free = (self._held.get(one) for one in node.arguments if not self._uses[one])
        target = next((name for name in free if name in self._writable), f"term{len(self._writable)}")
        self._writable.add(target)
        *before, last = (_filled(line, texts) for line in formula.split("\n"))
        self.add(*before, _assignment(target, last))
        return target


def _filled(line: str, texts: Mapping[str, str]) -> str:
    code, mark, comment = line.partition("#")
    return re.sub(r" \* 1\.0(?![\de])", "", PARAMETER.sub(lambda found: texts[found[0]], code)) + mark + comment


def _assignment(target: str, value: str) -> str:
    match ast.parse(value, mode="eval").body:
        case ast.BinOp(ast.Name(name), sign, right) if name == target and type(sign) in _IN_PLACE:
            return f"{target} {_IN_PLACE[type(sign)]} {ast.get_source_segment(value, right)}"
    return "" if value == target else f"{target} = {value}"
