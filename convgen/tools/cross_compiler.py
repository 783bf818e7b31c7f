"""Compiles plans for a GPU that need not be here: the real launcher, on meta tensors, over a stand-in driver."""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from types import TracebackType

from convgen.codegen.plan import SCRATCH, Plan
from convgen.codegen.target import Target
from convgen.runtime import triton_internals
from convgen.runtime.triton_internals import Binary

_MAX_WORKERS = 8


class CrossCompiler:
    """Works in processes of its own: the stand-in driver is global, and the interpreter must be off."""

    def __init__(self, workers: int | None = None) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(workers or min(cores, _MAX_WORKERS), context, _leave_interpreter)

    def __enter__(self) -> "CrossCompiler":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._pool.shutdown(cancel_futures=True)

    def compile(self, plans: Sequence[Plan], target: Target) -> Iterator[list[Binary] | str]:
        """For each plan in turn, one binary per launch, or why it failed."""
        return self._pool.map(_compile, plans, [target] * len(plans))


def _leave_interpreter() -> None:
    os.environ.pop("TRITON_INTERPRET", None)


def _compile(plan: Plan, target: Target) -> list[Binary] | str:
    import torch

    from convgen.runtime.launcher import Launcher
    from convgen.runtime.tensors import allocate

    triton_internals.use_stand_in_driver(target)
    views = sorted((view for launch in plan.launches for view in launch.views()), key=lambda view: view.span)
    tensors = {
        view.buffer: allocate(view, torch.device("meta")) for view in views if not view.buffer.startswith(SCRATCH)
    }
    try:
        return [triton_internals.binary(compiled) for compiled in Launcher(plan)(tensors)]
    except Exception as error:  # the compiler's exceptions do not survive the way back to the parent
        return f"{type(error).__name__}: {error}" + (f" ({error.__cause__})" if error.__cause__ else "")
