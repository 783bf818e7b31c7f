"""A call that has no derivative. It may run where autograd records, and refuses only once one is asked for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError
from convgen.runtime.base.tensors import Tensors

_REFUSAL = (
    "a convolution of 8-bit x and weight has no gradient. Run it under torch.no_grad(), or train in 16 bits and "
    "quantise afterwards."
)


class Inference(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(run: Callable[[Tensors], tuple[Tensor, ...]], names: tuple[str, ...], *inputs: Tensor) -> Any:
        # Detached, because a view that a Function returns could not be changed in place later.
        return tuple(result.detach() for result in run(dict(zip(names, inputs, strict=True))))

    @staticmethod
    def setup_context(*_: Any) -> None:
        """There is nothing to keep."""

    @staticmethod
    def backward(*_: Any) -> Any:
        raise SpecError(_REFUSAL)

    @staticmethod
    def jvp(*_: Any) -> Any:
        raise SpecError(_REFUSAL)
