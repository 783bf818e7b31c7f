"""What becomes of convgen's operators in a program that must run without convgen."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from convgen.codegen.errors import SpecError
from convgen.runtime.base import torch_internals
from convgen.runtime.passes import (
    dispatch,
    inference,  # noqa: F401 - it has an operator too
)
from convgen.runtime.pytorch import operators


def decompositions() -> dict[Any, Callable[..., Any]]:
    """For `ExportedProgram.run_decompositions`: puts PyTorch's own operators in the place of convgen's."""
    table: dict[Any, Callable[..., Any]] = {one: partial(_on_torch, one) for one in operators.PASSES_OF}
    return table | {torch.ops.convgen.without_gradient.default: _detached}


def _on_torch(operator: Any, *given: Any) -> operators.Outputs:
    one, tensors = operators.read(operator, given)
    return operators.as_outputs(one, dispatch.run_on_torch(one, tensors), given)


def _detached(result: torch.Tensor, _inputs: list[torch.Tensor]) -> torch.Tensor:
    return result.detach().clone()


def _for_aot_inductor(operator: Any, *given: Any) -> operators.Outputs:
    from convgen.runtime.pytorch import carrying  # it loads the planner's rarer parts

    one, tensors = operators.read(operator, given)
    try:
        if not one.call.can_race:
            raise SpecError(f"Triton compiles no kernel for {one.call.place}")
        return operators.as_outputs(one, carrying.run(one, tensors), given)
    except SpecError as why:
        said = f"{one.call.spec.op} of {tuple(one.call.geometry.input_shape)}"
        warnings.warn(f"convgen's {said} goes into the package as PyTorch's operators: {why}.", stacklevel=2)
        return _on_torch(operator, *given)


def _functionalised(mode: Any, operator: Any, types: Any, given: tuple[Any, ...], keys: dict[str, Any]) -> Any:
    """Both exporters trace a program again under this mode. So does `torch.compile`, which keeps the operator."""
    is_ahead_of_time = torch_internals.is_compiling_ahead_of_time()
    if not (is_ahead_of_time or torch_internals.is_exporting_to_onnx()):
        return mode.__torch_dispatch__(operator, types, given, keys)
    with mode:
        if is_ahead_of_time and operator in operators.PASSES_OF:
            return _for_aot_inductor(operator, *given)
        return decompositions()[operator](*given)


for _operator in decompositions():
    torch.library.register_torch_dispatch(_operator, torch_internals.FunctionalTensorMode, _functionalised)
