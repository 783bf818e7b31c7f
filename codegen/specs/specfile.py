"""Spec files: TOML with one table per op."""

import fnmatch
import json
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from convgen.codegen.errors import SpecError, blame
from convgen.codegen.specs import slips, use, values
from convgen.codegen.specs.ops import ALL_KEYS, KEYS, OPS
from convgen.codegen.specs.spec import Spec

FORMAT = 1
MAX_BYTES = 4 * 2**20
MAX_OPS = 4096

_MAX_DOTS, _MAX_KEY_DOTS = 2**18, 32  # the parser's memory grows with the first, and with the square of the second
_TEXT_OR_COMMENT = re.compile(r""""(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?|(#.*)""")
_INVISIBLE = dict.fromkeys(map(ord, "\u00a0\u2002\u2003\u2009\u202f\u3000"), " ") | dict.fromkeys(
    map(ord, "\u200b\ufeff")
)
_SLIPS = (
    (r"^\s*```", "remove the Markdown fence"),
    ("[\u2018\u2019\u201c\u201d]", "use straight quotes"),
    ("[\u2013\u2212]", "use a plain minus sign"),
    (r"^\s*\[\[\s*[\"']?(?i:ops)\b", "use single brackets and a name of its own for each op, as in [ops.NAME]"),
    (r"^\s*(\{|---)", "write TOML, with a line such as [ops.NAME] and then key = value, not JSON or YAML"),
    (r"^\s*(;|//)|\s//|;\s*[^\s=][^=]*$", "start a comment with #"),
    (r"=\s*(True|False|TRUE|FALSE)\b", "write true or false in lower case"),
    (r"=\s*(?i:yes|no|on|off)\s*$", "write true or false"),
    (r"=[^\"']*\(|=\s*\{[^=]*$", "write a list in square brackets"),
    (r"^\s*\"?\w+\"?\s*(:|==)|^\s*\w+\s+[^\s=][^=]*$", "write = between the key and its value"),
    (r"=\s*(None|null|nil)\b", "leave the key out"),
    (r"=\s*$", "give a value, or leave the key out"),
    (r"^\s*\w+( +\w+)+\s*=", "join the key's words with underscores"),
    (r"^[^{]*=[^{]*[,;\s]\s*\w+\s*=", "put each key on a line of its own"),
    (r"(channels|rows|groups)\s*=\s*\d+[,' ]\d{3}\b", "write the number with digits only"),
    (r"^\s*p\s*=\s*-?\d+,\d+\s*$", "write a decimal point, not a comma"),
    (r"=[\s\[]*-?\d+(\s*[x\u00d7*]\s*|\s+)\d|=\s*-?\d+\s*,\s*-?\d", "write a list with commas in square brackets"),
    (r"=[^\[]*[,;]\s*$|\]\s*[,;]\s*$", "remove the last comma or semicolon"),
    (r"[=\[,]\s*-?0\d", "remove the zero in front of the number"),
    (r"[=\[,]\s*-?(\.\d|\d+\.(?!\d))", "put a digit on both sides of the decimal point"),
    (r"^[^\"]*\"([^\"]*\"[^\"]*\")*[^\"]*$", "close the quotes"),
    (r"=\s*\[?\s*(?!true|false)[A-Za-z]", "put words in double quotes"),
    (r"^\s*\[.*[^\x00-\x7f]", 'put a name with accents in double quotes, as in [ops."name"]'),
    (r"^\s*\[\s*[A-Za-z][^\]]*\w[ :/]+\w", "write [ops.NAME], with a dot, and a name without spaces"),
)


def load(path: Path, only: Sequence[str] = ()) -> list[Spec]:
    """The file's ops. With `only` (names or shell patterns), the others are not read at all."""
    with blame(str(path)):
        tables = _tables(_read_text(path))
        names = select(dict.fromkeys(tables, ()), only)
    return [from_table(name, tables[name], str(path)) for name in names]


