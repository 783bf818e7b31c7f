"""A schedule is one way to run a pass. It says itself which problems it supports, and why not the others."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import Plan
from convgen.codegen.planning.problem import Problem, Task
from convgen.codegen.planning.target import Target

FUSIBLE = {
    "prologue": "a helper for the prologue",
    "upsample": "the upsampling folded into the weight",
    "totals": "a helper for the moments or sums",
}
# For a schedule that rounds anything to the factors' type, or adds up products in it.
WIDE_FACTORS = {"factors of 16 bits or more": lambda problem, _: problem.itemsize > 1}
# For one that keeps so much in registers that wider numbers would spill.
AT_MOST_32_BITS = {"a type of 32 bits at most": lambda problem, _: problem.itemsize <= 4}


@dataclass(frozen=True)
class Support:
    """True, unless there is a reason why not."""

    why_not: str | None = None

    def __bool__(self) -> bool:
        return self.why_not is None


class Schedule:
    def __init__(
        self,
        plans: Callable[[Any, Target], Iterable[Plan]],
        kernels: Callable[[Task], Iterable[Kernel]],
        name: str = "",
        family: str | None = "convolution",
        reads_prefix: bool = False,
        needs: Mapping[str, Callable[[Task], object]] = {},
        problem_needs: Mapping[str, Callable[[Any, Target], object]] = {},
        fuses: Collection[str] = (),
    ) -> None:
        """`plans` gives every config worth ranking, and `kernels` every kernel that those plans can launch.

        Each need is its wording and its test. `needs` can be told from a spec, so they also keep kernels out of a
        package. `problem_needs` take sizes, types or the target. The two functions see only what passes the tests.
        `fuses` says which of `FUSIBLE` its kernels do themselves. Helpers do the others around it.
        """
        self._plans, self._kernels, self.name, self.family = plans, kernels, name, family
        self._needs: dict[str, Callable[[Task], object]] = {
            f"a {family}": lambda task: family in (None, task.family),
            "an input without a prefix": lambda task: reads_prefix or not task.prefix,
            **{need: partial(_lacks, name) for name, need in FUSIBLE.items() if name not in fuses},
            **needs,
        }
        self._problem_needs = problem_needs

    def supports(self, problem: Problem, target: Target) -> Support:
        if need := self._unmet(problem, target):
            return Support(f"it needs {need}")
        return Support(None if any(self._plans(problem, target)) else "no config of it suits these sizes and strides")

    def takes(self, task: Task) -> bool:
        """Whether it may support problems of that task."""
        return all(holds(task) for holds in self._needs.values())

    def plans(self, problem: Problem, target: Target) -> Iterable[Plan]:
        return () if self._unmet(problem, target) else self._plans(problem, target)

    def kernels(self, task: Task) -> Iterable[Kernel]:
        return self._kernels(task) if self.takes(task) else ()

    def _unmet(self, problem: Problem, target: Target) -> str | None:
        return next((need for need, holds in self._needs.items() if not holds(problem.task)), None) or next(
            (need for need, holds in self._problem_needs.items() if not holds(problem, target)), None
        )


def _lacks(name: str, task: Task) -> bool:
    return name not in task.fuses


def relaying(plans: Callable[[Any, Target], Iterable[Plan]], kernels: Callable[[Task], Iterable[Kernel]]) -> Schedule:
    """One that hands every problem on to others, which say for themselves what they support."""
    return Schedule(plans, kernels, family=None, reads_prefix=True, fuses=FUSIBLE)


def any_of(*schedules: Schedule) -> Schedule:
    return relaying(
        lambda problem, target: (plan for one in schedules for plan in one.plans(problem, target)),
        lambda task: (kernel for one in schedules for kernel in one.kernels(task)),
    )
