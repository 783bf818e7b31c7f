"""The names that a kernel's template can use: its context, and the hooks that follow from that."""

from dataclasses import replace
from itertools import repeat
from typing import Any

from convgen.codegen.emit import registers, table, text
from convgen.codegen.emit.access import Access, Streamed, Weight
from convgen.codegen.emit.axes import Axes
from convgen.codegen.emit.axis import Axis
from convgen.codegen.emit.boxes import Boxes
from convgen.codegen.emit.edges import Edges
from convgen.codegen.emit.entering import Entering
from convgen.codegen.emit.gather import Gather
from convgen.codegen.emit.gradient import Gradient
from convgen.codegen.emit.lanes import Lanes
from convgen.codegen.emit.lines import Lines
from convgen.codegen.emit.reduction import Reduction
from convgen.codegen.emit.result import Result
from convgen.codegen.emit.runs import Run
from convgen.codegen.emit.slide import Slide
from convgen.codegen.emit.tokens import Tokens
from convgen.codegen.emit.windows import Windows
from convgen.codegen.specs.epilogue import Epilogue

# A kernel without a window gives only each axis's name and mode.
_POINT = Axis("w", 1, 1, 1, 0, "zeros", step=1, tap_step=1, origin=0, taps=1, bounded=False)
_FUNCTIONS = {
    "linear": text.linear,
    "accumulate": text.accumulate,
    "divided": text.divided,
    "bracketed": text.bracketed,
}
_FLAGS = ("tma_store", "persistent", "thirds", "tail", "y_modes")  # a context has them only where they are set
_MODULES = {"registers": registers, "table": table}


def names(context: dict[str, Any]) -> dict[str, Any]:
    walks = zip(context.get("axes", ()), context.get("upsample") or repeat(1), strict=False)
    axes = Axes(
        tuple(replace(_POINT, **vars(walk), upsample=factor) for walk, factor in walks), context.get("flip", False)
    )
    x, entering = _source(axes, context), Entering(context.get("prologue"), axes)
    epilogue, by_sample = (
        context.get("epilogue") or Epilogue(activation=context.get("activation")),
        context.get("by_sample", False),
    )
    flags = {name: context.get(name, False) for name in _FLAGS}
    boxes = Boxes(axes, context.get("split", ()), context.get("prefix", False))
    hooks = {
        "axes": axes,
        "x": x,
        "weight": Weight("weight", axes),
        "y": Result(
            "y", axes, epilogue, by_sample, not context.get("only_reads"), boxes if flags["tma_store"] else None
        ),
        "entering": entering,
        "by_sample": by_sample,
        "gradient": Gradient(epilogue),
        "choices": Access("choices", axes),
        "operand": lambda name: Access(name, axes),
        "boxes": boxes,
        "windows": Windows(x),
        "lines": Lines(x, entering, by_sample),
        "gather": Gather(x, entering, by_sample),
        "lanes": Lanes(axes),
        "tokens": Tokens(axes, epilogue),
    }
    if "y_modes" in context:
        moded = (replace(a, mode=mode) for a, mode in zip(axes, context["y_modes"], strict=True))
        hooks["edges"] = Edges(Axes(tuple(moded)))
    if "run" in context:
        run = Run(x, entering, context.get("across"), **vars(context["run"]))
        hooks |= {"run": run, "slide": Slide(run)}
    if "pool" in context:
        hooks["pool"] = Reduction(**vars(context["pool"]), axes=axes)
    elif "kind" in context:  # of a sparse pool
        hooks["pool"] = Reduction(context["kind"], axes=axes)
    return _FUNCTIONS | _MODULES | context | flags | hooks


def _source(axes: Axes, context: dict[str, Any]) -> Access:
    if not context.get("prefix"):
        return Access("x", axes)
    runs_along_it = "run" in context and context["run"].index == 0
    return Streamed("x", axes, sized=runs_along_it or axes.first in axes.padded)
