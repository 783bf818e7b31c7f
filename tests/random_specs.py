"""Seeded random specs, each with one shape, drawn so that every schedule and every kind of border comes up."""

import math
import random

import convgen
from convgen.codegen.step import Step

KINDS = ("dense", "depthwise", "grouped", "pointwise", "patches", "band", "rolling", "stem", "single", "few")
POOLS = (
    "max_pool",
    "min_pool",
    "avg_pool",
    "sum_pool",
    "lp_pool",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "max_unpool",
)
_WORDS = ("valid", "same", "same_lower", "causal", "full", "half")


def draw(seed, kind=None, dims=None, dtypes=("float32", "float16", "bfloat16", "float64")):
    rng = random.Random(seed)
    if kind in POOLS:
        return _pool(rng, kind, dims or rng.choice((1, 2, 2, 3)), dtypes)
    while True:
        try:
            step = _attempt(
                rng, kind or rng.choice(KINDS), dims or (2 if kind == "rolling" else rng.choice((1, 2, 2, 3))), dtypes
            )
        except convgen.SpecError:
            continue
        # Large enough to have several tiles, small enough for the interpreter, and with some real cell in a window.
        positions = [shape[0] * math.prod(shape[2:]) for shape in (step.geometry.x, step.geometry.y)]
        if max(positions) <= 1500 and (max(positions) >= 70 or kind in (None, "single")) and _reads_input(step):
            return step


def _reads_input(step):
    geometry = step.geometry
    return all(
        any(
            0 <= out * axis.stride + tap * axis.dilation - pad[0] < size
            for out in range(outputs)
            for tap in range(axis.size)
        )
        for axis, pad, size, outputs in zip(
            geometry.window.axes, geometry.pads, geometry.x[2:], geometry.y[2:], strict=True
        )
    )


