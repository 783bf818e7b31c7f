"""16-bit results and gradients are rounded once: long sums, short axes and epilogues that cancel, against float64."""

import math
import random

import pytest
import torch

import convgen
from tests import cases
from tests.cases import Case
from tests.support import tensor


def convolution(rng, kind, dtype):
    dims = rng.choice((1, 2, 3, 3, 4) if kind == "short axes" else (1, 2))
    op, groups, ins, outs, batch = rng.choice(("conv", "conv", "conv_transpose")), 1, 16, 16, 2
    kernel = [rng.choice((1, 2, 3, 3, 5) if dims < 4 else (1, 2, 3)) for _ in range(dims)]
    sizes = [rng.randint(4, 8) for _ in kernel]
    options = {"stride": [rng.choice((1, 1, 1, 2)) for _ in kernel], "padding": rng.choice(("same", "full", "causal"))}
    if kind == "short axes":
        sizes = [rng.choice((1, 2, size if dims < 4 else 3)) for size in sizes]
        options["dilation"] = [rng.choice((1, 1, 1, 2)) for _ in kernel]
        groups, ins, outs = rng.choice(((1, 16, 16), (1, 3, 20), (16, 1, 1), (2, 8, 1)))
    elif kind == "wide window":
        kernel = [rng.randint(*[(280, 330), (17, 21)][dims - 1]) for _ in kernel]
        sizes, (groups, ins, outs), batch = [size + 3 for size in kernel], rng.choice(((1, 1, 2), (2, 1, 1))), 1
        options["padding"] = "same"
    elif kind == "fan-in":
        ins, outs, batch = rng.choice(((700, 2, 1), (2, 700, 1), (2, 2, 300)))
    elif kind == "wide padding":
        op, ins, outs = "conv", 2, 2
        options |= {
            "padding_mode": "replicate",
            "padding": [(rng.randint(*[(300, 900), (15, 30)][dims - 1]), 1)] * dims,
        }
    shape = (groups * ins, outs) if op == "conv_transpose" else (groups * outs, ins)
    tensors = {
        "x": tensor(batch, groups * ins, *sizes),
        "weight": tensor(*shape, *kernel),
        "bias": tensor(groups * outs),
    }
    tensors = {name: cases.positive(one).to(dtype) for name, one in tensors.items()}
    tensors["weight"] /= math.sqrt(ins * math.prod(kernel))
    case = Case(op, tensors, options | {"groups": groups})
    if kind == "epilogue":  # it leaves a hundredth of the sum, or less
        residual = -0.99 * case.refer(tensors)
        case = Case(op, tensors | {"residual": residual.to(dtype)}, case.options | {"activation": "silu"})
    return case


def pool(rng, op, dtype):
    dims = rng.choice((1, 2, 2, 3, 4))
    wide = [rng.randint(*[(280, 400), (17, 24), (7, 8), (4, 5)][dims - 1]) for _ in range(dims)]
    sizes = [rng.choice((1, 2, size, size + 3)) for size in wide]
    if op.startswith("adaptive"):
        sizes, wanted = rng.sample([[rng.randint(1, 2) for _ in wide], wide], 2)
        options = {"output_size": wanted}
    else:
        options = {"kernel_size": wide, "stride": 1, "padding": rng.choice(("half", "half", "full", "causal"))}
        options["padding"] = "half" if dims > 2 else options["padding"]
    return Case(op, {"x": cases.positive(tensor(1, rng.choice((1, 2)), *sizes, dtype=dtype))}, options)


CONVOLUTIONS = ("short axes", "wide window", "fan-in", "wide padding", "epilogue")
POOLS = ("max_pool", "min_pool", "avg_pool", "sum_pool", "lp_pool", "adaptive_avg_pool", "adaptive_max_pool")


def sweep(kind, seed):
    rng, dtype = random.Random(f"{kind} {seed}"), (torch.bfloat16, torch.float16)[seed % 3 == 2]
    torch.manual_seed(seed)
    while True:
        try:
            case = cases.in_odd_layouts((pool if kind in POOLS else convolution)(rng, kind, dtype), rng)
            case.run({name: one.to("meta") for name, one in case.tensors.items()})
        except convgen.SpecError:
            continue
        break
    if seed % 4 == 3 and not kind.startswith("adaptive"):
        case = cases.made_sparse(case, 0.8)
    case.check(lambda result: cases.positive(result) / 16)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", CONVOLUTIONS + POOLS)
def test_on_pytorchs_operators(kind, seed):
    with convgen.backend("torch"):
        sweep(kind, seed)


@pytest.mark.parametrize("kind", [*CONVOLUTIONS, "avg_pool", "adaptive_max_pool"])
def test_on_generated_kernels(kind):
    sweep(kind, 0)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4, 44))
@pytest.mark.parametrize("kind", CONVOLUTIONS + POOLS)
def test_many_more_on_pytorchs_operators(kind, seed):
    with convgen.backend("torch"):
        sweep(kind, seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", CONVOLUTIONS + POOLS)
def test_many_more_on_generated_kernels(kind, seed):
    sweep(kind, seed)
