"""What the environment and `convgen.backend` decide."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from convgen.codegen import values

BACKENDS = ("auto", "triton", "torch")

_backend: ContextVar[str | None] = ContextVar("convgen_backend", default=None)


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Inside, calls use this backend instead of CONVGEN_BACKEND's. A backward pass uses that of its forward pass."""
    token = _backend.set(values.word("backend", name, BACKENDS))
    try:
        yield
    finally:
        _backend.reset(token)


def current_backend() -> str:
    name = _backend.get() or os.environ.get("CONVGEN_BACKEND") or "auto"
    return name if name in BACKENDS else values.word("CONVGEN_BACKEND", name, BACKENDS)


def tuning(default: bool) -> bool:
    setting = os.environ.get("CONVGEN_TUNE")
    return values.word("CONVGEN_TUNE", setting, ("on", "off")) == "on" if setting else default


@contextmanager
def without_tuning() -> Iterator[None]:
    """For all threads, and so for commands only."""
    before = os.environ.get("CONVGEN_TUNE", "")
    os.environ["CONVGEN_TUNE"] = "off"
    try:
        yield
    finally:
        os.environ["CONVGEN_TUNE"] = before


def tuning_state() -> tuple[str | None, str | None]:
    """Changes whenever a choice made under the earlier settings no longer stands."""
    return os.environ.get("CONVGEN_TUNE"), os.environ.get("CONVGEN_CACHE_DIR")


def cache_dir() -> Path:
    if chosen := os.environ.get("CONVGEN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "convgen"
