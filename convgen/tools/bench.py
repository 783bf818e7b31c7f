"""`convgen bench`: generated kernels beside cuDNN and Inductor, against ceilings measured on the same device."""

import json
import os
import statistics
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from convgen.codegen import files, planner
from convgen.codegen.errors import SpecError
from convgen.codegen.planning import cost
from convgen.codegen.schedules.base import cdiv
from convgen.codegen.specs import specfile
from convgen.codegen.specs.ops import PASSES
from convgen.codegen.specs.sequences import INDICES
from convgen.codegen.specs.spec import Spec
from convgen.codegen.step import Step, steps
from convgen.runtime.base import settings
from convgen.runtime.base.tensors import Tensors
from convgen.runtime.gpu import device, faults
from convgen.runtime.passes import dispatch
from convgen.runtime.tuning import trial
from convgen.tools import contenders, machine, plot, report, samples, tune, whole_step
from convgen.tools.contenders import Contender
from convgen.tools.report import Report
from convgen.tools.stopwatch import Runs, Stopwatch

KIND = "convgen bench 1"
RUNS_PER_ROUND = 8
_SLACK = 2  # PyTorch rounds between the convolution and each step of the epilogue
# What requires a gradient in each timed part. A further one, "step", is forward plus backward, as in training.
_PARTS = {
    "forward": (),
    "grad_input": ("x",),
    "grad_weight": ("weight", "bias"),
}


def bench(
    specs: Sequence[Spec],
    folder: Path | None,
    inductor: bool = True,
    watch: Stopwatch | None = None,
    whole: Callable[[Stopwatch], dict[str, dict[str, Any]]] | None = None,
    layers: bool = True,
) -> Report:
    """`whole` times a model's step. Without `layers`, they are only tuned."""
    machine.need_triton()
    machine.need_shapes(specs)
    if folder:
        _check_folder(folder)
    watch = watch or Stopwatch()
    ceilings = watch.ceilings()
    every = [step for spec in specs for step in samples.runnable(steps(spec, dispatch.tf32_allowed()), watch.place)]
    with at_their_best():
        races, untuned = race_all(every, watch.place)
        timed = report.progress(every, "Timing", len(every)) if layers else ()
        result = summarise(watch.model, ceilings, [measure(step, watch, ceilings, inductor) for step in timed])
        target = device.device_for(watch.place).target
        # With these, the plans that raced can be made again, and the model of time set beside their times.
        result.data |= {"races": races, "untuned": untuned, "ops": tomllib.loads(specfile.dumps(specs))["ops"]}
        result.data["tf32"] = dispatch.tf32_allowed()
        result.data["gpu"] = [target.name, target.multiprocessors, target.shared_bytes]
        if whole:
            result.data["whole_step"] = rows = whole(watch)
            result.lines += ["", *whole_step.lines(rows)]
            result.failed |= whole_step.failed(rows)
    if folder:
        contents: dict[Path, str | bytes] = {folder / "bench.json": json.dumps(result.data, indent=1)}
        if picture := layers and plot.speedups(result.data):
            contents[folder / "bench.png"] = picture
        try:
            files.write_all(contents)
        except OSError as error:  # the table still shows, so the minutes of timing are not lost
            report.note(f"{folder} cannot be written ({error.strerror}). Choose another folder.")
            result.failed = True
    return result


@contextmanager
def at_their_best() -> Iterator[None]:
    """cuDNN searches for its best kernel, and convgen races every candidate before a call goes on."""
    setting, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        with settings.overridden(CONVGEN_TUNE="wait", CONVGEN_TUNE_BUDGET="inf"):
            yield
    finally:
        torch.backends.cudnn.benchmark = setting


def race_all(every: Sequence[Step], place: torch.device) -> tuple[list[dict[str, Any]], list[str]]:
    """Every candidate's time, and what could not be tuned. It comes first, so that all of them compile at once."""
    results, failures = tune.race_all(every, PASSES, place)
    for failure in failures:
        report.note(failure)
    if not device.device_for(place).responds():
        raise faults.DeviceLost(f"nothing more can be timed. {' '.join(failures[-1:])}")
    return results, failures


