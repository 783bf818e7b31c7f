"""A call that has no derivative. It may run where autograd records, and refuses only once one is asked for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError
from convgen.runtime.base import torch_internals
from convgen.runtime.base.tensors import Tensors
from convgen.runtime.passes import routing

_REFUSAL = (
    "a convolution of 8-bit x and weight has no gradient. Run it under torch.no_grad(), or train in 16 bits and "
    "quantise afterwards."
)


def run(compute: Callable[[Tensors], tuple[Tensor, ...]], given: Tensors) -> tuple[Tensor, ...]:
    if not (routing.are_traced(given.values()) or torch_internals.is_recording_a_graph()):
        results: tuple[Tensor, ...] = _Inference.apply(compute, tuple(given), *given.values())
        return results
    # A compiler runs a Function's backward at once, and an export drops it. An operator stays in the graph.
    needing = [one for one in given.values() if one.requires_grad]
    results = compute({name: one.detach() for name, one in given.items()})
    return tuple(
        _without_gradient(one, needing) if one.is_floating_point() and one.itemsize > 1 else one for one in results
    )


@torch.library.custom_op("convgen::without_gradient", mutates_args=())
def _without_gradient(result: Tensor, inputs: list[Tensor]) -> Tensor:  # noqa: ARG001 - it ties the result to them
    return result.clone()


@torch.library.custom_op("convgen::refused_gradient", mutates_args=())
def _refused_gradient(grad: Tensor, like: Tensor) -> Tensor:  # noqa: ARG001
    raise SpecError(_REFUSAL)


_without_gradient.register_fake(lambda result, _: torch.empty_like(result))
_refused_gradient.register_fake(lambda _, like: torch.empty_like(like))
_without_gradient.register_autograd(
    lambda ctx, grad: (None, [_refused_gradient(grad, like) for like in ctx.saved_tensors]),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1]),  # noqa: ARG005
)


class _Inference(torch.autograd.Function):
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
