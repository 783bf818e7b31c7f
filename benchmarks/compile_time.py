"""What `convert` adds to `torch.compile` of a timm model, from an empty cache and from a full one. Needs no GPU."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile

CODE = """
import os, sys, timm, torch, convgen
from torch._dynamo.utils import counters

place = "cuda" if torch.cuda.is_available() else "cpu"
model, x = timm.create_model(sys.argv[1]).eval().to(place), torch.randn(2, 3, 224, 224, device=place)
start = sum(os.times()[:4])
if sys.argv[2] == "converted":
    convgen.convert(model)
with torch.no_grad():
    torch.compile(model, fullgraph=True)(x)
print(sum(os.times()[:4]) - start, counters["aot_autograd"]["autograd_cache_hit"])
"""
KINDS = ("unconverted", "converted")


def compile_once(model: str, kind: str, folder: str) -> tuple[float, bool]:
    """The CPU seconds of a new process and its compilers, and whether AOTAutograd's cache served it."""
    variables = os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/{kind}", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    output = subprocess.check_output([sys.executable, "-c", CODE, model, kind], env=variables, text=True)
    seconds, hits = output.split()[-2:]
    return float(seconds), int(hits) > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="tf_efficientnet_b0")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        for start, rounds in (("cold", 1), ("warm", 5)):
            # The two take turns, so that they share the machine's moods.
            runs = [[compile_once(model, kind, folder) for kind in KINDS] for _ in range(rounds)]
            theirs, ours = (statistics.median(run[index][0] for run in runs) for index in (0, 1))
            hits = sum(run[1][1] for run in runs)
            print(
                f"{start}: unconverted {theirs:.1f} s, converted {ours:.1f} s: {ours / theirs:.2f} times. "
                f"AOTAutograd's cache served {hits} of {rounds}",
                flush=True,
            )


if __name__ == "__main__":
    main()
