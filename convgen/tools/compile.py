"""`convgen compile`: the binaries that each op and shape would launch on a target, and a report on them."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convgen.codegen import files, planner
from convgen.codegen.errors import SpecError, blame
from convgen.codegen.planning.plan import Launch, Plan
from convgen.codegen.planning.problem import Problem
from convgen.codegen.planning.target import Target
from convgen.codegen.specs.ops import PASSES
from convgen.codegen.specs.spec import Spec
from convgen.codegen.step import Step, steps
from convgen.runtime.base import settings
from convgen.runtime.gpu import triton_internals
from convgen.runtime.gpu.cross_compiler import CrossCompiler
from convgen.runtime.gpu.device import Device
from convgen.runtime.gpu.triton_internals import Binary
from convgen.runtime.tuning import cache
from convgen.tools import machine, machine_code, report
from convgen.tools.report import Report

KIND = "convgen compile 1"


@dataclass(frozen=True)
class Compilation:
    step: Step
    pass_name: str
    plan: Plan
    choice: str = "heuristic"
    listed: bool = True  # else it only warms Triton's cache
    is_settled: bool = True  # whether a first call would have nothing left to tune


def compile_specs(
    specs: Sequence[Spec],
    target: Target,
    folder: Path | None,
    passes: Sequence[str] = PASSES,
    tf32: bool = True,
    require_tuned: bool = False,
) -> Report:
    machine.need_triton()
    machine.need_shapes(specs)
    ours = _earlier_files(folder) if folder else set()
    tuned = tuned_gpus(target)
    wanted = [one for spec in specs for step in steps(spec, tf32) for one in compilations(step, target, passes, tuned)]
    if require_tuned and not wanted:
        raise SpecError("no layer runs any of these passes, so --require-tuned would check nothing. Name other passes.")
    if require_tuned and (untuned := {(one.step, one.pass_name): one for one in wanted if not one.is_settled}):
        return _refusal(list(untuned.values()), target)
    launches: list[dict[str, Any]] = []
    binaries: dict[str, bytes] = {}
    failures = []
    for one, result in compiled(wanted, target):
        spec = one.step.spec
        if isinstance(result, str):
            failures.append(f"{spec.subject}, {one.pass_name} of {one.step.shape}: {result}")
        elif one.listed:
            stem = f"{spec.name}.{spec.shapes.index(one.step.shape)}.{one.pass_name}"
            for launch, binary in zip(one.plan.launches, result, strict=True):
                name = next(n for i in range(len(binaries) + 1) if (n := f"{stem}.{i}.{binary.suffix}") not in binaries)
                binaries[name] = binary.code
                launches.append(_entry(one, launch, binary, name))

    data = {"kind": KIND, "target": target.name, "launches": launches}
    if failures:
        return Report({**data, "failures": failures}, [*failures, "Nothing was written."], failed=True)
    choices = {(one["op"], *one["shape"], one["pass"]): one["choice"] for one in launches if one["role"] == "main"}
    from_cache = sum(choice == "cache" for choice in choices.values())
    lines = [*_table(launches), f"{from_cache} of {len(choices)} passes have a tuned choice for {target.name}."]
    if folder:
        _write(folder, {**binaries, "report.json": json.dumps(data, indent=1).encode()}, ours)
        lines.append(f"Wrote {len(binaries)} binaries and report.json to {folder}.")
    return Report(data, lines)


def tuned_gpus(target: Target) -> dict[str, Target]:
    """The models of this architecture that the cache has entries for. Plans depend on their sizes."""
    found = [entry for entry in cache.read_all() if entry and entry.device != Device.model]
    found.sort(key=lambda entry: (entry.device, entry.target is not None))  # format 1 does not describe its GPU
    gpus = {entry.device: entry.target or target for entry in found}
    return {model: gpu for model, gpu in gpus.items() if gpu.name == target.name}


def compilations(
    step: Step, target: Target, passes: Sequence[str] = PASSES, tuned: Mapping[str, Target] | None = None
) -> Iterator[Compilation]:
    training = step.trains(passes)
    for pass_name in step.needed(passes):
        for index, gpu in enumerate(dict.fromkeys([target, *(tuned or {}).values()])):
            if helper := step.epilogue_grad(pass_name, gpu):
                yield Compilation(step, pass_name, helper, listed=index == 0)
        with blame(step.spec.subject):
            forms = {problem: chosen(problem, target, tuned or {}) for problem in step.problems(pass_name, training)}
        # One race serves the forms of a bucket, though an entry of format 1 is found only by the form that raced.
        buckets = {problem: cache.Keys(problem, target.name).bucket for problem in forms}
        raced = {buckets[problem] for problem, found in forms.items() if any(settled for _, _, settled in found)}
        is_settled = raced == set(buckets.values())
        for index, (plan, choice, _) in enumerate(one for found in forms.values() for one in found):
            yield Compilation(step, pass_name, plan, choice, listed=index == 0, is_settled=is_settled)


def compiled(wanted: Sequence[Compilation], target: Target) -> Iterator[tuple[Compilation, list[Binary] | str]]:
    with CrossCompiler(workers=1 if len(wanted) < 4 else None) as compiler:
        results = compiler.compile([one.plan for one in wanted], target)
        yield from report.progress(zip(wanted, results, strict=True), f"Compiling for {target.name}", len(wanted))


def chosen(problem: Problem, target: Target, tuned: Mapping[str, Target]) -> list[tuple[Plan, str, bool]]:
    """What each tuned model of GPU would launch, or else the heuristic; and whether a call would race no more."""
    found = []
    for model, gpu in tuned.items():
        if entry := cache.find(cache.Keys(problem, gpu.name), model, gpu):
            plans = (planner.plan_like(problem, gpu, one.schedule, one.config) for one in entry.ranking)
            place, plan = next(((place, plan) for place, plan in enumerate(plans) if plan), (0, None))
            found += [(plan, "cache", place == 0 and entry.complete and bool(entry.torch_seconds))] if plan else []
    return found or [(planner.candidates(problem, target)[0], "heuristic", False)]


def _refusal(untuned: Sequence[Compilation], target: Target) -> Report:
    rows = [
        {
            "op": one.step.spec.name,
            "shape": list(one.step.shape),
            "pass": one.pass_name,
            "cut_short": one.choice == "cache",
        }
        for one in untuned
    ]
    lines = [
        f"{row['op']}, {row['pass']} of {report.shape(one.step.shape)}: "
        + ("its race is not finished" if row["cut_short"] else "not tuned")
        for row, one in zip(rows, untuned, strict=True)
    ]
    versions = " and ".join(f"{name} {version}" for name, version in cache.versions().items())
    lines.append(
        f"{len(rows)} passes have no tuned choice for {target.name} in {settings.cache_dir()}. Nothing was built. "
        f"Run `convgen tune` on such a GPU with {versions}, and import its export here. Give both commands the spec "
        "file that `convgen spec` wrote there, as a model's layouts can differ between a CPU and a GPU."
    )
    return Report({"kind": KIND, "target": target.name, "launches": [], "untuned": rows}, lines, failed=True)


def _entry(one: Compilation, launch: Launch, binary: Binary, name: str) -> dict[str, Any]:
    return {
        "op": one.step.spec.name,
        "shape": list(one.step.shape),
        "pass": one.pass_name,
        "role": launch.role,
        "binary": name,
        "kernel": launch.kernel.name,
        "schedule": one.plan.schedule,
        "config": dict(one.plan.config),
        "choice": one.choice,
        "grid": [launch.programs, 1, 1],
        "warps": launch.warps,
        "stages": launch.stages,
        "shared": binary.shared,
        "registers": binary.registers,
        "spills": binary.spills,
        "tensor_cores": binary.tensor_cores,
        "index_bits": launch.index_bits,
        "tiles": launch.tiles,
        "flops": launch.work.flops,
        "issued_flops": launch.work.issued_flops,
        "bytes": launch.work.nbytes,
        "instructions": _instructions(launch, binary),
        "fed_bytes": launch.fed_bytes,
        "trips": launch.work.trips,
        "scratch_bytes": one.plan.scratch_bytes,
    }


def _instructions(launch: Launch, binary: Binary) -> int | None:
    """None for AMD's machine code, which convgen cannot read."""
    if binary.suffix != "cubin":
        return None
    return machine_code.instructions(triton_internals.cuobjdump("-sass", binary.code), launch)


