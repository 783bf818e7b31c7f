"""Runs items in other processes: a faulting kernel ruins its CUDA context, and a hanging one can only be killed."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.gpu.report import Result
from benchmarks.gpu.stages import ROOT

COMMAND = [sys.executable, "-m", "benchmarks.gpu.items"]


class Worker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self.is_dismissed = False  # then its death is no item's fault

    def run(self, item: str, seconds: float, deadline: float) -> Result | None:
        """None if the run's time ended before the item's."""
        if self.is_dismissed:
            return None
        if self._process is None:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(
                COMMAND, cwd=ROOT, stdin=pipe, stdout=pipe, text=True, start_new_session=True
            )
        process, start = self._process, time.monotonic()
        assert process.stdin is not None and process.stdout is not None
        with contextlib.suppress(BrokenPipeError):  # it has died, as the lack of an answer will show
            print(item, file=process.stdin, flush=True)
        if select.select([process.stdout], [], [], max(min(deadline - start, seconds), 0))[0]:
            answer = process.stdout.readline()
            result: Result = json.loads(answer) if answer else {"ok": False, "said": "its process died"}
        elif deadline - start > seconds:
            result = {"ok": False, "said": f"no answer in {seconds:g} s"}
        else:
            self.stop()
            return None
        if not (result["ok"] or result.get("unavailable")):
            self.stop()
        return None if self.is_dismissed else result | {"seconds": round(time.monotonic() - start, 2)}

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            kill(process)


def kill(process: "subprocess.Popen[str]") -> None:
    """With all that it started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def drain(items: Sequence[str], count: int, work: Callable[[Worker, str], bool]) -> None:
    """`count` workers take the items in order, each until `work` says that the time is up."""
    queue, pool = deque(items), [Worker() for _ in range(min(count, len(items)))]

    def take(worker: Worker) -> None:
        while True:
            try:
                item = queue.popleft()
            except IndexError:
                return
            if not work(worker, item):
                return

    with ThreadPoolExecutor(max(len(pool), 1)) as threads:
        try:
            list(threads.map(take, pool))
        finally:
            queue.clear()
            for worker in pool:
                worker.is_dismissed = True
                worker.stop()
