"""The stages of `make gpu`, their items by name, and the plans that each item launches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from convgen.codegen import planner
from convgen.codegen.planning.plan import Plan
from convgen.codegen.planning.problem import Problem
from convgen.codegen.planning.target import Target
from convgen.codegen.schedules.sparse import building
from convgen.codegen.specs import specfile
from convgen.codegen.step import Step, steps
from convgen.tools import samples
from tests import covering, random_specs

ROOT = Path(__file__).resolve().parents[2]
MODELS = ("resnet50", "convnext", "efficientnet", "decoder")  # of examples/models.py
# Those that `make traffic` counts, and a decoder that needs no other library.
FUSED_MODELS = ("resnet50", "decoder", "efficientnet", "convnext", "stable_diffusion_decoder", "video_decoder")
_UNTRIED = ("test_leaving", "test_standalone", "test_causal_conv1d")  # these have parts that only a GPU can run
SEEDS_PER_KIND = 2
SANITIZER_ITEMS = 4


@dataclass(frozen=True)
class Stage:
    name: str
    items: Sequence[str]
    item_seconds: float  # past this, an item counts as hung. Its binaries are built before it starts
    is_timed: bool = False  # so its items have the GPU to themselves
    times_the_host: bool = False  # so nothing may compile meanwhile


def stages(on_gpu: bool) -> list[Stage]:
    kinds = (*random_specs.KINDS, *random_specs.POOLS)
    values = [
        *(f"family/{name}" for name in families()),
        *(f"sanitizer/{index}" for index in range(SANITIZER_ITEMS)),
        *(f"layer/{name}" for name in workloads()),
        *(f"ragged/{kind}/{seed}" for seed in range(SEEDS_PER_KIND) for kind in kinds),
    ]
    # These need a network, or take minutes for each test.
    tests = [path.relative_to(ROOT) for path in sorted(ROOT.glob("tests/**/test_*.py"))]
    tests = [path for path in tests if path.parts[1] not in ("install", "models")]
    whole = [*(f"step/{name}" for name in MODELS), "sparse/minkunet"] if on_gpu else ["step/small"]
    tests.sort(key=lambda path: path.stem not in _UNTRIED)
    return [
        Stage("limits", ["limits"], 120, is_timed=True, times_the_host=True),
        Stage("values", values, 240),
        Stage("workloads", [f"bench/{name}" for name in workloads()], 120, is_timed=True),
        Stage("steps", whole, 400, True, True),
        Stage("fusion", [f"fused/{name}" for name in (FUSED_MODELS if on_gpu else ["small"])], 560, True, True),
        Stage("tests", [f"test/{path}" for path in tests], 0),
    ]


def extra_stage() -> Stage:
    """Only on request, as Inductor's autotuning takes minutes."""
    return Stage("inductor", [f"bench_inductor/{name}" for name in workloads()], 480, is_timed=True)


@cache
def workloads() -> dict[str, Step]:
    """Classes take turns, so that a run that is cut short has seen some of each."""
    files = [ROOT / "benchmarks" / f"{name}.toml" for name in ("workloads", "sparse_workloads", "sequence_workloads")]
    found = {str(spec.name): steps(spec)[0] for file in files for spec in specfile.load(file)}
    classes = [name.partition("_")[0] for name in found]
    ranks = {name: classes[:index].count(classes[index]) for index, name in enumerate(found)}
    return {name: found[name] for name in sorted(found, key=ranks.__getitem__)}


def workload(name: str, on_gpu: bool) -> Step:
    step = workloads()[name]
    return step if on_gpu else samples.shrunken(step.spec, step.shape)


@cache
def families() -> dict[str, Step]:
    """Between them, they launch every template."""
    named = [
        *covering.COVER,
        *covering.SPARSE_COVER,
        *((step.spec.op, step) for step in covering.OTHERS),
    ]
    names = [name for name, _ in named]
    return {f"{name}_{names[:index].count(name)}": step for index, (name, step) in enumerate(named)}


def checked_step(item: str, on_gpu: bool) -> Step:
    """Of an item that checks values."""
    kind, _, name = item.partition("/")
    if kind == "ragged":
        family, seed = name.split("/")
        return random_specs.draw(int(seed), family)
    return families()[name] if kind == "family" else workload(name, on_gpu)


def checked_plans(item: str, problem: Problem, target: Target) -> list[Plan]:
    """A workload's candidates. A small layer is there for its borders, so it gets one plan of each schedule."""
    candidates = planner.candidates(problem, target)
    if item.startswith("layer/"):
        return list(candidates)
    others = [plan for plan in planner.plans(problem, target) if plan.main.programs < 10_000]
    # The last of a schedule is the one that splits furthest, and so launches its helpers.
    chosen = {plan.schedule: plan for plan in (others if item.startswith("family/") else [*others, *candidates[::-1]])}
    return [candidates[0], *(plan for plan in chosen.values() if plan != candidates[0])]


def sanitized(item: str) -> list[str]:
    """The items that run again under compute-sanitizer."""
    return [f"family/{name}" for name in families()][int(item.partition("/")[2]) :: SANITIZER_ITEMS]


def raced_problems(item: str, **changes: Any) -> list[Problem]:
    kind, _, name = item.partition("/")
    if kind == "step":  # stored, since finding them takes a step of the model
        specs = specfile.load(ROOT / "benchmarks" / "models" / f"{name}.toml")
    else:
        specs = [workloads()[name].spec] if kind.startswith("bench") else []
    layers = [step for spec in specs for step in steps(replace(spec, **changes))]
    return [problem for step in layers for _, problem in step.needed_problems()]


def plans(item: str, target: Target) -> list[Plan]:
    """What the item will launch on that GPU. Any other binary is compiled when it is met."""
    kind = item.partition("/")[0]
    if kind == "sanitizer":
        return [plan for one in sanitized(item) for plan in plans(one, target)]
    if kind not in ("family", "layer", "ragged"):
        # A GPU's group norm may give channels first, where the CPU that recorded the decoder's layers did not.
        layouts = [{}, {"layout": "channels_first", "weight_layout": "channels_last"}][: 1 + (item == "step/decoder")]
        problems = [problem for layout in layouts for problem in raced_problems(item, **layout)]
        found = [plan for problem in problems for plan in planner.candidates(problem, target)]
        return found + (_of_tables(workloads()[item.partition("/")[2]]) if kind.startswith("bench") else [])
    step = checked_step(item, on_gpu=True)
    found = [plan for name in step.spec.passes for plan in checked_plans(item, step.problem(name), target)]
    found += [plan for name in step.spec.passes if (plan := step.epilogue_grad(name, target))]
    return found + _of_tables(step)


def _of_tables(step: Step) -> list[Plan]:
    return building.for_window(step.spec.window.axes, step.spec.transposed) if step.spec.sparse else []
