"""Calls small layers over the stub in several ways, plants faults, and writes down what happened."""

import ctypes
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import torch
from triton import knobs
from triton.runtime import driver

from convgen.codegen import planner
from convgen.codegen.planning.plan import SCRATCH, Given
from convgen.runtime.base.tensors import TORCH_DTYPES
from convgen.runtime.gpu.launcher import Launcher
from convgen.runtime.sparse.op import SparseOp
from convgen.tools import samples, sparse_samples
from tests.covering import AROUND_PASSES, COVER, OTHERS, SPARSE_COVER, TEMPLATES, layer
from tests.runtime.stub_cuda import machine, witness

CPU = torch.device("cpu")
LARGE = layer((8, 256, 14, 14), 256, 1, padding=0)  # its tiles need more shared memory than a kernel gets unasked
STRIDED = layer((2, 64, 6, 8), 64, 3, stride=2)  # its descriptors have five axes
LAYERS = [*COVER, *SPARSE_COVER, ("tma", STRIDED), *((None, step) for step in [LARGE, *OTHERS])]
# Near enough to share their plans. A binary specialised on the first, a multiple of 16, would be wrong for the second.
ROWS = (960, 975)
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # of CUfunction_attribute

gpu, records = machine.install(), witness.install()
candidates = planner.candidates
results = []  # kept, so that no later one has the same address
# As in a layer, one op serves every call, and every count of rows.
bound, sparse_ops = cache(samples.bound), cache(SparseOp)
sparse_samples.SparseOp = lambda spec: sparse_ops(replace(spec, rows=None))


def choosing(schedule, prepare=lambda _: None):
    """The same plans as in test_compiling.py, so that Triton's cache serves both."""
    firsts = {}

    def chosen(problem, target):
        plans = [plan for plan in planner.plans(problem, target) if plan.schedule == schedule]
        best = plans[-1:] or candidates(problem, target)[:1]
        if problem.sparse:  # a few more rows can tip a close ranking
            first = firsts.setdefault(problem.task, best[0])
            best = [planner.plan_like(problem, target, first.schedule, first.config)]
        prepare(best)
        return best

    return mock.patch.object(planner, "candidates", chosen)


def here(work):
    return work()


def in_new_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def on_new_stream(work):
    with machine.on_new_stream():
        return work()


def from_other_gpu(work):
    with machine.on_device(1), machine.on_new_stream():
        result = work()
        assert machine.current_device() == 1, "the call changed the current device"
        return result


def train(step, way=here):
    """Each direction goes its own `way`, as autograd has its own thread for a GPU."""
    given = samples.arguments(step, CPU)
    leaves = [one.requires_grad_() for one in given.values() if one.is_floating_point() and "state" not in given]
    op = bound(step, CPU)
    records.clear()
    result = samples.result(way(lambda: op(given)))
    grad = torch.zeros_like(result)
    way(lambda: leaves and torch.autograd.grad(result, leaves, grad))
    results.append(result)
    own = [record for record in records if record["template"] in TEMPLATES]  # a table is laid out only once
    return {"launches": own, "result": result.data_ptr(), "rows": len(result)}


def rounds(sample):
    first, step = (replace(sample, spec=replace(sample.spec, rows=n)) if sample.spec.sparse else sample for n in ROWS)
    done = {"first": train(first)}
    done |= {way.__name__: train(step, way) for way in (here, on_new_stream, in_new_thread, from_other_gpu)}
    # With its binary loaded already, a first launch gets no context from Triton either.
    bound.cache_clear()
    sparse_ops.cache_clear()
    return done | {"first_in_new_thread": train(step, in_new_thread)}


def refusal(work, *arguments, **keys):
    try:
        work(*arguments, **keys)
    except RuntimeError as error:
        return str(error)
    return "no error"


def planted_faults():
    step = dict(COVER)["tma"]
    with choosing("tma"):
        largest = max((record["received"] for record in train(step)["launches"]), key=lambda one: one["shared"])
        with mock.patch.object(gpu, "guard", nullcontext):
            faults = {f"no_guard_{way.__name__}": refusal(train, step, way) for way in (in_new_thread, from_other_gpu)}
        with mock.patch.object(gpu, "guard", lambda: torch.cuda.device(0)):
            faults["only_pytorchs_guard"] = refusal(train, step, in_new_thread)
        function = ctypes.c_void_p(largest["function"])
        machine.cuda.cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_SIZE_BYTES, largest["shared"] - 1)
        return faults | {"too_little_shared_memory": refusal(train, step, here)}


def encode(address=4096, box=(8, 64), shape=(16, 64), strides=(64, 1)):
    """A tensor map of float16, with the widest swizzle."""
    utils = driver.active.utils
    fill = getattr(utils, "fill_tma_descriptor_tiled", None) or utils.fill_tma_descriptor
    fill(address, 3, 2, 6, box, shape, strides, 0)


def faulty_maps():
    changes = {
        "sound": {},
        "misaligned": {"address": 4104},
        "odd_stride": {"strides": (68, 1)},
        "empty_axis": {"shape": (0, 64)},
        "long_box": {"box": (512, 64)},
        "narrow_box": {"box": (8, 4)},
        "box_wider_than_swizzle": {"box": (8, 128)},
    }
    return {name: refusal(encode, **keys) for name, keys in changes.items()}


def around_passes():
    """Each twice, with other counts and numbers the second time."""
    records.clear()
    for plan in AROUND_PASSES:
        launcher, launches = Launcher(plan), plan.launches
        numbers = {
            one for launch in launches for one in (launch.grid, *launch.arguments.values()) if isinstance(one, Given)
        }
        for count in (1, 4112):
            views = (view for launch in launches for view in launch.views() if SCRATCH not in view.buffer)
            given = {view.buffer: torch.empty(count, dtype=TORCH_DTYPES[view.dtype]) for view in views}
            with gpu.guard():
                launcher(given | {one.name: type(one.example)(count) for one in numbers})
    return records.copy()


def launches():
    layers = {}
    for index, (schedule, step) in enumerate(LAYERS):
        with choosing(schedule):
            layers[f"{step.spec.op} {index}"] = rounds(step)
    return {
        "layers": layers,
        "around_passes": around_passes(),
        "faults": planted_faults() | faulty_maps(),
        "drivers": sorted(machine.loaded_drivers()),
    }


def precompiled():
    """Whether each kernel was in Triton's cache, once the plans had gone to the compiler's processes as in a race."""
    found = []
    knobs.compilation.listener = lambda *, src, cache_hit, **_: found.append((src.name, cache_hit))
    for schedule, step in LAYERS:
        with choosing(schedule, lambda plans: [future.result() for future in gpu.compile(plans)]):
            train(step)
    return found


if __name__ == "__main__":
    job, path = sys.argv[1:]
    Path(path).write_text(json.dumps({"launches": launches, "precompiled": precompiled}[job]()))
