"""The items that check values: plans against float64 on poisoned results, and some again under compute-sanitizer."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.gpu import stages, workers
from benchmarks.gpu.report import Result, unavailable
from convgen.codegen.step import Step
from convgen.runtime.base import settings
from convgen.runtime.gpu import device
from convgen.runtime.tuning import trial
from convgen.tools import machine, report, samples, verify

Check = dict[str, Any]
_SANITIZER_OPTIONS = [
    *("--tool", "memcheck"),
    *("--report-api-errors", "no"),  # libraries let calls fail on purpose, and those would count as errors
    *("--padding", "4096"),  # or an access past one tensor could land in the next
    *("--launch-timeout", "0"),  # it would give up on a process whose imports are slow while all cores compile
]
_SANITIZER_ERRORS = re.compile(r"^=+ ERROR SUMMARY: (\d+) error", re.M)
_SANITIZER_REPORT = re.compile(r"^=+ (?!COMPUTE-SANITIZER|ERROR SUMMARY|Warning|Variable)(\S.*)", re.M)
_SANITIZER_REFUSAL = re.compile(
    r"^=+ (?:Error: )?(.*(?:Device not supported|will be disabled|before first instrumented API call).*)", re.M
)


def check(item: str) -> Result:
    place = machine.kernel_device()
    step = samples.realised(stages.checked_step(item, place.type == "cuda"), place)
    checks = list(_plans(item, step, place))
    if item.startswith("family/") and device.device_for(place).responds():
        checks += _whole_call(step, place)
    wrong = [one for one in checks if not one["ok"]]
    said = f"{len(checks) - len(wrong)} of {len(checks)} right" + (f"; first wrong: {wrong[0]}" if wrong else "")
    return {
        "ok": not wrong,
        "said": said,
        "spec": step.spec.table(),
        "schedules": sorted({one["schedule"] for one in checks}),
        "templates": sorted({name for one in checks if one["ok"] for name in one["templates"]}),
        "wrong": wrong,
    }


def _plans(item: str, step: Step, place: torch.device) -> Iterator[Check]:
    from convgen.runtime.gpu.launcher import Launcher  # it imports Triton, so only once the interpreter is decided

    gpu, call = device.device_for(place), samples.call(step, place)
    for pass_name in step.spec.passes:
        problem = step.problem(pass_name)
        attempt = trial.Trial(call, problem, float64=True)
        for plan in stages.checked_plans(item, problem, gpu.target):
            one: Check = {"pass": pass_name, "schedule": plan.schedule, "config": report.config(plan.config)}
            one["templates"] = [launch.kernel.template for launch in plan.launches]
            try:
                error = attempt.error(Launcher(plan))
            except Exception as failure:  # recorded, so that one broken config does not hide the rest
                yield one | {"ok": False, "failure": f"{type(failure).__name__}: {str(failure)[-500:]}"}
                if not gpu.responds():  # every later launch would report this fault too
                    return
            else:
                yield one | {"ok": error <= 1, "error_over_tolerance": round(min(error, 1e30), 3)}


def _whole_call(step: Step, place: torch.device) -> list[Check]:
    """Through autograd, which alone launches the helper that starts a backward pass."""
    helpers = (step.epilogue_grad(name, device.device_for(place).target) for name in step.spec.passes)
    templates = [launch.kernel.template for plan in helpers if plan for launch in plan.launches]
    with settings.overridden(CONVGEN_TUNE="off"):
        rows = verify.check(step, place)
    return [{"ok": all(row["ok"] for row in rows), "schedule": "a whole call", "templates": templates, "rows": rows}]


def sanitize(item: str) -> Result:
    """A read or write outside a tensor can leave every value right."""
    folders = [os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    tool = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    if tool is None:
        return unavailable("compute-sanitizer is not installed")
    families = stages.sanitized(item)
    done = subprocess.run(
        [tool, *_SANITIZER_OPTIONS, *workers.COMMAND],
        input="".join(f"{family}\n" for family in families),
        # Each tensor gets an allocation of its own, whose ends the tool can see.
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    return sanitizer_verdict(done.stdout, done.stderr, len(families))


def sanitizer_verdict(stdout: str, stderr: str, count: int) -> Result:
    """Its words decide, as its exit status does not tell a fault from a refusal."""
    output = stdout + stderr
    if refusal := _SANITIZER_REFUSAL.search(output):
        return unavailable(f"compute-sanitizer does not work here ({refusal[1]})")
    errors = [int(number) for number in _SANITIZER_ERRORS.findall(output)]
    if any(errors):
        first = _SANITIZER_REPORT.search(output)
        said = f"{sum(errors)} errors" + (f", the first: {first[1]}" if first else "")
        return {"ok": False, "said": said, "output": output[first.start() if first else 0 :][:6000]}
    right = sum(json.loads(line)["ok"] for line in stdout.splitlines() if line.startswith('{"ok"'))
    if right < count or not errors or "didn't terminate successfully" in output:
        return {
            "ok": False,
            "said": f"{right} of {count} layers were right, or the tool did not end",
            "output": output[-6000:],
        }
    return {"ok": True, "said": f"no access outside a tensor in {count} layers"}
