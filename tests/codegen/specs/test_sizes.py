"""Formulas in sizes give what the same arithmetic gives on numbers."""

import math
import operator
import random

import pytest

from convgen.codegen.schedules.base import cdiv
from convgen.codegen.specs import sizes
from convgen.codegen.specs.sizes import Size, at_least

STEPS = [operator.add, operator.sub, operator.mul, at_least]
DIVISIONS = [operator.floordiv, operator.mod, cdiv]


@pytest.mark.parametrize("seed", range(4))
def test_random_arithmetic_prints_and_evaluates_to_the_same_number(seed):
    rng = random.Random(seed)
    for _ in range(150):
        given = {name: rng.randint(1, 40) for name in "nhw"}
        positive = [(Size.named(name, 57), value) for name, value in given.items()] + [(k, k) for k in (1, 2, 3, 8)]
        positive += [
            (first[0] * second[0] + 2, first[1] * second[1] + 2) for first, second in [rng.sample(positive, 2)]
        ]
        pairs = list(positive)
        for _ in range(6):
            step = rng.choice(STEPS + DIVISIONS)
            first, second = rng.choice(pairs), rng.choice(positive if step in DIVISIONS else pairs)
            pairs.append((step(first[0], second[0]), step(first[1], second[1])))
        names = {pairs[-4][0]: "known"} if isinstance(pairs[-4][0], Size) else {}
        formula, expected = pairs[-1]
        assert sizes.value(formula, given) == expected
        assert eval(sizes.text(formula, names), {"cdiv": cdiv, "known": pairs[-4][1], **given}) == expected
        assert expected % (math.gcd(formula) or 1) == 0


def test_a_question_gets_the_answer_for_a_size_with_no_special_property():
    h, w = Size.named("h", 64), Size.named("w", 64)
    assert h != w and h % 8 and h % 8 > 0 and (8 * h) % 4 == 0 and math.gcd(8, 12 * h * w) == 4
    assert (h + 1) % 2 == (h + 3) % 2 and (h - 2) * 8 * w // w == 8 * h - 16
