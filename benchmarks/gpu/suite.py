"""The test suite as a stage: it can be stopped at any moment, and goes on with the tests that have not passed.

Loaded by pytest as a plugin, this file also writes down each test as it is collected and as it ends.
"""

import contextlib
import hashlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu import workers
from benchmarks.gpu.report import Report, Result, unavailable
from benchmarks.gpu.stages import ROOT

_FOLDER = "CONVGEN_GPU_TESTS"  # a variable, by which pytest's processes find the two files below
_PASSED, _EVENTS = "passed.json", "events.jsonl"


def run(items: Sequence[str], count: int, deadline: float, report: Report) -> None:
    for item in items:
        needs = ["pytest", "expecttest" * ("opinfo" in item), "hypothesis" * ("properties" in item)]
        if lacking := [name for name in needs if name and importlib.util.find_spec(name) is None]:
            report.record(item, unavailable(f"{lacking[0]} is not installed"))
    earlier = {item: report.current(item) or {} for item in items}
    passed = {item: set(one.get("passed", ())) for item, one in earlier.items() if not one.get("unavailable")}
    if not passed:
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _PASSED).write_text(json.dumps([mark for marks in passed.values() for mark in marks]))
        Path(folder, _EVENTS).touch()
        ended = False
        try:
            ended = _pytest([item.removeprefix("test/") for item in passed], count, deadline, folder)
        finally:  # also where the run is interrupted
            events = _events(Path(folder, _EVENTS))
            for item, marks in passed.items():
                if events[item] or ended:
                    report.record(item, _result(events[item], marks))


def _events(path: Path) -> dict[str, list[dict[str, str]]]:
    events = defaultdict(list)
    for line in path.read_text().splitlines():
        with contextlib.suppress(ValueError):  # the last line may be cut short
            event = json.loads(line)
            events[f"test/{event['test'].partition('::')[0]}"].append(event)
    return events


def _pytest(paths: Sequence[str], count: int, deadline: float, folder: str) -> bool:
    """Whether it ended in time."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-p", "no:cacheprovider", "-p", __name__]
    command.append("--continue-on-collection-errors")
    if min(count, len(paths)) > 1 and importlib.util.find_spec("xdist"):
        command += ["-n", str(count), "--dist", "worksteal"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment[_FOLDER] = folder
    process = subprocess.Popen([*command, *paths], cwd=ROOT, env=environment, text=True, start_new_session=True)
    try:
        process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        return False
    finally:
        workers.kill(process)
    return True


def _result(events: Sequence[dict[str, str]], passed: set[str]) -> Result:
    failures = {one["test"]: one["output"] for one in events if one["event"] == "failed"}
    passed |= {_mark(one["test"]) for one in events if one["event"] == "ended" and one["test"] not in failures}
    tests = {_mark(one["test"]) for one in events if one["event"] == "collected"}
    skipped = sum(one["event"] == "skipped" for one in events)
    said = f"{len(tests & passed)} of {len(tests)} passed" + f" or were skipped ({skipped})" * bool(skipped)
    if failures:
        said += f", {len(failures)} failed, the first: {next(iter(failures))}"
        return {"ok": False, "said": said, "passed": sorted(passed), "output": dict(list(failures.items())[:10])}
    if not tests:
        return {"ok": False, "said": "pytest found no test in it"}
    return (
        {"ok": True, "said": said}
        if tests <= passed
        else {"ok": False, "said": said, "passed": sorted(passed), "unfinished": True}
    )


def _mark(test: str) -> str:
    return hashlib.sha256(test.encode()).hexdigest()[:12]


# The plugin


def _write(event: str, tests: Sequence[str], output: str = "") -> None:
    text = "".join(json.dumps({"event": event, "test": test, "output": output[-3000:]}) + "\n" for test in tests)
    with open(Path(os.environ[_FOLDER], _EVENTS), "ab", buffering=0) as events:  # one write, among many processes'
        events.write(text.encode())


def pytest_collection_modifyitems(items: list[Any]) -> None:
    passed = set(json.loads(Path(os.environ[_FOLDER], _PASSED).read_text()))
    _write("collected", [item.nodeid for item in items if not item.get_closest_marker("long")])
    items[:] = [item for item in items if _mark(item.nodeid) not in passed]


def pytest_collectreport(report: Any) -> None:
    if report.failed:
        _write("failed", [report.nodeid], report.longreprtext)


def pytest_runtest_logreport(report: Any) -> None:
    in_a_worker = "PYTEST_XDIST_WORKER" in os.environ
    if not in_a_worker and (not report.passed or report.when == "teardown"):  # a worker's reports arrive here too
        _write(report.outcome if not report.passed else "ended", [report.nodeid], report.longreprtext)


def pytest_runtest_teardown() -> None:
    """A ruined context would fail every later test. xdist fails this one, and starts another process."""
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
