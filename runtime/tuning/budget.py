"""The time that a process's calls may wait for tuning."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache

from convgen.runtime.base import settings
from convgen.runtime.tuning.backlog import Backlog
from convgen.runtime.tuning.progress import Progress

# After its first new time, a race may take this share of what is left, so that the last of a model's still get some.
SHARE = 0.01
LONGEST_WAIT = 60  # for another process, which may have hung


class Budget:
    def __init__(self, seconds: float) -> None:
        self.seconds, self.spent = seconds, 0.0
        self.backlog, self.progress = Backlog(), Progress(seconds)

    @property
    def left(self) -> float:
        return max(self.seconds - self.spent, 0)

    @property
    def longest_wait(self) -> float:
        return min(self.left / 2, LONGEST_WAIT)

    @contextmanager
    def spending(self, clock: Callable[[], float]) -> Iterator[Callable[[], float]]:
        """Charges the time inside, and gives a function for what is left meanwhile."""
        start, left = clock(), self.left
        try:
            yield lambda: max(left - (clock() - start), 0)
        finally:
            self.spent += clock() - start
            if left and not self.left:
                self.backlog.cancel()
                self.progress.budget_is_spent()


def current() -> Budget:
    """This process's. Another limit or another cache starts a new one."""
    return _budget(settings.tuning_budget(), settings.cache_dir(), os.getpid())


@lru_cache(maxsize=8)
def _budget(seconds: float, *_: object) -> Budget:
    return Budget(seconds)
