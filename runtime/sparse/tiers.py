"""Row counts change with every batch, so an op's first counts stand for the later ones, and training settles."""

from dataclasses import dataclass, field
from operator import itemgetter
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
        self._tiers: tuple[tuple[int, Tier], ...] = ()
        self._met: set[int] = set()

    def serving(self, rows: int) -> Tier:
        if is_early := len(self._met) < _FIRST_COUNTS:
            self._met.add(rows)
        counted = rows if rows > FEW_ROWS else FEW_ROWS
        for own, tier in self._tiers:
            if counted <= _NEAR * own and own <= _NEAR * counted:
                return tier
        factors = [(max(counted / own, own / counted), tier) for own, tier in self._tiers]
        factor, nearest = min(factors, key=itemgetter(0), default=(0, None))
        if nearest and not is_early and factor <= _FAR:
            return nearest
        self._tiers += ((counted, tier := Tier(rows)),)
        return tier
