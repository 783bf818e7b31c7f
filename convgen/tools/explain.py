"""`convgen explain`: what a spec comes to on each of its shapes, and how it would run."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from convgen.codegen import planner
from convgen.codegen.errors import blame
from convgen.codegen.planning import cost
from convgen.codegen.planning.target import Target
from convgen.codegen.schedules import registry
from convgen.codegen.specs.ops import PASSES
from convgen.codegen.specs.spec import Spec
from convgen.codegen.step import SparseStep, Step, step_of
from convgen.tools import outlook, ranking, report
from convgen.tools.report import Report

if TYPE_CHECKING:
    from convgen.fusion.leftovers import Leftover


def explain(
    specs: Sequence[Spec],
    target: Target,
    tf32: bool = True,
    passes: Sequence[str] = PASSES,
    details: bool = True,
    left: "Sequence[Leftover] | None" = None,
) -> Report:
    """Without `details`, people get only the ranking. `left` is what fusion could not fuse."""
    ops, lines = [], []
    for spec in specs:
        with blame(spec.subject):
            shapes = [_shape(step_of(spec, shape, tf32), target, passes) for shape in spec.shapes]
        usage = {"modules": list(spec.use.modules if spec.use else ()), "count": max(spec.runs.values())}
        ops.append(
            {"name": spec.name, **usage, "spec": spec.table(), "weight_shape": spec.weight_shape, "shapes": shapes}
        )
        shown = {key: value for key, value in spec.table().items() if key not in ("op", "shapes", "dtype", "layout")}
        lines.append(f"{spec.name}: {spec.op}, {', '.join(f'{key} {value}' for key, value in shown.items())}")
        for entry in shapes:
            lines += _lines(entry)
        if not shapes:
            weight = f"weight {spec.weight_shape}. " if spec.weight_shape else ""
            lines.append(f"  {weight}Add shapes to the spec to see more.")
        lines.append("")
    rows, totals = ranking.rank(ops)
    if not details:
        lines, places = [], {row["name"]: place for place, row in enumerate(rows)}
        ops.sort(key=lambda op: places.get(op["name"], len(rows)))
    lines += ranking.lines(rows, totals) if rows else ["No layer has a shape on which it runs any of these passes."]
    lines.append(f"Schedules are the untuned choice for {target.name}. Times come from a model: none was measured.")
    data = {"target": target.name, "times": "modelled, not measured", "ops": ops, "ranking": rows, "totals": totals}
    if left is None:
        return Report(data, lines)
    return Report(data | {"unfused": [asdict(one) for one in left]}, [*lines, "", *_unfused(left)])


def _unfused(left: "Sequence[Leftover]") -> list[str]:
    if not left:
        return ["Fused, the model writes no activation outside its convolutions and pools."]
    alike: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for one in left:
        alike[one.operator, one.why].append(one.module or "the model")
    rows = [(operator, str(len(modules)), modules[0], why) for (operator, why), modules in alike.items()]
    header = ("operator", ">count", "first in", "why it is not fused")
    return ["These still write an activation. Inductor joins those that are neighbours.", *report.table(header, rows)]


def _shape(step: Step, target: Target, passes: Sequence[str]) -> dict[str, Any]:
    geometry = step.geometry
    return {
        "shape": step.shape,
        **({"rows": step.rows} if isinstance(step, SparseStep) else {}),
        "dtype": step.dtype,
        "layout": step.spec.layout or "channels_first",
        "weight_shape": geometry.weight or None,
        "output_shape": geometry.result_shape,
        "padding": geometry.pads,
        "flops": step.problem("forward").flops,
        "bytes": cost.own_bytes(step.problem("forward")) if step.shape[0] else 0,
        "passes": {
            name: _pass(step, name, step.trains(passes), target) for name in step.needed(passes) if step.shape[0]
        },
    }


def _pass(step: Step, pass_name: str, training: bool, target: Target) -> dict[str, Any]:
    problem = step.problem(pass_name, training)
    candidates = planner.candidates(problem, target)
    plans = [plan for plan in (step.epilogue_grad(pass_name, target), candidates[0]) if plan]
    seconds = sum(cost.plan_seconds(plan, target) for plan in plans)
    likely, why = outlook.likely(step, pass_name, seconds, target)
    return {
        "count": step.spec.runs[pass_name],
        "flops": problem.flops,
        "bytes": cost.own_bytes(problem),
        "launches": sum(len(plan.launches) for plan in plans),
        "likely": likely,
        "why": why,
        "schedule": candidates[0].schedule,
        "config": dict(candidates[0].config),
        "candidates": len(candidates),
        "ruled_out": registry.ruled_out(problem, target),
        "helpers": [launch.kernel.template for plan in plans for launch in plan.launches if launch.role == "helper"],
        "scratch_bytes": sum(plan.scratch_bytes for plan in plans),
        "modelled_seconds": seconds,
        "roofline_seconds": cost.roofline_seconds(problem, candidates[0], target),
    }


def _lines(entry: dict[str, Any]) -> list[str]:
    rows = [
        (
            name,
            plan["schedule"],
            report.microseconds(plan["modelled_seconds"]),
            report.microseconds(plan["roofline_seconds"]),
            ", ".join(dict.fromkeys(plan["helpers"])) or "-",
            report.config(plan["config"]),
        )
        for name, plan in entry["passes"].items()
    ]
    table = report.table(("pass", "schedule", ">model us", ">roofline us", "helpers", "config"), rows) if rows else []
    weight = f"weight {entry['weight_shape']}, " if entry["weight_shape"] else ""
    lying = f"{entry['rows']} sites, whose neighbours are estimated" if "rows" in entry else entry["layout"]
    return [
        f"  input {entry['shape']} -> output {entry['output_shape']}, {entry['dtype']}, {lying}",
        f"  {weight}padding {entry['padding']}, "
        f"{report.amount(entry['flops'], 'FLOP')} and {report.amount(entry['bytes'], 'B')} per pass",
        *(f"    {line}" for line in table),
    ]
