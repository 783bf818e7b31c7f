"""A convolution's pass on dual tensors, for forward-mode derivatives.

A pointwise function's slope carries a tangent forward just as it carries a gradient back.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual

from convgen.codegen.specs.epilogue import SAVED, SUM
from convgen.codegen.specs.geometry import FACTORS_OF
from convgen.codegen.specs.pointwise import Term
from convgen.runtime.base.tensors import Tensors
from convgen.runtime.calls.call import Pass, Results
from convgen.runtime.calls.conv import ConvCall, joined
from convgen.runtime.passes import routing
from convgen.runtime.passes.conv import Convolution
from convgen.runtime.torch_backend import pointwise


def run(one: Pass, tensors: Tensors) -> Results:
    """The prologue and the moments are left to PyTorch's operators, which carry tangents by themselves."""
    if one.prologue:
        assert isinstance(one.call, ConvCall)
        own = {each.name for each in one.prologue.operands}
        rest = {name: tensor for name, tensor in tensors.items() if name not in own}
        tensors = rest | {one.call.spec.input_name: one.call.entered(tensors)}
    result, extra = _linear(replace(one, epilogue=one.epilogue.without_moments, prologue=None), joined(tensors))
    if not one.epilogue.moments:
        return result, extra
    wide = torch.float64 if one.call.dtype.itemsize > 4 else torch.float32
    return (
        result,
        extra,
        *pointwise.moments(result.to(wide), [0, *range(2, result.ndim)][one.epilogue.tallies_samples :]),
    )


def _linear(one: Pass, tensors: Tensors) -> tuple[Tensor, Tensor | None]:
    epilogue, factors, derivative = one.epilogue, FACTORS_OF[one.name], one.epilogue.derivative
    duals = {name: unpack_dual(tensor) for name, tensor in tensors.items()}
    primals = {name: dual.primal for name, dual in duals.items()}
    result, extra = routing.run(Convolution, replace(one, with_extra=epilogue.has_extra), primals)[:2]
    known = primals | {SAVED: result if extra is None else extra}
    read = {name: known[name] for name in derivative.reads}

    tangents = []
    for name, (_, tangent) in duals.items():
        if tangent is not None and name in factors:
            linear = {factor: primals[factor] for factor in factors} | {name: tangent}
            tangents.append((SUM, routing.run(Convolution, one.other(one.name), linear)[0]))
        elif tangent is not None:
            tangents.append((name, pointwise.along_channels(tangent, result.ndim).expand_as(result)))

    def dual(value: Tensor, slopes: Mapping[str, Term]) -> Tensor:
        flowing = ((name, tangent) for name, tangent in tangents if name in slopes)
        shares = (pointwise.back(epilogue, {name: slopes[name]}, tangent, read)[name] for name, tangent in flowing)
        return make_dual(value, sum(shares, start=torch.zeros_like(value)).to(value.dtype)) if tangents else value

    has_extra = one.with_extra and extra is not None
    return dual(result, derivative.gradients), dual(known[SAVED], derivative.of_saved) if has_extra else None
