"""The work of `make gpu`, one item at a time. As a program, it reads item names and answers each with a JSON line."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

import torch

from convgen.codegen import planner, specfile
from convgen.codegen.step import Step, steps
from convgen.runtime import device
from convgen.runtime.tuning import trial
from convgen.tools import bench, machine, report, samples
from convgen.tools.stopwatch import Stopwatch
from tests import random_specs

ROOT = Path(__file__).resolve().parent.parent
SEEDS_PER_KIND = 3


@cache
def workloads() -> dict[str, Step]:
    specs = [
        spec
        for name in ("workloads", "sparse_workloads")
        for spec in specfile.load(ROOT / "benchmarks" / f"{name}.toml")
    ]
    return {str(spec.name): steps(spec)[0] for spec in specs}


def stages(on_gpu: bool) -> dict[str, list[str]]:
    """Every item, by stage. Classes take turns, so that a run that is cut short has seen some of each."""
    ranks = {
        name: sum(other[:4] == name[:4] for other in list(workloads())[:index])
        for index, name in enumerate(workloads())
    }
    layers = sorted(ranks, key=ranks.__getitem__) if on_gpu else []
    kinds = (*random_specs.KINDS, *random_specs.POOLS)
    ragged = [f"ragged/{kind}/{seed}" for seed in range(SEEDS_PER_KIND) for kind in kinds]
    # These need a network, or a library that this Python may lack.
    left_out = {"install", "models", *([] if importlib.util.find_spec("hypothesis") else ["properties"])}
    tests = [path.relative_to(ROOT) for path in sorted(ROOT.glob("tests/**/test_*.py"))]
    return {
        "values": ragged + [f"layer/{name}" for name in layers],
        "tests": [f"test/{path}" for path in tests if path.parts[1] not in left_out],
        "bench": [f"{kind}/{name}" for kind in ("bench", "bench_inductor") for name in layers],
    }


def run(item: str) -> dict[str, Any]:
    kind, _, name = item.partition("/")
    if kind == "test":
        return _tests(name)
    if kind == "ragged":
        family, seed = name.split("/")
        return _values(random_specs.draw(int(seed), family))
    if kind == "layer":
        return _values(workloads()[name])
    watch, ceilings = _instruments()
    layer = bench.measure(workloads()[name], watch, ceilings, inductor=kind == "bench_inductor")
    speedup = (summary := bench.summarise(watch.model, ceilings, [layer])).data["layers"][0]["parts"]["step"]["speedup"]
    return {"ok": not summary.failed, "said": f"{speedup or 0:.2f}x cuDNN", "layer": layer, "ceilings": ceilings}


def _values(step: Step) -> dict[str, Any]:
    """Every candidate, and a plan of each schedule that is none, against float64 on poisoned results."""
    place = machine.kernel_device()
    from convgen.runtime.launcher import Launcher  # it imports Triton, so only once the interpreter is decided

    step = samples.realised(step, place)
    target, call, checks = device.device_for(place).target, samples.call(step, place), []
    for pass_name in step.spec.passes:
        problem = step.problem(pass_name)
        plans, attempt = list(planner.candidates(problem, target)), trial.Trial(call, problem, float64=True)
        for plan in planner.plans(problem, target):
            if all(plan.schedule != other.schedule for other in plans) and plan.main.programs < 10_000:
                plans.append(plan)
        for plan in plans:
            check: dict[str, Any] = {"pass": pass_name, "schedule": plan.schedule, "config": report.config(plan.config)}
            try:
                error = attempt.error(Launcher(plan))
                checks.append(check | {"ok": error <= 1, "error_over_tolerance": round(min(error, 1e30), 3)})
            except Exception as failure:  # recorded, so that one broken config does not hide the rest
                checks.append(check | {"ok": False, "failure": f"{type(failure).__name__}: {str(failure)[-500:]}"})
                if "CUDA" in str(failure):  # a fault is sticky: every later launch would report it too
                    return _verdict(step, checks)
    return _verdict(step, checks)


def _verdict(step: Step, checks: list[dict[str, Any]]) -> dict[str, Any]:
    wrong = [check for check in checks if not check["ok"]]
    said = f"{len(checks) - len(wrong)} of {len(checks)} plans right" + (f"; first wrong: {wrong[0]}" if wrong else "")
    schedules = sorted({check["schedule"] for check in checks})
    return {"ok": not wrong, "said": said, "spec": step.spec.table(), "schedules": schedules, "wrong": wrong}


def _tests(path: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    last = re.sub(r" in [\d.]+s.*", "", (done.stdout.strip().splitlines() or ["no output"])[-1])
    return {"ok": done.returncode == 0, "said": last} | (
        {"output": (done.stdout + done.stderr)[-6000:]} if done.returncode else {}
    )


@cache
def _instruments() -> tuple[Stopwatch, dict[str, float]]:
    watch = Stopwatch()
    return watch, watch.ceilings()


def main() -> None:
    # Libraries print to standard output, so the answers keep its descriptor to themselves.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for line in sys.stdin:
        try:
            result = run(line.strip())
        except Exception as failure:  # the report is the place for it
            result = {"ok": False, "said": f"{type(failure).__name__}: {str(failure)[-500:]}"}
        print(json.dumps(result), file=answers)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
