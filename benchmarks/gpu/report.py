"""The report of `make gpu`. It is saved after every item, and is all that a later run needs to go on."""

import contextlib
import json
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu.stages import Stage
from convgen.codegen import files

KIND = "convgen gpu report 1"
PASSED, FAILED, UNAVAILABLE, NOT_REACHED = "passed", "failed", "unavailable", "not reached"
NEW, AGAIN, HOPELESS = range(3)
Result = dict[str, Any]  # has "ok" and "said"


def unavailable(why: str) -> Result:
    """For an item that this machine lacks the means to run. It has not passed, and is no fault of convgen's."""
    return {"ok": False, "unavailable": True, "said": why}


def read(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        if (data := json.loads(path.read_bytes()))["kind"] == KIND:
            items = {item: {"machine": data["machine"], **result} for item, result in data["items"].items()}
            return {**data, "items": items}
    print(f"{path} is not a report of `make gpu`. Move it, or name another.", file=sys.stderr)
    raise SystemExit(2)


class Report:
    """A result from other code or another GPU stays until it is replaced, but counts for nothing."""

    def __init__(self, path: Path, machine: dict[str, str], stages: Sequence[Stage]) -> None:
        self.path, self.machine, self._stages, self._lock = path, machine, stages, threading.RLock()
        earlier = read(path) if path.exists() else {"items": {}}
        self.items: dict[str, Result] = earlier["items"]
        self.cut_off = Counter[str](earlier.get("cut_off", {}))  # how often a run has ended in each item
        self.summaries: dict[str, Any] = {}

    def current(self, item: str) -> Result | None:
        result = self.items.get(item)
        return result if result and result["machine"] == self.machine else None

    def state(self, item: str) -> str:
        result = self.current(item)
        if result is None or result.get("unfinished"):
            return NOT_REACHED
        return PASSED if result["ok"] else UNAVAILABLE if result.get("unavailable") else FAILED

    def turn(self, item: str) -> int:
        """What passed before a change will likely pass again. What failed on this code, or never ends, likely won't."""
        if self.state(item) in (FAILED, UNAVAILABLE) or self.cut_off[item] > 1:
            return HOPELESS
        return AGAIN if self.items.get(item, {}).get("ok") else NEW

    def record(self, item: str, result: Result) -> None:
        with self._lock:
            self.items[item] = result | {"machine": self.machine}
            del self.cut_off[item]
            state = self.state(item)
            print(f"{'ok' if state == PASSED else state.upper():6} {item}: {result['said']}", flush=True)
            self.save()

    def stage_summary(self, stage: Stage) -> dict[str, Any]:
        counts = Counter(map(self.state, stage.items))
        worst = next((state for state in (FAILED, NOT_REACHED) if counts[state]), None)
        best = PASSED if not counts[UNAVAILABLE] else "passed in part" if counts[PASSED] else UNAVAILABLE
        return {"state": worst or best, "items": dict(counts)}

    def save(self) -> None:
        """Each stage is summed up over all of its items, whichever of them this run was asked for."""
        with self._lock:
            every = [item for stage in self._stages for item in stage.items]
            data = {
                "kind": KIND,
                "machine": self.machine,
                "stages": {stage.name: self.stage_summary(stage) for stage in self._stages},
                "failed": [item for item in every if self.state(item) == FAILED],
                "pending": [item for item in every if self.state(item) == NOT_REACHED],
                "cut_off": dict(self.cut_off),
                **self.summaries,
            }
            # One line for each item keeps thousands of candidates' times small, and easy to search.
            lines = ",\n".join(f"  {json.dumps(item)}: {json.dumps(result)}" for item, result in self.items.items())
            head = json.dumps(data, indent=1).removesuffix("\n}")
            files.write_all({self.path: f'{head},\n "items": {{\n{lines}\n }}\n}}\n'})
