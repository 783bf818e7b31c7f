"""The time that a process may spend on tuning, and the lines that tell its user of it."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache

from convgen.runtime import settings

# After its best guess, a pass may take this share of what is left, so that the last of a model's still get some.
SHARE = 0.01
LONGEST_WAIT = 60  # for another process, which may have hung
_QUIET_SECONDS = 15


class Budget:
    def __init__(self, seconds: float) -> None:
        self.seconds, self.spent, self.passes = seconds, 0.0, 0
        self._spoke_at = 0.0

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
                self._say(
                    f"the tuning budget of {self.seconds:g} s is spent, so further shapes run untuned. The next "
                    "process goes on from here. Raise CONVGEN_TUNE_BUDGET, or run `convgen tune`."
                )

    def announce(self, problem: str) -> None:
        """The first pass, and then one now and then."""
        self.passes += 1
        if self.passes == 1:
            limit = (
                f"At most {self.seconds:g} s in all (CONVGEN_TUNE_BUDGET)" if self.seconds < math.inf else "No limit"
            )
            self._say(f"tuning {problem}. {limit}; the choices are kept in {settings.cache_dir()}.")
        elif self.spent >= self._spoke_at + _QUIET_SECONDS:
            self._say(f"tuning {problem}, pass {self.passes}, after {self.spent:.0f} s.")

    def _say(self, text: str) -> None:
        self._spoke_at = self.spent
        print(f"convgen: {text}", file=sys.stderr, flush=True)


def current() -> Budget:
    """This process's. Another limit or another cache starts a new one."""
    return _budget(settings.tuning_budget(), settings.cache_dir())


@lru_cache(maxsize=8)
def _budget(seconds: float, _: object) -> Budget:
    return Budget(seconds)
