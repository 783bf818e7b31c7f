"""Checks the tensors of a call against its spec, by their shapes and types alone."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError, blame
from convgen.codegen.specs import tensor_types
from convgen.codegen.specs.checks import check_quantised
from convgen.codegen.specs.epilogue import OPERANDS
from convgen.codegen.specs.geometry import Shape
from convgen.codegen.specs.ops import KEYS
from convgen.codegen.specs.spec import Spec
from convgen.codegen.specs.values import DTYPES, QUANTISED, either
from convgen.runtime.base import torch_internals
from convgen.runtime.base.tensors import DTYPE_NAMES, Tensors

# A tensor's shape, strides, dtype and device: what a call's checks and plans depend on.
Facts = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]


def facts(name: str, tensor: Any) -> Facts:
    if not isinstance(tensor, Tensor):
        raise SpecError(f"{name} is a {type(tensor).__name__}. Pass a torch.Tensor.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise SpecError(f"{name} is not a dense tensor. Convert it first, as with to_dense().")
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def describe(subject: str, given: Tensors) -> dict[str, Facts]:
    with blame(subject), torch_internals.without_subclasses():
        return {name: facts(name, tensor) for name, tensor in given.items()}


def check_types(spec: Spec, given: dict[str, Facts]) -> None:
    _, _, own_dtype, own_place = given["x"]
    if DTYPE_NAMES.get(own_dtype) not in (*DTYPES, *QUANTISED):
        more = f", or with an out_dtype {either(QUANTISED)}" if "out_dtype" in KEYS[spec.op] else ""
        raise SpecError(f"x has dtype {own_dtype}. Use {either(DTYPES)}{more}.")
    if spec.dtype not in (None, DTYPE_NAMES[own_dtype]):
        raise SpecError(f'x has dtype {own_dtype}, but the spec has dtype = "{spec.dtype}". Make them agree.')
    tensor_types.check(spec, {name: str(dtype) for name, (_, _, dtype, _) in given.items()})
    for name, (_, _, _, place) in given.items():
        if place != own_place:
            raise SpecError(f"{name} is on {place}, but x is on {own_place}. Move them to one device.")
    check_quantised(spec, DTYPE_NAMES[own_dtype])


def check_operands(spec: Spec, shapes: Mapping[str, tuple[int, ...]], source: Shape, result: Shape, last: bool) -> None:
    """`shapes` are those of the call's tensors. With `last`, the caller has the channels on the last axis."""
    for name, shape in spec.operand_shapes(source, result).items():
        what, whole = ("a result", result) if name in spec.arguments else ("an input", source)
        full, wanted = (channels_moved(one, last) for one in (whole, shape))
        if name not in shapes:
            raise SpecError(f"{name} is None, but the spec declares one. Pass a tensor of shape {wanted}.")
        own = tuple(shapes[name])
        if not name.startswith(OPERANDS):
            if own != wanted:
                raise SpecError(f"{name} has shape {own}, but the result is {full}. Use {wanted}.")
        elif len(own) > len(full) or not all(n == 1 or n == m for n, m in zip(own[::-1], wanted[::-1], strict=False)):
            raise SpecError(
                f"{name} has shape {own}, which does not broadcast to {wanted} in {what} of {full}. "
                "Give each axis that size or 1, counting from the last."
            )


def channels_moved(shape: tuple[int, ...], last: bool) -> tuple[int, ...]:
    return (shape[0], *shape[2:], shape[1]) if last and len(shape) > 1 else tuple(shape)
