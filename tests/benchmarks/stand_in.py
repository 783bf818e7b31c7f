"""`make gpu` over the stub of libcuda, with small layers in the place of the workloads and the models.

It takes that command's arguments, and has the same processes. Without STAND_IN_COMPUTES, launches compute nothing.
Each kernel that a worker had to compile by itself is added to the file STAND_IN_MISSES, after its item.
"""

import os
import sys
import warnings
from functools import cache, partial

import torch

from tests.runtime.stub_cuda import whole_gpu


def shrink():
    from benchmarks.gpu import limits, stages
    from convgen.codegen.specs import specfile
    from convgen.tools import samples
    from convgen.tools.layers import Layers

    workloads = stages.workloads()
    workloads.update({name: samples.shrunken(step.spec, step.shape) for name, step in workloads.items()})
    limits._READ_BYTES, stages.MODELS, load = 1, ("small",), specfile.load
    small = cache(lambda: Layers(f"{stages.ROOT}/examples/models.py:small", (), False, False).specs)
    specfile.load = lambda path, *only: small() if path.name == "small.toml" else load(path, *only)


def note_misses(items):
    from triton import knobs

    def note(item, *, src, cache_hit, **_):
        with open(os.environ["STAND_IN_MISSES"], "a") as misses:
            misses.write("" if cache_hit else f"{item} {src.name}\n")

    def noting(item, run=items.run):
        knobs.compilation.listener = partial(note, item)
        return run(item)

    items.run = noting


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "CUDA initialization")  # autograd asks the stub for more than it has
    whole_gpu.install(computes=bool(os.environ.get("STAND_IN_COMPUTES")))
    from benchmarks.gpu import __main__ as command
    from benchmarks.gpu import items, workers

    workers.COMMAND[:] = [sys.executable, "-m", __spec__.name, "worker"]
    shrink()
    note_misses(items)
    sys.exit(items.main() if sys.argv[1:] == ["worker"] else command.main())
