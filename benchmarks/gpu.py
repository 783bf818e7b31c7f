"""`make gpu`: values, then the test suite, then the benchmark, within a time budget and into one JSON report.

Run again, it resumes: what passed on the same code and device is kept.
"""

import argparse
import contextlib
import hashlib
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_items import ROOT, stages
from convgen.codegen import files
from convgen.tools import bench, plot

KIND = "convgen gpu report 1"
SHARES = {"values": 0.35, "tests": 0.3, "bench": 0.35}  # of the budget; what a stage leaves goes to the next
ITEM_SECONDS = 140  # past this, an item counts as hung
BYTES_PER_WORKER = 8 * 2**30
START_UP_SECONDS = 15  # imports before the budget starts, and the report after it


class Worker:
    """A process of its own: a faulting kernel ruins its CUDA context, and a hanging one can only be killed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def run(self, item: str, deadline: float) -> dict[str, Any] | None:
        """None if the time ran out."""
        if self._process is None:
            command, pipe = [sys.executable, "-m", "benchmarks.gpu_items"], subprocess.PIPE
            self._process = subprocess.Popen(
                command, cwd=ROOT, stdin=pipe, stdout=pipe, text=True, start_new_session=True
            )
        assert self._process.stdin is not None and self._process.stdout is not None
        print(item, file=self._process.stdin, flush=True)
        left = deadline - time.monotonic()
        if not select.select([self._process.stdout], [], [], max(min(left, ITEM_SECONDS), 0))[0]:
            self.stop()
            return {"ok": False, "said": f"no answer in {ITEM_SECONDS} s"} if left > ITEM_SECONDS else None
        answer = self._process.stdout.readline()
        result: dict[str, Any] = json.loads(answer) if answer else {"ok": False, "said": "its process died"}
        if not result["ok"]:
            self.stop()
        return result

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


class Progress:
    """The report, saved after every item."""

    def __init__(self, path: Path, machine: dict[str, str]) -> None:
        self.path, self._lock = path, threading.Lock()
        earlier = self._read() if path.exists() else {}
        items = earlier["items"] if earlier.get("machine") == machine else {}
        self.data: dict[str, Any] = {"kind": KIND, "machine": machine, "items": items}

    def passed(self, item: str) -> bool:
        return bool(self.data["items"].get(item, {}).get("ok"))

    def record(self, item: str, result: dict[str, Any]) -> None:
        with self._lock:
            self.data["items"][item] = result
            print(f"{'ok    ' if result['ok'] else 'FAILED'} {item}: {result['said']}", flush=True)
            self.save()

    def save(self) -> None:
        files.write_all({self.path: json.dumps(self.data, indent=1) + "\n"})

    def _read(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if (earlier := json.loads(self.path.read_bytes()))["kind"] == KIND:
                return dict(earlier)
        print(
            f"{self.path} is not a report of this command. Move it, or choose another with --report.", file=sys.stderr
        )
        raise SystemExit(2)


def run_stage(items: list[str], workers: int, deadline: float, progress: Progress) -> None:
    queue, pool = deque(items), [Worker() for _ in range(min(workers, len(items)))]

    def drain(worker: Worker) -> None:
        with contextlib.suppress(IndexError):
            while time.monotonic() < deadline and (result := worker.run(item := queue.popleft(), deadline)):
                progress.record(item, result)

    with ThreadPoolExecutor(max(len(pool), 1)) as threads:
        try:
            list(threads.map(drain, pool))
        finally:
            queue.clear()
            for worker in pool:
                worker.stop()


def describe_machine(on_gpu: bool) -> dict[str, str]:
    folders = ("benchmarks", "codegen", "convgen", "convgen/tools", "generated", "runtime", "templates", "tests")
    sources = {
        path.resolve()
        for folder in folders
        for kind in ("py", "jinja", "toml")
        for path in (ROOT / folder).rglob(f"*.{kind}")
    }
    return {
        "device": torch.cuda.get_device_name() if on_gpu else "interpreter",
        **{name: metadata.version(name) for name in ("torch", "triton")},
        "code": hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()[:16],
    }


def finish(progress: Progress, wanted: list[str]) -> int:
    results = progress.data["items"]
    # A layer that was timed with Inductor replaces the one without, so that each row comes from one run.
    timed = {result["layer"]["op"]: result for _, result in sorted(results.items()) if "layer" in result}
    if timed:
        ceilings = next(iter(timed.values()))["ceilings"]
        summary = bench.summarise(
            progress.data["machine"]["device"], ceilings, [result["layer"] for result in timed.values()]
        )
        summary.show(as_json=False)
        progress.data["geometric_means"] = summary.data["geometric_means"]
        if picture := plot.speedups(summary.data):
            files.write_all({progress.path.with_suffix(".png"): picture})
    failed = [item for item in wanted if item in results and not progress.passed(item)]
    pending = [item for item in wanted if item not in results]
    progress.data |= {"failed": failed, "pending": pending}
    progress.save()
    print(f"{sum(map(progress.passed, wanted))} ok, {len(failed)} failed, {len(pending)} not reached: {progress.path}")
    if pending:
        print("Run it again to go on with those.")
    return 1 if failed else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("reports/gpu.json"))
    parser.add_argument("--minutes", type=float, default=8, help="default: 8")
    parser.add_argument("--only", action="append", metavar="PATTERN", help="items such as 'layer/*' or 'bench/dense_*'")
    parser.add_argument("--interpreter", action="store_true", help="rehearse without a GPU: small shapes, no times")
    arguments = parser.parse_args()
    on_gpu = not arguments.interpreter
    if on_gpu and not torch.cuda.is_available():
        print(f"PyTorch in {sys.executable} sees no GPU. `make test` checks all that can be without.", file=sys.stderr)
        return 2
    os.environ["TRITON_INTERPRET"] = "0" if on_gpu else "1"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))

    end = time.monotonic() + max(60 * arguments.minutes - START_UP_SECONDS, 0)
    progress = Progress(arguments.report, describe_machine(on_gpu))
    room = torch.cuda.mem_get_info()[0] // BYTES_PER_WORKER if on_gpu else 2
    workers = max(min(len(os.sched_getaffinity(0)), room), 1)
    wanted = {
        stage: [item for item in items if any(fnmatch(item, pattern) for pattern in arguments.only or ["*"])]
        for stage, items in stages(on_gpu).items()
    }
    left = {
        stage: todo
        for stage, items in wanted.items()
        if (todo := [item for item in items if not progress.passed(item)])
    }
    for index, (stage, items) in enumerate(left.items()):
        seconds = (end - time.monotonic()) * SHARES[stage] / sum(SHARES[later] for later in list(left)[index:])
        print(f"{stage}: {len(items)} to do, within {max(seconds, 0):.0f} s", flush=True)
        items.sort(key=lambda item: item in progress.data["items"])  # what failed before waits for the rest
        run_stage(items, 1 if stage == "bench" else workers, time.monotonic() + seconds, progress)
    return finish(progress, [item for items in wanted.values() for item in items])


if __name__ == "__main__":
    raise SystemExit(main())
