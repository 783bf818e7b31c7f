"""A model's whole step on a GPU: eager and compiled, each with and without convgen."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import convgen
from convgen.runtime.gpu import faults
from convgen.runtime.tuning import trial
from convgen.tools import models, report
from convgen.tools.models import Source
from convgen.tools.stopwatch import Stopwatch

_WARM_UPS = 2  # after the step that tunes and compiles


def measure(source: Source, watch: Stopwatch, fuse: bool, compiled: bool) -> dict[str, dict[str, Any]]:
    """By way of running: for PyTorch and for convgen a time and peak memory, or why there is none."""
    rows: dict[str, dict[str, Any]] = {}
    for way in ("eager", "compiled") if compiled else ("eager",):
        report.note(f"Timing the whole step, {way}.")
        torch.manual_seed(0)
        model = source.make()
        with models.users_code("moving the model to the GPU"):
            model = model.on(watch.place)
        results, outputs = {}, {}
        for name in ("pytorch", "convgen"):
            module: Callable[..., Any] = (convgen.convert if name == "convgen" else convgen.revert)(model.module)
            if way == "compiled":
                torch.compiler.reset()
                module = torch.compile(module, backend=convgen.fusing() if fuse and name == "convgen" else "inductor")
            # A model of convgen's own layers has PyTorch's operators as its baseline.
            with (
                convgen.backend("auto" if name == "convgen" else "torch"),
                torch.compiler.set_stance("force_eager" if way == "eager" else "default"),  # it may come compiled
            ):
                results[name], outputs[name] = _timed(partial(model.step, module), watch)
        rows[way] = _compared(results, outputs)
    return rows


def failed(rows: dict[str, dict[str, Any]]) -> bool:
    """A model that PyTorch cannot compile is not convgen's failure."""
    return any(
        "seconds" not in row["convgen"] and (way == "eager" or "seconds" in row["pytorch"]) for way, row in rows.items()
    )


def lines(rows: dict[str, dict[str, Any]]) -> list[str]:
    header = (
        "whole step",
        ">PyTorch us",
        ">convgen us",
        ">speedup",
        ">PyTorch MiB",
        ">convgen MiB",
        ">outputs differ by",
    )
    sides = ("pytorch", "convgen")
    cells = [
        (
            way,
            *(report.microseconds(row[name].get("seconds")) for name in sides),
            f"{row['speedup']:.2f}x" if row["speedup"] else "-",
            *(f"{row[name].get('peak_bytes', 0) / 2**20:.0f}" for name in sides),
            "-" if row["difference"] is None else f"{row['difference']:.1e}",
        )
        for way, row in rows.items()
    ]
    notes = [
        f"{way}, {name}: {row[name]['note']}" for way, row in rows.items() for name in sides if "note" in row[name]
    ]
    return [*report.table(header, cells), *notes, "A step's time includes the host's work, and no optimizer."]


def _timed(step: Callable[[], list[Tensor]], watch: Stopwatch) -> tuple[dict[str, Any], list[Tensor]]:
    try:
        with models.quietly():
            for _ in range(_WARM_UPS):
                step()
            torch.manual_seed(0)  # for the same dropout on both sides
            outputs = [one for one in step() if one.is_floating_point()]
            return {"seconds": watch.step_seconds(step), "peak_bytes": watch.peak_bytes(step)}, outputs
    except faults.DeviceLost:
        raise
    except Exception as failure:  # one way's failure is a result, and must not cost the others theirs
        return {"note": report.failure(failure)}, []


def _compared(results: dict[str, dict[str, Any]], outputs: dict[str, list[Tensor]]) -> dict[str, Any]:
    """Rounding grows with a model's depth, so the difference is shown, and only a new NaN counts as wrong."""
    if not all("seconds" in result for result in results.values()):
        return {**results, "speedup": None, "difference": None}
    pairs = [pair for pair in zip(outputs["convgen"], outputs["pytorch"], strict=False) if pair[1].isfinite().all()]
    pairs = [(ours, theirs) for ours, theirs in pairs if ours.shape == theirs.shape]
    difference = max((trial.relative_error(ours, theirs.float()) for ours, theirs in pairs), default=None)
    if difference == float("inf"):
        note = "its outputs are not finite where PyTorch's are, so its time does not count"
        return {**results, "convgen": {"note": note}, "speedup": None, "difference": None}
    return {
        **results,
        "speedup": results["pytorch"]["seconds"] / results["convgen"]["seconds"],
        "difference": difference,
    }
