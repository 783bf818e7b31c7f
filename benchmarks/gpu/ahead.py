"""Builds the binaries of the coming items on all cores, in the order in which the device will need them."""

import os
import time
from collections.abc import Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor

from benchmarks.gpu import stages
from convgen.codegen.planning.target import Target
from convgen.runtime.gpu.cross_compiler import CrossCompiler
from convgen.tools import report


def workers(cores: int) -> int:
    """One core is left to feed the GPU."""
    return max(cores - 1, 1)


class Ahead:
    """The binaries land in Triton's cache. One that fails here fails again in its item, which reports it."""

    def __init__(self, target: Target | None) -> None:
        """The interpreter has no `target`, and needs no binaries."""
        self._target = target
        self._compiler = CrossCompiler(workers(len(os.sched_getaffinity(0))), background=True)
        self._planner = ThreadPoolExecutor(1)
        self._items: dict[str, Future[list[Future[str | None]]]] = {}
        self._variants: dict[str, Future[str | None]] = {}

    def start(self, items: Sequence[str]) -> None:
        for item in items if self._target else ():
            self._items[item] = self._items.get(item) or self._planner.submit(self._queue, item)

    def wait(self, item: str | None, deadline: float) -> bool:
        """For one item, or for all that were started. Returns whether there is time left."""
        for planned in [one for name, one in self._items.items() if item in (None, name)]:
            futures.wait([planned], max(deadline - time.monotonic(), 0))
            if planned.done() and not planned.cancelled():
                futures.wait(planned.result(), max(deadline - time.monotonic(), 0))
        return time.monotonic() < deadline

    def close(self) -> None:
        self._planner.shutdown(cancel_futures=True)
        self._compiler.close()

    def _queue(self, item: str) -> list[Future[str | None]]:
        assert self._target is not None
        try:
            plans = {plan.variant: plan for plan in stages.plans(item, self._target)}
        except Exception as failure:  # the item can still run, while the device waits for its compiler
            report.note(f"Nothing is compiled ahead for {item}. {report.failure(failure)}")
            return []
        new = {key: plan for key, plan in plans.items() if key not in self._variants}
        self._variants |= zip(new, self._compiler.warm(list(new.values()), self._target, urgent=False), strict=True)
        return [self._variants[key] for key in plans]
