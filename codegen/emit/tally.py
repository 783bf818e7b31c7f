"""How a program adds up its results for each channel. A later launch merges what all have tallied, in a fixed order.

For moments it keeps a count, a sum and squared deviations. Those are from its own mean, so they keep their digits
however far that lies from zero.
"""

from dataclasses import dataclass

from convgen.codegen.emit.text import block, lines
from convgen.codegen.specs.epilogue import Epilogue


@dataclass(frozen=True)
class Tile:
    """For results in a tile whose positions lie along `axis`, with `row_ok` for those that exist."""

    epilogue: Epilogue
    axis: str

    def begin(self, tile: str) -> str:
        planes = self.epilogue.planes
        return f"tallies = tallies_ptr + {tile}.to(tl.int64) * ({planes} * GROUPS * OUT)" if planes else ""

    def add(self, plane: int, value: str) -> str:
        return _store(plane, self._sum(f"tl.where(row_ok, {value}, 0.0)"))

    def moments(self, value: str) -> str:
        return lines(
            f"stored = tl.where(row_ok, {_stored(value)}, 0.0)",
            f"counted, channel_sum = tl.sum(row_ok.to(SUM)), {self._sum('stored')}",
            "deviation = tl.where(row_ok, stored - channel_sum / tl.maximum(counted, 1.0), 0.0)",
            _store(0, "counted"),
            _store(1, "channel_sum"),
            _store(2, self._sum("deviation * deviation")),
        )

    def _sum(self, value: str) -> str:
        return f"tl.sum({value}, {self.axis}, keep_dims=True)"


@dataclass(frozen=True)
class Lanes:
    """For lanes that each finish a run of results. SLAB channels at PLACES positions form a tile."""

    epilogue: Epilogue

    def __bool__(self) -> bool:
        return bool(self.epilogue.planes)

    def begin(self) -> str:
        zeros = (f"tally{plane} = tl.zeros((BLOCK,), SUM)" for plane in range(self.epilogue.planes))
        return lines(*zeros, "results, masks = (), ()" if self.epilogue.moments else "")

    def add(self, plane: int, value: str) -> str:
        return f"tally{plane} += tl.where(mask, {value}, 0.0)"

    def moments(self, value: str) -> str:
        return lines(
            f"results += ({_stored(value)},)", "masks += (mask,)", self.add(0, "1.0"), self.add(1, "results[r]")
        )

    def end(self) -> str:
        """Adds up the lanes of each tile, and stores."""
        if not self:
            return ""
        planes = range(self.epilogue.planes)
        return lines(
            "\nTILES: tl.constexpr = BLOCK // (PLACES * SLAB)",
            self._deviations() if self.epilogue.moments else "",
            "tile = program * TILES + tl.arange(0, TILES)[:, None, None]",
            "slab, tile = tile // (places // PLACES), tile % (places // PLACES)",
            "channel, channel_ok = slab % SLABS * SLAB + tl.arange(0, SLAB)[None, None, :], slab // SLABS < batch",
            "tile = (slab // SLABS * (places // PLACES) + tile) * phase_count + tl.program_id(0) % phase_count",
            f"tallies = tallies_ptr + tile.to(tl.int64) * ({len(planes)} * GROUPS * OUT)",
            *(_store(plane, _by_tile(f"tally{plane}")) for plane in planes),
        )

    @staticmethod
    def _deviations() -> str:
        return lines(
            f"mean = {_by_tile('tally1')} / tl.maximum({_by_tile('tally0')}, 1.0)",
            "mean = mean.broadcast_to(TILES, PLACES, SLAB).reshape(BLOCK)",
            block(
                "for r in tl.static_range(RUN):",
                "deviation = tl.where(masks[r], results[r] - mean, 0.0)",
                "tally2 += deviation * deviation",
            ),
        )


def _by_tile(lanes: str) -> str:
    return f"tl.sum({lanes}.reshape(TILES, PLACES, SLAB), 1, keep_dims=True)"


def _stored(value: str) -> str:
    """Moments are those of the result as it is stored."""
    return f"{value}.to(y_ptr.dtype.element_ty).to(SUM)"


def _store(plane: int, value: str) -> str:
    offset = ("channel", "(GROUPS * OUT + channel)", f"({plane} * GROUPS * OUT + channel)")[min(plane, 2)]
    return f"tl.store(tallies + {offset}, {value}, channel_ok)"
