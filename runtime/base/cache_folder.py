"""The cache's folder: what convgen keeps where, and how it gets by without a disk that can be written."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from convgen.codegen import files
from convgen.runtime.base import locks, settings

# By subfolder, the names that convgen gives its files. Any other file is somebody else's.
_NAMES = {
    "tuning": r"[0-9a-f]{32}\.[0-9a-f]{8}\.json",
    "kernels": r"\w+\.[0-9a-f]{32}\.py",
    "locks": r"[0-9a-f]{32}\.[0-9a-f]{8}\.lock",
    "built": r"[0-9a-f]{32}\.[0-9a-f]{8}",
}
_MAX_BYTES = 4 * 2**20

_warned: set[tuple[Path, str]] = set()
_lock = locks.Lock()


def path(kind: str, name: str) -> Path:
    return settings.cache_dir() / kind / name


def own_files(kind: str, unfinished: bool = False, start: str = "") -> list[Path]:
    pattern = re.compile(_NAMES[kind] + (f"|{files.UNFINISHED}" if unfinished else ""))
    try:
        found = (file for file in path(kind, "").iterdir() if file.name.startswith(start))
        return sorted(file for file in found if pattern.fullmatch(file.name) and file.is_file())
    except OSError:
        return []


def read(file: Path) -> str:
    """Empty, if it is missing or cannot be convgen's."""
    try:
        return file.read_text(encoding="utf-8") if file.is_file() and file.stat().st_size <= _MAX_BYTES else ""
    except (OSError, UnicodeDecodeError):
        return ""


def store(file: Path, text: str) -> bool:
    """A cache that cannot be written costs one warning, never the call."""
    try:
        files.write_all({file: text}, tidy=False)  # other machines may be writing there, unseen by any lock
    except OSError as error:
        warn_once(
            f"convgen cannot write its cache in {settings.cache_dir()} ({error.strerror}). "
            "Set CONVGEN_CACHE_DIR to a writable folder, or each process will tune again."
        )
        return False
    return True


def touch(file: Path) -> None:
    """For a mark that only saves time, so no failure is worth a word."""
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()


def warn_once(text: str, subject: str = "disk") -> None:
    """For all that is wrong with one subject together."""
    with _lock:
        first = (settings.cache_dir(), subject) not in _warned
        _warned.add((settings.cache_dir(), subject))
    if first:
        warnings.warn(text, stacklevel=3)


@contextlib.contextmanager
def turn(name: str, seconds: float) -> Iterator[None]:
    """Waits for other processes that hold `name`, but only that long. The system frees the lock of one that dies.

    It only spares repeated work, so where it cannot be had, the work goes ahead without it.
    """
    import filelock

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # a timeout is an OSError too
            path("locks", "").mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path("locks", f"{name}.lock"), timeout=seconds))
        yield


def clear() -> dict[str, int]:
    """Removes what convgen wrote, and counts it by kind."""
    counts = {}
    for kind in _NAMES:
        counts[kind] = len(own_files(kind))
        for file in own_files(kind, unfinished=True):
            file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it holds somebody else's files
            path(kind, "").rmdir()
    return counts
