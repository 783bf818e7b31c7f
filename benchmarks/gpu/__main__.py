"""`make gpu`: the device's limits, values, workloads beside cuDNN, whole steps and the tests, in that order.

Run again, it goes on from its report. Its status is 0 if all passed, 1 if anything failed, and 3 if time ran out.
"""

import argparse
import contextlib
import hashlib
import os
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.gpu import suite, workers
from benchmarks.gpu.ahead import Ahead
from benchmarks.gpu.report import AGAIN, FAILED, HOPELESS, NEW, NOT_REACHED, PASSED, Report
from benchmarks.gpu.stages import ROOT, Stage, extra_stage, stages
from convgen.codegen import files
from convgen.codegen.planning.target import INTERPRETER, Target
from convgen.runtime.base import cache_folder, settings
from convgen.runtime.gpu import device
from convgen.tools import bench, plot, whole_step
from tests import covering

MINUTES = 9.5  # so that the command ends within ten
START_UP_SECONDS = 20  # imports before the clock starts, and the summary after it
BYTES_PER_WORKER = 8 * 2**30


class Run:
    def __init__(self, report: Report, target: Target | None, deadline: float) -> None:
        self._report, self._deadline, self._ahead, self._on_gpu = report, deadline, Ahead(target), target is not None
        room = torch.cuda.mem_get_info()[0] // BYTES_PER_WORKER if target else 2
        self._workers = max(min(len(os.sched_getaffinity(0)), room), 1)

    def __call__(self, wanted: Sequence[Stage]) -> None:
        report = self._report
        todo = [_with(stage, [item for item in stage.items if report.state(item) != PASSED]) for stage in wanted]
        tests = next(stage for stage in todo if stage.name == "tests")
        # Fixed now, since a result changes its item's turn, and no item may run twice.
        turns = {item: report.turn(item) for stage in todo for item in stage.items}
        with contextlib.closing(self._ahead):
            for turn in (NEW, AGAIN, HOPELESS):
                if turn == HOPELESS and self._begin(tests.name, tests.items):
                    suite.run(tests.items, self._workers, self._deadline, report)
                others = (stage for stage in todo if stage is not tests)
                self._round([_with(one, [item for item in one.items if turns[item] == turn]) for one in others])

    def _round(self, todo: Sequence[Stage]) -> None:
        every = [item for stage in todo for item in stage.items]
        # Inductor compiles ahead too, among the items that are not timed.
        warming = [item.replace("step/", "warm/") for item in every if item.startswith("step/") and self._on_gpu]
        for stage in todo:
            if stage.name != "limits":
                self._ahead.start(every)
            if stage.times_the_host and stage.items:
                self._ahead.wait(None, self._deadline)
            items = [*(warming if stage.name == "values" else ()), *stage.items]
            if self._begin(stage.name, items):
                workers.drain(items, 1 if stage.is_timed else self._workers, partial(self._work, stage))

    def _begin(self, name: str, items: Sequence[str]) -> bool:
        if has_work := bool(items) and (left := self._deadline - time.monotonic()) > 0:
            print(f"{name}: {len(items)} to do, with {left:.0f} s left", flush=True)
        return has_work

    def _work(self, stage: Stage, worker: workers.Worker, item: str) -> bool:
        if not self._ahead.wait(item, self._deadline):
            return False
        result = worker.run(item, stage.item_seconds, self._deadline)
        if item not in stage.items:  # it only warms a cache
            if result and not result["ok"]:
                print(f"Nothing is compiled ahead by {item}: {result['said']}", file=sys.stderr)
        elif result:
            self._report.record(item, result)
        else:
            self._report.cut_off[item] += 1
        return result is not None


def _with(stage: Stage, items: Sequence[str]) -> Stage:
    return replace(stage, items=items)


def describe_machine(on_gpu: bool) -> dict[str, str]:
    folders = ("benchmarks", "codegen", "convgen", "examples", "generated", "runtime", "templates", "tests")
    kinds = ("py", "jinja", "toml")
    sources = {path.resolve() for folder in folders for kind in kinds for path in (ROOT / folder).rglob(f"*.{kind}")}
    return {
        "device": torch.cuda.get_device_name() if on_gpu else "interpreter",
        **{name: metadata.version(name) for name in ("torch", "triton")},
        "code": hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()[:16],
    }


