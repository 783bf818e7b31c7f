"""The tuner's winners on disk: one JSON file per entry, renamed into place, so that processes need no lock."""

import hashlib
import json
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from convgen.codegen import files
from convgen.codegen.plan import Plan
from convgen.codegen.problem import Problem
from convgen.runtime import settings

FORMAT = 1


@dataclass(frozen=True)
class Entry:
    problem: str  # in words, for people
    device: str
    schedule: str  # the fastest generated plan, by its schedule and config
    config: dict[str, int]
    seconds: float
    torch_seconds: float | None  # None if PyTorch has not raced
    candidates: list[dict[str, Any]]  # each with its time, or why it was dropped

    def winner(self, plans: Sequence[Plan]) -> Plan | None:
        """An entry only ever picks among plans made here, so a damaged one cannot cause a wrong launch."""
        return next((plan for plan in plans if (plan.schedule, plan.config) == (self.schedule, self.config)), None)


def key(problem: Problem, plans: Sequence[Plan], architecture: str) -> str:
    """Covers the problem, the source of every kernel that raced, and the libraries that compiled and ran them."""
    kernels = sorted({launch.kernel.key for plan in plans for launch in plan.launches})
    return _digest(repr((FORMAT, problem, architecture, kernels, _versions())))


def read(key: str, device: str) -> Entry | None:
    entry = _parse(_path(key, device))
    return entry if entry and entry.device == device else None


def read_any(key: str) -> Iterator[Entry]:
    """The entries of every GPU model, for compiling where none is present."""
    yield from filter(None, map(_parse, sorted(_path(key, "").parent.glob(f"{key}.*.json"))))


def write(key: str, entry: Entry) -> None:
    store(_path(key, entry.device), json.dumps({"format": FORMAT, **asdict(entry)}, indent=1))


_unwritable: set[Path] = set()


def store(path: Path, text: str) -> bool:
    """A cache that cannot be written costs one warning, never the call."""
    try:
        files.write_all({path: text})
    except OSError as error:
        if (folder := settings.cache_dir()) not in _unwritable:
            _unwritable.add(folder)
            remedy = "Set CONVGEN_CACHE_DIR to a writable folder, or each process will tune again."
            warnings.warn(f"convgen cannot write its cache in {folder} ({error.strerror}). {remedy}", stacklevel=2)
        return False
    return True


def _parse(path: Path) -> Entry | None:
    try:
        fields = json.loads(path.read_text(encoding="utf-8"))
        entry = Entry(**fields) if fields.pop("format") == FORMAT else None
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
    timed = entry and isinstance(entry.seconds, float) and isinstance(entry.torch_seconds, float | None)
    return entry if timed else None


def _path(key: str, device: str) -> Path:
    return settings.cache_dir() / "tuning" / f"{key}.{_digest(device)[:8]}.json"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@cache
def _versions() -> tuple[str, str]:
    import triton

    return version("torch").partition("+")[0], triton.__version__