def from_table(name: str, table: Any, source: str) -> Spec:
    with blame(f"{source}, op {json.dumps(name[:200])}"):
        if _are_tables(table):
            raise SpecError(f"double brackets make a list of tables. Write [ops.{_shown(name)}], with single ones.")
        if not isinstance(table, dict):
            raise SpecError(f"{values.show(table)} is not a table. Put each op's keys under its own [ops.NAME].")
        table = _lower_keys(table)
        usage = {key: table.pop(key) for key in use.KEYS if key in table}
        tables = [key for key, value in table.items() if isinstance(value, dict) or _are_tables(value)]
        if inner := [key for key in tables if key not in ALL_KEYS]:
            raise SpecError(f"{values.show(inner[0])} is a table inside it. Write a name with no dot, as in [ops.a_b].")
        keys = KEYS[slips.explained(partial(values.word, known=OPS), "op", table["op"])] if "op" in table else ALL_KEYS
        for key in table:
            if key == "channel_axis":
                raise SpecError("a spec has no channel_axis: shapes are (batch, channels, *spatial). Use layout.")
            if key not in ALL_KEYS:
                raise SpecError(
                    f"{values.show(key)} is not a key.{values.suggestion(key, keys)} Use {values.either(keys)}."
                )
        if "op" not in table:
            raise SpecError('op is missing. Add it, as in op = "conv".')
    spec = Spec(**table, name=name, source=source)
    with blame(spec.subject):
        return replace(spec, use=use.Use.read(usage, spec.passes)) if usage else spec


def dumps(specs: Iterable[Spec]) -> str:
    """The text of a file that holds these named specs."""
    lines = [f"format = {FORMAT}"]
    for spec in specs:
        name = spec.name if str(spec.name).isascii() else f'"{spec.name}"'
        table, modules = spec.table() | (spec.use.table() if spec.use else {}), spec.use.modules if spec.use else ()
        # As JSON, a module's name cannot end its comment.
        lines += ["", *([f"# In {json.dumps(modules[:8])[1:-1]}{', ...' * (len(modules) > 8)}"] if modules else [])]
        lines += [f"[ops.{name}]", *(f"{key} = {_written(value)}" for key, value in table.items())]
    return "\n".join(lines) + "\n"


