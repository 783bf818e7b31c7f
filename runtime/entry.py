"""Where a call enters the runtime, from a public function or a built package."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError
from convgen.codegen.spec import Spec
from convgen.runtime import device, dispatch, settings, tracing
from convgen.runtime.call import Call, Facts, Job, facts
from convgen.runtime.conv_call import ConvCall
from convgen.runtime.pool_call import PoolCall

Resolver = Callable[[Any, dict[str, Facts]], Call]


def make_call(
    spec: Spec, package: Path | None, channel_axis: int, given: dict[str, Facts], channels_last: bool | None = None
) -> Call:
    return (PoolCall if spec.pool else ConvCall)(spec, package, channel_axis, given, channels_last)


def run(subject: str, resolve: Resolver, options: Hashable, given: dict[str, Tensor]) -> Any:
    """The op's result, or with `return_indices` a pair.

    `resolve(options, facts)` checks the call. It runs once for each set of options, shapes, strides and dtypes.
    """
    if torch.compiler.is_compiling():
        # Dynamo cannot trace a launch, so the call runs between its graphs.
        return torch.compiler.disable(_run)(subject, resolve, options, given)
    return _run(subject, resolve, options, given)


def _run(subject: str, resolve: Resolver, options: Hashable, given: dict[str, Tensor]) -> Any:
    try:
        described = [(name, facts(name, tensor)) for name, tensor in given.items()]
        backend, kind = settings.current_backend(), given["x"].device.type
        if "weight" in given and kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind):
            given = {name: _cast(tensor, torch.get_autocast_dtype(kind)) for name, tensor in given.items()}
            described = [(name, facts(name, tensor)) for name, tensor in given.items()]
        if backend == "triton" and kind != "meta":
            device.device_for(given["x"].device)
    except SpecError as error:
        raise SpecError(f"{subject}: {error}") from None
    if backend == "triton" and kind != "meta":
        dispatch.require_plain(subject, given)
    call = _resolved(resolve, options, *described)
    # With nothing to choose, PyTorch differentiates its own operators.
    direct = backend == "torch" or kind == "meta"
    direct |= backend == "auto" and not (device.kernels_can_race(call.place) and dispatch.are_plain(given))
    job = None if direct else Job(call, backend, call.dtype == torch.float32 and dispatch.tf32_allowed())
    if call.channel_axis == 1:
        results = call.run(given, job)
    else:
        moved = {
            name: tensor if name in ("weight", "bias") else tensor.movedim(-1, 1) for name, tensor in given.items()
        }
        results = tuple(result.movedim(1, -1) for result in call.run(moved, job))
    if direct and tracing.active:
        dispatch.record_on_torch(call, given, results[0])
    return results if len(results) > 1 else results[0]


@lru_cache(maxsize=4096)
def _resolved(resolve: Resolver, options: Hashable, *described: tuple[str, Facts]) -> Call:
    return resolve(options, dict(described))


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As autocast does for PyTorch's convolutions."""
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


def forget() -> None:
    """Drops every check and choice that was remembered."""
    _resolved.cache_clear()
