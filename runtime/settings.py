"""What the environment and `convgen.backend` decide."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from convgen.codegen import values
from convgen.codegen.errors import SpecError

BACKENDS = ("auto", "triton", "torch")
DEFAULT_BUDGET = 120  # seconds of tuning per process

_backend: ContextVar[str | None] = ContextVar("convgen_backend", default=None)
_tracing = ContextVar("convgen_tracing", default=False)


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


def tuning_budget() -> float:
    setting = os.environ.get("CONVGEN_TUNE_BUDGET") or DEFAULT_BUDGET
    try:
        if (seconds := float(setting)) >= 0:
            return seconds
    except ValueError:
        pass
    raise SpecError(f"CONVGEN_TUNE_BUDGET = {values.show(setting)} is not allowed. Use a number of seconds, or inf.")


def deterministic() -> bool:
    """Whether the program has asked PyTorch for results that repeat."""
    import torch

    return torch.are_deterministic_algorithms_enabled() or bool(torch.backends.cudnn.deterministic)


def is_tracing() -> bool:
    return _tracing.get()


@contextmanager
def tracing() -> Iterator[None]:
    """Inside, real tensors run only for a tracer's sake, so nothing is tuned."""
    token = _tracing.set(True)
    try:
        yield
    finally:
        _tracing.reset(token)


@contextmanager
def without_tuning() -> Iterator[None]:
    """For all threads, and so for commands only."""
    before = os.environ.get("CONVGEN_TUNE", "")
    os.environ["CONVGEN_TUNE"] = "off"
    try:
        yield
    finally:
        os.environ["CONVGEN_TUNE"] = before


def tuning_state() -> tuple[object, ...]:
    """Changes whenever a choice made under the earlier settings no longer stands."""
    variables = ("CONVGEN_TUNE", "CONVGEN_TUNE_BUDGET", "CONVGEN_CACHE_DIR")
    return (*map(os.environ.get, variables), deterministic())


def cache_dir() -> Path:
    if chosen := os.environ.get("CONVGEN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "convgen"
