"""How a model uses an op: which passes it needs, and how often each runs in one step."""

from dataclasses import dataclass, field
from typing import Any

from convgen.codegen.errors import SpecError
from convgen.codegen.specs import values

KEYS = ("passes", "count")


@dataclass(frozen=True)
class Use:
    runs: tuple[tuple[str, int], ...]  # each pass, with its count
    modules: tuple[str, ...] = field(default=(), compare=False)  # those that have the op, in the order of their calls

    @classmethod
    def read(cls, table: dict[str, Any], possible: tuple[str, ...]) -> "Use":
        """From a spec file's keys."""
        names, counts = table.get("passes", possible), table.get("count", 1)
        passes = [values.word("passes", name, possible) for name in (names if values.is_sequence(names) else [names])]
        if not passes or len(set(passes)) < len(passes):
            raise SpecError(f"passes = {values.show(names)} is empty or repeats one. Name each that is needed once.")
        if not values.is_sequence(counts):
            counts = [counts] * len(passes)
        if len(counts) != len(passes):
            raise SpecError(
                f"count = {values.show(counts)} does not suit {len(passes)} passes. Give one number, or one each."
            )
        runs = {name: values.integer("count", count) for name, count in zip(passes, counts, strict=True)}
        return cls(tuple((name, runs[name]) for name in possible if name in runs))

    def table(self) -> dict[str, Any]:
        counts = [count for _, count in self.runs]
        return {"passes": [name for name, _ in self.runs], "count": counts if len(set(counts)) > 1 else counts[0]}
