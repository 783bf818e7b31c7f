"""`make gauge`: the static figures of every op in a spec file, for an H100. Nothing here is timed."""

import argparse
import statistics
from itertools import groupby
from pathlib import Path

from convgen.codegen.specs import specfile
from convgen.tools import report
from convgen.tools.gauge import Figures, gauge

CLASSES = ("dense", "thin", "depthwise", "pool")


def pass_row(row: Figures) -> list[object]:
    loop = row.loop
    assert loop is not None
    share = f"{loop.issue:.0%}" if loop.issue else "-" if row.step.spec.pool else f"{loop.multiply_adds:.0%} fma"
    times = map(report.microseconds, (row.modelled_seconds, row.roofline_seconds))
    code = (row.spills, row.shared, loop.instructions, loop.narrow_loads, f"{loop.copy} x{row.stages}", share)
    ratio = f"{row.modelled_seconds / row.roofline_seconds:.2f}"
    return [
        row.step.spec.name,
        row.pass_name,
        row.schedule,
        row.hazards,
        *code,
        f"{row.ceiling:.0%}",
        f"{row.instructions / 1e6:.1f}",
        round(row.fed_bytes / 1e6),
        *times,
        ratio,
        row.scratch_bytes >> 20,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", nargs="?", type=Path, default=Path(__file__).with_name("workloads.toml"))
    parser.add_argument("--only", action="append", metavar="NAME")
    arguments = parser.parse_args()
    rows = gauge(specfile.load(arguments.spec, arguments.only or ()))

    header = ("op", "pass", "schedule", ">hazards", ">spills", ">shared", ">loop", ">narrow", "copy", ">issue")
    totals = (">ceiling", ">M instructions", ">fed MB", ">model us", ">roofline us", ">ratio", ">scratch MiB")
    print("\n".join(report.table((*header, *totals), map(pass_row, rows))))

    ratios = {}
    for step, passes in groupby(rows, key=lambda row: row.step):
        times = [(row.modelled_seconds, row.roofline_seconds) for row in passes]
        ratios[str(step.spec.name)] = sum(model for model, _ in times) / sum(roofline for _, roofline in times)
    print("\nModelled time over the roofline, all passes and their helpers together. A model, not a measurement.")
    groups = {name: {op: ratio for op, ratio in ratios.items() if op.startswith(name)} for name in CLASSES} | {
        "convolutions": {op: ratio for op, ratio in ratios.items() if not op.startswith("pool")}
    }
    summary = [
        (
            name,
            len(ops),
            f"{statistics.geometric_mean(ops.values()):.3f}",
            f"{max(ops.values()):.2f}",
            max(ops, key=ops.__getitem__),
        )
        for name, ops in groups.items()
        if ops
    ]
    print("\n".join(report.table(("layers", ">count", ">geometric mean", ">worst", ""), summary)))


if __name__ == "__main__":
    main()
