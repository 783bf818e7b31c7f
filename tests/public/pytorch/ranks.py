"""One of two processes on loopback, or the helpers for one alone. Run as: ranks.py RANK STORE_FILE."""

import copy
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import convgen

STEPS = 6


def network():
    torch.manual_seed(0)
    stem = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1, padding_mode="replicate"), nn.SiLU(), nn.MaxPool2d(2))
    body = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.ReLU(), nn.ConvTranspose2d(4, 3, 2, 2))
    return nn.Sequential(stem, body, nn.AdaptiveAvgPool2d(1), nn.Flatten()).double()


def losses(model, share=slice(None), device="cpu"):
    """On one batch whose labels show in its values. `share` is this process's part of it."""
    labels = torch.arange(4) % 3
    images = torch.randn(4, 2, 4, 4, generator=torch.Generator().manual_seed(1)).double() + labels[:, None, None, None]
    optimiser, curve = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5), []
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss = F.cross_entropy(model(images[share].to(device)), labels[share].to(device))
        loss.backward()
        optimiser.step()
        curve.append(loss.detach())
    return torch.stack(curve)


def assert_follows(curve, calls, expected):
    assert expected[-1] < 0.97 * expected[0]
    torch.testing.assert_close(curve, expected, rtol=1e-10, atol=0)
    assert [call.backend for call in calls] == ["triton"] * 12 * STEPS


def train_in_parallel(rank, mesh):
    from torch.distributed.fsdp import fully_shard

    def sharded(model):
        for part in (model[0][0], model[1], model):
            fully_shard(part, mesh=mesh)
        return model

    expected, wrappers = losses(network()), (nn.parallel.DistributedDataParallel, sharded)
    for model in [wrap(convgen.convert(network())) for wrap in wrappers] + [convgen.convert(sharded(network()))]:
        with convgen.trace() as calls:
            curve = losses(model, slice(2 * rank, 2 * rank + 2))
        dist.all_reduce(curve)
        assert_follows(curve / 2, calls, expected)


def split_by_batch(mesh):
    from torch.distributed.tensor import Shard, distribute_module, distribute_tensor

    model = network()[:3]
    twin = distribute_module(convgen.convert(copy.deepcopy(model)), mesh)
    for batch, run in ((3, twin), (1, twin), (4, torch.compile(twin, backend="aot_eager", fullgraph=True))):
        x = torch.randn(batch, 2, 4, 4, dtype=torch.float64, requires_grad=True)  # the ranks' shares are unequal
        split = distribute_tensor(x.detach(), mesh, [Shard(0)]).requires_grad_()
        with convgen.trace() as calls:
            result = run(split)
            got = (result, *torch.autograd.grad(result.sin().sum(), [split, *twin.parameters()]))
        assert result.placements == (Shard(0),) and [call.backend for call in calls] == ["triton"] * 13
        expected = (result := model(x), *torch.autograd.grad(result.sin().sum(), [x, *model.parameters()]))
        torch.testing.assert_close([one.full_tensor() for one in got], list(expected))

    for x, words in (
        (split.redistribute(mesh, [Shard(1)]), "has all channels"),
        (split.to_local(), "is not a DTensor"),
    ):
        try:
            twin(x)
        except convgen.SpecError as error:
            assert words in str(error)
        else:
            raise AssertionError(words)


def moments_over_all_ranks(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def outcome(x, weight):
        _, *moments = convgen.conv(x.requires_grad_(), weight.requires_grad_(), channel_axis=-1, moments="batch")
        return [*moments, *torch.autograd.grad((moments[0].sin() * moments[1]).sum(), (x, weight))]

    for batch in (3, 1):
        x, weight = torch.randn(batch, 4, 2, dtype=torch.float64), torch.randn(3, 2, 1, dtype=torch.float64)
        got = outcome(distribute_tensor(x, mesh, [Shard(0)]), distribute_tensor(weight, mesh, [Replicate()]))
        torch.testing.assert_close([one.full_tensor() for one in got], outcome(x, weight))


if __name__ == "__main__":
    from torch.distributed.device_mesh import init_device_mesh

    torch.set_num_threads(1)
    rank = int(sys.argv[1])
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", timedelta(minutes=3), world_size=2, rank=rank)
    both = init_device_mesh("cpu", (2,))
    train_in_parallel(rank, both)
    split_by_batch(both)
    moments_over_all_ranks(both)
    dist.destroy_process_group()
    print("done")