def _written(value: Any) -> str:
    """A spec's numbers, flags, checked text and lists are alike in JSON and TOML. Only its tables are not."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_written(name)} = {_written(entry)}" for name, entry in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SpecError(f"cannot be read ({error.strerror}). Give the path of a spec file.") from None
    if len(data) > MAX_BYTES:
        raise SpecError("is larger than 4 MiB. Split it into several spec files.")
    # Windows editors write byte-order marks, and PowerShell's redirection writes UTF-16.
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
    # No value holds free text, so spaces that only look ordinary can all be read as ordinary ones.
    text = re.sub(r"\r\n?", "\n", text).translate(_INVISIBLE)
    # In a comment, an accent in another encoding does no harm.
    before, damaged, _ = _without_comments(text).partition("\ufffd")
    if damaged:
        raise SpecError(f"line {len(before.split(chr(10)))} is not valid text. Save the file as UTF-8.")
    return text


def _without_comments(text: str) -> str:
    return _TEXT_OR_COMMENT.sub(lambda found: "" if found[1] else found[0], text)


def _parsed(text: str) -> dict[str, Any]:
    code = _TEXT_OR_COMMENT.sub("", text)
    if code.count(".") > _MAX_DOTS or any(part.count(".") > _MAX_KEY_DOTS for part in re.split("[\n=,]", code)):
        raise SpecError("has keys with too many dots. Put each op's keys under its own [ops.NAME].")
    try:
        return tomllib.loads(text + "\n")  # so that a fault on the last line has a number too
    except (ValueError, RecursionError) as error:
        found = re.search(r"at line (\d+), column (\d+)", str(error))
        line = text.split("\n")[int(found[1]) - 1] if found else text.rpartition("\n")[2]
        raise SpecError(f"is not valid TOML: {error}. {_remedy(line, text)}") from None


def _remedy(line: str, text: str) -> str:
    """For what editors, chat windows and habits from other languages put into a line."""
    code = line.partition("#")[0][:200]
    for pattern, remedy in _SLIPS:
        if re.search(pattern, code):
            return f"In {values.show(line.strip())}, {remedy}."
    lines = [one.strip() for one in _without_comments(text).split("\n")]
    if re.match(r"\s*\[\s*[A-Za-z]", code) and lines.count(code.strip()) > 1:
        return f"{values.show(code.strip())} stands twice. Give each op a name of its own."
    # The parser only notices an open list on a later line.
    bare = _TEXT_OR_COMMENT.sub("", text)
    if bare.count("[") > bare.count("]"):
        opened = [one for one in lines if one.count("[") > one.count("]")]
        return f"In {values.show(next((one for one in opened if one[-1] != '['), line))}, close the bracket."
    return f"Correct {values.show(line.strip())}." if line.strip() else "Correct it there."


def _tables(text: str) -> dict[str, Any]:
    document = _lower_keys(_parsed(text))
    version = slips.explained(values.integer, "format", document.pop("format", FORMAT))
    if version != FORMAT:
        raise SpecError(
            f"has format = {values.show(version)}, but this convgen reads format {FORMAT}. Upgrade convgen."
        )
    tables = document.pop("ops", None)
    if document:
        key = next(iter(document))
        hint = values.suggestion(key, ("format", "ops"))
        if _are_tables(document[key]):
            raise SpecError(f"[[{_shown(key)}]] has double brackets, which make a list. Start each op with [ops.NAME].")
        if isinstance(document[key], dict) and "op" in document[key]:
            raise SpecError(f"{values.show(key)} is outside any op, as it lacks a prefix. Write [ops.{_shown(key)}].")
        raise SpecError(f"{values.show(key)} is outside any op.{hint} Put keys under [ops.NAME].")
    if _are_tables(tables):
        raise SpecError(
            "[[ops]] has double brackets, which make a list. Start each op with single ones and its name: [ops.NAME]."
        )
    if not tables:
        raise SpecError("holds no op. Add a table such as [ops.my_conv].")
    if not isinstance(tables, dict):
        raise SpecError(f"ops = {values.show(tables)} is not a table. Remove it, and start each op with [ops.NAME].")
    if any(name.lower() in ALL_KEYS and not isinstance(table, dict) for name, table in tables.items()):
        raise SpecError("[ops] lacks the op's name. Put each op's keys under its own [ops.NAME].")
    if len(tables) > MAX_OPS:
        raise SpecError(f"holds {len(tables)} ops. Split it into files of at most {MAX_OPS}.")
    return tables


def _shown(name: str) -> str:
    return name if name.isidentifier() and len(name) <= 200 else "NAME"


def _are_tables(value: Any) -> bool:
    """What TOML makes of a name in double brackets."""
    return isinstance(value, list) and bool(value) and all(isinstance(entry, dict) for entry in value)


def _lower_keys(table: dict[str, Any]) -> dict[str, Any]:
    lowered: dict[str, Any] = {}
    for key, value in table.items():
        if (word := str(key).strip().lower()) in lowered:
            raise SpecError(f"{values.show(word)} is given twice, in different letter cases. Remove one.")
        lowered[word] = value
    return lowered


def select(ops: Mapping[str, Sequence[str]], only: Sequence[str]) -> list[str]:
    """The ops that a pattern matches, by their own name or by one of their modules'."""
    chosen: set[str] = set()
    for pattern in only:
        matches = [name for name, modules in ops.items() if fnmatch.filter([name, *modules], pattern)]
        if not matches:
            hint = values.suggestion(pattern, ops)
            raise SpecError(f"has no op {values.show(pattern)}.{hint} Use one of {values.show(list(ops))}.")
        chosen.update(matches)
    return [name for name in ops if name in chosen or not only]
