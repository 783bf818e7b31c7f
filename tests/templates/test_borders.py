"""Kernels that leave out padding or treat it apart, on random paddings, sizes and fused keys."""

import random
from dataclasses import replace

import pytest

from convgen import SpecError
from convgen.codegen import planner
from convgen.codegen.planning.target import TARGETS
from convgen.codegen.specs.ops import PASSES
from convgen.runtime.gpu import device
from convgen.tools import hazards
from tests.covering import AROUND, FUSED
from tests.support import DEVICE
from tests.templates import test_fused_values
from tests.templates.test_compiling import assert_compile
from tests.templates.test_values import check_plans, layer

pytestmark = pytest.mark.usefixtures("checked")

MODES = ("zeros", "reflect", "replicate", "circular")


def window(rng, kernel, modes=MODES):
    def padding(taps):
        return rng.choice(("same", "causal", "valid", (rng.randint(-1, taps + 1), rng.randint(-1, taps + 1))))

    return {
        "padding": [padding(taps) for taps in kernel],
        "padding_mode": [rng.choice(modes) for _ in kernel],
        "flip": rng.random() < 0.3,
        "bias": rng.random() < 0.5,
    }


def middling_depthwise(rng):
    kernel, channels = rng.choice(((5, 5), (4, 7), (9, 3), (3, 3, 3), (2, 5, 3))), rng.choice((3, 6, 8, 20))
    shape = (
        rng.randint(1, 2),
        channels,
        *(rng.randint(2, 4) for _ in kernel[2:]),
        rng.randint(1, 12),
        rng.randint(1, 16),
    )
    steps = {
        rng.choice(("stride", "dilation")): [*(rng.choice((1, 1, 2)) for _ in kernel[2:]), 1, rng.choice((1, 1, 1, 2))]
    }
    keys = window(rng, kernel, rng.choice((MODES, MODES[:1]))) | steps | {"dtype": rng.choice(("float16", "float32"))}
    return layer(shape, channels, kernel, groups=channels, **keys)


def large_depthwise(rng):
    kernel, channels = (rng.randint(11, 14), rng.choice((11, 12, 19))), rng.randint(1, 2)
    shape = (rng.choice((1, 3, 16, 21)), channels, rng.randint(1, 22), rng.choice((5, 14, 16, 24, 37)))
    layout = rng.choice(("channels_first", "channels_last"))
    return layer(shape, channels, kernel, layout, groups=channels, **window(rng, kernel, MODES[:1]))


def last_layer(rng):
    kernel = rng.choice(((7,), (3, 3), (1, 4), (5, 2), (3, 2, 3), (2, 1, 2, 2)))
    shape = (rng.randint(1, 3), rng.choice((8, 20, 72)), *(rng.randint(2, 200 // len(kernel) ** 3 + 3) for _ in kernel))
    keys = window(rng, kernel) | {"dilation": [rng.choice((1, 1, 2)) for _ in kernel]}
    keys |= {"dtype": rng.choice(("float16", "float16", "float32"))}
    return layer(shape, rng.choice((1, 2, 3)), kernel, rng.choice(("channels_first", "channels_last")), **keys)


# How to draw a layer, and which of its plans are meant.
FAMILIES = {
    "sliding": (middling_depthwise, lambda plan: plan.schedule == "sliding"),
    "columns": (middling_depthwise, lambda plan: "COLUMNS" in plan.config),
    "stacked": (large_depthwise, lambda plan: plan.schedule == "banded_stacked"),
    "edges": (last_layer, lambda plan: plan.schedule == "widening"),
}


def meant(family, problem, target):
    return [plan for plan in planner.plans(problem, target) if FAMILIES[family][1](plan)]


def draw(family, seed, target, **keys):
    """A layer that has such plans."""
    rng = random.Random(seed)
    for _ in range(200):
        try:
            step = FAMILIES[family][0](rng)
            step = replace(step, spec=replace(step.spec, **keys))
            if any(meant(family, step.problem(name), target) for name in PASSES):
                return step
        except SpecError:
            continue
    raise AssertionError(f"{family} takes no layer with {keys}")


def seeds(often, count):
    return [pytest.param(seed, marks=() if seed < often else pytest.mark.long) for seed in range(count)]


@pytest.mark.parametrize("seed", seeds(1, 30))
@pytest.mark.parametrize("family", FAMILIES)
def test_any_padding_gives_the_references_values(family, seed):
    rng = random.Random(seed)
    target = replace(device.device_for(DEVICE).target, multiprocessors=rng.choice((1, 2, 6)))

    def choose(problem):
        plans = meant(family, problem, target)
        return plans and [rng.choice(plans)]

    is_fused = seed % 3 == 2 and family != "columns"
    keys = FUSED if is_fused else {"op": "conv_transpose"} if seed % 6 == 1 else {}
    check_plans(draw(family, seed, target, **keys), choose)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_route_around_them(monkeypatch, family, around, seed):
    target, plans = device.device_for(DEVICE).target, planner.plans
    step = draw(family, seed, target)
    monkeypatch.setattr(planner, "plans", lambda *given: filter(FAMILIES[family][1], plans(*given)))
    test_fused_values.check(replace(step, spec=replace(step.spec, **AROUND[around])))


@pytest.mark.long
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("family", FAMILIES)
def test_they_compile_with_no_hazard(compiler, family, seed):
    rng, target = random.Random(seed), TARGETS["sm_90" if seed < 5 else ("sm_80", "sm_100", "gfx942")[seed - 5]]
    step = draw(family, seed, target, **(FUSED if seed == 2 else {}))
    plans = [rng.choice(found) for name in PASSES if (found := meant(family, step.problem(name), target))]
    for binaries in assert_compile(compiler, plans, target):
        assert target.name != "sm_90" or not any(hazards.read(one.code) for one in binaries if one.tensor_cores)
