"""Writing files so that a failure leaves nothing half-written, and so that later damage shows."""

import contextlib
import hashlib
import os
import stat
import uuid
from collections.abc import Mapping
from pathlib import Path

_SEAL = "# sha256: "


def sealed(source: str) -> str:
    """With its digest as a last line. In front, it would move the kernel, and with that Triton's cache key."""
    return f"{source}\n\n{_SEAL}{hashlib.sha256(source.encode()).hexdigest()}\n"


def is_sealed(text: str) -> bool:
    source, _, digest = text.rpartition(_SEAL)
    # The cache's first files have no blank lines before the seal.
    return any(
        digest == f"{hashlib.sha256(body.encode()).hexdigest()}\n" for body in (source.removesuffix("\n\n"), source)
    )


def read_regular(path: Path) -> bytes:
    """Empty for a link, a pipe or a folder, none of which convgen writes."""
    return path.read_bytes() if stat.S_ISREG(path.lstat().st_mode) else b""


def write_all(files: Mapping[Path, str | bytes]) -> None:
    """Every file is written in full beside its place before the first is renamed into it."""
    staged: dict[Path, Path] = {}
    made: list[Path] = []
    try:
        for path, content in files.items():
            for folder in reversed([folder for folder in path.parents if not folder.exists()]):
                folder.mkdir(exist_ok=True)
                made.append(folder)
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
