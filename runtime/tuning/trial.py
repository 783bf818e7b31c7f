"""A problem on random tensors, to check a plan's values before its time counts."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from convgen.codegen.planning.problem import Problem
from convgen.codegen.planning.view import View
from convgen.codegen.specs.epilogue import PLAIN, Epilogue
from convgen.codegen.specs.geometry import RESULT_OF
from convgen.codegen.specs.pooling import NO_TAP
from convgen.codegen.specs.spec import Spec
from convgen.runtime.base.tensors import Tensors, allocate, memory_of
from convgen.runtime.calls.call import Call
from convgen.runtime.torch_backend.choices import as_indices, as_taps
from convgen.runtime.torch_backend.pointwise import TorchEpilogue

# The largest error allowed, as a share of the largest expected value. Rounding stays a few times below these.
TOLERANCES = {"float64": 1e-11, "float32": 1e-4, "tf32": 4e-3, "float16": 2e-3, "bfloat16": 1.2e-2}


def tolerance(dtype: str, tf32: bool = False) -> float:
    return TOLERANCES["tf32" if tf32 and dtype == "float32" else dtype]


def relative_error(got: Tensor, expected: Tensor, usual: float = 0) -> float:
    """The largest difference over the largest expected value. NaN, as in an unwritten cell, gives infinity.

    A few sums can all happen to cancel, so for those the `usual` size of a sum is the least to divide by.
    """
    if got.shape != expected.shape:
        return math.inf
    if not got.numel():
        return 0.0
    least = max(usual / 2 if got.numel() < 64 else 0, 1e-30)
    # A max pool's empty window is rightly infinite.
    difference = (got.to(expected.dtype) - expected).masked_fill(got == expected, 0)
    error = float(difference.abs().max() / expected.nan_to_num(posinf=0, neginf=0).abs().max().clamp(min=least))
    return math.inf if math.isnan(error) else error


def usual_size(spec: Spec) -> float:
    """Of a result on `random_operands`. A pool's products are exact, so its errors shrink with its results."""
    return 0 if spec.pool else 1


def random_operands(call: Call, problem: Problem, seed: int = 0) -> Tensors:
    """With the problem's strides, and scaled so that sums stay near 1. The global random state is left alone."""
    generator = torch.Generator(call.place).manual_seed(seed)
    terms = problem.flops / 2 / max(math.prod(problem.result.shape), 1)
    scaled = "y" if problem.pass_name == "grad_weight" else "weight"
    formula = problem.epilogue.formula

    def draw(view: View) -> Tensor:
        tensor = allocate(view, call.place)
        if view.buffer == "choices":
            return _fill_choices(call, tensor, generator)
        if formula and any(view.buffer == one.name for one in formula.operands):
            memory_of(tensor).uniform_(0.5, 1.5, generator=generator)  # it may be a divisor, or stand under a root
        else:
            memory_of(tensor).normal_(std=max(terms, 1) ** -0.5 if view.buffer == scaled else 1, generator=generator)
        return tensor

    results = (RESULT_OF[problem.pass_name], "extra")
    return {view.buffer: draw(view) for view in problem.views if view.buffer not in results}


def _fill_choices(call: Call, choices: Tensor, generator: torch.Generator) -> Tensor:
    """Those of a pool on random values; for max_unpool, distinct cells while they last."""
    if call.spec.op == "max_unpool":
        count, cells = math.prod(choices.shape[2:]), math.prod(call.geometry.y[2:])
        order = torch.randperm(max(count, cells), generator=generator, device=call.place)[:count]
        wanted = order.masked_fill(order >= cells, -1).reshape(choices.shape[2:]).expand(choices.shape)
    else:
        x = torch.randn(call.geometry.x, generator=generator, device=call.place)
        wanted = call.on_torch("forward", {"x": x}, PLAIN, with_extra=True)[1]
        wanted = as_taps(call.geometry, wanted) if choices.dtype == torch.uint8 else wanted
    for dim, stride in enumerate(choices.stride()):  # a broadcast axis holds one value
        wanted = wanted if stride else wanted.narrow(dim, 0, 1)
    choices.as_strided(wanted.shape, choices.stride()).copy_(wanted)
    return choices


class Trial:
    def __init__(self, call: Call, problem: Problem, float64: bool = False) -> None:
        self.call, self.problem = call, problem
        self.operands = random_operands(call, problem)
        written = [view for view in (problem.result, problem.extra) if view]
        self.results = {view.buffer: allocate(view, call.place) for view in written}
        self.tensors = self.operands | self.results | call.tables(problem.pass_name)
        # One step wider, so that the reference's own rounding does not count against a kernel.
        wide = torch.float32 if problem.x.itemsize == 2 and not float64 else torch.float64
        operands = {
            name: value.to(wide) if value.is_floating_point() else value for name, value in self.operands.items()
        }
        self._expected = call.on_torch(problem.pass_name, operands, problem.epilogue, problem.with_extra)
        self._slack = self._spreads(operands) if problem.epilogue.formula else [None, None]

    def _spreads(self, operands: Tensors) -> Sequence[Tensor | None]:
        """How far the sum's own rounding can move each result. A user's formula may have jumps and poles."""
        problem, epilogue = self.problem, TorchEpilogue(self.problem.epilogue)
        (total,) = self.call.on_torch(problem.pass_name, _without(operands, problem.epilogue), PLAIN, False)
        # PyTorch's float32 may use TF32, which is exact on 16-bit operands.
        step = tolerance(problem.sum_dtype, problem.tf32) * float(total.abs().max())
        below, above = (epilogue(total + sign * step, operands, problem.with_extra) for sign in (-1, 1))
        ends = zip(below, above, self._expected, strict=True)
        return [torch.maximum((low - at).abs(), (high - at).abs()) for low, high, at in ends]

    def error(self, run: Callable[[Tensors], object]) -> float:
        """As a multiple of the tolerance, on poisoned results."""
        for result in self.results.values():
            result.fill_(math.nan if result.is_floating_point() else NO_TAP - 1)
        run(self.tensors)
        worst = max(map(self._difference, self.results.values(), self._expected, self._slack))
        return worst / tolerance(self.problem.dtype, self.problem.tf32)

    def _difference(self, got: Tensor, expected: Tensor, slack: Tensor | None) -> float:
        if slack is not None:
            limits = torch.finfo(got.dtype)
            # Neither test holds for NaN. And a formula can take ordinary sums out of their type's range.
            steady = (slack < (1 + expected.abs()) / 4) & (expected.abs() + slack < limits.max / 2)
            slack = slack + limits.smallest_normal * limits.eps
            got = got - (got - expected).clamp(-slack, slack)
            got, expected = got.where(steady, 0), expected.where(steady, 0)
        if got.is_floating_point():
            return relative_error(got, expected, usual_size(self.call.spec))
        chosen = got if self.problem.sparse else as_indices(self.call.geometry, got)
        return 0.0 if torch.equal(chosen, expected) else math.inf


def _without(tensors: Tensors, epilogue: Epilogue) -> Tensors:
    return {name: one for name, one in tensors.items() if all(name != operand.name for operand in epilogue.operands)}
