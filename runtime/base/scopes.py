"""What holds inside a `with` block, for one thread or task: `convgen.backend`, and the runtime's own flags."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from convgen.codegen.specs import values
from convgen.runtime.base import settings, torch_internals


class Block:
    """A `with` block of convgen's. A checkpointed region that starts inside it must be recomputed inside it too."""

    def __init__(self, name: str, again: Callable[[], AbstractContextManager[Any]]) -> None:
        self._name, self._again, self._outer_hook = name, again, torch_internals.saved_tensor_hook()

    def repeat_in_recomputation(self) -> None:
        if (hook := torch_internals.saved_tensor_hook()) is not None and hook is not self._outer_hook:
            torch_internals.repeat_in_recomputation(hook, self._name, self._again)


class Flag:
    """True inside `with flag.raised()`, for that thread or task."""

    def __init__(self, name: str) -> None:
        self._value = ContextVar(name, default=False)
        self.is_raised = self._value.get

    @contextmanager
    def raised(self, value: bool = True) -> Iterator[None]:
        token = self._value.set(value)
        try:
            yield
        finally:
            self._value.reset(token)


for_a_tracer = Flag("convgen_for_a_tracer")  # tensors run only for a graph's sake, so nothing is tuned
for_dynamo = Flag("convgen_for_dynamo")  # the call is a node of `torch.compile`'s graph
for_a_gpu = Flag("convgen_for_a_gpu")  # a tool is finding the layers of a model as they would be with kernels
own_operators = Flag("convgen_own_operators")  # convgen itself is calling PyTorch, so nothing is rerouted

# The step of the `Stream` whose block this is. It runs each call in that call's place.
stream: ContextVar[Any] = ContextVar("convgen_stream", default=None)

_backend: ContextVar[tuple[str, Block] | None] = ContextVar("convgen_backend", default=None)


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Inside, calls use this backend instead of CONVGEN_BACKEND's. A backward pass uses that of its forward pass."""
    token = _backend.set((values.word("backend", name, settings.BACKENDS), Block("backend", partial(backend, name))))
    try:
        yield
    finally:
        _backend.reset(token)


def current_backend() -> str:
    chosen = _backend.get()
    return chosen[0] if chosen else settings.default_backend()


def backend_of_call() -> str:
    """`current_backend`, which will also be that of the call's recomputation."""
    if chosen := _backend.get():
        chosen[1].repeat_in_recomputation()
        return chosen[0]
    return settings.default_backend()
