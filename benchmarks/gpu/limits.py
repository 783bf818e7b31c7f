"""The device's own limits, which the model of time otherwise assumes."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks.gpu.report import Result
from convgen.runtime.gpu import device, triton_internals
from convgen.tools import report
from convgen.tools.stopwatch import Stopwatch

BLOCK, BOX = 4096, 64
_READ_BYTES = 2**33  # by all programs together, so that the launch itself does not count


@triton.jit
def read_often(source, totals, blocks, trips, BLOCK: tl.constexpr):
    """Each program walks round the buffer from a place of its own, past its multiprocessor's cache."""
    total = tl.zeros((BLOCK,), tl.int32)
    for trip in range(trips):
        block = (tl.program_id(0) * 17 + trip) % blocks
        total += tl.load(source + block * BLOCK + tl.arange(0, BLOCK), cache_modifier=".cg")
    tl.store(totals + tl.program_id(0), tl.sum(total))


@triton.jit
def through_pointers(first, second, out, BOX: tl.constexpr):
    cells = tl.arange(0, BOX)[:, None] * BOX + tl.arange(0, BOX)[None, :]
    tl.store(out + cells, tl.load(first + cells) + tl.load(second + cells))


@triton.jit
def through_descriptors(first, second, out, BOX: tl.constexpr):
    cells = tl.arange(0, BOX)[:, None] * BOX + tl.arange(0, BOX)[None, :]
    tl.store(out + cells, first.load([0, 0]) + second.load([0, 0]))


def measure(watch: Stopwatch) -> Result:
    """Rates are per second, and costs in seconds. Each probe's values are checked, or its time would mean nothing."""
    gpu = device.device_for(watch.place)
    with gpu.guard():
        limits = {**watch.ceilings(), "l2_bandwidth": _l2_bandwidth(watch, gpu.target.multiprocessors)}
        limits["launch"], limits["launch_on_host"] = _launch(watch, gpu, described=False)
        if gpu.target.tma:
            on_device, on_host = _launch(watch, gpu, described=True)
            limits["descriptor"] = (on_device - limits["launch"]) / 2
            limits["descriptor_on_host"] = (on_host - limits["launch_on_host"]) / 2
    rates = {"bandwidth": "B/s", "l2_bandwidth": "B/s", "tensor": "FLOP/s"}
    said = [f"{name} {report.amount(limits[name], unit)}" for name, unit in rates.items()]
    said += [f"{name} {report.microseconds(limits[name])} us" for name in limits if name.startswith(("launch", "desc"))]
    return {"ok": True, "said": ", ".join(said), "limits": limits}


def _l2_bandwidth(watch: Stopwatch, multiprocessors: int) -> float:
    # A quarter of the cache, which may be two halves that each keep a copy.
    blocks, programs = max(watch.cache_bytes // 4 // (4 * BLOCK), 1), 8 * multiprocessors
    trips = max(_READ_BYTES // (4 * BLOCK * programs), 1) if watch.place.type == "cuda" else 2
    source = torch.randint(2, (blocks, BLOCK), dtype=torch.int32, device=watch.place)
    totals = torch.zeros(programs, dtype=torch.int32, device=watch.place)
    run = partial(read_often[(programs,)], source, totals, blocks, trips, BLOCK, num_warps=8)
    run()
    walked = (torch.arange(programs)[:, None] * 17 + torch.arange(trips)) % blocks
    torch.testing.assert_close(totals.cpu().long(), source.sum(1).cpu()[walked].sum(1))
    return programs * trips * BLOCK * 4 / watch.seconds(lambda: [run] * 2)


def _launch(watch: Stopwatch, gpu: device.Device, described: bool) -> tuple[float, float]:
    """Of one small program, launched as convgen launches its own: the device's time, and the host's."""
    first, second, out = (torch.randn(BOX, BOX, device=watch.place).half() for _ in range(3))
    kernel = (through_descriptors if described else through_pointers)[(1,)]

    def arguments() -> list[Any]:
        operands = [
            TensorDescriptor(one, [BOX, BOX], [BOX, 1], [BOX, BOX]) if described else one for one in (first, second)
        ]
        return [*operands, out, BOX]

    launch = triton_internals.relaunch(kernel(*arguments()), 1) or kernel
    torch.testing.assert_close(out, first + second)

    def run() -> None:
        launch(*arguments())

    count = 200 if watch.place.type == "cuda" else 1
    return watch.seconds(lambda: [run] * count), statistics.median(_on_host(run, count, gpu) for _ in range(5))


def _on_host(run: Callable[[], None], count: int, gpu: device.Device) -> float:
    """Fewer launches than fill the driver's queue, so the host never waits."""
    gpu.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        run()
    return (time.perf_counter() - start) / count
