"""What a command hands back, and how it is shown."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from convgen.codegen import files
from convgen.codegen.errors import SpecError
from convgen.runtime.gpu import faults

T = TypeVar("T")


@dataclass
class Report:
    data: dict[str, Any]  # for --json
    lines: list[str] = field(default_factory=list)  # for people
    failed: bool = False

    def show(self, as_json: bool) -> None:
        if sys.stdout is None:  # closed, as by `>&-`: only the exit status is wanted
            return
        text, encoding = json.dumps(self.data, indent=1) if as_json else "\n".join(self.lines), sys.stdout.encoding
        try:
            # A name or a path may hold letters that the terminal lacks.
            print(text.encode(encoding, "backslashreplace").decode(encoding) if encoding else text, flush=True)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try again as it ends
            if isinstance(error, BrokenPipeError):
                raise
            raise SpecError(f"the report cannot be written ({error.strerror}). Send it elsewhere.") from None


def write(file: Path, text: str) -> None:
    """To a file that the user named, which may be a link."""
    try:
        files.write_all({Path(os.path.realpath(file)): text})
    except OSError as error:
        raise SpecError(f"{file} cannot be written ({error.strerror}). Choose another place.") from None


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Plain text that never wraps or cuts a cell, so that it can be searched. A leading ">" aligns a column right."""
    cells = [[name.lstrip(">") for name in header], *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = [str.rjust if name.startswith(">") else str.ljust for name in header]
    return ["  ".join(fit(cell, n) for fit, cell, n in zip(aligns, row, widths, strict=True)).rstrip() for row in cells]


def progress(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    """Yields `items`, with a bar on a terminal and a line per tenth elsewhere, both on standard error."""
    if sys.stderr and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import track

        yield from track(items, label, total, console=Console(stderr=True), transient=True)
        return
    for done, item in enumerate(items, start=1):
        yield item
        if total > 3 and done * 10 // total > (done - 1) * 10 // total:
            note(f"{label}: {done} of {total}")


def note(text: str) -> None:
    if sys.stderr:  # else `print` would mix it into the report
        print(text, file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """A user's words must not steer the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in text[:200])


def failure(error: BaseException) -> str:
    return f"failed with {faults.first_line(error)}"


def shape(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def config(values: Mapping[str, int]) -> str:
    return " ".join(f"{key.removeprefix('BLOCK_')}={value}" for key, value in values.items())


def amount(number: float, unit: str) -> str:
    for prefix, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= scale:
            return f"{number / scale:.1f} {prefix}{unit}"
    return f"{number:.0f} {unit}"


def microseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e6:.1f}"
