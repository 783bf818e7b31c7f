"""What a kernel's name says of its context, and what stays of the name from one release to the next."""

from collections.abc import Iterator
from typing import Any

from convgen.codegen.emit.walk import Walk


def details(context: dict[str, Any]) -> Iterator[str]:
    """Words for what neighbours differ in, besides their windows. They follow the activation's name."""
    activation = context.get("activation") or getattr(context.get("epilogue"), "activation", None)
    if activation and activation.plain != activation.name:
        yield f"{activation.parameter:g}".replace("-", "m").replace("+", "").replace(".", "p")
    if pool := context.get("pool"):
        yield "" if pool.divisor == 1 else f"over_{pool.divisor}".replace("-", "m")
        yield "indices" * pool.returns_indices
    if prologue := context.get("prologue"):
        yield "_".join(["after", *prologue.words])
    yield from (
        word for word in ("flip", "cropped", "only_reads", "persistent", "tma_store", "thirds") if context.get(word)
    )

    axes = context.get("axes", ())
    marks = [{"zeros": ""}.get(a.mode, a.mode) or _ends(a) for a in axes]
    for mark in dict.fromkeys(filter(None, marks)):
        marked = "".join(a.name for a, one in zip(axes, marks, strict=True) if one == mark)
        yield mark if len(marked) == len(axes) else f"{mark}_{marked}"


def _ends(a: object) -> str:
    """What the padding after an axis changes, where the padding before does not imply it."""
    if not isinstance(a, Walk):
        return ""
    if a.tap_step > 0:
        return "tail" * (a.bounded and a.before is not None and a.before <= 0)
    if a.size > 1:
        return "full" * (not a.bounded)
    return "tail" * (a.bounded and not a.phased and a.before is not None and a.before >= 0)


def lasting(name: str) -> tuple[str, str]:
    """Its first word and its last, which is the context's digest. Another release may have others in between."""
    return name.partition("_")[0], name.rpartition("_")[2]
