"""DTensors that are split by batch or on spatial axes: each rank computes its own part, with the whole weight."""

import math
import sys
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError
from convgen.codegen.planning.view import dense_strides
from convgen.codegen.specs import pieces, sequences
from convgen.codegen.specs.epilogue import OPERANDS
from convgen.codegen.specs.geometry import Shape
from convgen.codegen.specs.pieces import Line
from convgen.runtime.base.tensors import Tensors
from convgen.runtime.calls.checks import channels_moved
from convgen.runtime.calls.dense import DenseCall
from convgen.runtime.calls.request import (
    Request,
    Resolver,
    Runner,
    channels_back,
    channels_second,
    through_prologue,
    with_all_axes,
)
from convgen.runtime.pytorch import halos


def has_any(given: Tensors) -> bool:
    return any(map(_is_distributed, given.values()))


def _is_distributed(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def _runnable(subject: str, call: DenseCall, x: Any, backend: str) -> Any:
    """Gathered on each axis of the mesh whose split has no halos. PyTorch would convolve each shard alone."""
    from torch.distributed.tensor import Replicate, Shard

    axes, places = _split_axes(call, x), list(x.placements)
    for index, (axis, place) in enumerate(zip(axes, x.placements, strict=True)):
        obstacles = {
            "each rank has values, and not partial sums": axis is None and not place.is_replicate(),
            "each rank has one run of cells": axis and type(place) is not Shard,
            "each rank has all channels": axis == 1,
            "only one axis of the mesh splits each spatial axis": axis and axis in axes[:index],
            "no spatial axis is split, since its windows follow from the whole size": axis
            and not call.spec.kernel_size,
            "the first spatial axis is whole, or join the prefix to it": axis == 2 and call.spec.prefix,
        }
        if remedy := next((remedy for remedy, is_met in obstacles.items() if is_met), None):
            if backend == "triton":
                raise SpecError(f"{subject}: x has placements {x.placements}. Redistribute it, so that {remedy}.")
            places[index] = Replicate()
    return x if tuple(places) == x.placements else x.redistribute(placements=places)


def check_all_are(subject: str, given: Tensors) -> None:
    if plain := [name for name, tensor in given.items() if not _is_distributed(tensor)]:
        raise SpecError(f"{subject}: {plain[0]} is not a DTensor, but others are. Use distribute_tensor on it too.")


def _split_axes(call: DenseCall, x: Any) -> list[int | None]:
    """For each axis of the mesh, with the channels second."""
    order = list(range(x.ndim)) if call.channel_axis == 1 else [0, *range(2, x.ndim), 1]
    return [order[place.dim] if place.is_shard() else None for place in x.placements]


def run(subject: str, request: Request, call: DenseCall, given: dict[str, Any], backend: str, locally: Runner) -> Any:
    """`call` is that of the whole tensors."""
    if call.spec.return_prefix or sequences.declared(call.spec):
        key = next(iter(sequences.declared(call.spec)), "return_prefix")
        raise SpecError(f"{subject}: {key} does not take DTensors. Call it on each rank's own rows, from to_local().")
    given = given | {"x": _runnable(subject, call, given["x"], backend)}
    x, sizes, moves = given["x"], call.geometry, call.channel_axis != 1
    mesh, axes = x.device_mesh, _split_axes(call, x)
    local = {name: _own_part(name, tensor, x) for name, tensor in given.items()}
    local = channels_second(local) if moves else local
    request = replace(request, channel_axis=1, channels_last=call.channels_last)
    own: dict[int, int] = {}
    cells: dict[int, range] = {}
    if any(axes):
        request, local, own, cells = _with_halos(subject, request, call, local, mesh, axes)

    batch = len(local["x"])
    if not all(own.values()):  # it runs on no sample, which keeps it in the graph and adds nothing to a gradient
        local = {name: _without_samples(name, one, len(sizes.x)) for name, one in local.items()}

    found = locally(subject, _resolver(request), (), local)
    result, *others = found if isinstance(found, tuple) else (found,)
    if call.spec.return_indices and cells:
        others = [_whole_indices(others[0], local["x"].shape, sizes.input_shape, cells)]
    parts = [result] if call.spec.moments else [result, *others]
    if not all(own.values()):
        shape = [batch, *(own.get(axis, size) for axis, size in enumerate(result.shape) if axis)]
        parts = [part.reshape(shape) for part in parts]
        others = [one.sum(0).expand(batch, -1) if one.ndim == 2 else one for one in others]
    results = [_joined(part, sizes.result_shape, call, x) for part in parts]
    if call.spec.moments:
        results += _merged_moments(others, parts[0].shape, x, axes)
    return tuple(results) if len(results) > 1 else results[0]


def _resolver(request: Request) -> Resolver:
    """A symbolic size cannot be a key."""
    return request.resolver() if request.output_size else _kept_resolver(request)


_kept_resolver = lru_cache(maxsize=1024)(Request.resolver)


def _own_part(name: str, tensor: Any, x: Any) -> Tensor:
    """Of a tensor that every rank has whole, each rank's gradient covers only its own positions."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    places = []
    for place in x.placements:
        axis = place.dim - x.ndim + tensor.ndim if place.is_shard() and name not in ("weight", "bias") else -1
        varies = axis >= 0 and (tensor.shape[axis] != 1 or not name.startswith(OPERANDS))
        places.append(Shard(axis) if varies else Replicate())
    grads = [
        Partial() if own.is_replicate() and its.is_shard() else own
        for own, its in zip(places, x.placements, strict=True)
    ]
    part: Tensor = tensor.redistribute(x.device_mesh, places).to_local(grad_placements=grads)
    return part


def _with_halos(
    subject: str, request: Request, call: DenseCall, local: Tensors, mesh: Any, axes: list[int | None]
) -> tuple[Request, Tensors, dict[int, int], dict[int, range]]:
    """The op and the tensors that give this rank's positions. Then, by split axis, their count and its cells."""
    sizes, local = call.geometry, through_prologue(request.spec, local)
    spec, pads = request.without_prologue().spec, dict(enumerate(sizes.pads)) if sizes.transposed else {}
    local, own, cells = dict(local), {}, {}
    # One axis after the other, so that the second's halos bring the corners.
    for mesh_axis, axis in enumerate(axes):
        if not axis:
            continue
        line, ranks, rank = Line.of(sizes, axis - 2), mesh.size(mesh_axis), mesh.get_local_rank(mesh_axis)
        size, count = int(sizes.input_shape[axis]), int(sizes.result_shape[axis])
        each = -(-size // ranks)
        if local["x"].shape[axis] != len(halos.shard(size, ranks, rank)):
            raise SpecError(f"{subject}: x's shards are not those of torch.chunk, as DTensor needs. Split it that way.")
        if line.axis.mode == "reflect" and (factor := line.axis.upsample) > 1:  # it mirrors about a repeat, not a cell
            local["x"], size, each = local["x"].repeat_interleave(factor, axis), size * factor, each * factor
            line = replace(line, axis=replace(line.axis, upsample=1))
            spec = replace(spec, upsample=(*spec.upsample[: axis - 2], 1, *spec.upsample[axis - 1 :]))
        plan = halos.plan(line, size, each, count, ranks)
        for name in [name for name in ("x", "prefix") if name in local]:
            local[name] = plan.extended(local[name], axis, call.input_last, mesh, mesh_axis)
        pads[axis - 2], cells[axis] = plan.pieces[rank].pads, plan.pieces[rank].cells
        own[axis] = len(halos.shard(count, ranks, rank))
        if not own[axis]:
            operands = (name for name in spec.arguments if name != "bias")
            local |= {name: _with_a_cell(with_all_axes(local[name], len(sizes.x)), axis) for name in operands}
    return replace(request, spec=pieces.restated(spec, pads), output_size=None), local, own, cells


def _without_samples(name: str, tensor: Tensor, axes: int) -> Tensor:
    is_shared = name in ("weight", "bias") or tensor.ndim < axes or (name.startswith(OPERANDS) and len(tensor) == 1)
    return tensor if is_shared else tensor[:0]


def _with_a_cell(operand: Tensor, axis: int) -> Tensor:
    """For the position that a rank without one computes."""
    if operand.shape[axis]:
        return operand
    return torch.cat([operand, operand.new_ones((*operand.shape[:axis], 1, *operand.shape[axis + 1 :]))], axis)


def _whole_indices(indices: Tensor, own: Shape, whole: Shape, cells: dict[int, range]) -> Tensor:
    flat = torch.zeros_like(indices)
    for axis in range(2, len(whole)):
        index = indices // math.prod(own[axis + 1 :]) % own[axis] + cells.get(axis, range(0)).start
        flat += index * math.prod(whole[axis + 1 :])
    return torch.where(indices < 0, indices, flat)


def _joined(part: Tensor, shape: Shape, call: DenseCall, x: Any) -> Any:
    """Ranks may have unequal shares, so it is told the whole shape."""
    from torch.distributed.tensor import DTensor

    strides = dense_strides(shape, call.channels_last)
    if call.channel_axis != 1:
        (part,), shape, strides = channels_back((part,)), channels_moved(shape, True), channels_moved(strides, True)
    return DTensor.from_local(part, x.device_mesh, x.placements, shape=torch.Size(shape), stride=strides)


def _merged_moments(moments: list[Tensor], own: Shape, x: Any, axes: list[int | None]) -> list[Any]:
    """Each rank has those of its own part, of that shape."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    by_sample = moments[0].ndim == 2
    stacked = torch.stack([torch.full_like(moments[0], math.prod(own[2:]) * (1 if by_sample else own[0])), *moments])
    stacked = torch.where(stacked[0] > 0, stacked, 0)[None]
    places = [Replicate() if axis is None else Shard(2 if by_sample and not axis else 0) for axis in axes]
    parts = math.prod(x.device_mesh.size(index) for index, place in enumerate(places) if place.is_shard(0))
    shape = torch.Size((parts, 3, *x.shape[:by_sample], own[1]))
    apart = DTensor.from_local(stacked, x.device_mesh, places, shape=shape, stride=dense_strides(shape, False))
    whole = [Replicate() if one.is_shard(0) else one for one in places]
    counts, means, variances = apart.redistribute(placements=whole).to_local().unbind(1)
    shares = counts / counts.sum(0).clamp(min=1)
    mean = (shares * means).sum(0)
    merged = mean, (shares * (variances + (means - mean).square())).sum(0)
    places, shape = [Shard(0) if one.is_shard() else one for one in whole], shape[2:]
    return [
        DTensor.from_local(one, x.device_mesh, places, shape=shape, stride=dense_strides(shape, False))
        for one in merged
    ]
