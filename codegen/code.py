"""A kernel is known by its code. Comments, docstrings and layout do not count, so they can change at no cost."""

import ast
import hashlib


def digest(source: str) -> str | None:
    """None for text that is not Python."""
    try:
        tree = ast.parse(source)
        for node in (tree, *tree.body):
            if isinstance(node, ast.Module | ast.FunctionDef) and ast.get_docstring(node) is not None:
                del node.body[0]
        # Unlike a dump of the tree, this text is the same on every version of Python.
        return hashlib.sha256(ast.unparse(tree).encode(errors="backslashreplace")).hexdigest()[:32]
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two: nested too deeply
        return None
