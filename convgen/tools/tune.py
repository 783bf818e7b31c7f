"""`convgen tune`: every shape of a spec into the cache, so that no later call has to."""

from collections.abc import Sequence
from typing import Any

from convgen.codegen.errors import SpecError, blame
from convgen.codegen.geometry import PASSES
from convgen.codegen.spec import Spec
from convgen.codegen.step import steps
from convgen.runtime import device, settings
from convgen.runtime.tuning import tuner
from convgen.tools import machine, report, samples
from convgen.tools.cache import summary
from convgen.tools.report import Report


def tune(specs: Sequence[Spec], passes: Sequence[str] = PASSES, tf32: bool = True) -> Report:
    machine.need_shapes(specs)
    if fault := machine.cache_problem():
        raise SpecError(fault)
    place = machine.kernel_device()
    from convgen.runtime.tuning.race import Abandoned  # Triton loads with it, so only now that its mode is set

    on_gpu = place.type == "cuda"
    if not on_gpu:
        report.note(
            "No GPU: timing Triton's interpreter, which is slow on large shapes and whose choices serve no GPU."
        )
    training = set(passes) != {"forward"}
    wanted = [
        (step, name, problem)
        for spec in specs
        for step in samples.runnable(steps(spec, tf32), place)
        for name in passes
        if name in spec.passes
        for problem in step.problems(name, training)
    ]
    results: list[dict[str, Any]] = []
    failures = []
    for step, name, problem in report.progress(wanted, "Tuning", len(wanted)):
        try:
            with blame(step.spec.subject):
                entry, choice = tuner.tune(samples.call(step, place), problem, torch_races=on_gpu)
        except Abandoned as why:
            failures.append(f"{step.spec.subject}, {name} of {step.shape}: not tuned. {why}")
            continue
        if not entry.ranking:
            failures.append(f"{step.spec.subject}, {name} of {step.shape}: no generated kernel works.")
        results.append({"op": step.spec.name, "shape": step.shape, "pass": name, "choice": choice, **summary(entry)})

    model = device.device_for(place).model
    rows = [
        (
            *(row["op"], report.shape(row["shape"]), row["pass"], row["choice"]),
            *(report.microseconds(row["seconds"]), report.microseconds(row["torch_seconds"])),
            *(row["schedule"] or "-", report.config(row["config"])),
        )
        for row in results
    ]
    lines = report.table(("op", "shape", "pass", "from", ">us", ">PyTorch us", "schedule", "config"), rows)
    dropped = [(row, one) for row in results for one in row["candidates"] if "dropped" in one]
    lines += [
        f"{row['op']}, {row['pass']}: dropped {one['schedule']} {report.config(one['config'])}: {one['dropped']}"
        for row, one in dropped
    ]
    lines += [*failures, f"Timed on {model}. The choices are in {settings.cache_dir()}."]
    data = {"device": model, "cache": str(settings.cache_dir()), "results": results, "failures": failures}
    return Report(data, lines, failed=bool(failures))
