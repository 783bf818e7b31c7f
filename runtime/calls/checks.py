"""Checks the tensors of a call against its spec, by their shapes and types alone."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError
from convgen.codegen.specs.epilogue import OPERANDS
from convgen.codegen.specs.geometry import Shape
from convgen.codegen.specs.spec import Spec
from convgen.codegen.specs.values import DTYPES, either
from convgen.runtime.base.tensors import DTYPE_NAMES

# A tensor's shape, strides, dtype and device: what a call's checks and plans depend on.
Facts = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]


def facts(name: str, tensor: Any) -> Facts:
    if not isinstance(tensor, Tensor):
        raise SpecError(f"{name} is a {type(tensor).__name__}. Pass a torch.Tensor.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise SpecError(f"{name} is not a dense tensor. Convert it first, as with to_dense().")
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def check_types(spec: Spec, given: dict[str, Facts]) -> None:
    _, _, own_dtype, own_place = given["x"]
    if DTYPE_NAMES.get(own_dtype) not in DTYPES:
        raise SpecError(f"x has dtype {own_dtype}. Use {either(DTYPES)}.")
    if spec.dtype not in (None, DTYPE_NAMES[own_dtype]):
        raise SpecError(f'x has dtype {own_dtype}, but the spec has dtype = "{spec.dtype}". Make them agree.')
    for name, (_, _, dtype, place) in given.items():
        if name.startswith(OPERANDS):
            if not is_operand_type(dtype, own_dtype):
                raise SpecError(f"{name} has dtype {dtype}, but x has {own_dtype}. Cast it to that, or to float32.")
        elif (
            name == "residual"
            and spec.out_dtype
            and DTYPE_NAMES.get(dtype) == spec.out_dtype
            and is_operand_type(dtype, own_dtype)
        ):
            pass
        elif dtype != own_dtype and name != "indices":
            raise SpecError(f"{name} has dtype {dtype}, but x has {own_dtype}. Cast one, or use torch.autocast.")
        if place != own_place:
            raise SpecError(f"{name} is on {place}, but x is on {own_place}. Move them to one device.")


def is_operand_type(dtype: torch.dtype, beside: torch.dtype) -> bool:
    """For a formula's operand: any that the sums can hold."""
    return DTYPE_NAMES.get(dtype) in DTYPES and dtype.itemsize <= max(beside.itemsize, 4)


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