def measure(step: Step, watch: Stopwatch, ceilings: Mapping[str, float], inductor: bool) -> dict[str, Any]:
    """One layer: for each part and contender its time and peak memory, or why it has none."""
    # With three times the cache in rotation, no input is still there when its turn comes again.
    copies = min(cdiv(3 * watch.cache_bytes, cost.own_bytes(step.problem("forward"))), RUNS_PER_ROUND)
    inputs = [samples.arguments(step, watch.place, seed) for seed in range(copies)]
    grad, expected = _expected(step, inputs[0], watch.place)
    grads = [grad, *(grad.clone() for _ in inputs[1:])]
    limit = _SLACK * trial.tolerance(step.dtype, step.tf32) + _last_place(step, expected["result"])
    rooflines = {name: _roofline(step, name, watch.place, ceilings) for name in step.needed()}
    rooflines["step"] = sum(rooflines.values())
    parts: dict[str, dict[str, Any]] = {
        part: {"roofline_seconds": rooflines[part], "contenders": {}} for part in rooflines
    }

    # A step has the gradients that the model needs, and in inference none.
    skipped = {name for part in step.spec.passes if part not in parts for name in _PARTS[part]}
    leaves = _PARTS | {
        "step": tuple(name for name in expected if name != "result" and step.trains() and name not in skipped)
    }
    if step.spec.sequential:  # one pass gives every gradient
        leaves["grad_input"] = leaves["step"]
    for name, contender in contenders.contenders(step, watch.place, inductor).items():
        for part, row in parts.items():
            prepare = partial(_runs, contender, part, leaves[part], inputs, grads)
            row["contenders"][name] = _timed(name, prepare, expected, trial.usual_size(step.spec), limit, watch)
    return {"op": step.spec.name, "shape": list(step.shape), "count": max(step.spec.runs.values()), "parts": parts}


def summarise(model: str, ceilings: Mapping[str, float], layers: Sequence[dict[str, Any]]) -> Report:
    names = list(dict.fromkeys(name for layer in layers for name in layer["parts"]["step"]["contenders"]))
    rows, notes, classes = [], [], dict[str, list[float]]()
    for layer in layers:
        for part, row in layer["parts"].items():
            results = row["contenders"]
            ours, theirs = results["generated"].get("seconds"), results["cudnn"].get("seconds")
            row["speedup"] = theirs / ours if ours and theirs else None
            times = (report.microseconds(results.get(name, {}).get("seconds")) for name in names)
            memory = (f"{results[name].get('peak_bytes', 0) / 2**20:.0f}" for name in ("generated", "cudnn"))
            shares = (
                f"{row['speedup']:.2f}x" if row["speedup"] else "-",
                f"{row['roofline_seconds'] / ours:.0%}" if ours else "-",
            )
            rows.append((layer["op"], report.shape(layer["shape"]), part, *times, *shares, *memory))
            notes += [f"{layer['op']}, {part}, {name}: {r['note']}" for name, r in results.items() if "note" in r]
        if speedup := layer["parts"]["step"]["speedup"]:
            classes.setdefault(layer["op"].partition("_")[0], []).append(speedup)

    means = {
        name: {"layers": len(ratios), "speedup": statistics.geometric_mean(ratios)} for name, ratios in classes.items()
    }
    header = (
        "op",
        "shape",
        "part",
        *(f">{name} us" for name in names),
        ">vs cudnn",
        ">of roofline",
        ">MiB",
        ">cudnn MiB",
    )
    lines = [*report.table(header, rows), *notes, ""] if rows else []
    lines += [
        f"{name}: {mean['speedup']:.2f}x cuDNN, all passes together, over {mean['layers']} layers"
        for name, mean in means.items()
    ]
    if totals := _totals(layers):
        shown = ", ".join(f"{name} {report.microseconds(seconds)} us" for name, seconds in totals.items())
        lines.append(f"All layers, each as often as it runs: {shown}.")
    rates = ", ".join(
        f"{name} {report.amount(rate, 'B/s' if name == 'bandwidth' else 'FLOP/s')}" for name, rate in ceilings.items()
    )
    lines.append(f"Timed on {model}, with no tuning budget, and with cudnn.benchmark. Its measured ceilings: {rates}.")
    own = (
        row["contenders"][name] for layer in layers for row in layer["parts"].values() for name in ("generated", "auto")
    )
    data = {
        "kind": KIND,
        "device": model,
        "ceilings": dict(ceilings),
        "geometric_means": means,
        "totals": totals,
        "layers": list(layers),
    }
    return Report(data, lines, failed=any("seconds" not in result for result in own))


def _totals(layers: Sequence[dict[str, Any]]) -> dict[str, float]:
    """For the contenders that have a time for every layer."""
    times = {
        name: [layer["parts"]["step"]["contenders"][name].get("seconds", 0) * layer.get("count", 1) for layer in layers]
        for name in ("cudnn", "auto", "generated")
    }
    return {name: sum(seconds) for name, seconds in times.items() if seconds and all(seconds)}


