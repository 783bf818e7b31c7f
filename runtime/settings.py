"""What the environment and `convgen.backend` decide."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from convgen.codegen import values
from convgen.codegen.errors import SpecError

BACKENDS = ("auto", "triton", "torch")
DEFAULT_BUDGET = 120  # seconds of tuning per process


class Block:
    """A `with` block of convgen's. A checkpointed region that starts inside it must be recomputed inside it too."""

    def __init__(self, name: str, again: Callable[[], AbstractContextManager[Any]]) -> None:
        self._name, self._again, self._outer_hook = name, again, None
        if "torch" in sys.modules:
            from convgen.runtime import torch_internals

            self._outer_hook = torch_internals.saved_tensor_hook()

    def repeat_in_recomputation(self) -> None:
        from convgen.runtime import torch_internals

        if (hook := torch_internals.saved_tensor_hook()) not in (None, self._outer_hook):
            torch_internals.repeat_in_recomputation(hook, self._name, self._again)


class Flag:
    """True inside `with flag.raised()`, for that thread or task."""

    def __init__(self, name: str) -> None:
        self._value = ContextVar(name, default=False)
        self.is_raised = self._value.get

    @contextmanager
    def raised(self) -> Iterator[None]:
        token = self._value.set(True)
        try:
            yield
        finally:
            self._value.reset(token)


for_a_tracer = Flag("convgen_for_a_tracer")  # tensors run only for a graph's sake, so nothing is tuned
for_dynamo = Flag("convgen_for_dynamo")  # the call is a node of `torch.compile`'s graph
own_operators = Flag("convgen_own_operators")  # convgen itself is calling PyTorch, so nothing is rerouted

_backend: ContextVar[tuple[str, Block] | None] = ContextVar("convgen_backend", default=None)


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Inside, calls use this backend instead of CONVGEN_BACKEND's. A backward pass uses that of its forward pass."""
    token = _backend.set((values.word("backend", name, BACKENDS), Block("backend", partial(backend, name))))
    try:
        yield
    finally:
        _backend.reset(token)


def current_backend() -> str:
    if chosen := _backend.get():
        return chosen[0]
    name = os.environ.get("CONVGEN_BACKEND") or "auto"
    return name if name in BACKENDS else values.word("CONVGEN_BACKEND", name, BACKENDS)


def repeat_backend_in_recomputation() -> None:
    if chosen := _backend.get():
        chosen[1].repeat_in_recomputation()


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
