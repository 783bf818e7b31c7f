"""The item that times a MinkUNet34C's training step through the spconv drop-in, and beside spconv if it is there."""

import importlib
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import convgen
from benchmarks import sparse_models
from benchmarks.gpu.report import Result
from convgen.compat.spconv import pytorch as drop_in
from convgen.runtime.tuning.trial import relative_error
from convgen.tools import bench
from convgen.tools.stopwatch import Stopwatch

SITES = (200_000, 170_000, 240_000)  # of the batches, which take turns
# Of float16 scores after some sixty layers, as a share of the largest. A wrong neighbour gives about 1.
TOLERANCE = 0.05

Batch = tuple[Tensor, Tensor, list[int]]


def measure(watch: Stopwatch, sites: tuple[int, ...] = SITES, **sizes: Any) -> Result:
    """Each step starts from coordinates, so it builds all of its tables. `sizes` are the network's."""
    torch.manual_seed(0)
    place, batches = watch.place, list[Batch]()
    for seed, count in enumerate(sites):
        coords, shape = sparse_models.rooms(count, seed)
        batches.append((torch.rand(len(coords), 3, device=place), coords.to(place), shape))
    ours = sparse_models.spconv_minkunet(drop_in, **sizes).to(place)
    with convgen.backend("torch"), torch.no_grad():
        expected = ours(*batches[0])

    def timed(model: nn.Module) -> dict[str, float]:
        step = _stepper(model, batches)
        error = relative_error(step(), expected)
        for _ in range(2 * len(batches) - 1):  # both libraries tune as they meet a layer
            step()
        return {"seconds": watch.step_seconds(step), "error": error}

    with bench.at_their_best():
        rows = {"convgen": timed(ours)}
    said = f"{rows['convgen']['seconds'] * 1e3:.1f} ms a step"
    if importlib.util.find_spec("spconv") is None:
        said += "; spconv is not installed"
    else:
        try:
            theirs = sparse_models.spconv_minkunet(importlib.import_module("spconv.pytorch"), **sizes).to(place)
            theirs.load_state_dict(ours.state_dict())
            rows["spconv"] = timed(theirs)
            said += f", {rows['spconv']['seconds'] / rows['convgen']['seconds']:.2f}x spconv"
        except Exception as failure:  # a wheel for another CUDA, or for none, is no fault of convgen's
            said += f"; spconv does not run here ({type(failure).__name__}: {str(failure)[:200]})"
    is_right = rows["convgen"]["error"] <= TOLERANCE
    said += "" if is_right else f"; its scores are off by {rows['convgen']['error']:.2g} of the largest"
    return {"ok": is_right, "said": said, "sites": [len(batch[1]) for batch in batches], "sparse_step": rows}


def _stepper(model: nn.Module, batches: list[Batch]) -> Callable[[], Tensor]:
    turns = itertools.cycle(batches)

    def step() -> Tensor:
        features, coords, shape = next(turns)
        model.zero_grad()
        with torch.autocast(features.device.type, torch.float16):
            scores = model(features, coords, shape)
        scores.float().square().mean().backward()
        return scores.detach()

    return step
