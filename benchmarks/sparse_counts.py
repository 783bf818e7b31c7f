"""What a sparse network asks of the host in one step: launches, PyTorch's operators and waits. Needs no GPU.

Plans are an H100's. Only the kernels that decide how many sites there are run, in the interpreter.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import convgen
from benchmarks import sparse_models
from convgen.codegen.planning.target import TARGETS
from convgen.compat.spconv import pytorch as spconv
from convgen.runtime.gpu import device
from convgen.runtime.sparse import search

SITES = 100_000
_FIND_SITES = ("sparse_keys", "sparse_survey", "sparse_reach")
_FREE = ("empty", "new_empty", "detach", "lift_fresh", "_unsafe_view")  # besides views: a GPU does nothing for them
_WAIT = ("_local_scalar_dense", "nonzero", "_unique2", "unique_dim", "equal", "bincount", "masked_select")


@dataclass
class Counts:
    launches: Counter[str] = field(default_factory=Counter)
    operators: Counter[str] = field(default_factory=Counter)  # that do work on the device
    free: int = 0  # views and allocations
    casts: int = 0  # between floating-point types
    waits: int = 0

    def __str__(self) -> str:
        return (
            f"{self.launches.total()} launches, {self.operators.total()} operators ({self.casts} of them casts), "
            f"{self.waits} waits; besides, {self.free} views and allocations"
        )


class _Watch(TorchDispatchMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts, self.in_a_kernel = counts, False

    def __torch_dispatch__(self, operator: Any, _types: Any, arguments: Any = (), keys: Any = None) -> Any:
        result, name, counts = operator(*arguments, **(keys or {})), operator.overloadpacket.__name__, self.counts
        if self.in_a_kernel:
            return result
        if operator.is_view or name.startswith(_FREE):
            counts.free += 1
            return result
        masks = name == "index" and any(one is not None and one.dtype == torch.bool for one in arguments[1])
        counts.operators[name] += 1
        counts.waits += name in _WAIT or masks
        counts.casts += name == "_to_copy" and result.is_floating_point() and result.dtype != arguments[0].dtype
        return result


@contextmanager
def counting() -> Iterator[Counts]:
    from convgen.runtime.gpu import launcher  # it imports Triton

    counts, stand_in = Counts(), device.Device()
    watch, stand_in.target = _Watch(counts), TARGETS["sm_90"]
    real_launch, real_tolist = launcher._Interpreted.__call__, torch.Tensor.tolist

    def launch(bound: Any, tensors: Any) -> None:
        counts.launches[template := bound.launch.kernel.template] += 1
        if template in _FIND_SITES:
            with mock.patch.object(watch, "in_a_kernel", True):
                real_launch(bound, tensors)

    def tolist(tensor: torch.Tensor) -> Any:
        """On a GPU it is a copy to the host, which waits."""
        counts.operators["tolist"] += 1
        counts.waits += 1
        with mock.patch.object(watch, "in_a_kernel", True):
            return real_tolist(tensor)

    with (
        mock.patch.object(launcher._Interpreted, "__call__", launch),
        mock.patch.object(torch.Tensor, "tolist", tolist),
        mock.patch.object(device, "device_for", lambda _: stand_in),
        mock.patch.dict(search._AT_ONCE, {True: search._AT_ONCE[False]}),  # PyTorch's operators, as on a GPU
        convgen.backend("triton"),
        watch,
    ):
        yield counts


def second_step(step: Callable[..., object], channels: int, sites: int = SITES) -> Counts:
    """On new sites, after a first step on others."""
    for seed in range(2):
        coords, shape = sparse_models.rooms(sites, seed)
        features = torch.zeros(len(coords), channels)
        with counting() as counts:
            step(features, coords, shape)
    return counts


def training(model: torch.nn.Module, sites: int = SITES) -> Counts:
    """The forward pass under bfloat16 autocast, and the backward pass."""

    def step(*inputs: Any) -> None:
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            scores = model(*inputs)
        scores.backward(torch.empty_like(scores))

    return second_step(step, 3, sites)


def main() -> None:
    os.environ.update(TRITON_INTERPRET="1", CONVGEN_TUNE="off")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # features are whatever their memory held
    with torch.no_grad():
        print(f"A U-Net of 26 layers, forward: {second_step(sparse_models.PlainUNet(), 32)}")
    print(f"MinkUNet34C for MinkowskiEngine, a step: {training(sparse_models.MinkUNet34C())}")
    print(f"MinkUNet34C for spconv, a step: {training(sparse_models.spconv_minkunet(spconv))}")


if __name__ == "__main__":
    main()
