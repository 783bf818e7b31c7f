"""Writing files so that a failure leaves nothing half-written."""

import contextlib
import os
import uuid
from collections.abc import Mapping
from pathlib import Path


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
