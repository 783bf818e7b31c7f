"""Two networks as programs write them for spconv. As a script, it trains both and saves what came out.

python spconv_networks.py real|ours STEPS DTYPE OUT.pt [CHECKPOINT.pt]
"""

import sys
from functools import partial

import numpy
import torch
from torch import nn

if sys.argv[1] == "ours":
    import convgen.compat.spconv

    convgen.compat.spconv.install()

import cumm.tensorview as tv
import spconv.pytorch as spconv
from spconv.utils import Point2VoxelCPU3d

from benchmarks import sparse_models

if sys.argv[1] == "real" and not torch.cuda.is_available():  # its backward pass asks for a stream that it never uses
    spconv.ops.get_current_stream = lambda: 0

STEPS, DTYPE = int(sys.argv[2]), getattr(torch, sys.argv[3])
norm = partial(nn.BatchNorm1d, eps=1e-3, momentum=0.01)


class Residual(spconv.SparseModule):
    def __init__(self, width, key):
        super().__init__()
        self.convs = nn.ModuleList(spconv.SubMConv3d(width, width, 3, 1, 1, bias=False, indice_key=key) for _ in "ab")
        self.norms = nn.ModuleList(norm(width) for _ in "ab")

    def forward(self, x):
        y = self.convs[0](x)
        y = self.convs[1](y.replace_feature(self.norms[0](y.features).relu()))
        return y.replace_feature((self.norms[1](y.features) + x.features).relu())


class Backbone(nn.Module):
    """A detector's: from voxels, over three steps down, to a map from above."""

    def __init__(self):
        super().__init__()
        layers = [spconv.SubMConv3d(4, 8, 3, padding=1, bias=False, indice_key="subm0"), norm(8), nn.ReLU()]
        for level, (inputs, outputs, padding) in enumerate(((8, 16, 1), (16, 16, 1), (16, 32, (0, 1, 1))), start=1):
            down = spconv.SparseConv3d(inputs, outputs, 3, 2, padding, bias=False, indice_key=f"down{level}")
            layers += [spconv.SparseSequential(down, norm(outputs), nn.ReLU()), Residual(outputs, f"subm{level}")]
        layers += [spconv.SparseConv3d(32, 32, (3, 1, 1), (2, 1, 1), bias=False), norm(32), nn.ReLU(inplace=True)]
        self.layers, self.head = spconv.SparseSequential(*layers), nn.Conv2d(64, 1, 1)

    def forward(self, features, indices, shape):
        return self.head(self.layers(spconv.SparseConvTensor(features, indices, shape, 2)).dense().flatten(1, 2))


def scans(seed):
    """Two clouds of a ground and a few posts, as voxels, and where the posts stand."""
    voxeliser, draw = (
        Point2VoxelCPU3d([0.25, 0.25, 0.1], [0, -4, -1, 8, 4, 3], 4, 700, 3),
        numpy.random.default_rng(seed),
    )
    features, indices, posts = [], [], torch.zeros(2, 1, 4, 4)
    for sample in range(2):
        points, (x, y) = draw.uniform([-1, -5, -0.2, 0], [9, 5, 0, 1], (900, 4)), draw.integers(4, size=2)
        points[:200, :3] = draw.uniform([2 * x + 0.8, 2 * y - 3.2, 0], [2 * x + 1.2, 2 * y - 2.8, 3], (200, 3))
        points = points.astype(numpy.float32)  # cumm's own view of an array does not keep it alive
        made = voxeliser.point_to_voxel(tv.from_numpy(points))
        voxels, cells, counts = (torch.from_numpy(one.numpy()) for one in made)
        features.append(voxels.sum(1) / counts[:, None])
        indices.append(nn.functional.pad(cells, (1, 0), value=sample))
        posts[sample, 0, y, x] = 1
    return (torch.cat(features).to(DTYPE), torch.cat(indices), [41, 32, 32]), posts.to(DTYPE)


def rooms(seed):
    """Each voxel's class is the wall that it belongs to, which only its neighbours tell."""
    coords, shape = sparse_models.rooms(900, seed)
    features = torch.rand(len(coords), 3, generator=torch.Generator().manual_seed(seed), dtype=DTYPE)
    return (features, coords, shape), coords[:, 1:].argmin(1)


def train(model, draw, criterion, state):
    model.to(DTYPE).load_state_dict(state or model.state_dict())
    done = {"state": {name: one.clone() for name, one in model.state_dict().items()}, "losses": []}
    optimiser = torch.optim.SGD(model.parameters(), 0.05, momentum=0.8)
    for step in range(STEPS):
        inputs, truth = draw(step)
        loss = criterion(scores := model(*inputs), truth)
        optimiser.zero_grad()
        loss.backward()
        done.setdefault("first", [scores.detach(), *(one.grad.clone() for one in model.parameters())])
        optimiser.step()
        done["losses"].append(loss.item())
    # The wheel refuses a bias in eval mode, so only the norms go there.
    for layer in model.modules():
        layer.training = not isinstance(layer, nn.BatchNorm1d)
    return done | {"last": model(*draw(STEPS)[0]).detach()}


if __name__ == "__main__":
    torch.set_num_threads(1)  # on more, spconv's CPU wheel gives other values on each run
    torch.manual_seed(0)
    unet = sparse_models.spconv_minkunet(spconv, 8, ((8, 1), (16, 1), (16, 1), (8, 1)))
    tasks = {
        "backbone": (Backbone(), scans, nn.functional.binary_cross_entropy_with_logits),
        "unet": (unet, rooms, nn.functional.cross_entropy),
    }
    given = torch.load(sys.argv[5]) if sys.argv[5:] else {name: {"state": None} for name in tasks}
    torch.save({name: train(*task, given[name]["state"]) for name, task in tasks.items()}, sys.argv[4])
