"""Measures how long plans take to compile for an H100, for the replays that need to know. Needs no GPU.

It draws a sample of each template's plans from those of `make gpu`, and launches them over the stand-in driver, with an
empty cache. Times are of the CPU, with ptxas and the C compiler.
"""

import argparse
import ctypes
import hashlib
import json
import os
import random
import re
import statistics
import tempfile
from collections import defaultdict
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.gpu import stages
from convgen.codegen import files
from convgen.codegen.planning.plan import Plan
from convgen.codegen.planning.target import TARGETS
from convgen.runtime.gpu import cross_compiler
from convgen.tools import report
from tests.runtime.stub_cuda import library

FILE = Path(__file__).with_suffix(".json")
H100 = TARGETS["sm_90"]
SHARE, LEAST = 0.06, 4  # of each template's plans


def seconds(plan: Plan) -> float:
    """One of the times of the plan's template, and always the same."""
    measured = stored()["seconds"]
    times = measured.get(plan.main.kernel.template) or measured["sparse_gemm"]  # for the kernels of tables and stems
    return float(times[int(hashlib.sha256(plan.variant.encode()).hexdigest(), 16) % len(times)])


@cache
def stored() -> dict[str, Any]:
    return dict(json.loads(FILE.read_text()))


def _sample(share: float) -> list[Plan]:
    items = [item for stage in stages.stages(on_gpu=True) for item in stage.items]
    by_template = defaultdict(list)
    for plan in {plan.variant: plan for item in items for plan in stages.plans(item, H100)}.values():
        by_template[plan.main.kernel.template].append(plan)
    draw = random.Random(0).sample
    return [
        plan
        for plans in by_template.values()
        for plan in draw(plans, min(max(round(share * len(plans)), LEAST), len(plans)))
    ]


def _compile(plan: Plan) -> float:
    start = sum(os.times()[:4])
    failure, _ = cross_compiler.compile_here(plan, H100, inspect=False)
    if failure:
        raise RuntimeError(f"{plan.schedule} {plan.config}: {failure}")
    return round(sum(os.times()[:4]) - start, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=SHARE, help=f"of the plans; default: {SHARE}")
    plans, times = _sample(parser.parse_args().share), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(library.build(Path(folder)), TRITON_CACHE_DIR=folder, CONVGEN_CACHE_DIR=folder)
        ctypes.CDLL(f"{folder}/libcuda.so.1")  # the loader has read its path already
        _compile(stages.plans("family/tma_0", H100)[0])  # Triton's own start is not a plan's
        for plan in report.progress(plans, "Compiling", len(plans)):
            times[plan.main.kernel.template].append(_compile(plan))
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]
    rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(sorted(times[name]))}" for name in sorted(times))
    head = f'"triton": {json.dumps(metadata.version("triton"))}, "cpu": {json.dumps("".join(cpu))}'
    files.write_all({FILE: f'{{{head}, "seconds": {{\n{rows}\n}}}}\n'})
    print(f"{len(plans)} plans, {statistics.mean(one for row in times.values() for one in row):.2f} s each: {FILE}")


if __name__ == "__main__":
    main()
