"""`convgen verify`: the generated kernels, all passes, against the float64 reference."""

from collections.abc import Sequence
from typing import Any

import torch

from convgen.codegen.spec import Spec
from convgen.codegen.step import Step, steps
from convgen.runtime import dispatch, settings, tracing, trial
from convgen.runtime.package import BoundOp
from convgen.tools import machine, reference, report, samples
from convgen.tools.report import Report

_REFERENCE_ELEMENTS = 2**29  # the reference keeps a float64 copy of the input per tap
_CHECKED = {"x": "grad_input", "weight": "grad_weight", "bias": "grad_bias", "residual": "grad_residual"}


def verify(specs: Sequence[Spec]) -> Report:
    place = machine.kernel_device()
    cases = []
    for spec in specs:
        cases += [
            samples.within(step, _REFERENCE_ELEMENTS) if place.type == "cuda" else samples.shrunken(spec, step.shape)
            for step in steps(spec)
        ] or [samples.shrunken(spec, None)]
    cases = list(dict.fromkeys(cases))
    checks = [row for step in report.progress(cases, "Verifying", len(cases)) for row in check(step, place)]

    wrong = sum(not row["ok"] for row in checks)
    where = torch.cuda.get_device_name(place) if place.type == "cuda" else "Triton's interpreter, on shrunken shapes"
    rows = [
        (
            row["op"],
            report.shape(row["shape"]),
            row["pass"],
            row["schedule"],
            f"{row['error']:.1e}",
            f"{row['tolerance']:.1e}",
            "ok" if row["ok"] else "WRONG",
        )
        for row in checks
    ]
    lines = report.table(("op", "shape", "pass", "schedule", ">error", ">tolerance", ""), rows)
    lines.append(f"{len(checks) - wrong} of {len(checks)} results match float64 ({where}).")
    return Report({"device": where, "ok": not wrong, "checks": checks}, lines, failed=wrong > 0)


def check(step: Step, place: torch.device) -> list[dict[str, Any]]:
    """One row for the result and one per gradient. Errors are shares of the largest expected value."""
    spec, options = step.spec, samples.options(step.spec)
    given = samples.arguments(step, place)
    tensors = {name: tensor.requires_grad_() for name, tensor in given.items() if tensor.is_floating_point()}
    wide = {name: tensor.detach().double().requires_grad_() for name, tensor in tensors.items()}
    activation = options.pop("activation", None)
    reference_returned = reference.evaluate(spec.op, **given | wide, **options)
    total = samples.result(reference_returned)
    expected = total if activation is None else reference.activate(activation, total)

    with settings.backend("triton"), tracing.trace() as calls:
        returned = BoundOp(spec).on(given)
        result, grad = samples.result(returned), samples.result_grad(step, total)
        grads = torch.autograd.grad(result, list(tensors.values()), grad)
    expected_grads = torch.autograd.grad(expected, list(wide.values()), grad.double())

    schedules = {record.pass_name: record.schedule for record in calls}
    limit = trial.tolerance(step.dtype, place.type == "cuda" and dispatch.tf32_allowed())
    names = ["forward", *(_CHECKED[name] for name in tensors)]
    errors = list(map(trial.relative_error, (result.detach(), *grads), (expected.detach(), *expected_grads)))
    if spec.return_indices:
        names.append("indices")
        errors.append(float(not torch.equal(returned[1], reference_returned[1])))
    return [
        {"op": spec.name, "shape": step.shape, "pass": name, "schedule": schedules.get(name, "-")}
        | {"error": min(error, 1e30), "tolerance": limit, "ok": error <= limit}
        for name, error in zip(names, errors, strict=True)
    ]
