"""A kernel is known by its code. Comments, docstrings and layout do not count, so they can change at no cost.

Nor does the order of its parameters, because the launcher passes arguments by name.
"""

import ast
import hashlib
import re

_JIT = re.compile(r"triton\.jit(?:\(do_not_specialize=range\((\d+), (\d+)\)\))?")


def digest(source: str) -> str | None:
    """None for text that is not Python."""
    try:
        tree = ast.parse(source)
        for node in (tree, *tree.body):
            if isinstance(node, ast.Module | ast.FunctionDef) and ast.get_docstring(node) is not None:
                del node.body[0]
        exempt = [_sort_parameters(node) for node in tree.body if isinstance(node, ast.FunctionDef)]
        # Unlike a dump of the tree, this text is the same on every version of Python.
        return hashlib.sha256(f"{ast.unparse(tree)}\0{exempt}".encode(errors="backslashreplace")).hexdigest()[:32]
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two: nested too deeply
        return None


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