def summarise(report: Report, every: Sequence[Stage], target: Target) -> None:
    results = {item: result for item in sorted(report.items) if (result := report.current(item))}
    # A layer that was timed with Inductor replaces the one without, so that each row comes from one run.
    if timed := {result["layer"]["op"]: result for result in results.values() if "layer" in result}:
        layers, ceilings = [result["layer"] for result in timed.values()], next(iter(timed.values()))["ceilings"]
        summary = bench.summarise(report.machine["device"], ceilings, layers)
        summary.show(as_json=False)
        report.summaries["geometric_means"] = summary.data["geometric_means"]
        if picture := plot.speedups(summary.data):
            files.write_all({report.path.with_suffix(".png"): picture})
    steps = {
        f"{item.removeprefix('step/')}, {way}": row
        for item, result in results.items()
        for way, row in result.get("whole_step", {}).items()
    }
    print(*(whole_step.lines(steps) if steps else ()), sep="\n")
    checked = {name for result in results.values() for name in result.get("templates", ())}
    report.summaries["templates_not_checked"] = unchecked = sorted(covering.templates_of(target) - checked)
    report.save()
    if unchecked:
        print(f"Templates whose values were not seen to be right: {', '.join(unchecked)}.")
    for stage in every:
        found = report.stage_summary(stage)
        print(f"{stage.name}: {found['state']} ({', '.join(f'{n} {state}' for state, n in found['items'].items())})")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("reports/gpu.json"))
    parser.add_argument("--minutes", type=float, default=MINUTES, help=f"default: {MINUTES}")
    parser.add_argument("--only", action="append", metavar="PATTERN", help="a stage, or items such as 'bench/dense_*'")
    parser.add_argument("--interpreter", action="store_true", help="rehearse without a GPU, on small shapes")
    arguments = parser.parse_args()
    deadline = time.monotonic() + max(60 * arguments.minutes - START_UP_SECONDS, 0)
    on_gpu = not arguments.interpreter
    if on_gpu and not torch.cuda.is_available():
        print(f"PyTorch in {sys.executable} sees no GPU. `make test` checks all that can be without.", file=sys.stderr)
        return 2
    os.environ["TRITON_INTERPRET"] = "0" if on_gpu else "1"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))

    every, extra = stages(on_gpu), extra_stage()
    wanted = [_chosen(stage, arguments.only or ["*"]) for stage in every]
    wanted.append(_chosen(extra, [one for one in arguments.only or () if "inductor" in one]))
    if not (items := [item for stage in wanted for item in stage.items]):
        print(
            f"--only matches nothing. Name a stage ({', '.join(one.name for one in every)}) or items.", file=sys.stderr
        )
        return 2
    report = Report(arguments.report, describe_machine(on_gpu), every)
    report.save()  # so that a place that cannot be written shows before the work
    target = device.device_for(torch.device("cuda")).target if on_gpu else None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # the workers must not outlive the run
    _use_own_cache(is_new=not any(map(report.current, report.items)))
    with contextlib.suppress(KeyboardInterrupt):  # what was not reached then says so
        Run(report, target, deadline)(wanted)
    summarise(report, every, target or INTERPRETER)
    states = set(map(report.state, items))
    print(f"The report is {report.path}." + " Run this again to go on." * (NOT_REACHED in states))
    return 1 if FAILED in states else 3 if NOT_REACHED in states else 0


def _use_own_cache(is_new: bool) -> None:
    """Every time in a report was taken for it. An item that was cut short finds the races that it has run."""
    folder = settings.cache_dir() / "make-gpu"
    os.environ.update(CONVGEN_CACHE_DIR=str(folder), TORCHINDUCTOR_CACHE_DIR=str(folder / "inductor"))
    if is_new:
        cache_folder.clear()


def _chosen(stage: Stage, patterns: Sequence[str]) -> Stage:
    return _with(
        stage, [item for item in stage.items if any(one == stage.name or fnmatch(item, one) for one in patterns)]
    )


if __name__ == "__main__":
    raise SystemExit(main())
