"""`convgen cache`: shows the tuner's choices, removes them, and carries them to other machines."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from convgen.codegen import files
from convgen.codegen.errors import SpecError
from convgen.codegen.planning.target import NO_GPU
from convgen.runtime.base import cache_folder, settings
from convgen.runtime.tuning import cache, entries
from convgen.runtime.tuning.entries import Entry
from convgen.tools import report
from convgen.tools.report import Report

KIND, FORMAT = "convgen cache export", 1
_MAX_BYTES = 256 * 2**20


def summary(entry: Entry) -> dict[str, Any]:
    """The winner among the generated kernels, with every candidate."""
    winner = next(iter(entry.ranking), None)
    return {
        "schedule": winner.schedule if winner else None,
        "config": winner.config if winner else {},
        "seconds": entry.seconds,
        "torch_seconds": entry.torch_seconds,
        "candidates": entry.table()["candidates"],
    }


def list_() -> Report:
    found, damaged = _read()
    listed = [
        {
            "problem": entry.problem,
            "device": entry.device,
            "winner": "torch" if entry.torch_wins else "triton",
            "speedup": entry.torch_seconds and entry.seconds and entry.torch_seconds / entry.seconds,
            "complete": entry.complete,
            "outdated": _outdated(entry),
            "versions": entry.versions,
            "rivals": entry.rivals,
            **summary(entry),
        }
        for entry in found
    ]
    rows = [
        (
            *(row["problem"], row["device"], row["winner"], row["schedule"] or "-", report.config(row["config"])),
            *(report.microseconds(row["seconds"]), report.microseconds(row["torch_seconds"])),
            f"{row['speedup']:.2f}x" if row["speedup"] else "-",
            "other versions" if row["outdated"] else "" if row["complete"] else "cut short",
        )
        for row in listed
    ]
    header = ("problem", "device", "winner", "schedule", "config", ">us", ">PyTorch us", ">speedup", "")
    lines = report.table(header, [list(map(report.printable, row)) for row in rows]) if rows else []
    lines.append(f"{_count(len(found))} in {settings.cache_dir()}." + _ignored(damaged))
    return Report({"cache": str(settings.cache_dir()), "entries": listed, "damaged": damaged}, lines)


def clear() -> Report:
    try:
        counts = cache_folder.clear()
    except OSError as error:
        raise SpecError(f"{error.filename} cannot be removed ({error.strerror}). Check its permissions.") from None
    line = f"Removed {_count(counts['tuning'])} and {counts['kernels']} kernels from {settings.cache_dir()}."
    return Report(
        {"cache": str(settings.cache_dir()), "entries": counts["tuning"], "kernels": counts["kernels"]}, [line]
    )


def export(file: Path) -> Report:
    if os.path.lexists(file) and not (os.path.isfile(file) and os.path.getsize(file) == 0):
        try:
            _load(file)
        except SpecError:
            raise SpecError(f"{file} exists, and is not an export of convgen's. Choose another name.") from None
    found, damaged = _read()
    text = json.dumps({"kind": KIND, "format": FORMAT, "entries": [entry.table() for entry in found]}, indent=1)
    report.write(file, text + "\n")
    line = f"Wrote {_count(len(found))} to {file}." + _ignored(damaged)
    return Report({"file": str(file), "entries": len(found), "damaged": damaged}, [line])


def import_(file: Path) -> Report:
    found = []
    for number, table in enumerate(_load(file), start=1):
        try:
            found.append(entries.from_table(table))
        except (ValueError, RecursionError) as why:
            raise SpecError(
                f"{file}: entry {number} is refused, as {why}. Nothing was imported. Export again."
            ) from None
    try:
        files.write_all({cache.path(entry.key, entry.device): cache.text(entry) for entry in found})
    except OSError as error:
        remedy = "Set CONVGEN_CACHE_DIR to a writable folder."
        raise SpecError(f"{settings.cache_dir()} cannot be written ({error.strerror}). {remedy}") from None
    outdated = sum(map(_outdated, found))
    lines = [f"Imported {_count(len(found))} into {settings.cache_dir()}."]
    if outdated:
        here = " and ".join(f"{name} {version}" for name, version in cache.versions().items())
        lines.append(f"{outdated} of them will not be used here: they were not timed with {here}.")
    if interpreted := sum(entry.device == NO_GPU for entry in found):
        lines.append(f"{interpreted} of them were timed in Triton's interpreter, whose choices serve no GPU.")
    gpus = Counter(entry.device for entry in found if entry.device != NO_GPU and not _outdated(entry))
    lines += [
        f"{_count(count)} can serve {report.printable(model)}, and no other model." for model, count in gpus.items()
    ]
    if not gpus:
        lines.append(
            "What was imported serves no GPU. Run `convgen tune` on the GPU and with the versions that you serve with."
        )
    data = {"cache": str(settings.cache_dir()), "entries": len(found), "outdated": outdated, "gpus": dict(gpus)}
    return Report(data, lines)


def _read() -> tuple[list[Entry], int]:
    """The entries, and how many files hold none."""
    every = list(cache.read_all())
    return sorted(filter(None, every), key=lambda entry: (entry.device, entry.problem, entry.key)), every.count(None)


def _load(file: Path) -> list[Any]:
    remedy = "Give a file from `convgen cache export`."
    try:
        if file.exists() and not file.is_file():
            raise SpecError(f"{file} is not a file. {remedy}")
        if file.stat().st_size > _MAX_BYTES:
            raise SpecError(f"{file} is larger than {_MAX_BYTES >> 20} MiB. {remedy}")
        data = json.loads(file.read_bytes())
    except OSError as error:
        raise SpecError(f"{file} cannot be read ({error.strerror}). {remedy}") from None
    except SpecError:
        raise
    except (ValueError, RecursionError):
        raise SpecError(f"{file} is not whole JSON, so it is cut short or something else. {remedy}") from None
    if not isinstance(data, dict) or data.get("kind") != KIND:
        raise SpecError(f"{file} is not an export of convgen's cache. {remedy}")
    if data.get("format") != FORMAT:
        raise SpecError(f"{file} has a format that this convgen does not read. Upgrade convgen.")
    if not isinstance(data.get("entries"), list):
        raise SpecError(f"{file} has no list of entries. {remedy}")
    return list(data["entries"])


def _outdated(entry: Entry) -> bool:
    return bool(entry.versions) and entry.versions != cache.versions()


def _count(number: int) -> str:
    return f"{number} {'entry' if number == 1 else 'entries'}"


def _ignored(damaged: int) -> str:
    return f" Damaged or foreign files, which are ignored: {damaged}." if damaged else ""
