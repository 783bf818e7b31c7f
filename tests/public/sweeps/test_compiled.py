"""What Inductor makes of PyTorch's operators, as convgen hands them over, is what they give without it."""

import random

import pytest
import torch

from convgen.tools import samples
from tests import cases, random_specs
from tests.cases import Case
from tests.support import DEVICE, tensor

OPS = (*random_specs.POOLS, "dense", "depthwise")


@pytest.fixture(autouse=True)
def on_torch(monkeypatch):
    monkeypatch.setenv("CONVGEN_BACKEND", "torch")
    torch.compiler.reset()


def plain_pool(op, rng, dims):
    """One that PyTorch has an operator for, with a window on either side of the size that Inductor unrolls."""
    kernel = [rng.choice([(2, 3, 9, 30), (2, 3, 5, 6, 7), (1, 2, 3, 4)][dims - 1]) for _ in range(dims)]
    if op.startswith("adaptive"):
        options = {"output_size": [rng.randint(1, 3) for _ in kernel]}
        sizes = [
            size * count + rng.choice((0, 0, 1)) for size, count in zip(kernel, options["output_size"], strict=True)
        ]
    else:
        sizes = [size * rng.randint(1, 2) + rng.randint(0, 3) for size in kernel]
        options = {"kernel_size": kernel, "stride": rng.choice((None, 1, 2)), "ceil_mode": rng.random() < 0.5}
        options["padding"] = rng.choice((0, [size // 2 for size in kernel], "same"))
    if "max" in op or "min" in op:
        options["return_indices"] = rng.random() < 0.4
    if op == "avg_pool":
        options["count_include_pad"] = rng.random() < 0.7
    dtype = rng.choice((torch.float32, torch.float32, torch.bfloat16, torch.float64))
    return Case(op, {"x": tensor(rng.randint(1, 2), rng.choice((1, 3, 17)), *sizes, dtype=dtype)}, options)


def draw(seed, dims=None):
    rng, op = random.Random(seed), OPS[seed % len(OPS)]
    torch.manual_seed(seed)
    if op.endswith("_pool") and rng.random() < 0.75:
        return cases.in_odd_layouts(plain_pool(op, rng, dims or rng.choice((1, 2, 2, 2, 3, 3))), rng)
    step = random_specs.draw(seed, op, dims or rng.choice((1, 2, 2, 3, 4)))
    return cases.in_odd_layouts(cases.of_step(step, seed), rng)


def with_special_values(case):
    """Ties, NaN and windows of only infinities for a pool that chooses, and powers out of range for an Lp pool."""
    x = case.tensors["x"].clone() if 0 in case.tensors["x"].stride() else case.tensors["x"]
    x = x.new_empty_strided(x.shape, x.stride()).copy_(x)
    if case.op == "lp_pool":
        x *= torch.finfo(x.dtype).max ** 0.6
    elif case.op.endswith(("max_pool", "min_pool")):
        x.round_().masked_fill_(torch.rand(x.shape, device=DEVICE) < 0.1, torch.nan)
        x[0, 0] = torch.inf if "min" in case.op else -torch.inf
    return case.with_tensors(x=x)


def check(drawn, training=True, **keys):
    """All in one graph, since each compilation costs seconds."""

    def run(everything):
        return [case.run(tensors) for case, tensors in zip(drawn, everything, strict=True)]

    compiled = torch.compile(run, fullgraph=True, **keys)
    for batch in (drawn, list(map(with_special_values, drawn))):
        leaves = [case.leaves() if training else case.tensors for case in batch]
        eager, returned = run(leaves), compiled(leaves)
        results = list(map(samples.result, returned))
        grads = [torch.randn_like(result) for result in results]
        if training:
            torch.autograd.backward(results, grads)
        for case, tensors, one, result, grad, plain in zip(batch, leaves, returned, results, grads, eager, strict=True):
            got = {"result": result.detach()} | ({} if one is result else {"indices": one[1]})
            got |= {name: leaf.grad for name, leaf in tensors.items() if leaf.requires_grad}
            cases.assert_same(got, {name: value for name, value in case.expected(grad).items() if name in got}, case)
            strides = zip(result.shape, result.stride(), samples.result(plain).stride(), strict=True)
            assert all(size == 1 or own == other for size, own, other in strides), case


@pytest.mark.long
def test_pools_that_inductor_gets_wrong():
    check(
        [
            Case("min_pool", {"x": tensor(2, 2, 12, 12).transpose(2, 3)}, {"kernel_size": 6}),
            Case("adaptive_max_pool", {"x": tensor(1, 3, 4, 4, 6, channels_last=True)}, {"output_size": (2, 2, 3)}),
            Case("avg_pool", {"x": tensor(1, 1, 5)}, {"kernel_size": 2, "ceil_mode": True}),
            Case("avg_pool", {"x": tensor(1, 1, 6)}, {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
            Case("max_pool", {"x": tensor(1, 3, 7, 7)}, {"kernel_size": 3, "stride": 2, "padding": 1}),
        ]
    )


def test_a_few():
    """`test_known_values.py` compiles a min, an average and an adaptive max."""
    check([draw(OPS.index(op), 2) for op in ("max_pool", "lp_pool", "adaptive_avg_pool", "max_unpool", "dense")])


@pytest.mark.long
@pytest.mark.parametrize("batch", range(1, 8))
def test_many_more(batch, monkeypatch):
    mode = ("training", "training", "inference", "dynamic", "training", "after a lost race", "training")[batch % 7]
    drawn = [draw(seed) for seed in range(batch * len(OPS), (batch + 1) * len(OPS))]
    monkeypatch.setenv("CONVGEN_BACKEND", "auto" if mode == "after a lost race" else "torch")
    with cases.losing_every_race(mode == "after a lost race"):
        check(drawn, mode != "inference", dynamic=mode == "dynamic")
