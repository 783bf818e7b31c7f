"""The program of a worker. It reads item names, and answers each with a line of JSON."""

import json
import os
import sys
import traceback

import torch

from benchmarks.gpu import minkunet, timings, values
from benchmarks.gpu.report import Result


def run(item: str) -> Result:
    kind, _, name = item.partition("/")
    match kind:
        case "limits":
            from benchmarks.gpu import limits  # it imports Triton

            return limits.measure(timings.stopwatch())
        case "family" | "layer" | "ragged":
            return values.check(item)
        case "sanitizer":
            return values.sanitize(item)
        case "bench" | "bench_inductor":
            return timings.workload(name, inductor=kind == "bench_inductor")
        case "sparse":
            return minkunet.measure(timings.stopwatch())
        case "warm":
            return timings.warm(name)
        case _:
            return timings.step(name, fuse=kind == "fused")


def main() -> None:
    # Libraries print to standard output, so the answers keep its descriptor to themselves.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for line in sys.stdin:
        try:
            result = run(line.strip())
        except Exception as failure:  # the report is the place for it
            said = f"{type(failure).__name__}: {str(failure)[-500:]}"
            result = {"ok": False, "said": said, "output": traceback.format_exc()[-4000:]}
        print(json.dumps(result), file=answers)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
