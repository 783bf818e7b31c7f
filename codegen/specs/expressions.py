"""Reads a user's expression into a `Pointwise`. The text is parsed, and never run."""

import ast
from collections.abc import Mapping

from convgen.codegen.errors import SpecError
from convgen.codegen.specs import values
from convgen.codegen.specs.functions import FUNCTIONS
from convgen.codegen.specs.pointwise import CONSTANT, Pointwise, Term, apply

MAX_LETTERS, MAX_DEPTH = 4096, 64
NAMED = tuple(name for name in FUNCTIONS if name.isidentifier())

_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"} | {
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}
_HOMES = {"x": "Only a prologue has it.", "y": "Only an epilogue has it."}
_ALLOWED = "Use names, numbers, + - * / **, single comparisons and calls such as maximum(y, 0)."


def read(key: str, text: str, names: Mapping[str, str]) -> Term:
    """`names` has each name that it may use, with the one that the tree gives it."""
    if len(text) > MAX_LETTERS:
        raise SpecError(f"{key} has {len(text)} characters. Use at most {MAX_LETTERS}.")
    reader = _Reader(key, text, names)
    if "#" in text:
        raise reader.fault(text.index("#"), "an expression cannot hold a comment. Remove it.")
    try:
        tree = ast.parse(text, mode="eval").body
    except SyntaxError as error:
        raise reader.fault((error.offset or len(text) + 1) - 1, f"{error.msg}. {_ALLOWED}") from None
    except (ValueError, RecursionError, MemoryError):
        raise reader.fault(0, f"it cannot be parsed. Use plain text, at most {MAX_DEPTH} levels deep.") from None
    return reader.value(tree, 1)


class _Reader:
    def __init__(self, key: str, text: str, names: Mapping[str, str]) -> None:
        self._key, self._text, self._names = key, text, names

    def fault(self, place: int | ast.expr, why: str) -> SpecError:
        column = place if isinstance(place, int) else len(self._text.encode()[: place.col_offset].decode())
        there = values.show(self._text[column : column + 24]) if self._text[column:] else "its end"
        return SpecError(f"{self._key} = {values.show(self._text)}, at column {column + 1} ({there}): {why}")

    def value(self, node: ast.expr, depth: int) -> Term:
        """A comparison counts as 1 or 0."""
        term = self._term(node, depth)
        return _applied("where", term, 1.0, 0.0) if isinstance(term, Pointwise) and term.is_test else term

    def _test(self, node: ast.expr, depth: int) -> Term:
        term = self._term(node, depth)
        return term if isinstance(term, Pointwise) and term.is_test else _applied("!=", term, 0.0)

    def _term(self, node: ast.expr, depth: int) -> Term:
        if depth > MAX_DEPTH:
            raise self.fault(node, f"it is nested more than {MAX_DEPTH} levels deep. Do some of it outside the call.")
        match node:
            case ast.Constant(int() | float() as number) if not isinstance(number, bool):
                if not abs(number) < 1e38:
                    raise self.fault(node, "that number is too large. Use one below 1e38.")
                return float(number)
            case ast.Name(name):
                if name not in self._names:
                    hint = f"Write {name}(...)." if name in NAMED else _HOMES.get(name, "Add it to operands.")
                    known = values.suggestion(name, self._names)
                    raise self.fault(node, f"{values.show(name)} is not a tensor of this call.{known} {hint}")
                return self._names[name]
            case ast.UnaryOp(ast.UAdd(), operand):
                return self.value(operand, depth + 1)
            case ast.UnaryOp(ast.USub(), operand):
                term = self.value(operand, depth + 1)
                return 0.0 - term if isinstance(term, float) else apply("*", term, -1.0)
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in _SIGNS:
                return _applied(_SIGNS[type(sign)], self.value(left, depth + 1), self.value(right, depth + 1))
            case ast.Call(ast.Name(name), arguments, []):
                return self._call(node, name, arguments, depth + 1)
        raise self.fault(node, f"that is not allowed. {_ALLOWED}")

    def _call(self, node: ast.expr, name: str, nodes: list[ast.expr], depth: int) -> Term:
        if name not in NAMED:
            hint = values.suggestion(name, NAMED)
            raise self.fault(node, f"{values.show(name)} is not a known function.{hint} Use {values.either(NAMED)}.")
        row = FUNCTIONS[name]
        arguments = [(self._test if name == "where" and one is nodes[0] else self.value)(one, depth) for one in nodes]
        if row.number is not None and len(arguments) == 1:
            arguments.append(row.number)
        if len(arguments) != len(row.slopes):
            raise self.fault(node, f"{name} cannot take {len(nodes)} arguments. Give it {len(row.slopes)}.")
        if row.number is not None and not isinstance(arguments[1], float):
            raise self.fault(nodes[1], f"{name} takes a number here. For a tensor, write it out with where().")
        return _applied(name, *arguments)


def _applied(function: str, *given: Term) -> Term:
    """With a tensor made of each number that the function's formulas cannot take as it is."""
    if function == "**" and given[1] in (2.0, 3.0):
        function, given = f"** {given[1]:g}", given[:1]
    arguments = dict(zip("abc", given, strict=False))
    # The result takes its type from a tensor, and the first argument of `where` is only a test.
    typed = "bc" if function == "where" else "".join(arguments)
    has_type = any(not isinstance(arguments[name], float) for name in typed)
    lifted = FUNCTIONS[function].tensors + ("" if has_type else typed[0])
    parts = (
        apply(CONSTANT, one) if name in lifted and isinstance(one, float) else one for name, one in arguments.items()
    )
    return apply(function, *parts)
