"""The lines on standard error that tell a user how far tuning is."""

import atexit
import math
import sys
import time

from convgen.runtime.base import settings

_QUIET_SECONDS = 15
_REMEDY = "To tune ahead, run `convgen tune`, or set CONVGEN_TUNE=wait."


class Progress:
    """Passes are named by their entries in the cache."""

    def __init__(self, budget: float) -> None:
        self._budget, self._spoke_at = budget, -math.inf
        self._waiting: set[str] = set()
        self._raced = self._won = 0
        self._was_put_off = self._was_captured = False

    def begin(self, name: str, problem: str) -> None:
        if self._spoke_at == -math.inf:
            limit = f"At most {self._budget:g} s of waiting" if self._budget < math.inf else "No limit"
            self._say(
                f"tuning {problem}. {limit} (CONVGEN_TUNE_BUDGET); the choices are kept in {settings.cache_dir()}."
            )
        self._waiting.add(name)

    def put_off(self) -> None:
        if not self._was_put_off:
            self._was_put_off = True
            self._say("kernels compile in the background. Each pass runs untuned until its own are ready to race.")
            atexit.register(self._at_exit)

    def end(self, name: str, kernel_won: bool, spent: float) -> None:
        self._waiting.discard(name)
        self._raced, self._won = self._raced + 1, self._won + kernel_won
        is_last = self._was_put_off and not self._waiting
        if is_last or time.monotonic() >= self._spoke_at + _QUIET_SECONDS:
            self._say(
                f"{self._raced} of {self._raced + len(self._waiting)} passes are tuned, and generated kernels won "
                f"{self._won}. Calls have waited {spent:.0f} s."
            )

    def captured(self) -> None:
        if self._waiting and not self._was_captured:
            self._was_captured = True
            self._say(f"a CUDA graph is being captured with untuned passes, which it will keep. {_REMEDY}")

    def budget_is_spent(self) -> None:
        self._waiting.clear()
        self._say(
            f"the tuning budget of {self._budget:g} s is spent, so further shapes run untuned. The next process goes "
            "on from here. Raise CONVGEN_TUNE_BUDGET, or run `convgen tune`."
        )

    def _at_exit(self) -> None:
        if self._waiting:
            self._say(f"the program ended before {len(self._waiting)} of its passes were tuned. {_REMEDY}")

    def _say(self, text: str) -> None:
        self._spoke_at = time.monotonic()
        if sys.stderr:  # else `print` would mix it into the program's output
            print(f"convgen: {text}", file=sys.stderr, flush=True)
