"""Writing files so that a failure leaves nothing half-written, and so that later damage shows."""

import contextlib
import hashlib
import os
import re
import stat
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

_SEAL = "# sha256: "
UNFINISHED = r"\.[0-9a-f]{32}\.tmp"  # the name of a file until it is whole


def sealed(source: str) -> str:
    """With its digest as a last line. In front, it would move the kernel, and with that Triton's cache key."""
    return f"{source}\n\n{_SEAL}{hashlib.sha256(source.encode()).hexdigest()}\n"


def is_sealed(text: str) -> bool:
    source, _, digest = text.rpartition(_SEAL)
    # The cache's first files have no blank lines before the seal.
    return any(
        digest == f"{hashlib.sha256(body.encode()).hexdigest()}\n" for body in (source.removesuffix("\n\n"), source)
    )


def has_seal(text: str) -> bool:
    """Whether it was ever sealed, whatever has been done to it since."""
    return f"\n{_SEAL}" in text


def read_regular(path: Path) -> bytes:
    """Empty for a link, a pipe or a folder, none of which convgen writes."""
    return path.read_bytes() if stat.S_ISREG(path.lstat().st_mode) else b""


def write_all(files: Mapping[Path, str | bytes], tidy: bool = True) -> None:
    """Every file is written in full beside its place before the first is renamed into it.

    With `tidy`, what a killed writer left in those folders goes first.
    """
    staged: dict[Path, Path] = {}
    made: list[Path] = []
    try:
        with contextlib.ExitStack() as writing:
            for parent in dict.fromkeys(path.parent for path in files):
                for folder in reversed([folder for folder in (parent, *parent.parents) if not folder.exists()]):
                    folder.mkdir(exist_ok=True)
                    made.append(folder)
                if tidy:
                    remove_unfinished(parent)
                writing.enter_context(_locked(parent, alone=False))
            for path, content in files.items():
                staged[path] = path.with_name(f".{uuid.uuid4().hex}.tmp")
                staged[path].write_bytes(content.encode() if isinstance(content, str) else content)
            for path, temporary in staged.items():
                os.replace(temporary, path)
    except BaseException:
        for temporary in staged.values():
            with contextlib.suppress(OSError):
                temporary.unlink()
        for folder in reversed(made):
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


def remove_unfinished(folder: Path) -> None:
    """Removes what writers left when they were killed. While a live one is at work there, nothing goes."""
    with _locked(folder, alone=True) as is_busy, contextlib.suppress(OSError):
        for name in () if is_busy else filter(re.compile(UNFINISHED).fullmatch, os.listdir(folder)):
            with contextlib.suppress(OSError):
                (folder / name).unlink()


@contextlib.contextmanager
def _locked(folder: Path, alone: bool) -> Iterator[bool]:
    """Gives whether another holder was in the way. The system frees the lock of a process that dies."""
    with contextlib.ExitStack() as stack:
        is_busy = False
        if sys.platform != "win32":
            import fcntl

            try:
                handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, handle)
                # A writer does not wait for long: the lock may be another program's, as under flock(1).
                _take(handle, fcntl.LOCK_EX if alone else fcntl.LOCK_SH, tries=1 if alone else 50)
                stack.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # a forked child would keep it otherwise
            except OSError as error:  # some file systems have no locks
                is_busy = isinstance(error, BlockingIOError)
        yield is_busy


def _take(handle: int, kind: int, tries: int) -> None:
    import fcntl

    for _ in range(tries - 1):
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(handle, kind | fcntl.LOCK_NB)
        time.sleep(0.01)
    return fcntl.flock(handle, kind | fcntl.LOCK_NB)
