"""`make gpu` over the stub of libcuda, with small layers in the place of the workloads and the models.

It takes that command's arguments, and has the same processes. Without STAND_IN_COMPUTES, launches compute nothing.
Workers add a line to the file STAND_IN_LOG for each item, with what the report does not say.
"""

import json
import os
import sys
import warnings
from pathlib import Path

import torch

from tests.runtime.stub_cuda import whole_gpu

ROOT = Path(__file__).resolve().parents[2]


def shrink():
    from benchmarks.gpu import limits, stages
    from convgen.tools import samples

    workloads = stages.workloads()
    workloads.update({name: samples.shrunken(step.spec, step.shape) for name, step in workloads.items()})
    stages.MODELS, stages.SANITIZER_ITEMS = ("small",), len(stages.families())
    limits._READ_BYTES, limits._on_host = 1, whole_gpu.without_values(limits._on_host)


def store_the_models_layers():
    """As benchmarks/models/ has those of the real ones."""
    from convgen.codegen.specs import specfile
    from convgen.tools.layers import Layers

    load, specs = specfile.load, Layers(f"{ROOT}/examples/models.py:small", (), fuse=False, runs_kernels=False).specs
    specfile.load = lambda path, *only: specs if path.name == "small.toml" else load(path, *only)


def keep_a_log(items):
    from triton import knobs

    def run_and_log(item, run=items.run):
        found = []
        knobs.compilation.listener = lambda *, src, cache_hit, **_: found.append((src.name, cache_hit))
        result = run(item)
        dynamo = sys.modules.get("torch._dynamo.utils")
        line = {
            "item": item,
            "ok": result["ok"],
            "loaded": sum(hit for _, hit in found),
            "compiled": [name for name, hit in found if not hit],
            "cached_graphs": dynamo.counters["inductor"]["fxgraph_cache_hit"] if dynamo else 0,
        }
        with open(os.environ["STAND_IN_LOG"], "a") as log:
            log.write(json.dumps(line) + "\n")
        return result

    items.run = run_and_log


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "CUDA initialization")  # autograd asks the stub for more than it has
    whole_gpu.install(computes=bool(os.environ.get("STAND_IN_COMPUTES")))
    from benchmarks.gpu import __main__ as command
    from benchmarks.gpu import items, workers

    workers.COMMAND[:] = [sys.executable, "-m", __spec__.name, "worker"]
    run = workers.Worker.run  # on a busy machine, the interpreter can take longer than a GPU's item may
    workers.Worker.run = lambda worker, item, seconds, deadline: run(worker, item, 10 * seconds, deadline)
    shrink()
    if sys.argv[1:] == ["worker"]:
        keep_a_log(items)
        sys.exit(items.main())
    store_the_models_layers()
    sys.exit(command.main())
