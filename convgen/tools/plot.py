"""The benchmark as a picture."""

import importlib.util
import io
from typing import Any

from convgen.tools import report


def speedups(data: dict[str, Any]) -> bytes | None:
    """A PNG of each contender's speed over cuDNN's, forward plus backward. None without matplotlib."""
    if importlib.util.find_spec("matplotlib") is None:
        report.note("No plot: matplotlib is not installed. The `plot` extra brings it.")
        return None
    from matplotlib.figure import Figure

    layers = data["layers"]
    figure = Figure(figsize=(9, 1.6 + 0.3 * len(layers)), layout="constrained")
    axes = figure.add_subplot()
    for name, marker in (("generated", "o"), ("auto", "x"), ("inductor", "^")):
        speeds = {}
        for row, layer in enumerate(layers):
            times = {key: result.get("seconds") for key, result in layer["parts"]["step"]["contenders"].items()}
            if times["cudnn"] and times.get(name):
                speeds[row] = times["cudnn"] / times[name]
        if speeds:
            axes.scatter(list(speeds.values()), list(speeds), marker=marker, label=name, zorder=3)
    axes.axvline(1, color="black", linewidth=1, label="cuDNN")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(layers)), [f"{layer['op']} {report.shape(layer['shape'])}" for layer in layers])
    axes.set_ylim(len(layers) - 0.5, -0.5)
    axes.set_xlabel("speed over cuDNN, all passes together (right is faster)")
    axes.set_title(data["device"], parse_math=False)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120)
    return picture.getvalue()
