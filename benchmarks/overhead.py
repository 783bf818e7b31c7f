"""What convgen's own Python costs per call. Needs no GPU: `make overhead`."""

import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

import convgen
from convgen.codegen.planning.target import TARGETS
from convgen.compat.causal_conv1d import causal_conv1d_update
from convgen.runtime.gpu import device, launcher, triton_internals
from convgen.tools import build

ROUNDS, CALLS = 301, 50


def side_by_side(runs: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Median microseconds per call. The runs take turns, so that they share the machine's moods."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            start = time.perf_counter()
            for _ in range(CALLS):
                run()
            times[name].append((time.perf_counter() - start) / CALLS * 1e6)
    return {name: statistics.median(rounds) for name, rounds in times.items()}


def on_the_cpu(x: torch.Tensor, weight: torch.Tensor) -> None:
    layer = torch.nn.Conv2d(4, 4, 3)
    converted = convgen.convert(torch.nn.Conv2d(4, 4, 3))
    runs = {"F.conv2d": lambda: F.conv2d(x, weight), "convgen.conv": lambda: convgen.conv(x, weight)}
    times = side_by_side(runs | {"nn.Conv2d": lambda: layer(x), "converted": lambda: converted(x)})
    for theirs, ours in (("F.conv2d", "convgen.conv"), ("nn.Conv2d", "converted")):
        print(f"{theirs} {times[theirs]:.1f} us, {ours} {times[ours]:.1f} us: {times[ours] / times[theirs]:.2f} times")


def through_the_stand_in(name: str, call: Callable[[], torch.Tensor]) -> None:
    """Launches reach a driver that does nothing, so all of the time is the host's."""
    stand_in = device.Device()
    stand_in.target = TARGETS["sm_90"]
    triton_internals.use_stand_in_driver(stand_in.target)
    with mock.patch.object(device, "device_for", lambda _: stand_in), convgen.backend("triton"):
        with mock.patch.object(launcher.Launcher, "__call__", autospec=True) as spy:
            result = call()
        plan, tensors = spy.call_args.args
        call()
        launches = [(launch, launch.values(tensors)) for launch in plan._launches]
        times = side_by_side(
            {
                "whole": call,
                "triton": lambda: [launch.through_triton(values) for launch, values in launches],
                "binary": lambda: [launch.binary(*values) for launch, values in launches],
                "result": lambda: result.new_empty_strided(result.shape, result.stride()),
            }
        )
    print(
        f"Triton's own kernel[grid](...) {times['triton']:.1f} us, allocating the result {times['result']:.1f} us, "
        f"all of {name} {times['whole']:.1f} us"
    )
    # convgen skips Triton's search for the binary, so only the launch of a known binary is not its own time.
    own = times["whole"] - times["binary"] - times["result"]
    descriptors = sum(launch.descriptors for launch in plan.plan.launches)
    share = own / times["triton"]
    print(f"convgen's own Python, with {descriptors} TMA descriptors, {own:.1f} us: {share:.2f} times Triton's launch")


def standing_alone(x: torch.Tensor, weight: torch.Tensor) -> None:
    """One layer through a standalone package, and through a built package that imports convgen."""
    stand_in, spec = (
        device.Device(),
        convgen.Spec(name="layer", dims=2, kernel_size=3, out_channels=4, shapes=[x.shape]),
    )
    stand_in.target = TARGETS["sm_90"]
    with tempfile.TemporaryDirectory() as folder:
        build.build([spec], Path(folder, "alone"), targets=[stand_in.target])
        build.build([spec], Path(folder, "beside"))
        sys.path.append(folder)
        alone, beside = map(importlib.import_module, ("alone", "beside"))
        with (
            mock.patch.object(device, "device_for", lambda _: stand_in),
            mock.patch.object(alone._launching.Stage, "_target", lambda *_: "sm_90"),
            convgen.backend("triton"),
        ):
            times = side_by_side({one.__name__: partial(one.layer, x, weight) for one in (alone, beside)})
        code = "import time, torch, triton; t = time.perf_counter(); import alone; print(time.perf_counter() - t)"
        seconds = float(subprocess.check_output([sys.executable, "-c", code], cwd=folder))
    print(f"A built package {times['beside']:.1f} us, a standalone one {times['alone']:.1f} us")
    print(f"Importing that, after torch and triton: {seconds * 1e3:.0f} ms")


def imports() -> None:
    code = """
import sys, time, torch
start = time.perf_counter()
import convgen
convgen.conv
loaded = [name for name in ("triton", "jinja2", "torch._dynamo") if name in sys.modules]
print(f"import convgen, after torch: {time.perf_counter() - start:.2f} s, and of triton, jinja2 and Dynamo: {loaded}")
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def main() -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ.pop("CONVGEN_BACKEND", None)
    torch.set_num_threads(1)
    x, weight = torch.randn(1, 4, 8, 8), torch.randn(4, 4, 3, 3)
    on_the_cpu(x, weight)
    through_the_stand_in("convgen.conv", partial(convgen.conv, x, weight))
    wide = (torch.randn(shape).bfloat16() for shape in ((32, 256, 28, 28), (256, 256, 3, 3)))
    through_the_stand_in(
        "convgen.conv", partial(convgen.conv, *(one.to(memory_format=torch.channels_last) for one in wide))
    )
    step = (torch.randn(shape).bfloat16() for shape in ((8, 4096), (8, 4096, 4), (4096, 4), (4096,)))
    with torch.inference_mode():
        through_the_stand_in("causal_conv1d_update", partial(causal_conv1d_update, *step, "silu"))
    standing_alone(x, weight)
    imports()


if __name__ == "__main__":
    main()
