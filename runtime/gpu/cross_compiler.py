"""Compiles plans for a GPU that need not be here: the real launcher, on meta tensors, over a stand-in driver."""

import atexit
import contextlib
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from convgen.codegen.planning.plan import SCRATCH, Plan
from convgen.codegen.planning.target import Target
from convgen.runtime.gpu import faults, triton_internals
from convgen.runtime.gpu.triton_internals import Binary

T = TypeVar("T")

_MAX_WORKERS, _MAX_BACKGROUND_WORKERS = 16, 8  # each takes most of a gigabyte
_NICENESS = 10
_IDLE_SECONDS = 30  # after which a worker ends, and gives its memory back
_HUNG_SECONDS = 300
_CRASHES = {-signal.SIGSEGV, -signal.SIGABRT}  # unlike a kill, these come from within


class CrossCompiler:
    """Works in processes of its own: the stand-in driver is global, the interpreter must be off, and compilers crash.

    They are not `multiprocessing`'s, which would import the user's main script, and with it perhaps the interpreter.
    Their binaries land in Triton's cache on disk, where the real driver finds them.
    """

    def __init__(self, workers: int | None = None, background: bool = False) -> None:
        """In the `background`, workers give way to the program, and to the other ranks on its machine."""
        cores = len(os.sched_getaffinity(0)) // (max(_number("LOCAL_WORLD_SIZE"), 1) if background else 1)
        self._limit = workers or min(max(cores, 2), _MAX_BACKGROUND_WORKERS if background else _MAX_WORKERS)
        self._background = background
        self._queue: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._changed = threading.Condition()
        self._threads: list[threading.Thread] = []
        self._workers: dict[int, subprocess.Popen[bytes]] = {}
        self._closed, self._process = False, os.getpid()
        atexit.register(self.close)

    def __enter__(self) -> "CrossCompiler":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Drops what is queued. A program's end must not wait for binaries that it will never run."""
        atexit.unregister(self.close)
        if os.getpid() != self._process:  # a forked child has neither the threads nor a lock that it can trust
            return
        with self._changed:
            self._closed = True
            while self._queue:
                self._queue.pop()[0].cancel()
            self._changed.notify_all()
        for worker in list(self._workers.values()):
            worker.kill()

    def compile(self, plans: Sequence[Plan], target: Target) -> Iterator[list[Binary] | str]:
        """For each plan in turn, one binary per launch, or why it failed."""
        answers = self._submit([partial(self._ask, plan, target, inspect=True) for plan in plans])
        return (answer.result() for answer in answers)

    def warm(self, plans: Sequence[Plan], target: Target, urgent: bool = True) -> list[Future[str | None]]:
        """Starts on them. Each future gives why its plan does not compile, if the fault is the plan's."""

        def failure(plan: Plan) -> str | None:
            answer = self._ask(plan, target, inspect=False)
            if isinstance(answer, _Unfinished):
                raise ChildProcessError(answer)
            return answer if isinstance(answer, str) and not isinstance(answer, _NotThePlans) else None

        # Ranks meet the same plans together. Each starts on others, and finds the rest in Triton's cache.
        turn = _number("LOCAL_RANK") % max(len(plans) - 1, 1)
        order = [0, *range(1 + turn, len(plans)), *range(1, 1 + turn)][: len(plans)]
        jobs = [partial(failure, plans[index]) for index in order]
        started = dict(zip(order, self._submit(jobs, urgent), strict=True))
        return [started[index] for index in range(len(plans))]

    def _submit(self, jobs: Sequence[Callable[[], T]], urgent: bool = True) -> list[Future[T]]:
        """In order, and if `urgent` ahead of earlier jobs: if anyone is waiting, it is the last to ask."""
        answers: list[Future[T]] = [Future() for _ in jobs]
        with self._changed:
            self._queue.extend(zip(answers, jobs, strict=True))
            self._queue.rotate(len(jobs) if urgent else 0)
            while len(self._threads) < min(self._limit, len(self._queue)):
                self._threads.append(threading.Thread(target=self._work, name="convgen compiler", daemon=True))
                self._threads[-1].start()
            self._changed.notify_all()
        return answers

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if self._closed:
                    break
                answer, job = self._queue.popleft()
            if answer.set_running_or_notify_cancel():
                try:
                    answer.set_result(job())
                except Exception as error:  # for whoever waits
                    answer.set_exception(error)
        if worker := self._workers.pop(threading.get_ident(), None):
            _stop(worker)

    def _ask(self, plan: Plan, target: Target, inspect: bool) -> Any:
        thread, statuses = threading.get_ident(), []
        for _ in range(2):  # a worker may have ended for being idle, or been killed for its memory
            if self._closed:
                break
            try:
                worker = self._workers[thread] = self._workers.get(thread) or _start(self._background)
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
                statuses.append(_stop(self._workers.pop(thread)))
        if len(statuses) == 2 and set(statuses) <= _CRASHES:
            return f"the compiler crashed on it twice, with status {statuses[-1]}"
        return _Unfinished(f"the compiler's process ended with status {statuses[-1] if statuses else None}")


class _Unfinished(str):
    """Perhaps the machine's fault, and perhaps the plan's, which the caller's process should then not compile."""


class _NotThePlans(str):
    """A failure that is the machine's, such as a full disk."""


def _number(variable: str) -> int:
    """One of those that `torchrun` sets."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _start(background: bool) -> subprocess.Popen[bytes]:
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    # Python's own modules come first, as they did when this process started: a user's folder may have a types.py.
    path = os.pathsep.join(map(os.path.abspath, [os.path.dirname(os.__file__), *sys.path]))
    environment |= {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    if triton_internals.inductor_moved_the_cache():
        del environment["TRITON_CACHE_DIR"]
    command = [sys.executable, "-P", "-W", "ignore", "-m", __name__]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    try:
        if background:
            os.setpriority(os.PRIO_PROCESS, worker.pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS)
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


def compile_here(plan: Plan, target: Target, inspect: bool = True) -> tuple[list[Binary] | str, bool]:
    """The binaries or the failure, and whether that may pass. The process is left on the stand-in driver."""
    import torch

    from convgen.runtime.base.tensors import allocate
    from convgen.runtime.gpu.launcher import Launcher

    triton_internals.use_stand_in_driver(target)
    views = sorted((view for launch in plan.launches for view in launch.views()), key=lambda view: view.span)
    meta = torch.device("meta")
    tensors = {view.buffer: allocate(view, meta) for view in views if not view.buffer.startswith(SCRATCH)}
    try:
        compiled = Launcher(plan).compile(tensors)
        if inspect:
            return list(map(triton_internals.binary, compiled)), False
    except Exception as error:  # the compiler's exceptions cannot be pickled
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        return f"{type(error).__name__}: {error}{cause}", faults.is_the_machines(error)
    with contextlib.suppress(Exception):  # the first launch tries again, and says what is wrong
        for one in compiled:
            triton_internals.build_launcher(one)
    return [], False


def _serve() -> None:
    # The compiler prints to standard output, so the answers keep its descriptor to themselves.
    with contextlib.suppress(EOFError, KeyboardInterrupt, BrokenPipeError), os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)
        import convgen.runtime.gpu.launcher  # noqa: F401 - so that a broken installation shows as a failure to start

        answer: object = "ready"
        while True:
            pickle.dump(answer, answers)
            answers.flush()
            if not _readable(sys.stdin, _IDLE_SECONDS):
                return
            answer = compile_here(*pickle.load(sys.stdin.buffer))


if __name__ == "__main__":
    _serve()
