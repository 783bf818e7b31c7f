"""`convgen verify`: the generated kernels, all passes, against the float64 reference."""

import math
from collections.abc import Iterator, Sequence
from concurrent import futures
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convgen.codegen import planner
from convgen.codegen.errors import SpecError
from convgen.codegen.planning.problem import Problem
from convgen.codegen.specs.spec import Spec
from convgen.codegen.step import SparseStep, Step, steps
from convgen.runtime import tracing
from convgen.runtime.base import scopes, settings
from convgen.runtime.base.tensors import DTYPE_NAMES, Tensors
from convgen.runtime.gpu import device
from convgen.runtime.passes import dispatch
from convgen.runtime.tuning import trial
from convgen.runtime.tuning.backlog import Backlog, Binaries
from convgen.tools import machine, reference, reference_sequences, report, samples, sparse_samples
from convgen.tools.report import Report

_REFERENCE_ELEMENTS = 2**29  # the reference keeps a float64 copy of the input per tap
_REFERENCE_CELLS = {"cpu": 2**22, "cuda": 2**30}


def verify(specs: Sequence[Spec]) -> Report:
    place = machine.kernel_device()
    cases = []
    for spec in specs:
        cases += [
            samples.within(step, _REFERENCE_ELEMENTS) if place.type == "cuda" else samples.shrunken(spec, step.shape)
            for step in steps(spec)
        ] or [samples.shrunken(spec, None)]
    cases = list(dict.fromkeys(cases))
    for step in cases:
        sizes = zip(step.geometry.x[2:], step.geometry.pads, strict=True)
        if math.prod(size + abs(before) + abs(after) for size, (before, after) in sizes) > _REFERENCE_CELLS[place.type]:
            raise SpecError(
                f"{step.spec.subject}: padded, input {step.shape} is too large for the reference, which pads it in "
                "memory. Verify the op with a smaller dilation and padding."
            )
    checks, binaries = [], _start_compiling(cases, place) if place.type == "cuda" else {}
    for step in report.progress(cases, "Verifying", len(cases)):
        futures.wait(binaries.get(step, ()))
        # Untuned, since the tuner would drop a wrong kernel before it could be seen here.
        with settings.overridden(CONVGEN_TUNE="off"):
            checks += check(step, place)
        checks += _candidates(step, place) if place.type == "cuda" else []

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
    """One row for each result and one per gradient. Errors are shares of the largest expected value."""
    spec, options = step.spec, samples.options(step.spec)
    given = samples.arguments(step, place)
    tensors = {
        name: tensor.requires_grad_()
        for name, tensor in given.items()
        if tensor.is_floating_point() and len(spec.passes) > 1
    }
    wide = {name: tensor.detach().double().requires_grad_() for name, tensor in tensors.items()}
    # The reference stops before these, so that the places where they jump can be left out.
    formula, activation, _, _ = (options.pop(key, None) for key in ("epilogue", "activation", "moments", "out_dtype"))
    named = samples.keywords(given | wide)
    epilogue = partial(reference.compute, formula or "y", operands=named.get("operands", {}))
    if isinstance(step, SparseStep):
        reference_returned = sparse_samples.expected(step, place, named, options)
    elif spec.sequential:
        reference_returned = reference_sequences.evaluate(**named, **options)
    else:
        reference_returned = reference.evaluate(spec.op, **named, **options)
    total = epilogue(samples.result(reference_returned))
    expected = total if activation is None else reference.activate(activation, total)
    if spec.sequential:  # padding is zero after the activation too
        expected = samples.result(reference_sequences.evaluate(**named, **options, activation=activation))
    steady = samples.is_steady(epilogue, samples.result(reference_returned)) if formula else torch.tensor(True)
    if (formula or spec.prologue) and not (expected.isfinite().all() and steady.any()):
        raise SpecError(
            f"{spec.subject}: its expressions are not finite and smooth on random values, so those cannot check it. "
            "Verify it with their arguments kept in range, as by abs or clamp."
        )

    limit = trial.tolerance(step.dtype, place.type == "cuda" and dispatch.tf32_allowed())
    limit = max(limit, trial.TOLERANCES.get(spec.out_dtype or "", 0))
    with scopes.backend("triton"), tracing.trace() as calls:
        returned = samples.bound(step, place, anew=True)(given)
        if spec.epilogue.narrows:
            pairs = {"forward": _beside_nearest(returned, expected.detach(), spec.out_dtype, limit, steady)}
        elif len(spec.passes) == 1:
            pairs = {"forward": (samples.result(returned).double().where(steady, 0), expected.where(steady, 0))}
        else:
            pairs = _compared(step, returned, (total, expected, steady.to(place)), tensors, wide)
    if spec.return_prefix:
        pairs["next prefix"] = (returned[1], reference_returned[1])
    if spec.state is not None:
        pairs["state"] = (given["state"], reference_returned[1])
    schedules = {record.pass_name: record.schedule for record in calls}
    errors = {
        name: trial.relative_error(got.detach(), want.detach(), trial.usual_size(spec))
        for name, (got, want) in pairs.items()
    }
    if spec.return_indices:
        errors["indices"] = float(not torch.equal(returned[1], reference_returned[1]))
    # A gradient has its tensor's type, which may be narrower than that of x.
    limits = {f"grad_{name}": max(limit, trial.TOLERANCES[DTYPE_NAMES[one.dtype]]) for name, one in tensors.items()}
    return [
        _row(step, name, schedules.get(name, "-"), error, limits.get(name, limit)) for name, error in errors.items()
    ]


