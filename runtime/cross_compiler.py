"""Compiles plans for a GPU that need not be here: the real launcher, on meta tensors, over a stand-in driver."""

import contextlib
import os
import pickle
import select
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from convgen.codegen.plan import SCRATCH, Plan
from convgen.codegen.target import Target
from convgen.runtime import triton_internals
from convgen.runtime.triton_internals import Binary

_MAX_WORKERS = 8
_IDLE_SECONDS = 30  # after which a worker ends, and gives its memory back
_HUNG_SECONDS = 300


class CrossCompiler:
    """Works in processes of its own: the stand-in driver is global, the interpreter must be off, and compilers crash.

    They are not `multiprocessing`'s, which would import the user's main script, and with it perhaps the interpreter.
    Their binaries land in Triton's cache on disk, where the real driver finds them.
    """

    def __init__(self, workers: int | None = None) -> None:
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        cores = len(os.sched_getaffinity(0)) // (max(int(ranks), 1) if ranks.isdecimal() else 1)
        self._threads = ThreadPoolExecutor(workers or min(max(cores, 2), _MAX_WORKERS))
        self._workers: dict[int, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> "CrossCompiler":
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers.values():
            _stop(worker)

    def compile(self, plans: Sequence[Plan], target: Target) -> Iterator[list[Binary] | str]:
        """For each plan in turn, one binary per launch, or why it failed."""
        return self._threads.map(lambda plan: self._ask(plan, target, inspect=True), plans)

    def warm(self, plans: Sequence[Plan], target: Target) -> list[Future[str | None]]:
        """Starts on them in order. Each future gives why its plan does not compile, if the fault is the plan's."""

        def failure(plan: Plan) -> str | None:
            answer = self._ask(plan, target, inspect=False)
            if isinstance(answer, _Unfinished):
                raise ChildProcessError(answer)
            return answer if isinstance(answer, str) and not isinstance(answer, _NotThePlans) else None

        return [self._threads.submit(failure, plan) for plan in plans]

    def _ask(self, plan: Plan, target: Target, inspect: bool) -> Any:
        thread, status = threading.get_ident(), None
        for _ in range(2):  # a worker may have ended for being idle, or been killed for its memory
            try:
                worker = self._workers[thread] = self._workers.get(thread) or _start()
            except (EOFError, OSError, pickle.UnpicklingError) as error:
                return _NotThePlans(f"the compiler's process did not start ({error})")
            try:
                assert worker.stdin is not None
                pickle.dump((plan, target, inspect), worker.stdin)
                worker.stdin.flush()
                answer, passing = _receive(worker)
                return _NotThePlans(answer) if passing else answer
            except TimeoutError:
                _stop(self._workers.pop(thread))
                return _Unfinished(f"the compiler did not finish in {_HUNG_SECONDS} s")
            except (EOFError, OSError, pickle.UnpicklingError):
                status = _stop(self._workers.pop(thread))
        return _Unfinished(f"the compiler's process ended with status {status}")


class _Unfinished(str):
    """Perhaps the machine's fault, and perhaps the plan's, which the caller's process should then not compile."""


class _NotThePlans(str):
    """A failure that is the machine's, such as a full disk."""


def _start() -> subprocess.Popen[bytes]:
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-P", "-W", "ignore", "-m", __name__]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    try:
        _receive(worker)
    except BaseException:
        _stop(worker)
        raise
    return worker


def _receive(worker: subprocess.Popen[bytes]) -> Any:
    assert worker.stdout is not None
    if not _readable(worker.stdout, _HUNG_SECONDS):
        raise TimeoutError
    return pickle.load(worker.stdout)


def _readable(pipe: Any, seconds: float) -> bool:
    watch = select.poll()  # unlike select(), it copes with the thousands of files that a data loader has open
    watch.register(pipe, select.POLLIN)
    return bool(watch.poll(seconds * 1000))


def _stop(worker: subprocess.Popen[bytes]) -> int:
    worker.kill()
    for pipe in (worker.stdin, worker.stdout):
        with contextlib.suppress(OSError):
            assert pipe is not None
            pipe.close()
    return worker.wait()


def _compile(plan: Plan, target: Target, inspect: bool = True) -> tuple[list[Binary] | str, bool]:
    """The binaries or the failure, and whether that may pass."""
    import torch

    from convgen.runtime.launcher import Launcher
    from convgen.runtime.tensors import allocate

    triton_internals.use_stand_in_driver(target)
    views = sorted((view for launch in plan.launches for view in launch.views()), key=lambda view: view.span)
    meta = torch.device("meta")
    tensors = {view.buffer: allocate(view, meta) for view in views if not view.buffer.startswith(SCRATCH)}
    try:
        return [triton_internals.binary(one) for one in Launcher(plan).compile(tensors) if inspect], False
    except Exception as error:  # the compiler's exceptions cannot be pickled
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        return f"{type(error).__name__}: {error}{cause}", isinstance(
            error, (*triton_internals.CACHE_ERRORS, MemoryError)
        )


def _serve() -> None:
    # The compiler prints to standard output, so the answers keep its descriptor to themselves.
    with contextlib.suppress(EOFError, KeyboardInterrupt, BrokenPipeError), os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)
        import convgen.runtime.launcher  # noqa: F401 - so that a broken installation shows as a failure to start

        answer: object = "ready"
        while True:
            pickle.dump(answer, answers)
            answers.flush()
            if not _readable(sys.stdin, _IDLE_SECONDS):
                return
            answer = _compile(*pickle.load(sys.stdin.buffer))


if __name__ == "__main__":
    _serve()
