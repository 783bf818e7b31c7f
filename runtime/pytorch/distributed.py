"""DTensors that are split by batch: each rank runs its own samples, with the whole weight."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from convgen.codegen.errors import SpecError
from convgen.runtime.base.tensors import Tensors


def has_any(given: Tensors) -> bool:
    return any(map(_is_distributed, given.values()))


def _is_distributed(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_split_by_batch(subject: str, given: Tensors, backend: str) -> bool:
    """Any other split is left to PyTorch's operators and their rules."""
    if not has_any(given):
        return False
    if plain := [name for name, tensor in given.items() if not _is_distributed(tensor)]:
        raise SpecError(f"{subject}: {plain[0]} is not a DTensor, but others are. Use distribute_tensor on it too.")
    x: Any = given["x"]
    if all(place.is_replicate() or place.is_shard(0) for place in x.placements):
        return True
    if backend == "triton":
        raise SpecError(f"{subject}: x has placements {x.placements}. Redistribute it to Shard(0) or Replicate().")
    return False


def run(given: dict[str, Any], locally: Callable[[Tensors], Any]) -> Any:
    from torch.distributed.tensor import DTensor, Partial, Replicate

    x = given["x"]
    mesh, split = x.device_mesh, x.placements
    # Each rank's gradient of the weight covers only its own samples.
    whole, partial = [Replicate()] * mesh.ndim, [Partial() if place.is_shard() else place for place in split]
    local = {
        name: tensor.redistribute(mesh, whole).to_local(grad_placements=partial)
        if name == "weight" or (tensor.ndim, *tensor.shape[:1]) != (x.ndim, x.shape[0])  # it has no samples
        else tensor.redistribute(mesh, split).to_local()
        for name, tensor in given.items()
    }

    def joined(part: Any) -> Any:
        shape = (x.shape[0], *part.shape[1:])  # ranks may have unequal shares
        return DTensor.from_local(part, mesh, split, shape=shape, stride=part.stride())  # type: ignore[arg-type]

    result = locally(local)
    if isinstance(result, tuple) and result[1].ndim == 1:  # moments over the batch, of which each rank has seen a part
        own = torch.stack([torch.full_like(result[1], len(result[0])), *result[1:]])[None]
        counts, means, variances = DTensor.from_local(own, mesh, split).redistribute(mesh, whole).unbind(1)
        shares = counts / counts.sum(0).clamp(min=1)
        mean = (shares * means).sum(0)
        return joined(result[0]), mean, (shares * (variances + (means - mean).square())).sum(0)
    return tuple(map(joined, result)) if isinstance(result, tuple) else joined(result)
