"""Fits the model of time to a report of `make gpu` or `convgen bench`, and shows how good its first choices are."""

import argparse
import json
import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy

from convgen.codegen import planner
from convgen.codegen.errors import SpecError
from convgen.codegen.planning import cost
from convgen.codegen.planning.plan import Plan
from convgen.codegen.planning.target import Target, describe
from convgen.codegen.specs import specfile
from convgen.codegen.step import step_of
from convgen.runtime.tuning.entries import NOISE
from convgen.tools import report

RATES = ("tensor_flops", "plain_flops", "bandwidth")  # of the target; the other constants are `cost.Model`'s
_RANKING = 2  # an error between the plans of one race counts so many times more than one that they share
_CAUTION = 0.01  # what it costs to move a constant, so that one the report says nothing about stays
_STEPS, _NUDGE = 10, 0.02
Constants = dict[str, float]


@dataclass(frozen=True)
class Race:
    layer: str
    name: str
    plans: tuple[Plan, ...]  # the planner's first choice is the first
    seconds: tuple[float, ...]

    def loss(self, choice: int) -> float:
        """How much longer that plan took than the fastest, as a share."""
        return self.seconds[choice] / min(self.seconds) - 1


def read(path: Path) -> tuple[list[Race], Target, str]:
    data = json.loads(path.read_bytes())
    if "items" in data:  # times from other code or another GPU are left out
        items = [one for one in data["items"].values() if "races" in one and one["machine"] == data["machine"]]
    else:
        items = [data]
    races = [race for item in items for race in _races(item)]
    if not races:
        raise ValueError("it holds no race of today's plans")
    return races, describe(*items[0]["gpu"]), data.get("device") or data["machine"]["device"]


def _races(item: dict[str, Any]) -> Iterator[Race]:
    target = describe(*item["gpu"])
    for row in item["races"]:
        spec = specfile.from_table(row["op"], item["ops"][row["op"]], "the report")
        step = step_of(spec, tuple(row["shape"]), item["tf32"])
        problem = step.problems(row["pass"], step.trains())[row["form"]]
        timed = [one for one in row["candidates"] if "seconds" in one]
        plans = [planner.plan_like(problem, target, one["schedule"], one["config"]) for one in timed]
        pairs = [(plan, one["seconds"]) for plan, one in zip(plans, timed, strict=True) if plan]
        if len(pairs) > 1 and plans[0] and timed[0] == row["candidates"][0]:
            layer = f"{row['op']} {report.shape(row['shape'])}"
            yield Race(layer, f"{layer} {row['pass']}", *zip(*pairs, strict=True))


def todays(target: Target) -> Constants:
    return {name: getattr(target, name) for name in RATES} | asdict(cost.MODEL)


def modelled(races: Sequence[Race], target: Target, constants: Constants) -> list[list[float]]:
    target = replace(target, **{name: constants[name] for name in RATES})
    model = cost.Model(**{name: value for name, value in constants.items() if name not in RATES})
    return [[cost.plan_seconds(plan, target, model) for plan in race.plans] for race in races]


def fit(races: Sequence[Race], target: Target) -> Constants:
    """Least squares, on the logarithms of both times and constants, by damped Gauss-Newton steps."""
    start = todays(target)

    def constants(moves: numpy.ndarray) -> Constants:
        return {name: value * math.exp(move) for (name, value), move in zip(start.items(), moves, strict=True)}

    def errors(moves: numpy.ndarray) -> numpy.ndarray:
        parts = [_CAUTION * math.sqrt(len(races)) * moves]
        for race, times in zip(races, modelled(races, target, constants(moves)), strict=True):
            wrong = numpy.log(numpy.divide(times, race.seconds))
            parts.append((wrong.mean() + _RANKING * (wrong - wrong.mean())) / math.sqrt(len(wrong)))
        return numpy.concatenate(parts)

    moves = numpy.zeros(len(start))
    for _ in range(_STEPS):
        now = errors(moves)
        slopes = numpy.stack([(errors(moves + nudge) - now) / _NUDGE for nudge in _NUDGE * numpy.eye(len(start))], 1)
        step = numpy.linalg.lstsq(slopes, -now, rcond=None)[0].clip(-1, 1)
        tried = (moves + share * step for share in (1, 0.5, 0.2, 0.05, 0))
        moves = min(tried, key=lambda one: float(numpy.linalg.norm(errors(one))))
    return constants(moves)