def _timed(
    name: str, prepare: Callable[[int], Runs], expected: Tensors, usual: float, limit: float, watch: Stopwatch
) -> dict[str, Any]:
    try:
        got: Any = prepare(1)[0]()  # this call also tunes and compiles
        error = max(trial.relative_error(value.detach(), expected[key], usual) for key, value in got.items())
        if not error <= limit:
            return {"note": f"wrong values (off by {error:.1e}, at most {limit:.1e} allowed), so not timed"}
        if name == "inductor" and contenders.calls_library(prepare(1)[0]):
            return {"note": "it has no Triton kernel for this and calls cuDNN, so not timed"}
        return {
            "seconds": watch.seconds(partial(prepare, RUNS_PER_ROUND)),
            "peak_bytes": watch.peak_bytes(prepare(1)[0]),
        }
    except faults.DeviceLost:
        raise
    except Exception as failure:  # one contender's failure is a result, and must not cost the others theirs
        return {"note": report.failure(failure)}


def _runs(
    contender: Contender,
    part: str,
    leaves: Sequence[str],
    inputs: Sequence[Tensors],
    grads: Sequence[Tensor],
    count: int,
) -> Runs:
    """`count` calls of one part, each on the next inputs. A gradient alone has its forward pass run here, untimed."""

    def make(tensors: Tensors, grad: Tensor) -> Callable[[], Tensors]:
        tensors = {name: tensor.detach().requires_grad_(name in leaves) for name, tensor in tensors.items()}
        tensors |= {"state": tensors["state"].clone()} if "state" in tensors else {}  # each call changes it
        wanted = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}

        def backward(result: Tensor) -> Tensors:
            return dict(zip(wanted, torch.autograd.grad(result, list(wanted.values()), grad), strict=True))

        if not wanted:
            return lambda: {"result": contender(tensors)}
        return (lambda: backward(contender(tensors))) if part == "step" else partial(backward, contender(tensors))

    return [make(inputs[index % len(inputs)], grads[index % len(inputs)]) for index in range(count)]


def _expected(step: Step, tensors: Tensors, place: torch.device) -> tuple[Tensor, Tensors]:
    """A gradient for the result, and the result and all gradients in float64."""
    narrows, trains = step.spec.epilogue.narrows, len(step.spec.passes) > 1
    values = {name: tensor for name, tensor in tensors.items() if name not in ("indices", *INDICES)}
    wide = {name: tensor.to(torch.float64, copy=True).requires_grad_(trains) for name, tensor in values.items()}
    out_dtype = step.spec.out_dtype if narrows else None
    exact = replace(step, spec=replace(step.spec, dtype="float64", dtypes=(), out_dtype=out_dtype))
    result = contenders.on_torch(exact, place)(tensors | wide)
    if narrows or not trains:
        return result.detach(), {"result": result.detach().double()}
    linear = replace(exact, spec=replace(exact.spec, activation=None))
    grad = samples.result_grad(step, contenders.on_torch(linear, place)(tensors | wide).detach())
    grads = torch.autograd.grad(result, list(wide.values()), grad.double())
    return grad, {"result": result.detach(), **dict(zip(wide, grads, strict=True))}


def _last_place(step: Step, result: Tensor) -> float:
    """Of an `out_dtype`, as a share of the largest result. Two right answers may round to neighbours."""
    if step.spec.out_dtype is None:
        return 0
    dtype = getattr(torch, step.spec.out_dtype)
    return torch.finfo(dtype).eps if dtype.is_floating_point else 1 / max(float(result.abs().max()), 1)


def _roofline(step: Step, pass_name: str, place: torch.device, ceilings: Mapping[str, float]) -> float:
    problem = step.problem(pass_name)
    unit = planner.candidates(problem, device.device_for(place).target)[0].main.work.unit
    return max(cost.own_bytes(problem) / ceilings["bandwidth"], problem.flops / ceilings[unit])


def _check_folder(folder: Path) -> None:
    """Before minutes of timing: the results must have a place, and replace only earlier ones."""
    try:
        ours = json.loads(files.read_regular(folder / "bench.json"))["kind"] == KIND
    except FileNotFoundError:
        ours = not os.path.lexists(folder / "bench.png")
    except (OSError, ValueError, KeyError, TypeError):
        ours = False
    if not ours:
        raise SpecError(
            f"{folder} is no folder, or has a bench.json or bench.png that is not convgen's. Choose another."
        )
