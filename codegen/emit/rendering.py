"""Runs Jinja. A hook that stands alone on its line may give any number of lines, and they take that line's depth."""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from convgen.codegen.emit import functions, scope, signature, tidy
from convgen.codegen.emit.text import indented

_HOOK_ALONE = re.compile(r"^( *)\{\{ ((?:(?!\}\}).)*) \}\}$", re.MULTILINE)


def kernel(folder: Path, path: str, name: str, context: dict[str, Any]) -> str:
    template = Path(path).name.removesuffix(".py.jinja")
    return signature.complete(template, tidy.tidied(file(folder, path, scope.names(context) | {"name": name})))


def file(folder: Path, path: str, names: dict[str, Any]) -> str:
    return _environment(folder).get_template(path).render(names)


class _Loader(jinja2.FileSystemLoader):
    def get_source(self, environment: jinja2.Environment, template: str) -> tuple[str, str, Callable[[], bool]]:
        source, path, is_current = super().get_source(environment, template)
        # Jinja drops the line break after a comment, so an empty hook leaves no line, and errors keep their numbers.
        return _HOOK_ALONE.sub(r'{{ (\2) | placed("\1") }}{# #}', source), path, is_current


@cache
def _environment(folder: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=_Loader(folder),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(functions=functions)
    environment.filters.update(placed=_placed, under=_under)
    return environment


def _placed(statements: str, margin: str) -> str:
    return indented(statements, margin) + "\n" if statements else ""


def _under(body: str, header: str, when: object) -> str:
    """`{% filter under("if a:", when=b) %}` puts its lines under that header, or leaves them as they are."""
    margin = body[: len(body) - len(body.lstrip(" "))]
    return f"{margin}{header}\n{indented(body, '    ')}" if when else body
