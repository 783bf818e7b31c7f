"""The tuner's entries on disk: one JSON file each, renamed into place, so that readers need no lock."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from convgen.codegen import bucket, planner
from convgen.codegen.planning.problem import Problem
from convgen.codegen.planning.target import Target
from convgen.runtime.base import cache_folder
from convgen.runtime.base.memo import Memo
from convgen.runtime.tuning import entries, old_keys, upgrades
from convgen.runtime.tuning.entries import Entry, digest

_unwritten: Memo[Path, Entry] = Memo(4096)  # what a full or read-only disk did not take


@dataclass(frozen=True)
class Keys:
    """They say what was timed and where. Which code was timed is in the entry, so an upgrade finds it again."""

    problem: Problem
    architecture: str

    @cached_property
    def described(self) -> dict[str, Any]:
        return dict(bucket.plain(bucket.bucket(self.problem)))

    @cached_property
    def bucket(self) -> str:
        return self._digest()

    @cached_property
    def exact(self) -> str:
        """For a shape that `convgen tune` timed by itself."""
        return self._digest(shape=self.problem.x.shape)

    def _digest(self, **more: Any) -> str:
        data = {"bucket": self.described, "architecture": self.architecture, "versions": versions(), **more}
        return digest(json.dumps(data, sort_keys=True))


def name(key: str, device: str) -> str:
    return f"{key}.{digest(device)[:8]}"


def path(key: str, device: str) -> Path:
    return cache_folder.path("tuning", f"{name(key, device)}.json")


def read(key: str, device: str) -> Entry | None:
    return _unwritten.get(file := path(key, device)) or _parse(file)


def find(keys: Keys, model: str, target: Target) -> Entry | None:
    """What the cache knows of today's kernels, under today's key."""
    problem = keys.problem
    old = old_keys.keys_of_format_2(problem, keys.architecture, versions())
    for key, old_key in zip((keys.exact, keys.bucket), old, strict=True):
        if entry := read(key, model):
            return upgrades.without_changed(entry, problem, target)
        if entry := read(old_key, model):
            return upgrades.migrated(entry, key, problem, target)
    if not any(map(_is_of_format_1, cache_folder.own_files("tuning"))):  # its keys take long to find
        return None
    oldest = old_keys.keys_of_format_1(problem, keys.architecture, versions(), planner.plans(problem, target))
    entry = next(filter(None, (read(key, model) for key in oldest)), None)
    return entry and upgrades.migrated(entry, keys.exact, problem, target)


@lru_cache(maxsize=2**16)
def _is_of_format_1(file: Path) -> bool:
    """No other format has a file of the same name."""
    entry = _parse(file)
    return entry is not None and not entry.shape


def read_all() -> Iterator[Entry | None]:
    """None for each file that is damaged or foreign."""
    return map(_parse, cache_folder.own_files("tuning"))


def fingerprint() -> str:
    """Changes whenever `read` could give another answer."""
    stored = []
    for file in cache_folder.own_files("tuning"):
        with contextlib.suppress(OSError):
            facts = file.stat()
            stored.append(_digest_of(file, facts.st_ino, facts.st_mtime_ns, facts.st_size))
    return digest(repr((stored, sorted(map(text, list(_unwritten.values()))))))


@lru_cache(maxsize=2**16)
def _digest_of(file: Path, *_: int) -> str:
    return digest(file.name + cache_folder.read(file))


def write(entry: Entry) -> None:
    file = path(entry.key, entry.device)
    _unwritten.pop(file, None)
    if not cache_folder.store(file, text(entry)):
        _unwritten.keep(file, entry)


def text(entry: Entry) -> str:
    return json.dumps(entry.table(), indent=1)


@cache
def versions() -> dict[str, str]:
    """Without PyTorch's build, so that a machine with no GPU finds the entries of one that has."""
    installed = {"torch": version("torch").partition("+")[0]}
    with contextlib.suppress(ImportError):  # a cache can be listed and carried where Triton does not exist
        import triton

        installed["triton"] = triton.__version__
    return installed


def _parse(file: Path) -> Entry | None:
    try:
        entry = entries.from_table(json.loads(cache_folder.read(file)), file.name.partition(".")[0])
    except (ValueError, RecursionError):
        return None
    return entry if file == path(entry.key, entry.device) else None