def _compared(
    step: Step, returned: Any, by_reference: tuple[Tensor, Tensor, Tensor], tensors: Tensors, wide: Tensors
) -> dict[str, tuple[Tensor, Tensor]]:
    """What came out beside what should have. The reference has its value before the activation and after it."""
    (total, expected, steady), result = by_reference, samples.result(returned)
    pairs = {"forward": (result.where(steady, 0), expected.where(steady, 0))}
    sent = [samples.result_grad(step, total)]
    if step.spec.moments:
        rows = sparse_samples.result_samples(step, result.device) if isinstance(step, SparseStep) else None
        # Of the result as it came out, with the reference's gradient.
        wanted = reference.moments_of(expected + (result - expected).detach(), step.spec.moments, rows, step.shape[0])
        pairs |= dict(zip(("mean", "variance"), zip(returned[1:], wanted, strict=True), strict=True))
        # These reach every cell, so they are sent only if no cell lies at a kink.
        sent += [torch.full_like(returned[1], float(bool(steady.all() and sent[0].all())))] * 2
    got, want = zip(*pairs.values(), strict=True)
    grads = torch.autograd.grad(got, list(tensors.values()), sent)
    expected_grads = torch.autograd.grad(want, list(wide.values()), [one.double() for one in sent])
    names = ("grad_input" if name == "x" else f"grad_{name}" for name in tensors)
    return pairs | dict(zip(names, zip(grads, expected_grads, strict=True), strict=True))


def _beside_nearest(got: Tensor, exact: Tensor, dtype: str, limit: float, steady: Tensor) -> tuple[Tensor, Tensor]:
    """An 8-bit result may be the nearest to any value within the tolerance."""
    slack = limit * exact.abs().max()
    low, high = (reference.rounded(exact + sign * slack, dtype) for sign in (-1, 1))
    return got.double(), got.double().clamp(low, high).where(steady.to(got.device), got.double())


def _problems(step: Step, place: torch.device) -> dict[str, Problem]:
    step = replace(samples.realised(step, place), tf32=dispatch.tf32_allowed())
    return {name: step.problem(name) for name in step.spec.passes if step.problem("forward").result.shape[0]}


def _start_compiling(cases: Sequence[Step], place: torch.device) -> dict[Step, Binaries]:
    backlog, gpu, binaries = Backlog(), device.device_for(place), {}
    for step in reversed(cases):  # the compiler takes the latest first
        plans = [plan for one in _problems(step, place).values() for plan in planner.candidates(one, gpu.target)]
        binaries[step] = backlog.build(plans, gpu)
    return binaries


def _candidates(step: Step, place: torch.device) -> Iterator[dict[str, Any]]:
    """Every plan that the tuner could pick, since some configs miscompile."""
    from convgen.runtime.gpu.launcher import Launcher

    for name, problem in _problems(step, place).items():
        run, limit = (
            trial.Trial(samples.call(step, place), problem, float64=True),
            trial.tolerance(problem.dtype, problem.tf32),
        )
        for plan in planner.candidates(problem, device.device_for(place).target):
            yield _row(
                step, name, f"{plan.schedule} {report.config(plan.config)}", run.error(Launcher(plan)) * limit, limit
            )


def _row(step: Step, name: str, schedule: str, error: float, limit: float) -> dict[str, Any]:
    what = {"op": step.spec.name, "shape": step.shape, "pass": name, "schedule": schedule}
    return what | {"error": min(error, 1e30), "tolerance": limit, "ok": error <= limit}
