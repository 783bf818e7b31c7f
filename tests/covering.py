"""Small layers whose plans, between them, launch every template."""

from functools import cache

from convgen import Spec
from convgen.codegen import planner
from convgen.codegen.emit import kernel
from convgen.codegen.schedules.sparse import building, norms
from convgen.codegen.specs import specfile
from convgen.codegen.specs.epilogue_keys import AXES
from convgen.codegen.specs.ops import PASSES
from convgen.codegen.specs.window import Axis
from convgen.codegen.step import Step, kernels, step_of, steps
from tests.support import ROOT

_NORMS = [norms.Norm(96, "bfloat16", "float32", True, True), norms.Norm(5, "float32", None, False, True)]
# These belong to no pass of a spec. They find sites, build tables, and do a sparse batch norm.
AROUND_PASSES = [
    *building.for_window((Axis(3, 1, 1, 1),) * 3, transposed=False),
    *(make(3, "int32") for make in (building.keys, building.survey)),
    building.reach((Axis(2, 2),) * 3, transposed=True),
    *(plan for norm in _NORMS for plan in (norms.forward(norm, norm.affine), norms.backward(norm))),
]
TEMPLATES = {path.name.partition(".")[0] for path in kernel.TEMPLATES.glob("*/*.jinja")} - {
    plan.schedule for plan in AROUND_PASSES
}


@cache
def packages():
    """The kernels of each spec file here. Between them, they have every template."""
    files = [
        ROOT / "tests/fixtures/spec_format_1.toml",
        ROOT / "codegen/catalogue.toml",
        *ROOT.glob("benchmarks/*.toml"),
    ]
    return {file.name: {one for spec in specfile.load(file) for one in kernels(spec)} for file in files}


def templates_of(target):
    lacking = set() if target.tma else {"tma", "tma_weight"}
    return TEMPLATES - lacking - ({"rolling", "rolling_weight"} if target.amd else set())


def layer(shape, out, kernel, layout="channels_last", **keys):
    keys = {"dtype": "bfloat16", "padding": 1, **keys}
    return Step(Spec(dims=len(shape) - 2, out_channels=out, kernel_size=kernel, layout=layout, **keys), shape)


# A prologue with the operands of a group norm.
NORMED = {
    "prologue": "silu((x - mean) * scale + shift)",
    "operands": {"mean": ["batch", "channel"], "scale": ["batch", "channel"], "shift": "channel"},
}

EVERY_PASS = [
    (
        "gemm_folded",
        layer((2, 24, 9, 9), 24, 3, stride=2, padding_mode=("reflect", "zeros"), bias=True, activation="gelu"),
    ),
    ("tma", layer((2, 64, 8, 8), 64, 3, residual=True)),
    ("grouped", layer((2, 32, 20), 32, 3, "channels_first", groups=4, dtype="float16")),
    ("depthwise", layer((2, 16, 9, 9), 16, 3, groups=16, stride=2, bias=True)),
    ("gemm", layer((2, 64, 3, 4, 4), 64, 3, padding=("causal", 1, 1), prefix=1)),
    ("depthwise", layer((2, 16, 9), 16, 4, groups=16, padding="causal", prefix=True)),
    ("shifted", layer((2, 16, 9, 9), 3, (3, 4), bias=True, residual=True, flip=True)),
    ("widening", layer((2, 3, 6, 12), 16, 3, stride=2, bias=True)),
    ("narrowing", layer((2, 16, 3, 9), 3, 3, bias=True)),
    ("banded", layer((8, 2, 8, 16), 2, (3, 7), groups=2, bias=True)),
    ("rolling", layer((8, 8, 8, 16), 8, 7, groups=8, bias=True, activation="relu")),
    ("gemm", layer((2, 64, 4, 8), 64, 3, upsample=2, moments="instance", **NORMED)),
    ("matmul", layer((2, 64, 9, 9), 24, 1, padding=0, moments="batch", **NORMED)),
]
# These add one template each, so only that pass is compiled for every target.
ONE_PASS = [
    ("sliding", "forward", layer((2, 16, 9, 9), 16, 5, groups=16, bias=True)),
    ("banded_stacked", "grad_input", layer((8, 2, 16, 16), 2, 11, "channels_first", groups=2)),
    ("banded_stacked", "grad_weight", layer((8, 2, 16, 16), 2, 11, "channels_first", groups=2)),
    ("widening", "grad_input", layer((2, 16, 9, 9), 3, 3, padding_mode=("reflect", "replicate"))),
]
# Between them, the plans of these schedules launch every template.
COVER = [*EVERY_PASS, *dict.fromkeys((schedule, step) for schedule, _, step in ONE_PASS)]


