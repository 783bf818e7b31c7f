"""Row counts change with every batch, so an op's first counts stand for the later ones, and training settles."""

from dataclasses import dataclass, field
from typing import Any

from convgen.codegen.planning.sparse import FEW_ROWS

# A tier serves counts within this factor of its own: at first a narrow one, so that a network's levels get their own.
_NEAR, _FAR = 3, 16
_FIRST_COUNTS = 4


@dataclass
class Tier:
    """Counts of rows that run the same binaries."""

    rows: int  # that its choices are tuned and stored for
    memos: dict[object, dict[object, Any]] = field(default_factory=dict)  # of its calls, by their types and strides
    repeats: tuple[Any, ...] = ()


class Tiers:
    """Of one op with one pair of channel counts."""

    def __init__(self) -> None:
        self._tiers: tuple[Tier, ...] = ()
        self._met: set[int] = set()

    def serving(self, rows: int) -> Tier:
        if is_early := len(self._met) < _FIRST_COUNTS:
            self._met.add(rows)
        rows = rows if rows > FEW_ROWS else FEW_ROWS
        for tier in self._tiers:
            if rows <= _NEAR * tier.rows and tier.rows <= _NEAR * rows:
                return tier
        factors = [max(rows / tier.rows, tier.rows / rows) for tier in self._tiers]
        if not is_early and min(factors, default=_FAR + 1) <= _FAR:
            return self._tiers[factors.index(min(factors))]
        self._tiers += (tier := Tier(rows),)
        return tier
