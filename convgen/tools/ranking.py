"""The layers of a model or a spec file by their share of modelled time, with the totals of one step."""

from collections.abc import Sequence
from typing import Any

from convgen.tools import outlook, report


def rank(ops: Sequence[dict[str, Any]]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """From `explain`'s ops: one row for each shape that has work, largest first, and the totals."""
    rows = [_row(op, shape) for op in ops for shape in op["shapes"] if shape["passes"]]
    keys = ("count", "flops", "bytes", "launches", "modelled_seconds", "convgen_seconds")
    totals = {key: sum(row[key] for row in rows) for key in keys}
    for row in rows:
        row["share"] = row["modelled_seconds"] / totals["modelled_seconds"]
    return sorted(rows, key=lambda row: -row["share"]), totals


def lines(rows: Sequence[dict[str, Any]], totals: dict[str, Any]) -> list[str]:
    header = ("layer", "module", ">count", "op", "input", "passes", ">model us", ">share", "likely on", "why")
    cells = [
        (
            *(row["name"], report.printable(row["modules"][0]) if row["modules"] else "-", row["count"], row["op"]),
            *(report.shape(row["shape"]), _passes(row["passes"]), report.microseconds(row["modelled_seconds"])),
            *(f"{row['share']:.1%}", row["likely"], row["why"]),
        )
        for row in rows
    ]
    if not any(row["modules"] for row in rows):
        header, cells = header[:1] + header[2:], [row[:1] + row[2:] for row in cells]  # type: ignore[assignment, misc]
    staying = sum(row["count"] for row in rows if not row["convgen_seconds"])
    return [
        *report.table(header, cells),
        "",
        f"Total for one step of {totals['count']} layers: {report.amount(totals['flops'], 'FLOP')}, "
        f"{report.amount(totals['bytes'], 'B')}, {totals['launches']} launches, "
        f"{report.microseconds(totals['modelled_seconds'])} us. Other operators are not counted.",
        f"{staying} layers are likely to stay with cuDNN or PyTorch. The passes that convgen may speed up take "
        f"{totals['convgen_seconds'] / totals['modelled_seconds']:.0%} of that time. `convgen bench` measures it.",
    ]


def _row(op: dict[str, Any], shape: dict[str, Any]) -> dict[str, Any]:
    passes = shape["passes"]
    keys = ("flops", "bytes", "launches", "modelled_seconds")
    sums = {key: sum(one["count"] * one[key] for one in passes.values()) for key in keys}
    ours = {name: one for name, one in passes.items() if one["likely"] == outlook.CONVGEN}
    leading = max((ours or passes).values(), key=lambda one: one["count"] * one["modelled_seconds"])
    return {
        "name": op["name"],
        "modules": op["modules"],
        "op": _described(op, shape),
        "shape": shape["shape"],
        "count": max(one["count"] for one in passes.values()),
        "passes": list(passes),
        **sums,
        "convgen_seconds": sum(one["count"] * one["modelled_seconds"] for one in ours.values()),
        "likely": leading["likely"],
        "why": leading["why"] + (f" ({_passes(list(ours))} only)" if 0 < len(ours) < len(passes) else ""),
    }


def _described(op: dict[str, Any], shape: dict[str, Any]) -> str:
    table, weight = op["spec"], shape["weight_shape"]
    if not weight:
        return str(table["op"])
    stride = f" stride {table['stride']}" if "stride" in table else ""
    return f"{table['op']} {report.shape(weight[2:])}{stride} to {shape['output_shape'][1]}"


def _passes(names: Sequence[str]) -> str:
    return "all" if len(names) == 3 else "+".join(name.removeprefix("grad_") for name in names)
