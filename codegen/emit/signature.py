"""A kernel's parameters are the names that its body reads before it has set them. A name's form gives its kind."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from convgen.codegen.emit.text import block, lines
from convgen.codegen.emit.walk import AXIS_NAMES

# Triton compiles again when an integer becomes 1 or a multiple of 16. That buys nothing for most, so they are exempt.
# For these it does: a stride of 1 is what lets loads be vectorised.
_CHANNEL_STRIDES = r"\w+_stride_c"
_SPECIALISED = {
    # These three may be vectorised along positions, and have no constant that says so.
    "clear": "count",
    "epilogue_grad": r"positions|\w+_stride_\w",
    "repack": r"size_\w|x_stride_\w",
    "unpool": "",  # it scatters, so no access is a vector
}
_DIMENSIONS = "nc" + AXIS_NAMES


def complete(template: str, source: str) -> str:
    """The module for `source`, which is one function with `def name():` as its first line."""
    (function,) = ast.parse(source).body
    assert isinstance(function, ast.FunctionDef), f"{template} must render one function"
    names = sorted(set(_unset(function.body, {"tl", "triton"})), key=_order)
    tensors = [name for name in names if name.endswith(("_ptr", "_boxes"))]
    constants = [name for name in names if name.isupper()]
    numbers = [name for name in names if name not in tensors + constants]
    specialised = [name for name in numbers if re.fullmatch(_SPECIALISED.get(template, _CHANNEL_STRIDES), name)]
    exempt = [name for name in numbers if name not in specialised]

    places = f"range({len(tensors)}, {len(tensors + exempt)})"
    parameters = [*tensors, *exempt, *specialised, *(f"{name}: tl.constexpr" for name in constants)]
    return lines(
        "import triton\nimport triton.language as tl\n\n",
        f"@triton.jit(do_not_specialize={places})  # so that new sizes reuse the binary" if exempt else "@triton.jit",
        block(f"def {function.name}(", *(f"{parameter}," for parameter in parameters)),
        "):",
        source.partition("\n")[2],
    )


def _unset(statements: list[ast.stmt], known: set[str]) -> Iterator[str]:
    """The names that some path reads before it sets them. `known` gains those that every path sets."""
    for statement in statements:
        match statement:
            case ast.If(test, body, orelse):
                taken, skipped = set(known), set(known)
                yield from _uses(test).read - known
                yield from (*_unset(body, taken), *_unset(orelse, skipped))
                known |= taken & skipped
            case ast.For(target, values, body):
                yield from _uses(values).read - known
                yield from _unset(body, known | _uses(target).written)
            case ast.While(test, body):
                yield from _uses(test).read - known
                yield from _unset(body, set(known))
            case _:
                read, written = _uses(statement)
                yield from (read | written if isinstance(statement, ast.AugAssign) else read) - known
                known |= written


class _Uses(NamedTuple):
    read: set[str]
    written: set[str]


def _uses(tree: ast.AST) -> _Uses:
    uses, called = _Uses(set(), set()), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            called.add(node.func)  # a name that is called, such as `range`, is Python's own
        elif isinstance(node, ast.Name) and node not in called:
            (uses.read if isinstance(node.ctx, ast.Load) else uses.written).add(node.id)
    return uses


def _order(name: str) -> tuple[str, int, str]:
    """Alphabetical, except that names which differ only in their dimension come in a tensor's order."""
    found = re.fullmatch(rf"(\w+)_([{_DIMENSIONS}])", name.lower())
    return (found[1], _DIMENSIONS.index(found[2]), name) if found else (name.lower(), -1, name)