POOLS = [
    Step(Spec("max_pool", dims=2, kernel_size=3, stride=2, padding=1, dtype="bfloat16"), (2, 3, 8, 16)),
    Step(Spec("adaptive_max_pool", dims=1, output_size=1, layout="channels_last"), (1, 8, 9000)),
    Step(Spec("adaptive_avg_pool", dims=2, output_size=3, dtype="float64"), (1, 2, 7, 7)),
    Step(Spec("max_unpool", dims=2, output_size=4, dtype="float16"), (1, 2, 2, 2)),
]


def sparse(op, channels, **keys):
    return steps(Spec(f"sparse_{op}", dims=2, kernel_size=3, in_channels=channels, rows=999, dtype="bfloat16", **keys))[
        0
    ]


SPARSE = [
    sparse("conv", 32, out_channels=32, bias=True, residual=True, activation="silu"),
    sparse("conv_transpose", 256, groups="depthwise"),
    sparse("max_pool", 8),
]
# These are not the first choice for so small a layer.
SPARSE_COVER = [
    ("sparse_stem", sparse("conv", 3, out_channels=32, bias=True)),
    ("sparse_split", sparse("conv", 256, out_channels=64, padding=1, sites="input", moments="batch")),
]


def sequence(shape, **keys):
    keys = {"kernel_size": 3, "padding": "causal", "groups": "depthwise", "dtype": "bfloat16", "bias": True} | keys
    return step_of(Spec(dims=1, **keys), shape)


SEQUENCES = [
    sequence((2, 5, 24), activation="silu", sequence_ids=True, prefix=True, return_prefix=True),
    sequence((3, 40, 2), layout="channels_last", state=4, state_slots=True),
]
OTHERS = POOLS + SPARSE + SEQUENCES


def covering_plans(target):
    yield from (planner.candidates(step.problem(name), target)[0] for step in OTHERS for name in step.spec.passes)
    for schedule, name, step in ONE_PASS:
        yield [plan for plan in planner.plans(step.problem(name), target) if plan.schedule == schedule][-1]
    for schedule, step in EVERY_PASS + SPARSE_COVER:
        for name in PASSES:
            plans = [plan for plan in planner.plans(step.problem(name), target) if plan.schedule == schedule]
            # The first does all that it can inside its kernel, and the last leaves the most to helpers.
            yield from filter(None, [*plans[: bool(step.spec.prologue)], *plans[-1:], step.epilogue_grad(name, target)])


# An epilogue with an operand of each kind, which no schedule knows of.
FUSED = {
    "epilogue": "silu(y * gain + sample) * gate + sin(place) * scale",
    "operands": {
        "gain": "channel",
        "sample": ["batch", "channel"],
        "gate": list(AXES),
        "place": "spatial",
        "scale": [],
    },
}

# What else a call can fuse. Each schedule does some of it in its kernel, and leaves the rest to helpers.
AROUND = {
    "a norm": NORMED | {"moments": "instance"},
    "a batch norm": {"prologue": "tanh(x * scale)", "operands": {"scale": "channel"}, "moments": "batch"},
    "a gate": {"prologue": "x * gate + place", "operands": {"gate": list(AXES), "place": ["batch", "spatial"]}},
    "an upsampling": {"upsample": 2},
    "another type": {"out_dtype": "float32", "activation": "tanh"},
}
