"""Compiles plans for a GPU that need not be here: the real launcher, on meta tensors, over a stand-in driver."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

from convgen.codegen.plan import SCRATCH, Plan
from convgen.codegen.target import Target
from convgen.runtime import triton_internals
from convgen.runtime.triton_internals import Binary

_MAX_WORKERS = 8


class CrossCompiler:
    """Works in processes of its own: the stand-in driver is global, and the interpreter must be off.

    They are not `multiprocessing`'s, which would import the user's main script, and with it perhaps the interpreter.
    """

    def __init__(self, workers: int | None = None) -> None:
        self._threads = ThreadPoolExecutor(workers or min(len(os.sched_getaffinity(0)), _MAX_WORKERS))
        self._workers: dict[int, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> "CrossCompiler":
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers.values():
            _stop(worker)

    def compile(self, plans: Sequence[Plan], target: Target) -> Iterator[list[Binary] | str]:
        """For each plan in turn, one binary per launch, or why it failed."""
        return self._threads.map(self._ask, plans, repeat(target))

    def _ask(self, plan: Plan, target: Target) -> list[Binary] | str:
        thread = threading.get_ident()
        worker = self._workers[thread] = self._workers.get(thread) or _start()
        assert worker.stdin is not None and worker.stdout is not None
        try:
            pickle.dump((plan, target), worker.stdin)
            worker.stdin.flush()
            answer: list[Binary] | str = pickle.load(worker.stdout)
        except (EOFError, OSError):
            _stop(self._workers.pop(thread))
            return f"the compiler's process ended with status {worker.returncode}"
        return answer


def _start() -> subprocess.Popen[bytes]:
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    command = [sys.executable, "-m", __name__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


def _stop(worker: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError):
        worker.communicate()  # the end of its input ends it


def _compile(plan: Plan, target: Target) -> list[Binary] | str:
    import torch

    from convgen.runtime.launcher import Launcher
    from convgen.runtime.tensors import allocate

    triton_internals.use_stand_in_driver(target)
    views = sorted((view for launch in plan.launches for view in launch.views()), key=lambda view: view.span)
    meta = torch.device("meta")
    tensors = {view.buffer: allocate(view, meta) for view in views if not view.buffer.startswith(SCRATCH)}
    try:
        return [triton_internals.binary(compiled) for compiled in Launcher(plan)(tensors)]
    except Exception as error:  # the compiler's exceptions cannot be pickled
        return f"{type(error).__name__}: {error}" + (f" ({error.__cause__})" if error.__cause__ else "")


def _serve() -> None:
    # The compiler prints to standard output, so the answers keep its descriptor to themselves.
    with os.fdopen(os.dup(1), "wb") as answers, contextlib.suppress(EOFError, KeyboardInterrupt, BrokenPipeError):
        os.dup2(2, 1)
        while True:
            pickle.dump(_compile(*pickle.load(sys.stdin.buffer)), answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
