"""What the environment decides."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from convgen.codegen.errors import SpecError
from convgen.codegen.specs import values

BACKENDS = ("auto", "triton", "torch")
DEFAULT_BUDGET = 120  # seconds of tuning per process

# Every call reads the environment, and asking `os.environ` for a missing name takes as long as a small convolution's
# arithmetic. The dictionary behind it answers ten times as fast.
_BACKEND, _TUNE, _BUDGET, _CACHE = map(
    os.environ.encodekey, ("CONVGEN_BACKEND", "CONVGEN_TUNE", "CONVGEN_TUNE_BUDGET", "CONVGEN_CACHE_DIR")
)
_stored = vars(os.environ)["_data"].get
_STORED_BACKENDS = {None: "auto"} | {os.environ.encodevalue(name): name for name in BACKENDS}
# Gives values that change with any variable that a choice depends on.
tuning_state = partial(map, _stored, (_TUNE, _BUDGET, _CACHE))


def default_backend() -> str:
    known = _STORED_BACKENDS.get(_stored(_BACKEND))
    return known or values.word("CONVGEN_BACKEND", os.environ["CONVGEN_BACKEND"] or "auto", BACKENDS)


def tuning(default: bool) -> bool:
    return (_tuning_mode() or ("on" if default else "off")) != "off"


def tuning_waits() -> bool:
    """Whether a first call waits for its race, and does not leave the compiling to the background."""
    return _tuning_mode() == "wait"


def _tuning_mode() -> str | None:
    setting = os.environ.get("CONVGEN_TUNE")
    return values.word("CONVGEN_TUNE", setting, ("on", "wait", "off")) if setting else None


def tuning_budget() -> float:
    setting = os.environ.get("CONVGEN_TUNE_BUDGET") or DEFAULT_BUDGET
    try:
        if (seconds := float(setting)) >= 0:
            return seconds
    except ValueError:
        pass
    raise SpecError(f"CONVGEN_TUNE_BUDGET = {values.show(setting)} is not allowed. Use a number of seconds, or inf.")


@contextmanager
def overridden(**variables: str) -> Iterator[None]:
    """For all threads, and so for commands only. An empty variable counts as unset."""
    before = {name: os.environ.get(name, "") for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.update(before)


def cache_dir() -> Path:
    if chosen := os.environ.get("CONVGEN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "convgen"
