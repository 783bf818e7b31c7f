"""Replays the first steps of a training run on an empty cache, and shows how long its calls wait for the tuner.

The planner, the tuner, its cache and its queue of compiles are the real ones. Compilers sleep for as long as
benchmarks/compile_times.json says, and the GPU for the allowances below. So this is no timing of a GPU.
"""

import argparse
import os
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from benchmarks import compile_times
from convgen.codegen.planning.plan import Plan
from convgen.codegen.planning.problem import Problem
from convgen.codegen.specs import specfile
from convgen.codegen.step import steps
from convgen.runtime.calls.call import Call
from convgen.runtime.gpu import device, launcher
from convgen.runtime.gpu.cross_compiler import CrossCompiler
from convgen.runtime.tuning import cache, race, tuner
from convgen.tools import samples

WORKER_START = 3.0  # seconds, for its imports
LOAD, TIMING, REFERENCE = 0.015, 0.017, 0.05  # a binary's first launch, its five rounds, and a pass's expected values
STEP = 0.03


class SleepingCompiler(CrossCompiler):
    def __init__(self, cores: int, slowdown: float) -> None:
        super().__init__(cores)
        self._slowdown, self._started = slowdown, set[int]()

    def _ask(self, plan: Plan, *_: object, **__: object) -> list[Any]:
        start = WORKER_START * (threading.get_ident() not in self._started)
        self._started.add(threading.get_ident())
        time.sleep((start + compile_times.seconds(plan)) * self._slowdown)
        return []


class SleepingGpu(device.Device):
    model, target, tunes_by_default = "a replay", compile_times.H100, True

    def __init__(self, compiler: CrossCompiler) -> None:
        self._compiler = compiler

    def compile(self, plans: Sequence[Plan]) -> list[Future[str | None]]:
        return self._compiler.warm(plans, self.target)

    def seconds(self, run: Callable[[], object], with_host: bool) -> float:  # noqa: ARG002
        time.sleep(TIMING)
        return 1e-4


def _trial(_call: Call, problem: Problem) -> SimpleNamespace:
    time.sleep(REFERENCE)
    operands = {problem.source.buffer: torch.empty(0, device="meta")}
    return SimpleNamespace(
        operands=operands, tensors={}, results={}, on_torch=mock.Mock(), error=lambda _: time.sleep(LOAD) or 0
    )


def replay(passes: Sequence[tuple[Call, Problem]]) -> None:
    choices: dict[int, tuner.Choice] = {}
    waits, start = [], time.monotonic()
    while not choices or any(choice.stands for choice in choices.values()):
        before = time.monotonic()
        for index, (call, problem) in enumerate(passes):
            if (choice := choices.get(index)) is None or (choice.stands and not choice.stands()):
                choices[index] = tuner.choose(call, problem, torch_races=True)
        waits.append(time.monotonic() - before)
        time.sleep(STEP)
    entries = [entry for entry in cache.read_all() if entry]
    timed = sum(len(entry.ranking) for entry in entries)
    print(
        f"{len(entries)} races timed {timed} candidates, and {sum(not one.complete for one in entries)} were cut short."
    )
    print(f"The first step waited {waits[0]:.1f} s, and no step more than {max(waits):.1f} s.")
    print(f"All steps together waited {sum(waits):.1f} s, and tuning ended after {time.monotonic() - start:.0f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", nargs="?", type=Path, default=Path(__file__).parent / "models" / "resnet50.toml")
    parser.add_argument("--cores", type=int, default=8, help="default: 8")
    parser.add_argument("--slowdown", type=float, default=1, help="of the compiler, against the stored times")
    arguments = parser.parse_args()
    layers = [step for spec in specfile.load(arguments.spec) for step in steps(spec)]
    order = [(step, "forward") for step in layers]
    order += [(step, name) for step in reversed(layers) for name in step.needed() if name != "forward"]
    gpu, idle = SleepingGpu(SleepingCompiler(arguments.cores, arguments.slowdown)), mock.Mock()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, CONVGEN_CACHE_DIR=folder),
        mock.patch.object(device, "device_for", lambda _: gpu),
        mock.patch.multiple(race, Trial=_trial, Launcher=idle),
        mock.patch.object(launcher, "Launcher", idle),
    ):
        calls = {step: samples.call(step, torch.device("cpu")) for step in layers}
        for call in calls.values():
            vars(call).update(results=lambda *_: {})
        replay([(calls[step], step.problem(name, step.trains())) for step, name in order])


if __name__ == "__main__":
    main()
