"""A process's open races: the binaries that are being built for them, and those that have had their turn."""

import os
from collections.abc import Sequence
from concurrent.futures import Future

from convgen.codegen.planning.plan import Plan
from convgen.runtime.base import cache_folder
from convgen.runtime.base.memo import Memo
from convgen.runtime.gpu.device import Device

Binaries = Sequence[Future[str | None]]


class Backlog:
    def __init__(self) -> None:
        # A race that stays incomplete is left to the next process, or each new size in its bucket would try again.
        self.had_their_turn: set[tuple[str, str | None]] = set()
        self._binaries: Memo[tuple[str, str], Future[str | None]] = Memo(16384)

    def build(self, plans: Sequence[Plan], device: Device) -> Binaries:
        """A future for each plan. Layers and sizes that share binaries wait for the same one."""
        keys = [(device.model, plan.variant) for plan in plans]
        found = [self._binaries.get(key) for key in keys]
        started = iter(device.compile([plan for plan, future in zip(plans, found, strict=True) if future is None]))
        return [future or self._binaries.keep(key, next(started)) for key, future in zip(keys, found, strict=True)]

    def cancel(self) -> None:
        for future in list(self._binaries.values()):
            future.cancel()


def are_done(binaries: Binaries) -> bool:
    return all(future.done() for future in binaries)


def mark_when_built(name: str, binaries: Binaries) -> None:
    """Tells later processes that this race has nothing left to compile.

    A program that calls each layer once, or captures it after one warm-up, would otherwise never be tuned.
    """
    mark = cache_folder.path("built", name)

    def check(_: object) -> None:
        if all(future.done() and not future.cancelled() and not future.exception() for future in binaries):
            cache_folder.touch(mark)

    for future in binaries:
        future.add_done_callback(check)


def were_built(name: str) -> bool:
    return os.path.exists(cache_folder.path("built", name))
