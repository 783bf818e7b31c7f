"""The files of a standalone package: for each op a launcher and its plans, the kernels that those name, and a test."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from convgen.codegen import any_size, files
from convgen.codegen.emit.kernel import MARK, Kernel, render_file
from convgen.codegen.errors import SpecError, blame
from convgen.codegen.planning.plan import Plan
from convgen.codegen.planning.problem import Problem
from convgen.codegen.planning.target import Target
from convgen.codegen.specs import sequences, values
from convgen.codegen.specs.epilogue import OPERANDS
from convgen.codegen.specs.spec import Spec
from convgen.codegen.standalone import printing
from convgen.codegen.standalone.autograd import Autograd
from convgen.codegen.standalone.stages import Stage, stages
from convgen.codegen.step import Step

Chooser = Callable[[Problem, Target], Plan]  # for a listed shape


@dataclass(frozen=True)
class Sample:
    """For the package's test: the shapes of small arguments, what PyTorch gives for them, and the listed shapes."""

    shapes: Mapping[str, tuple[int, ...]]
    fingerprints: Sequence[tuple[float, float]]
    listed: Sequence[Mapping[str, tuple[int, ...]]]


def checked(spec: Spec) -> Spec:
    """With the channels that its shapes imply. It raises unless the op can stand alone."""
    channels = {spec.in_channels} - {None} or {shape[1] for shape in spec.shapes}
    has_channels = spec.pool or (len(channels) == 1 and (spec.out_channels or spec.groups == "depthwise"))
    own = [name for name in (spec.name, *(name for name, _ in spec.operands)) if str(name).startswith("_")]
    obstacles = {
        "a sparse op needs convgen's tables of neighbours": spec.sparse,
        f"{spec.op} has to look at its values before it launches": spec.op in ("lp_pool", "max_unpool"),
        f"{next(iter(sequences.declared(spec)), 'a sequence key')} needs convgen's runtime": spec.sequential,
        "8-bit types need convgen's runtime": spec.quantised or spec.epilogue.narrows,
    }
    with blame(spec.subject):
        if cause := next((cause for cause, holds in obstacles.items() if holds), None):
            raise SpecError(
                f"it cannot stand alone, as {cause}. Leave it out with --only, or build without --standalone."
            )
        if not has_channels:
            raise SpecError(
                "standalone kernels are planned for one number of channels. Give in_channels and out_channels."
            )
        if spec.transposed and spec.output_size and not spec.shapes:
            raise SpecError("output_size fixes the input's size, which a standalone op must know. Give shapes.")
        if own:
            raise SpecError(
                f"a standalone package keeps names such as {values.show(own[0])} for itself. Drop the underscore."
            )
    return spec if spec.pool else replace(spec, in_channels=channels.pop())


def sources(
    specs: Sequence[Spec], targets: Sequence[Target], choose: Chooser, samples: Mapping[Spec, Sample], helpers: str
) -> dict[str, str]:
    """By file name. The specs are `checked` ones, and `helpers` is the source of the test's functions."""
    texts, kernels, ops = dict[str, str](), dict[str, Kernel](), []
    for spec in specs:
        function = Autograd(spec, stages(Step(spec, any_size.shape(spec))))
        with blame(spec.subject):
            table = _Table(function, targets, choose)
        kernels |= table.kernels
        plans = _rendered("plans", f"_plans_{spec.name}.py", table=table, least=any_size.least_sizes(spec))
        own = {"spec": spec, "function": function, "digest": hashlib.sha256(plans.encode()).hexdigest()[:8]}
        texts |= {f"_plans_{spec.name}.py": plans, f"_op_{spec.name}.py": _rendered("op", f"_op_{spec.name}.py", **own)}
        ops.append({"spec": spec, "passed": _passed(spec, function), "sample": samples[spec]})
    if clash := next((spec for spec in specs if spec.name in (*kernels, "test_ops")), None):
        raise SpecError(f"{clash.subject}: the package has a file of that name. Rename the op.")
    texts = {
        name: _rendered(part, name, ops=ops, helpers=helpers, targets=[one.name for one in targets])
        for name, part in _SHARED.items()
    } | texts
    texts |= {f"{name}.py": kernels[name].render() for name in sorted(kernels)}
    return {name: files.sealed(text) for name, text in texts.items()}


_SHARED = {"__init__.py": "init", "_launching.py": "launching", "test_ops.py": "test"}


def _rendered(part: str, file: str, **context: Any) -> str:
    header = f"{MARK} as {file}. Do not edit: `convgen build --standalone` writes it."
    return render_file(f"standalone_{part}", header=header, quoted=json.dumps, **context)


def _passed(spec: Spec, function: Autograd) -> dict[str, str]:
    """For each tensor of the forward stage, the parameter that brings it."""
    return {name: _operands(spec).get(name, name) for name in function.inputs}


def _operands(spec: Spec) -> dict[str, str]:
    """The user's names for them."""
    every = (*spec.arguments.items(), *spec.prologue_arguments.items())
    return {one.name: name.removeprefix(OPERANDS) for name, one in every if name != one.name}


def _signatures(found: Mapping[str, Stage]) -> dict[str, object]:
    return {name: (list(one.inputs), list(one.results), one.gradients) for name, one in found.items()}


class _Table:
    """An op's plans as functions, each text once, and the one for each stage, target, type and listed shape."""

    def __init__(self, function: Autograd, targets: Sequence[Target], choose: Chooser) -> None:
        spec, self._signatures = function.spec, _signatures(function.stages)
        self.operands, self.parameters = _operands(spec), ", ".join(any_size.names(spec))
        self.functions: dict[str, tuple[str, str]] = {}  # by their text: the name, and what they run
        self.rows: list[tuple[str, str, str, tuple[int, ...] | None, str]] = []
        self.kernels: dict[str, Kernel] = {}
        for target, dtype in product(targets, [spec.dtype] if spec.dtype else values.DTYPES):
            for tf32 in (False, True)[: 1 + (dtype == "float32" and not spec.pool)]:
                typed, kind = replace(spec, dtype=dtype), "tf32" if tf32 else dtype
                self._add(Step(typed, any_size.shape(spec), tf32), target, kind, None, any_size.plan)
                for shape in (one for one in dict.fromkeys(spec.shapes) if one[0] and dtype == spec.assumed_dtype):
                    self._add(Step(typed, shape, tf32), target, kind, shape, choose)

    def _add(self, step: Step, target: Target, kind: str, shape: tuple[int, ...] | None, choose: Chooser) -> None:
        typed = stages(step)
        assert _signatures(typed) == self._signatures, "one function passes every plan's tensors by position"
        for name, stage in typed.items():
            if not stage.results:
                continue
            plan = stage.helper(target) if stage.helper else choose(stage.problem, target)
            self.kernels |= {launch.kernel.name: launch.kernel for launch in plan.launches}
            text = printing.body(stage, plan, step.dtype, step.geometry.result_shape)
            label = "_".join([name, "x".join(map(str, shape)) if shape else "any", kind, target.name])
            config = ", ".join(f"{key} {number}" for key, number in plan.config.items())
            function, _ = self.functions.setdefault(text, (label, f"{plan.schedule}{': ' * bool(config)}{config}"))
            self.rows.append((name, target.name, kind, shape, function))
