"""Where a call enters the runtime, from a public function or a built package."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError
from convgen.runtime import autograd, device, dispatch, settings, tracing
from convgen.runtime.call import Call, Facts, facts

Resolver = Callable[[Any, dict[str, Facts]], Call]


def run(subject: str, resolve: Resolver, options: Hashable, given: dict[str, Tensor]) -> Tensor:
    """`resolve(options, facts)` checks the call. It runs once for each set of options, shapes, strides and dtypes."""
    if torch.compiler.is_compiling():
        # Dynamo cannot trace a launch, so the call runs between its graphs.
        outside: Callable[..., Tensor] = torch.compiler.disable(_run)
        return outside(subject, resolve, options, given)
    return _run(subject, resolve, options, given)


def _run(subject: str, resolve: Resolver, options: Hashable, given: dict[str, Tensor]) -> Tensor:
    try:
        described = [(name, facts(name, tensor)) for name, tensor in given.items()]
        backend, kind = settings.current_backend(), given["x"].device.type
        if kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind):
            given = {name: _cast(tensor, torch.get_autocast_dtype(kind)) for name, tensor in given.items()}
            described = [(name, facts(name, tensor)) for name, tensor in given.items()]
        if backend == "triton" and kind != "meta":
            device.device_for(given["x"].device)
    except SpecError as error:
        raise SpecError(f"{subject}: {error}") from None
    call = _resolved(resolve, options, *described)
    if kind == "meta" or (backend == "auto" and not device.kernels_can_race(call.place)):
        backend = "torch"

    tensors = dict(given)
    if call.channel_axis == -1:
        tensors.update({name: given[name].movedim(-1, 1) for name in ("x", "residual") if name in given})
    if call.spec.transposed:
        tensors["y"] = tensors.pop("x")
    if backend == "torch" and not tracing.active:
        # With nothing to choose or record, PyTorch differentiates its own operators.
        result = call.on_torch(call.pass_name, tensors, call.spec.epilogue)[0]
    else:
        result = autograd.apply(dispatch.Job.of(call, backend), call.pass_name, tensors, call.spec.epilogue)
    return result.movedim(1, -1) if call.channel_axis == -1 else result


@lru_cache(maxsize=4096)
def _resolved(resolve: Resolver, options: Hashable, *described: tuple[str, Facts]) -> Call:
    return resolve(options, dict(described))


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As autocast does for PyTorch's convolutions."""
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor
