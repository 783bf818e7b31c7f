"""One of several processes on loopback. Run as: shards.py RANK RANKS STORE_FILE SEEDS."""

import copy
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor

import convgen
from tests.public.pieces import cases


def spread(tensor, mesh, placements=None):
    return distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None).requires_grad_()


def whole(results):
    return [one.full_tensor() for one in results]


def check_random_op(seed, mesh, axes):
    """`axes` has the one that each axis of the mesh splits."""
    case = cases.draw(seed, causal=False)
    places = [Shard(case.axis(axis)) for axis in axes]
    given = {name: spread(one, mesh, places if name == "x" else None) for name, one in case.tensors.items()}
    got = case(given)
    assert got[0].placements == tuple(places)
    with convgen.backend("torch"):
        expected = list(case(case.tensors))
    about = {"equal_nan": True, "msg": lambda text: f"seed {seed}, {case.op} {case.keys}: {text}"}
    torch.testing.assert_close(got := whole(got), expected, **about)
    grads = whole(cases.gradients(got, given.values())), list(cases.gradients(expected, case.tensors.values()))
    torch.testing.assert_close(*grads, **about)


def check_down_and_up(mesh, placements, compiles):
    torch.manual_seed(0)
    down = nn.Conv2d(2, 3, 3, 2, 1, padding_mode="reflect"), nn.SiLU(), nn.MaxPool2d(3, 2, 1)
    up = nn.Conv2d(3, 3, 3, padding=2, dilation=2, groups=3), nn.ConvTranspose2d(3, 2, 4, 2, 1)
    model = nn.Sequential(*down, *up).double()
    twin = distribute_module(convgen.convert(copy.deepcopy(model)), mesh)
    x = torch.randn(3, 2, 14, 3, dtype=torch.float64).to(memory_format=torch.channels_last).requires_grad_()
    split = spread(x, mesh, placements)

    def outcome(run, x):
        return (y := run(x)), *torch.autograd.grad(y.sin(), [x, *run.parameters()], torch.ones_like(y))

    with torch.profiler.profile() as profile, convgen.trace() as calls:
        got = outcome(twin, split)
    messages = {event.name.removeprefix("gloo:") for event in profile.events() if event.name.startswith("gloo:")}
    assert messages - {"all_reduce"} == {"all_to_all"}, messages  # PyTorch adds up the weights' gradients
    assert got[0].placements == split.placements and {call.backend for call in calls} == {"triton"}
    torch.testing.assert_close(whole(got), list(outcome(model, x)))
    if compiles:
        with convgen.backend("torch"):
            compiled = outcome(torch.compile(twin, backend="aot_eager", fullgraph=True), split)
        torch.testing.assert_close(whole(compiled), whole(got))


def check_refusals(mesh):
    x = spread(torch.randn(1, 2, 6, 6), mesh, [Shard(2)])
    weight = spread(torch.randn(2, 2, 3, 3), mesh, [Replicate()])
    with pytest.raises(convgen.SpecError, match="follow from the whole size"):
        convgen.adaptive_avg_pool(x, 1)
    with pytest.raises(convgen.SpecError, match="join the prefix"):
        convgen.conv(x, weight, padding="causal", prefix=spread(torch.randn(1, 2, 2, 6), mesh))
    with pytest.raises(convgen.SpecError, match="does not fit"):
        convgen.conv(x, weight, dilation=3)


def check_splits_without_halos(mesh):
    x, weight = torch.randn(1, 2, 7, 4, dtype=torch.float64), torch.randn(2, 2, 3, 3, dtype=torch.float64)
    for axis in (1, 2):
        got = convgen.conv(spread(x, mesh, [Shard(axis)] * mesh.ndim), spread(weight, mesh), padding=1)
        torch.testing.assert_close(got.full_tensor(), F.conv2d(x, weight, padding=1))


def check_a_rank_without_positions(mesh):
    """Whatever stood in for its operand, this epilogue would have no gradient there."""
    given = [torch.randn(shape, dtype=torch.float64) for shape in ((2, 2, 4, 3), (2, 2, 1, 1), (4, 1))]
    given = [one.requires_grad_() for one in given]
    split = [spread(given[0], mesh, [Shard(2)]), *(spread(one, mesh) for one in given[1:])]

    def outcome(x, weight, gate):
        return convgen.conv(x, weight, epilogue="y / (1 - gate) / gate", operands={"gate": gate})

    grads = cases.gradients([outcome(*split).full_tensor()], split), cases.gradients([outcome(*given)], given)
    torch.testing.assert_close(whole(grads[0]), list(grads[1]))


if __name__ == "__main__":
    torch.set_num_threads(1)
    rank, ranks, seeds = (int(sys.argv[index]) for index in (1, 2, 4))
    dist.init_process_group("gloo", f"file://{sys.argv[3]}", timedelta(minutes=3), world_size=ranks, rank=rank)
    mesh = init_device_mesh("cpu", (3,) if ranks == 3 else (2, ranks // 2))
    splits = [(2,), (3,)] if ranks == 3 else [(0, 2), (2, 3), (3, 0)]
    with convgen.backend("torch"):
        for seed in range(seeds):
            check_random_op(seed, mesh, splits[seed % len(splits)])
        check_splits_without_halos(mesh)
    check_down_and_up(mesh, [Shard(axis) for axis in splits[0]], compiles=ranks == 3)
    if ranks == 3:
        check_refusals(mesh)
        check_a_rank_without_positions(mesh)
    dist.destroy_process_group()
    print("done")
