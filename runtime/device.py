"""All that convgen asks of a live device: what it is, a guard, stream capture and a clock. Tests replace it."""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch

from convgen.codegen.errors import SpecError
from convgen.codegen.target import INTERPRETER, Target, describe
from convgen.runtime import triton_internals


class Device:
    """Triton's interpreter, and the base of a real GPU."""

    model = "interpreter"  # part of the cache's key, so the interpreter's times never serve a GPU
    target: Target = INTERPRETER
    tunes_by_default = False

    def guard(self) -> AbstractContextManager[Any]:
        """Makes this the device that Triton launches on."""
        return nullcontext()

    def capturing(self) -> bool:
        return False

    def seconds(self, run: Callable[[], object]) -> float:
        """The time of one call of `run`, which has been called before."""
        start = time.perf_counter()
        run()
        return time.perf_counter() - start


class Gpu(Device):
    tunes_by_default = True

    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        nvidia = f"sm_{properties.major}{properties.minor}"
        name = properties.gcnArchName.partition(":")[0] if torch.version.hip else nvidia
        self.index = index
        self.model = properties.name
        self.target = describe(name, properties.multi_processor_count, triton_internals.shared_memory_limit(index))

    def guard(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.index)

    def capturing(self) -> bool:
        with self.guard():
            return torch.cuda.is_current_stream_capturing()

    def seconds(self, run: Callable[[], object]) -> float:
        # Calls are queued back to back, as in a model, so a launch's cost counts when it is what limits them.
        calls = max(1, min(50, int(2e-3 / self._mean_seconds(run, 2))))
        return statistics.median(self._mean_seconds(run, calls) for _ in range(5))

    def _mean_seconds(self, run: Callable[[], object], calls: int) -> float:
        with self.guard():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            for _ in range(calls):
                run()
            end.record()
            end.synchronize()
        return max(float(start.elapsed_time(end)) / 1e3 / calls, 1e-7)


@cache
def device_for(place: torch.device) -> Device:
    """Where generated kernels run for tensors on `place`."""
    if not triton_internals.installed():
        raise SpecError('the "triton" backend needs Triton, which is not installed. Install it, or use "torch".')
    if place.type in ("cpu", "cuda") and triton_internals.interpreting():
        return Device()
    if place.type == "cuda":
        return Gpu(torch.cuda.current_device() if place.index is None else place.index)
    raise SpecError(
        f'the "triton" backend cannot run tensors on {place}. Move them to a GPU, or for the CPU set '
        'TRITON_INTERPRET=1 in the environment before Python starts, or use the "auto" backend.'
    )


def kernels_can_race(place: torch.device) -> bool:
    """Whether `auto` has generated kernels to consider."""
    return place.type == "cuda" and _compiles()


@cache
def _compiles() -> bool:
    return triton_internals.installed() and not triton_internals.interpreting()
