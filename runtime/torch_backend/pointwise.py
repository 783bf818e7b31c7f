"""`Pointwise` expressions on PyTorch's operators."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convgen.codegen.specs import pointwise
from convgen.codegen.specs.epilogue import SUM, Epilogue
from convgen.codegen.specs.functions import FUNCTIONS
from convgen.codegen.specs.pointwise import CONSTANT, GRAD, Pointwise, Term
from convgen.runtime.base import torch_internals
from convgen.runtime.base.tensors import TORCH_DTYPES, Tensors, is_known, may_need_grad, widened

_aten = torch.ops.aten
# One kernel each, where the slope's formula takes several. Not all have derivatives, so they serve first ones only.
_SLOPES: dict[str, Callable[..., Tensor]] = {
    "gelu": lambda grad, a: _aten.gelu_backward(grad.contiguous() if grad.is_cpu else grad, a),  # see `_gelu`
    "gelu_tanh": partial(_aten.gelu_backward, approximate="tanh"),
    "hardswish": _aten.hardswish_backward,
    "silu": _aten.silu_backward,
    "relu": partial(_aten.threshold_backward, threshold=0),
}


def _gelu(a: Tensor) -> Tensor:
    """oneDNN refuses a gradient whose elements overlap, and that of a product is a new tensor."""
    return F.gelu(a) * 1 if a.is_cpu and may_need_grad(a) else F.gelu(a)


class Program:
    """Terms as a list of steps, which Dynamo can follow too."""

    def __init__(self, roots: tuple[Term, ...], first_order: bool = False) -> None:
        order = [term for term in pointwise.terms(*roots) if not isinstance(term, float)]
        places: dict[Term, Any] = {
            term: term if isinstance(term, str) else f"#{index}" for index, term in enumerate(order)
        }
        nodes = [term for term in order if isinstance(term, Pointwise)]
        last_use = {argument: node for node in nodes for argument in node.arguments if argument not in roots}
        self._roots = [places[root] for root in roots]
        self._steps = [
            (
                places[node],
                _function(node, first_order),
                [places.get(argument, argument) for argument in node.arguments],
                [places[one] for one in dict.fromkeys(node.arguments) if one in places and last_use.get(one) == node],
            )
            for node in nodes
        ]

    def __call__(self, values: Tensors, like: str) -> list[Tensor]:
        """It takes tensors out of `values` once it is done with them. Constants get the type of `values[like]`."""
        dtype, device = values[like].dtype, values[like].device
        for place, function, arguments, spent in self._steps:
            given: list[Any] = [values[one] if isinstance(one, str) else one for one in arguments]
            values[place] = function(*given) if function else torch.full((), given[0], dtype=dtype, device=device)
            for one in spent:
                del values[one]
        return [values[root] for root in self._roots]


class TorchEpilogue:
    def __init__(self, epilogue: Epilogue) -> None:
        self._names, self._widens = [one.name for one in epilogue.operands], _is_wide(epilogue)
        sums = tuple(epilogue.sums.values())
        self._programs = [Program((epilogue.expression, *sums)), Program((epilogue.expression, epilogue.total))]
        self._stored = epilogue.stored_dtype and TORCH_DTYPES[epilogue.stored_dtype]
        self._moments, self._by_sample = epilogue.moments, epilogue.tallies_samples

    def __call__(
        self, total: Tensor, tensors: Tensors, with_extra: bool, dtype: torch.dtype | None = None
    ) -> list[Tensor]:
        """`Problem.results`, from the convolution's own. `dtype` is that of its factors, if it has a wider one."""
        values = _prepared({SUM: total} | {name: tensors[name] for name in self._names}, total.ndim, self._widens)
        dtype = dtype or total.dtype
        del total  # so that the program can free it
        result, *others = self._programs[with_extra](values, SUM)
        if result.itemsize > 1:
            result = result.to(self._stored or dtype)
        elif self._stored and result.dtype != self._stored and not torch_internals.is_exporting_to_onnx():
            result = result.view(self._stored)  # FP8 as the bytes that a kernel writes. ONNX has no such view
        results = [result]
        if with_extra:
            results.append(others.pop().to(results[0].dtype if results[0].itemsize > dtype.itemsize else dtype))
        axes, wide = [0, *range(2, result.ndim)][self._by_sample :], dtype if dtype.itemsize > 4 else torch.float32
        if others:
            results.append(torch.stack([one.sum(axes) for one in others], -2).to(wide))
        return [*results, *moments(results[0].to(wide), axes)] if self._moments else results


def moments(values: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance. Those of no cells are 0."""
    if is_known(values.shape) and not values.numel():
        return values.sum(axes), values.sum(axes)
    # The mean of `var_mean` is NaN where a cell is infinite.
    return values.mean(axes), values.var(axes, correction=0)


def back(epilogue: Epilogue, terms: dict[str, Term], grad: Tensor, kept: Tensors) -> Tensors:
    """Those terms of its derivative, cell by cell. `kept` has what they read besides `grad`."""
    first_order = not (torch.is_grad_enabled() or torch_internals.is_transforming() or _is_wide(epilogue))
    values = _prepared({GRAD: grad} | kept, grad.ndim, _is_wide(epilogue))
    return dict(zip(terms, _program(tuple(terms.values()), first_order)(values, GRAD), strict=True))


def _is_wide(epilogue: Epilogue) -> bool:
    """Whether it is computed in at least float32, as in a kernel. An activation alone is one of PyTorch's kernels."""
    return bool(epilogue.formula or epilogue.moments or epilogue.out_dtype)


def along_channels(tensor: Tensor, ndim: int) -> Tensor:
    """An operand of one axis, shaped to broadcast against a result."""
    return tensor.reshape(-1, *[1] * (ndim - 2)) if tensor.ndim == 1 and ndim > 2 else tensor


_program = lru_cache(maxsize=1024)(Program)


def _prepared(tensors: Tensors, ndim: int, widens: bool) -> Tensors:
    return {name: along_channels(widened(one) if widens else one, ndim) for name, one in tensors.items()}


def _function(node: Pointwise, first_order: bool) -> Callable[..., Tensor] | None:
    if node.function == CONSTANT:
        return None
    row = FUNCTIONS[node.function]
    if node.slope:
        return (first_order and _SLOPES.get(node.function)) or _made(node.slope, node.parameters)
    return _gelu if node.function == "gelu" else _made(row.torch or row.triton, node.parameters)


@cache
def _made(formula: str, parameters: tuple[str, ...]) -> Callable[..., Tensor]:
    """Only the formulas of `FUNCTIONS` get here, and never a user's text."""
    *before, last = formula.split("\n")
    names: dict[str, Any] = {"tl": torch, "torch": torch, "F": F, "tensor": _tensor}
    exec("\n    ".join([f"def formula({', '.join(parameters)}):", *before, f"return {last}"]), names)
    function: Callable[..., Tensor] = names["formula"]
    return function


def _tensor(value: Tensor | float, like: Tensor) -> Tensor:
    return value if isinstance(value, Tensor) else torch.full((), value, dtype=like.dtype, device=like.device)
