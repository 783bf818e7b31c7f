"""Where the tuning of one problem stands: what the cache knows of it, and whether a race could add to that."""

from typing import TYPE_CHECKING

from convgen.codegen import planner
from convgen.codegen.planning.plan import Plan
from convgen.codegen.planning.problem import Problem
from convgen.runtime.calls.call import Call
from convgen.runtime.tuning import cache, rival

if TYPE_CHECKING:
    from convgen.runtime.tuning.race import Race


class Contest:
    def __init__(self, call: Call, problem: Problem, torch_races: bool) -> None:
        self.call, self.problem, self.device = call, problem, call.kernel_device
        self.rival = rival.of(call.spec) if torch_races else None
        self.keys = cache.Keys(problem, self.device.target.name)
        self.name = cache.name(self.keys.bucket, self.device.model)
        self._plans: dict[str, Plan | None] = {}
        self.look_up()

    def look_up(self) -> None:
        self.entry = cache.find(self.keys, self.device.model, self.device.target)

    @property
    def has_a_verdict(self) -> bool:
        """Whether the entry says what to run, if only for now."""
        entry = self.entry
        if entry is None or not entry.ranking:
            return entry is not None and entry.complete
        return self.rival is None or entry.torch_seconds is not None

    @property
    def is_decided(self) -> bool:
        """Whether no race could add to the entry."""
        entry = self.entry
        if entry is None or not (self.has_a_verdict and entry.complete):
            return False
        if not entry.ranking:
            return True
        if self.is_of_this_shape and self.plan(0) is None:  # an upgrade withdrew the winner
            return False
        # Older entries do not name their rival, and count for PyTorch's default settings.
        return not self.rival or self.rival in entry.rivals or (not entry.rivals and rival.is_the_default(self.rival))

    @property
    def is_of_this_shape(self) -> bool:
        return self.entry is not None and self.entry.was_timed_on(self.problem.x.shape)

    @property
    def torch_wins(self) -> bool:
        return self.entry is not None and self.entry.against(self.rival).torch_wins

    def plan(self, place: int) -> Plan | None:
        """Of the candidate at that place in the ranking, if it applies to this shape."""
        assert self.entry is not None
        candidate = self.entry.ranking[place]
        if (key := repr(candidate)) not in self._plans:
            self._plans[key] = planner.plan_like(self.problem, self.device.target, candidate.schedule, candidate.config)
        return self._plans[key]

    def race(self, key: str | None = None) -> "Race":
        from convgen.runtime.tuning.race import Race  # it imports Triton

        exact = self.entry is not None and self.entry.key == self.keys.exact
        return Race(self.call, self.problem, key or (self.keys.exact if exact else self.keys.bucket), self.entry)
