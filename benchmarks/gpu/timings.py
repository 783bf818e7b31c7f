"""The items that time: a workload beside cuDNN, and a model's whole step. Both are `convgen bench`."""

import importlib.util
import os
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch

from benchmarks.gpu import stages
from benchmarks.gpu.report import Result, unavailable
from convgen.runtime.gpu import triton_internals
from convgen.tools import bench, models, whole_step
from convgen.tools.layers import Layers
from convgen.tools.stopwatch import Runs, Stopwatch


class WallClock(Stopwatch):
    """Lets the timed items run in the interpreter. Its times say nothing about a GPU."""

    def __init__(self) -> None:
        self.place, self.model, self.cache_bytes = torch.device("cpu"), "interpreter", 2**10

    def seconds(self, prepare: Callable[[], Runs], rounds: int = 1) -> float:
        return self.step_seconds(prepare()[0], rounds)

    def step_seconds(self, step: Callable[[], object], rounds: int = 1) -> float:  # noqa: ARG002 - one is slow enough
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    def peak_bytes(self, run: Callable[[], object]) -> int:  # noqa: ARG002 - a CPU keeps no such count
        return 0

    def ceilings(self) -> dict[str, float]:
        matrix = torch.ones(64, 64)
        rates = dict.fromkeys(
            ("tensor", "tf32", "float32", "float64"), 2 * 64**3 / self.step_seconds(lambda: matrix @ matrix)
        )
        return {"bandwidth": 2 * matrix.nbytes / self.step_seconds(matrix.clone), **rates}


@cache
def stopwatch() -> Stopwatch:
    return WallClock() if triton_internals.interpreting() else Stopwatch()


def workload(name: str, inductor: bool) -> Result:
    watch = stopwatch()
    timed = bench.bench([stages.workload(name, watch.place.type == "cuda").spec], None, inductor, watch)
    (layer,) = timed.data["layers"]
    said = f"{layer['parts']['step']['speedup'] or 0:.2f}x cuDNN"
    return _result(timed.data, timed.failed, said) | {"layer": layer, "ceilings": timed.data["ceilings"]}


def step(name: str, fuse: bool) -> Result:
    if lack := _lack(name):
        return lack
    watch, layers = stopwatch(), Layers(_source(name), (), fuse=fuse, runs_kernels=True)
    assert layers.source is not None
    whole = partial(whole_step.measure, layers.source, fuse=fuse, compiled=watch.place.type == "cuda")
    if folder := os.environ.get("TORCHINDUCTOR_CACHE_DIR"):  # `warm` chose those configs on a busy GPU
        for path in Path(folder).rglob("*.best_config"):
            path.unlink()
    with bench.at_their_best():  # while the layers are found, too: cuDNN keeps its first choice for a shape
        timed = bench.bench(layers.specs, None, False, watch, whole, layers=False)
    rows = timed.data["whole_step"]
    said = ", ".join(f"{way} {row['speedup'] or 0:.2f}x PyTorch" for way, row in rows.items())
    return _result(timed.data, timed.failed, said) | {"whole_step": rows}


def warm(name: str) -> Result:
    """Fills Inductor's cache with the model as PyTorch runs it, while nothing is being timed."""
    if lack := _lack(name):
        return lack
    model = models.Source(_source(name)).make().on(torch.device("cuda"))
    with bench.at_their_best():
        model.step(torch.compile(model.module))
    return {"ok": True, "said": "compiled"}


def _source(name: str) -> str:
    return f"{stages.ROOT / 'examples' / 'models.py'}:{name}"


def _lack(name: str) -> Result | None:
    library = "diffusers" if name.endswith("_decoder") else "timm"
    is_lacking = name not in ("small", "decoder") and importlib.util.find_spec(library) is None
    return unavailable(f"{library} is not installed") if is_lacking else None


def _result(data: Result, failed: bool, said: str) -> Result:
    """Every candidate must have a time. `auto` would hide one that is wrong, or does not run."""
    untimed = [one for race in data["races"] for one in race["candidates"] if "seconds" not in one]
    faults = [*data["untuned"], *(f"{one}" for one in untimed)]
    said += f"; {len(faults)} faults in its races, the first: {faults[0]}" if faults else ""
    return {"ok": not (failed or faults), "said": said} | {key: data[key] for key in ("ops", "tf32", "gpu", "races")}