def _attempt(rng, kind, dims, dtypes):
    def each(*options):
        return [rng.choice(options) for _ in range(dims)]

    op = rng.choice(("conv", "conv", "conv_transpose"))
    kernel = each(1, 2, 3, 3, 4, 5) if dims < 3 else each(1, 2, 3) if dims < 5 else each(1, 1, 2)
    stride = each(1, 1, 2, 3) if dims < 4 and rng.random() < 0.6 else each(1, 1, 1, 2) if dims > 3 else [1] * dims
    dilation = each(1, 1, 1, 2, 3)
    padding = [rng.choice((0, 0, 1, 2, *_WORDS, (rng.randint(-1, 3), rng.randint(-1, 3)))) for _ in range(dims)]
    sizes = [rng.randint(1, (150, 15, 7, 4, 3, 3)[dims - 1]) for _ in range(dims)]
    groups, ins, outs = rng.choice((1, 1, 2)), rng.choice((3, 16, 24, 32, 64, 72)), rng.choice((5, 16, 32, 40, 64, 136))
    if kind in ("depthwise", "band"):
        groups = rng.choice((1, 3, 8, 24) if kind == "depthwise" else (1, 3))
        ins, outs = rng.choice(((1, 1), (1, 1), (1, 1), (1, 2), (3, 1)))
    if kind == "grouped":
        groups, ins, outs = rng.choice((2, 4, 6)), rng.choice((2, 4, 8)), rng.choice((2, 4, 8))
    if kind == "pointwise":
        kernel, stride, dilation, padding = [1] * dims, [1] * dims, [1] * dims, [0] * dims
    if kind == "patches":
        groups, kernel[-1], dilation[-1], padding[-1] = 1, rng.choice((2, 4)), 1, 0
        stride[-1], ins = kernel[-1], rng.choice((3, 8))
    if kind == "stem":
        groups, ins, outs = (1, 3, 16) if op == "conv" else (1, 16, 3)
        kernel[-1], stride[-1], dilation[-1], padding[-1] = rng.choice((3, 4, 7)), 2, 1, rng.choice((0, 1, 3))
    if kind == "few":
        groups, (ins, outs) = 1, rng.sample([rng.choice((1, 2, 3, 4, 7)), rng.choice((16, 20, 32))], 2)
        kernel = each(*[(10, 13, 16), (3, 4, 5, 7), (2, 3, 3), (1, 2, 2)][min(dims, 4) - 1])
        stride[0] = stride[-1] = rng.choice((1, 1, 1, stride[0]))
        stride[rng.choice((0, -1))] = 1
    if kind == "band":
        kernel[-1], stride[-1], dilation[-1] = rng.choice((5, 8, 13, 31)), 1, 1
        sizes[-1] = rng.choice((7, 12, 16, 28, 40, 72))
    if kind == "rolling" and dims == 2:
        kernel, stride, dilation = rng.choice(([7, 7], [7, 9], [13, 4], [2, 27], [19, 3])), [1, 1], [1, 1]
        groups, ins, outs, sizes = rng.choice((8, 16)), 1, 1, [rng.choice((3, 7, 14, 20, 30)) for _ in sizes]
        dtypes = [name for name in dtypes if name.endswith("16")] or dtypes
    if kind == "single":
        kernel[0], stride[0], dilation[0], padding[0] = rng.choice((4, 9)), 1, 1, 0
        sizes[0] = kernel[0] if op == "conv" else 1
        groups, ins, outs = rng.choice(((1, 16, 8), (4, 1, 2)))
    elif kind in ("patches", "stem") or rng.random() < 0.3:
        sizes[-1] += -sizes[-1] % 4

    options = {}
    if op == "conv" and rng.random() < 0.3 and kind != "rolling":
        options["padding_mode"] = each("zeros", "reflect", "replicate", "circular")
    if op == "conv_transpose" and rng.random() < 0.4:
        options["output_padding"] = [rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    shape = (rng.randint(1, 3), groups * ins, *sizes)
    spec = convgen.Spec(
        op,
        dims=dims,
        kernel_size=kernel,
        stride=stride,
        dilation=dilation,
        padding=padding,
        groups=groups,
        out_channels=groups * outs,
        in_channels=groups * ins,
        flip=rng.random() < 0.25,
        bias=rng.random() < 0.4,
        residual=rng.random() < 0.2,
        activation=rng.choice((None, None, None, "silu")),
        dtype=rng.choice(dtypes),
        layout=rng.choice(("channels_first", "channels_last")),
        shapes=[shape],
        **options,
    )
    return Step(spec, shape)


def _pool(rng, op, dims, dtypes):
    def each(*options):
        return [rng.choice(options) for _ in range(dims)]

    while True:
        sizes = [rng.randint(1, (90, 14, 6, 4, 3, 3)[dims - 1]) for _ in range(dims)]
        sizes[-1] += -sizes[-1] % rng.choice((1, 4, 8 if dims < 4 else 1))
        if op.startswith("adaptive") or op == "max_unpool":
            keys = {"output_size": [1] * dims if rng.random() < 0.3 else [rng.randint(1, size + 2) for size in sizes]}
        else:
            keys = {
                "kernel_size": each(1, 2, 2, 3, 3, 4) if dims < 4 else each(1, 2),
                "stride": rng.choice((None, each(1, 2, 2, 3), each(1, 2))),
                "dilation": each(1, 1, 1, 2),
                "padding": [rng.choice((0, 0, 0, 1, *_WORDS, (rng.randint(-2, 4), rng.randint(-2, 4)))) for _ in sizes],
                "ceil_mode": rng.random() < 0.4,
            }
            shape = rng.random()
            if shape < 0.2 and dims < 4:  # too wide for registers
                keys["stride"] = [*each(1, 2)[1:], 9]
                keys["kernel_size"][-1], sizes[-1] = rng.choice((4, 9, 12)), sizes[-1] + 12
            elif shape < 0.3:
                keys |= {"kernel_size": list(sizes), "dilation": 1, "padding": 0}
            elif shape < 0.5:
                keys |= {"dilation": 1, "padding": [rng.randint(0, size // 2) for size in keys["kernel_size"]]}
        if op in ("max_pool", "min_pool", "adaptive_max_pool"):
            keys["return_indices"] = rng.random() < 0.5
        if op == "avg_pool":
            keys |= {"count_include_pad": rng.random() < 0.5, "divisor_override": rng.choice((None, None, None, 5))}
        if op == "lp_pool":
            keys["p"] = rng.choice((1, 2, 3, 1.5, 0.5))
        shape = (rng.randint(1, 3), rng.choice((1, 3, 8, 24) if dims < 5 else (1, 2)), *sizes)
        layout = rng.choice(("channels_first", "channels_last"))
        try:
            step = Step(
                convgen.Spec(op, dims=dims, dtype=rng.choice(dtypes), layout=layout, shapes=[shape], **keys), shape
            )
        except convgen.SpecError:
            continue
        if math.prod(step.geometry.y) <= 20_000 and math.prod(step.geometry.y) * step.spec.window.taps <= 100_000:
            return step
