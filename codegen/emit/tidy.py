"""Takes out of a kernel what hooks wrote in case it was needed: assignments that nothing reads, and mere new names.

It edits the text, so comments and layout stay.
"""

import ast
import re
from collections.abc import Iterator

from convgen.codegen.emit.flow import Flow, Value, statements

# A piece of the text, and what takes its place. With None, its lines go.
Edit = tuple[ast.expr | ast.stmt, str | None]
_ZERO = "\0"  # a 0 that came from a variable, until it is clear whether it adds anything
_IDLE = re.compile(rf" [+-] {_ZERO}( \* \d+)?(?= [+-] |[,)\]]|$)|(?:(?<=[(\[])|(?<=[=,] )){_ZERO}( \* \d+)? \+ ")
_BRACKETED_NAME = re.compile(r"(?<![\w)\]])\((\w+)\)")


def tidied(source: str) -> str:
    """`source` is one function."""
    (function,) = ast.parse(source).body
    assert isinstance(function, ast.FunctionDef)
    flow, lines = Flow(function), source.splitlines(keepends=True)
    needed = _needed(flow)
    edits = list(_removals(function, flow, needed, lines)) or list(_renamings(function, needed, lines))
    for node, text in sorted(edits, key=lambda edit: (edit[0].lineno, edit[0].col_offset), reverse=True):
        first, last = node.lineno - 1, (node.end_lineno or 0) - 1
        kept = f"{lines[first][: node.col_offset]}{text}{lines[last][node.end_col_offset :]}"
        lines[first : last + 1] = [] if text is None else [kept]
    return tidied("".join(map(_without_zeros, lines))) if edits else source


def _without_zeros(line: str) -> str:
    return _BRACKETED_NAME.sub(r"\1", _IDLE.sub("", line)).replace(_ZERO, "0") if _ZERO in line else line


def _needed(flow: Flow) -> set[Value]:
    found, waiting = set(), [step for step in flow.steps if step.kind != "="]
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += (*value.parts, *(value.scope[name.id] for name in value.names))
    return found


def _removals(function: ast.FunctionDef, flow: Flow, needed: set[Value], lines: list[str]) -> Iterator[Edit]:
    dead = {target for target, value in flow.targets.items() if value.kind == "=" and value not in needed}
    for statement in statements(function.body):
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(sources)) if dead & set(targets):
                kept = [pair for pair in zip(targets, sources, strict=True) if pair[0] not in dead]
                sides = (", ".join(_text(node, lines) for node in side) for side in zip(*kept, strict=True))
                yield statement, " = ".join(sides) or None
            case ast.Assign([target]) | ast.AugAssign(target) | ast.AnnAssign(target) if target in dead:
                yield statement, None


def _renamings(function: ast.FunctionDef, needed: set[Value], lines: list[str]) -> Iterator[Edit]:
    """If every read of a copy can take the original, they all do. That leaves the copy dead."""
    reads = {name: reader for reader in needed for name in reader.names}
    kept = {part for value in needed for part in value.parts}
    kept |= {reader.scope[name.id] for name, reader in reads.items() if not _can_take_original(reader, name)}
    copies: dict[ast.expr, Value] = {name: reader.scope[name.id] for name, reader in reads.items()}
    originals = {name: getattr(one.expression, "id", _ZERO) for name, one in copies.items() if one not in kept}
    for update in statements(function.body):
        if isinstance(update, ast.AugAssign) and update.target in originals:  # `a &= b` becomes `a = original & b`
            name, operator = _text(update, lines).partition("=")[0].split()
            value = _text(update.value, lines)
            value = value if isinstance(update.value, ast.Name | ast.Call) else f"({value})"
            yield update, f"{name} = {originals[update.target]} {operator} {value}"
            inner = set(ast.walk(update))
            originals = {name: text for name, text in originals.items() if name not in inner}
    yield from originals.items()


def _can_take_original(reader: Value, name: ast.Name) -> bool:
    copy = reader.scope[name.id]
    match copy.expression if copy.kind == "=" else None:
        case ast.Name(source) if reader.scope[source] is (original := copy.scope[source]):
            return original.constant == copy.constant or (original.counts and name in reader.lenient)
        case ast.Constant(number) if repr(number) == "0" and not copy.constant:
            return name in reader.lenient
    return False


def _text(node: ast.expr | ast.stmt, lines: list[str]) -> str:
    *whole, last = lines[node.lineno - 1 : node.end_lineno]
    return "".join([*whole, last[: node.end_col_offset]])[node.col_offset :]
