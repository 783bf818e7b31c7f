"""What a warm sparse layer costs the host, up to Triton's own launch of a known binary. Needs no GPU."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch

import convgen.compat.minkowski as ME
from benchmarks import sparse_models
from convgen import sparse
from convgen.compat.spconv import pytorch as spconv

CHANNELS = 32
ROUNDS, CALLS = 31, 100


def layers() -> dict[str, Callable[[], object]]:
    """A 3x3x3 submanifold layer with a bias, on sites that have their table."""
    coords, shape = sparse_models.rooms(300)
    features, sizes = torch.randn(len(coords), CHANNELS), (CHANNELS, CHANNELS, 3)
    theirs = spconv.SubMConv3d(*sizes, indice_key="level")
    runs = {
        "sparse.nn.Conv": (
            sparse.nn.Conv(*sizes, padding=1, dims=3, sites="input"),
            sparse.SparseTensor(features, coords),
        ),
        "MinkowskiConvolution": (
            ME.MinkowskiConvolution(*sizes, bias=True, dimension=3),
            ME.SparseTensor(features, coords),
        ),
        "SubMConv3d": (theirs, theirs(spconv.SparseConvTensor(features, coords, shape, 2)).replace_feature(features)),
    }
    return {name: partial(*run) for name, run in runs.items()}


def microseconds(runs: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Medians of the process's CPU time. The runs take turns, so that they share the machine's moods."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            start = time.process_time()
            for _ in range(CALLS):
                run()
            times[name].append((time.process_time() - start) / CALLS * 1e6)
    return {name: statistics.median(rounds) for name, rounds in times.items()}


def main() -> None:
    os.environ.update(TRITON_INTERPRET="1", CONVGEN_BACKEND="triton", CONVGEN_TUNE="off")
    from convgen.runtime.gpu import launcher  # it imports Triton

    def all_but_the_launch(bound: launcher._Bound, tensors: dict[str, torch.Tensor]) -> None:
        bound.programs(tensors)
        bound.values(tensors)

    torch.set_num_threads(1)
    runs = layers()
    with mock.patch.object(launcher._Interpreted, "__call__", all_but_the_launch):
        for mode, words in ((torch.no_grad, "without autograd"), (torch.enable_grad, "recorded by autograd")):
            with mode():
                print(
                    f"A warm layer, {words}:",
                    ", ".join(f"{name} {us:.0f} us" for name, us in microseconds(runs).items()),
                )


if __name__ == "__main__":
    main()