def _table(launches: list[dict[str, Any]]) -> list[str]:
    header = ("op", "shape", "pass", "schedule", ">programs", ">warps", ">registers", ">spills", ">shared")
    rows = [
        (
            *(entry["op"], report.shape(entry["shape"]), entry["pass"]),
            entry["schedule"] if entry["role"] == "main" else f"({entry['kernel'].partition('_')[0]})",
            *(entry[key] for key in ("tiles", "warps", "registers", "spills", "shared")),
            "yes" if entry["tensor_cores"] else "-",
        )
        for entry in launches
    ]
    return report.table((*header, "tensor cores"), rows)


def _earlier_files(folder: Path) -> set[str]:
    """What an earlier run wrote there, which this one may replace."""
    try:
        earlier = json.loads(files.read_regular(folder / "report.json"))
        if earlier["kind"] != KIND:
            raise ValueError
        names = {launch["binary"] for launch in earlier["launches"]}
        return {"report.json", *(n for n in names if Path(n).name == n and _is_binary(folder / n))}
    except FileNotFoundError:
        return set()
    except OSError as error:
        raise SpecError(f"{folder} is not a folder that can be used ({error.strerror}). Choose another.") from None
    except (ValueError, KeyError, TypeError):
        raise SpecError(f"{folder / 'report.json'} is not convgen's. Move it, or choose another folder.") from None


def _is_binary(path: Path) -> bool:
    """Or the start of one, as a full disk leaves it."""
    return path.suffix in (".cubin", ".hsaco") and path.exists() and b"\x7fELF".startswith(files.read_regular(path)[:4])


def _write(folder: Path, contents: dict[str, bytes], ours: set[str]) -> None:
    for name in sorted(contents.keys() - ours):
        if os.path.lexists(folder / name):
            raise SpecError(f"{folder / name} exists, and convgen did not write it. Move it, or choose another folder.")
    try:
        files.write_all({folder / name: content for name, content in contents.items()})
        for name in ours - contents.keys():
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise SpecError(f"{folder} cannot be written ({error.strerror}). Choose another folder.") from None