def _choices(races: Sequence[Race], times: Sequence[Sequence[float]]) -> list[int]:
    return [
        min(range(len(row)), key=lambda index: (race.plans[index].needs_timing, row[index]))
        for race, row in zip(races, times, strict=True)
    ]


def _score(name: str, races: Sequence[Race], times: Sequence[Sequence[float]], choices: Sequence[int]) -> list[object]:
    losses = [race.loss(choice) for race, choice in zip(races, choices, strict=True)]
    lost = [loss for loss in losses if loss > NOISE]
    chosen = sum(race.seconds[choice] for race, choice in zip(races, choices, strict=True))
    errors = [
        abs(math.log(guess / seconds))
        for race, row in zip(races, times, strict=True)
        for guess, seconds in zip(row, race.seconds, strict=True)
    ]
    shares = (
        1 - len(lost) / len(losses),
        statistics.median(lost or [0]),
        max(losses),
        chosen / sum(min(race.seconds) for race in races) - 1,
        math.exp(statistics.median(errors)) - 1,
    )
    return [name, len(races), *(f"{share:.0%}" for share in shares)]


def lines(races: Sequence[Race], target: Target) -> list[str]:
    start, fitted = todays(target), fit(races, target)
    now, then = modelled(races, target, start), modelled(races, target, fitted)
    rows = [_score("today", races, now, [0] * len(races)), _score("fitted", races, then, _choices(races, then))]
    # A fit flatters itself. Here each half of the layers is judged by a fit to the other half.
    if len(layers := list(dict.fromkeys(race.layer for race in races))) > 1:
        one, other = ([race for race in races if race.layer in layers[half::2]] for half in (0, 1))
        unseen = modelled(one, target, fit(other, target)) + modelled(other, target, fit(one, target))
        rows.append(_score("fitted, on unseen layers", one + other, unseen, _choices(one + other, unseen)))
    header = (
        "first choice",
        ">races",
        ">won",
        ">else lost (median)",
        ">at worst",
        ">time lost in all",
        ">model's error",
    )
    worst = [
        (race.name, race.plans[0].schedule, f"{race.loss(0):.0%}", winner.schedule, report.config(winner.config))
        for race in sorted(races, key=lambda race: -race.loss(0))[:10]
        if race.loss(0) > NOISE and (winner := race.plans[race.seconds.index(min(race.seconds))])
    ]
    ratios = defaultdict(list)
    for race, row in zip(races, then, strict=True):
        for plan, seconds, guess in zip(race.plans, race.seconds, row, strict=True):
            ratios[plan.schedule].append(seconds / guess)
    return [
        *report.table(header, rows),
        f"A choice within {NOISE:.0%} of the fastest counts as won.\n",
        *(report.table(("largest losses", "chose", ">lost", "to", ""), worst) if worst else ()),
        "",
        *report.table(
            ("schedule", ">plans", ">measured over fitted"),
            [(name, len(some), f"{statistics.median(some):.2f}") for name, some in sorted(ratios.items())],
        ),
        "",
        *report.table(
            ("constant", ">today", ">fitted"), [(key, f"{start[key]:.3g}", f"{fitted[key]:.3g}") for key in start]
        ),
        "The rates belong in codegen/planning/target.py, and the others in codegen/planning/cost.py.",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", nargs="?", type=Path, default=Path("reports/gpu.json"))
    path = parser.parse_args().report
    try:
        races, target, device = read(path)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, SpecError) as error:
        remedy = "Give a report of `make gpu` that reached the workloads, or a bench.json."
        print(f"{path} cannot be fitted ({type(error).__name__}: {error}). {remedy}", file=sys.stderr)
        return 2
    print(f"Timed on {report.printable(device)}.\n", *lines(races, target), sep="\n")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
