"""What a standalone package needs of the runtime: the cache's tuned choices, and PyTorch's values for its test."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from convgen.codegen import any_size
from convgen.codegen.planning.plan import Plan
from convgen.codegen.planning.problem import Problem
from convgen.codegen.planning.target import Target
from convgen.codegen.specs.epilogue import OPERANDS, argument
from convgen.codegen.specs.spec import Spec
from convgen.codegen.standalone import package
from convgen.codegen.step import Step
from convgen.runtime.base import scopes
from convgen.runtime.package import BoundOp
from convgen.tools import fingerprints
from convgen.tools.compile import chosen, tuned_gpus


def sources(specs: Sequence[Spec], targets: Sequence[Target]) -> tuple[dict[str, str], list[bool]]:
    """The files, and for each pass of a listed shape whether its plan is a tuned one."""
    checked, tuned, choices = list(map(package.checked, specs)), {one: tuned_gpus(one) for one in targets}, []

    def choose(problem: Problem, target: Target) -> Plan:
        plan, choice, _ = chosen(problem, target, tuned[target])[0]
        choices.append(choice == "cache")
        return plan

    helpers = f"{inspect.getsource(fingerprints.filled)}\n\n{inspect.getsource(fingerprints.fingerprints)}"
    return package.sources(checked, targets, choose, {spec: _sample(spec) for spec in checked}, helpers), choices


def _sample(spec: Spec) -> package.Sample:
    sizes = any_size.least_sizes(spec)
    if not (spec.transposed and spec.output_size):
        sizes = tuple(size + axis.stride + (spec.dims < 4) for size, axis in zip(sizes, spec.window.axes, strict=True))
    shapes = _shapes(spec, (2, spec.in_channels or 3, *sizes))
    op = BoundOp(replace(spec, dtype=None, dtypes=(), out_dtype=None))
    own = [name for name, _ in spec.operands]

    def on_torch(**given: Any) -> Any:
        return op.on({argument(name) if name in own else name: tensor for name, tensor in given.items()})

    with scopes.backend("torch"), torch.enable_grad():
        found = fingerprints.fingerprints(on_torch, shapes, dtype=torch.float64)
    # Few digits, so that another machine's rounding builds the same file.
    short = [(float(f"{round(product, 4):.4g}") + 0, float(f"{round(norm, 4):.4g}")) for product, norm in found]
    return package.Sample(shapes, short, [_shapes(spec, shape) for shape in spec.shapes if shape[0]])


def _shapes(spec: Spec, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """Of the op's arguments."""
    sizes = Step(spec, shape).geometry
    shapes = {"x": shape} | (
        {} if spec.pool else {"weight": sizes.weight} | spec.operand_shapes(shape, sizes.result_shape)
    )
    shapes |= {"prefix": (*shape[:2], spec.prefix, *shape[3:])} if spec.prefix else {}
    return {name.removeprefix(OPERANDS): one for name, one in shapes.items()}
