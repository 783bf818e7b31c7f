"""`convgen tune`: every shape of a spec into the cache, so that no later call has to."""

from collections.abc import Sequence
from typing import Any

from convgen.codegen.errors import SpecError
from convgen.codegen.geometry import PASSES
from convgen.codegen.spec import Spec
from convgen.codegen.step import steps
from convgen.runtime import device, settings, tuner
from convgen.tools import machine, report, samples
from convgen.tools.report import Report


def tune(specs: Sequence[Spec], passes: Sequence[str] = PASSES, tf32: bool = True) -> Report:
    machine.need_shapes(specs)
    if fault := machine.cache_problem():
        raise SpecError(fault)
    place = machine.kernel_device()
    on_gpu = place.type == "cuda"
    if not on_gpu:
        report.note(
            "No GPU: timing Triton's interpreter, which is slow on large shapes and whose choices serve no GPU."
        )
    # With some activations, training and inference have a forward pass each.
    modes = (False,) if set(passes) == {"forward"} else (False, True)
    jobs = {
        (step, name, step.problem(name, training)): None
        for spec in specs
        for step in steps(spec, tf32)
        for name in passes
        if name in spec.passes
        for training in modes
    }
    results: list[dict[str, Any]] = []
    for step, name, problem in report.progress(jobs, "Tuning", len(jobs)):
        call = samples.call(step, place)
        known = tuner.cached(call, problem, torch_races=on_gpu)
        entry = known or tuner.tune(call, problem, torch_races=on_gpu)
        results.append(
            {"op": step.spec.name, "shape": step.shape, "pass": name, "choice": "cache" if known else "tuned"}
            | {key: getattr(entry, key) for key in ("schedule", "config", "seconds", "torch_seconds", "candidates")}
        )

    model = device.device_for(place).model
    rows = [
        (
            *(row["op"], report.shape(row["shape"]), row["pass"], row["choice"]),
            *(report.microseconds(row["seconds"]), report.microseconds(row["torch_seconds"])),
            *(row["schedule"], report.config(row["config"])),
        )
        for row in results
    ]
    lines = report.table(("op", "shape", "pass", "from", ">us", ">PyTorch us", "schedule", "config"), rows)
    dropped = [(row, one) for row in results for one in row["candidates"] if "dropped" in one]
    lines += [
        f"{row['op']}, {row['pass']}: dropped {one['schedule']} {report.config(one['config'])}: {one['dropped']}"
        for row, one in dropped
    ]
    lines.append(f"Timed on {model}. The choices are in {settings.cache_dir()}.")
    return Report({"device": model, "cache": str(settings.cache_dir()), "results": results}, lines)
