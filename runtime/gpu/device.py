"""All that convgen asks of a live device: its sizes, a guard, capture, binaries and clocks. Tests replace it."""

import os
import statistics
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch

from convgen.codegen.errors import SpecError
from convgen.codegen.planning.plan import Plan
from convgen.codegen.planning.target import INTERPRETER, NO_GPU, Target, describe
from convgen.runtime.gpu import triton_internals
from convgen.runtime.gpu.cross_compiler import CrossCompiler


class Device:
    """Triton's interpreter, and the base of a real GPU."""

    model = NO_GPU  # part of the cache's key, so the interpreter's times never serve a GPU
    target: Target = INTERPRETER
    tunes_by_default = False

    def guard(self) -> AbstractContextManager[Any]:
        """Makes this the device that Triton launches on."""
        return nullcontext()

    def is_current(self) -> bool:
        """Whether a launch can do without the guard."""
        return True

    def capturing(self) -> bool:
        return False

    def synchronize(self) -> None:
        """Waits for the current stream, and raises what went wrong there."""

    def responds(self) -> bool:
        """False once a fault has ruined the context."""
        try:
            self.synchronize()
        except RuntimeError:
            return False
        return True

    def clock(self) -> float:
        """The seconds that the tuning budget counts."""
        return time.monotonic()

    def compile(self, plans: Sequence[Plan]) -> list[Future[str | None]]:
        """Starts on their binaries. Each future gives why its plan does not compile, or None."""
        ready: Future[str | None] = Future()
        ready.set_result(None)
        return [ready] * len(plans)

    def seconds(self, run: Callable[[], object], with_host: bool) -> float:  # noqa: ARG002 - here all is the host's
        """The time of one call of `run`, which has been called before: the device's alone, or as a program sees it."""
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
        self._thread = threading.local()

    def guard(self) -> AbstractContextManager[Any]:
        if not hasattr(self._thread, "has_context"):
            # Triton encodes a TMA descriptor before it makes sure of a context, and a new thread has none.
            with torch.cuda.device(self.index):
                torch.cuda.set_device(self.index)
                if not torch.cuda.is_current_stream_capturing():
                    torch.cuda.current_stream().query()
            self._thread.has_context = True
        return torch.cuda.device(self.index)

    def is_current(self) -> bool:
        return hasattr(self._thread, "has_context") and torch.cuda.current_device() == self.index

    def capturing(self) -> bool:
        with self.guard():
            return torch.cuda.is_current_stream_capturing()

    def synchronize(self) -> None:
        with self.guard():
            torch.cuda.current_stream().synchronize()

    def compile(self, plans: Sequence[Plan]) -> list[Future[str | None]]:
        return compiler(os.getpid()).warm(plans, self.target)

    def seconds(self, run: Callable[[], object], with_host: bool) -> float:
        with self.guard():
            calls = max(1, min(12, int(2e-3 / time_on_stream([run] * 2)[0])))
            filler = None if with_host else torch.empty(2**26, dtype=torch.uint8, device=self.index)
            return statistics.median(time_on_stream([run] * calls, filler, fills=64)[0] for _ in range(5))


@cache
def compiler(_process: int) -> CrossCompiler:
    """One for all of a process's GPUs. A forked child has none of its parent's threads, so it gets its own."""
    return CrossCompiler(background=True)


def time_on_stream(
    runs: Sequence[Callable[[], object]], filler: torch.Tensor | None = None, fills: int = 0
) -> tuple[float, bool]:
    """The mean time of `runs`, and whether the device had started on them before the host had queued them all.

    Clearing `filler` first empties L2 and gives the host a head start, so that the device need not wait for launches.
    """
    if filler is not None:
        for _ in range(fills):
            filler.zero_()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for run in runs:
        run()
    end.record()
    caught_up = start.query()
    end.synchronize()
    return max(float(start.elapsed_time(end)) / 1e3 / len(runs), 1e-7), caught_up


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


@cache
def kernels_can_race(place: torch.device) -> bool:
    """Whether `auto` has generated kernels to consider."""
    if place.type != "cuda" or not torch.cuda.is_available():  # a fake tensor can name a GPU that is not there
        return False
    if not triton_internals.installed() or triton_internals.interpreting():
        return False
    try:
        device_for(place)
    except Exception as error:  # such as Triton's driver finding no C compiler
        warnings.warn(f"convgen uses PyTorch on {place}, as Triton cannot start there: {error}", stacklevel=2)
        return False
    return True
