"""Why a value was refused, where it is right but for how it is written: in quotes, say, or with a decimal point."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from convgen.codegen.errors import SpecError
from convgen.codegen.specs.values import show

T = TypeVar("T")

_QUOTES = "The quotes make it text"
_NOTHING = ("", "none", "null")
_MOST_LETTERS, _MOST_ENTRIES, _DEEPEST = 200, 64, 3


def explained(read: Callable[[str, Any], T], key: str, value: Any) -> T:
    """`read(key, value)`. A refusal also names the slip, if `read` takes the value once that is mended."""
    try:
        return read(key, value)
    except SpecError as refusal:
        if isinstance(value, str) and value.strip().lower() in _NOTHING:
            raise SpecError(f"{refusal} For none, leave {key} out.") from None
        for cause, mended in _mendings(key, value):
            try:
                read(key, mended)
                text = json.dumps(mended)
            except (TypeError, ValueError):
                continue
            raise SpecError(f"{refusal} {cause}: write {key} = {text}.") from None
        if "is not known" not in str(refusal) and show(_each(_unquoted, value)) != show(_each(lambda one: one, value)):
            raise SpecError(f"{refusal} {_QUOTES}, too.") from None
        raise


def _mendings(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    unquoted = _each(_unquoted, value)
    yield _QUOTES, unquoted
    yield "The decimal point makes it no whole number", _each(_whole, value)
    yield _QUOTES, _each(_whole, unquoted)
    if type(value) is int and value in (0, 1):
        yield "A number does not stand for true or false", bool(value)
    if isinstance(value, list | tuple):
        yield "It lacks a pair of brackets", [value]
        # Without its brackets, a (before, after) pair would be one number for each axis.
        if len(value) == 1 and not (key == "padding" and isinstance(value[0], list | tuple)):
            yield "It has a pair of brackets too many", value[0]
    if isinstance(value, str) and "," in value and len(value) <= _MOST_LETTERS:
        words = [_unquoted(word.strip(" \"'")) for word in value.strip("[]() ").split(",")]
        yield "The quotes make the list one word", words


def _each(mend: Callable[[Any], Any], value: Any, depth: int = 0) -> Any:
    if isinstance(value, list | tuple) and len(value) <= _MOST_ENTRIES and depth < _DEEPEST:
        return [_each(mend, entry, depth + 1) for entry in value]
    return mend(value)


def _unquoted(value: Any) -> Any:
    """The number, flag or list that the text spells, if it spells one. "3x3" and "(3, 3)" are lists."""
    if isinstance(value, str) and len(value) <= _MOST_LETTERS:
        text = re.sub(r"(?<=\d)(\s*[x\u00d7]\s*|\s+)(?=\d)", ",", value.strip().lower())
        text = text.replace("(", "[").replace(")", "]").replace("'", '"')
        text = {"yes": "true", "no": "false"}.get(text, text)
        for spelling in (text, f"[{text}]"):
            with contextlib.suppress(ValueError):
                return json.loads(spelling)
    return value


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value
