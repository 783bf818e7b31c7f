"""Specs for Hypothesis to draw: valid ones that the interpreter runs quickly, and anything at all."""

import math

from hypothesis import assume
from hypothesis import strategies as st

import convgen
from convgen.codegen.specs import padding
from convgen.codegen.specs.epilogue import ACTIVATIONS
from convgen.codegen.specs.ops import ALL_KEYS, KEYS, LAYOUTS, OPS
from convgen.codegen.specs.values import DTYPES
from convgen.codegen.step import step_of

CONVOLUTIONS = [op for op in OPS if "conv" in op]
LINEAR_POOLS = [op for op in OPS if "avg" in op or "sum" in op or "unpool" in op]
_CHANNELS = [(1, 1, 1), (1, 3, 5), (1, 16, 8), (1, 8, 24), (2, 3, 2), (4, 4, 4), (8, 1, 1), (3, 1, 2), (2, 3, 1)]


@st.composite
def steps(draw, ops=OPS, dtypes=tuple(DTYPES), linear=False):
    op, dims = draw(st.sampled_from(ops)), draw(st.sampled_from([1, 2, 1, 2, 2, 3, 3, 4, 5, 6]))

    def each(strategy):
        return st.lists(strategy, min_size=dims, max_size=dims)

    small, flag = (9, 5, 3, 2, 2, 2)[dims - 1], st.booleans()
    pad = st.one_of(
        st.integers(0, 2), st.sampled_from(padding.WORDS), st.tuples(st.integers(-2, 4), st.integers(-2, 4))
    )
    groups, ins, outs = draw(st.sampled_from(_CHANNELS))
    optional = {
        "stride": each(st.integers(1, min(small, 4))),
        "padding": each(pad),
        "dilation": each(st.integers(1, min(small, 3))),
        "padding_mode": each(st.sampled_from(padding.MODES)),
        "output_padding": each(st.integers(0, 1)),
        "prefix": st.integers(0, 2),
        "layout": st.sampled_from(LAYOUTS),
        "weight_layout": st.sampled_from(LAYOUTS),
        "sites": st.sampled_from(["window", "given", "input"]),
        "divisor_override": st.sampled_from([-2, 1, 7]),
        "p": st.sampled_from([1, 1.5, 3]),
        **dict.fromkeys(("flip", "ceil_mode", "count_include_pad", "return_indices"), flag),
        **({} if linear else {"bias": flag, "residual": flag, "activation": st.sampled_from(ACTIVATIONS)}),
    }
    keys = draw(st.fixed_dictionaries({}, optional={key: one for key, one in optional.items() if key in KEYS[op]}))
    keys["kernel_size" if "kernel_size" in KEYS[op] else "output_size"] = draw(each(st.integers(1, small)))
    keys |= {"groups": groups, "out_channels": groups * outs} if op in CONVOLUTIONS else {}
    shape = (draw(st.integers(1, 2)), groups * ins, *draw(each(st.integers(1, (70, 12, 5, 4, 3, 3)[dims - 1]))))
    keys |= {"rows": draw(st.integers(1, shape[0] * math.prod(shape[2:])))} if "rows" in KEYS[op] else {}
    try:
        step = step_of(convgen.Spec(op, dims=dims, dtype=draw(st.sampled_from(dtypes)), shapes=[shape], **keys), shape)
    except convgen.SpecError:
        assume(False)
    positions = max(sizes[0] * math.prod(sizes[2:]) for sizes in (step.geometry.x, step.geometry.y))
    assume(positions <= 600 and positions * step.spec.window.taps <= 5000)
    return step


_WORDS = [*OPS, *padding.WORDS, *padding.MODES, *ACTIVATIONS, *DTYPES, *LAYOUTS, "depthwise", "input", " SAME ", ""]
_NUMBERS = [0, 1, 2, 3, 4, 8, -1, 2**15 + 1, 2**20, 2**31 - 1, 2**31, 2**63 - 1, 10**400]
_atoms = st.one_of(st.sampled_from(_NUMBERS), st.sampled_from(_WORDS), st.booleans(), st.floats(), st.text(max_size=4))
in_files = st.recursive(_atoms, lambda inner: st.lists(inner, max_size=5), max_leaves=10)
in_python = st.recursive(
    st.one_of(_atoms, st.none(), st.sampled_from([10**400, b"3", 2j, range(1, 3), {1: 2}, {3}, object(), int])),
    lambda inner: st.one_of(st.lists(inner, max_size=5), st.tuples(inner, inner)),
    max_leaves=10,
)


@st.composite
def damaged_tables(draw, values):
    """A valid spec's table, with a few keys changed, added or taken out."""
    table = draw(steps()).spec.table()
    for key in draw(st.lists(st.sampled_from([*table, *KEYS[table["op"]], *ALL_KEYS]), min_size=1, max_size=3)):
        if draw(st.integers(0, 4)):
            table[key] = draw(values)
        else:
            table.pop(key, None)
    return table
