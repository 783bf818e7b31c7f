"""A kernel is known by its code: what it computes, and in which order. All else can change at no cost.

That is comments, docstrings, layout, the names of the function and of its variables, copies, and assignments that
nothing reads. It is also the order of its parameters, because the launcher passes arguments by name.
"""

import ast
import hashlib
import re
from functools import cache

from convgen.codegen.emit.flow import Flow, Value

_JIT = re.compile(r"triton\.jit(?:\(do_not_specialize=range\((\d+), (\d+)\)\))?")

Term = Value | str | tuple["Term", ...]


class _Held(str):
    """A number that was read from a variable."""


def digest(source: str) -> str | None:
    """None for text that is not a kernel."""
    try:
        tree = ast.parse(source)
        if not tree.body or not isinstance(function := tree.body[-1], ast.FunctionDef):
            return None
        for node in (tree, function):
            if ast.get_docstring(node) is not None:
                del node.body[0]
        body, exempt = _listing(Flow(function, flat=True)), _sort_parameters(function)
        function.name, function.body = "kernel", []
        # Unlike a dump of the tree, this text is the same on every version of Python.
        text = f"{ast.unparse(tree)}\0{exempt}\0{body}"
        return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two: nested too deeply
        return None


def _listing(flow: Flow) -> str:
    """What the kernel does, then each value that this needs, numbered as it is first met, and then their order."""
    found = [step for step in flow.steps if step.kind != "="]
    numbers = {value: number for number, value in enumerate(found)}

    @cache
    def term(value: Value) -> Term:
        if value.expression is None:
            return tuple(original(part, lenient=False) for part in value.parts)
        reads = {name: original(value.scope[name.id], name in value.lenient) for name in value.names}
        return _origin(_term(value.expression, reads))

    def original(value: Value, lenient: bool) -> Term:
        match term(value) if value.kind == "=" else None:
            case Value() as source if source.constant == value.constant or (lenient and source.counts):
                return source
            case str(number) if lenient and number.isdigit():
                return _Held(number)
        return value

    def spelt(part: Term) -> str:
        if not isinstance(part, Value):
            return part if isinstance(part, str) else f"({' '.join(map(spelt, part))})"
        if numbers.setdefault(part, len(found)) == len(found):
            found.append(part)
        return f"%{numbers[part]}"

    rows = [f"{value.kind} {value.constant} {spelt(term(value))}" for value in found]  # `found` grows meanwhile
    return f"{rows} {[numbers[step] for step in flow.steps if step in numbers]}"


def _term(node: object, reads: dict[ast.Name, Term]) -> Term:
    if isinstance(node, ast.Name):
        return reads[node]
    if isinstance(node, list):
        return tuple(_term(one, reads) for one in node)
    if isinstance(node, ast.Constant) or not isinstance(node, ast.AST):
        return repr(getattr(node, "value", node))
    term = (type(node).__name__, *(_term(field, reads) for _, field in ast.iter_fields(node)))
    match term:  # convgen 0.1.0 added indices that were always 0
        case ("BinOp", _Held("0") as zero, ("Mult",), str(factor)) if factor.isdigit():
            return zero
        case ("BinOp", rest, ("Add" | "Sub",), _Held("0")) | ("BinOp", _Held("0"), ("Add",), rest):
            return rest
    return term


def _origin(term: Term) -> Term:
    """That release also wrote a constant origin as `(phase + 2 - phase) // 2`."""
    match term:
        case ("BinOp", ("BinOp", total, ("Sub",), Value() as phase), ("FloorDiv",), str(stride)) if stride.isdigit():
            match ("BinOp", phase, ("Add",), "0") if total is phase else total:
                case ("BinOp", first, ("Add",), str(pad)) if first is phase and pad.isdigit() and int(stride):
                    return str(int(pad) // int(stride))
    return term


def _sort_parameters(function: ast.FunctionDef) -> list[str] | None:
    """Sorts a kernel's parameters, and returns those that are exempt from specialisation.

    A function in another form than convgen writes stays as it is, since its order may matter.
    """
    jit, parameters = _JIT.fullmatch("\n".join(map(ast.unparse, function.decorator_list))), function.args
    if not jit or parameters.defaults or parameters.posonlyargs:
        return None
    exempt = [one.arg for one in parameters.args[int(jit[1] or 0) : int(jit[2] or 0)]]
    parameters.args.sort(key=lambda one: one.arg)
    function.decorator_list = []
    return sorted(exempt)
