"""Sparse networks and their input. One for spconv is given `spconv.pytorch`: the real one, or the drop-in."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

import convgen.compat.minkowski as ME
from convgen import sparse
from convgen.compat.minkowski.modules.resnet_block import BasicBlock

# MinkUNet34C: each stage's channels and blocks, four stages down and four up.
STEM, STAGES = 32, ((32, 2), (64, 3), (128, 4), (256, 6), (256, 2), (128, 2), (96, 2), (96, 2))
CLASSES = 20


def rooms(sites: int, seed: int = 0, samples: int = 2) -> tuple[Tensor, list[int]]:
    """About that many shuffled voxels on the uneven floors and walls of some rooms, and the shape of their grid."""
    generator, side = torch.Generator().manual_seed(seed), max(round((sites / samples / 2.7) ** 0.5), 2)
    sample, wall, u, v = torch.ones(samples, 3, side, side).nonzero().unbind(1)
    depth = (2 + (u / 7 + seed).sin() + (v / 5 + sample).cos()).long()
    cells = torch.stack([depth, u, v], 1).gather(1, (torch.arange(3) + wall[:, None]) % 3)
    coords = torch.cat([sample[:, None], cells], 1).unique(dim=0)
    kept = torch.randperm(len(coords), generator=generator)[: round(0.9 * len(coords))]
    return coords[kept].int(), [-(-max(side, 5) // 16) * 16] * 3


class MinkUNet34C(nn.Module):
    """For MinkowskiEngine."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.turns, self.stages = self._unit(ME.MinkowskiConvolution, 3, STEM, 5, 1), [], []
        width, skips = STEM, [STEM, *(channels for channels, _ in STAGES[:3])]
        for index, (channels, blocks) in enumerate(STAGES):
            if index < 4:
                self.turns.append(self._unit(ME.MinkowskiConvolution, width, width, 2, 2))
            else:
                self.turns.append(self._unit(ME.MinkowskiConvolutionTranspose, width, channels, 2, 2))
                width = channels + skips.pop()
            self.stages.append(
                nn.Sequential(*(self._block(one, channels) for one in [width] + [channels] * (blocks - 1)))
            )
            width = channels
        self.parts = nn.ModuleList(self.turns + self.stages)
        self.head = ME.MinkowskiConvolution(width, CLASSES, 1, bias=True, dimension=3)

    @staticmethod
    def _unit(kind: Any, inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
        layer = kind(inputs, outputs, size, stride, dimension=3)
        return nn.Sequential(layer, ME.MinkowskiBatchNorm(outputs), ME.MinkowskiReLU(inplace=True))

    def _block(self, inputs: int, outputs: int) -> nn.Module:
        shortcut = None if inputs == outputs else self._unit(ME.MinkowskiConvolution, inputs, outputs, 1, 1)[:2]
        return BasicBlock(inputs, outputs, downsample=shortcut, dimension=3)

    def forward(self, features: Tensor, coords: Tensor, _shape: list[int]) -> Tensor:
        x, skips = self.stem(ME.SparseTensor(features, coords)), []
        for index, (turn, stage) in enumerate(zip(self.turns, self.stages, strict=True)):
            skips += [x] * (index < 4)
            x = stage(turn(x) if index < 4 else ME.cat(turn(x), skips.pop()))
        return self.head(x).F


def spconv_minkunet(spconv: Any, stem: int = STEM, stages: Any = STAGES) -> nn.Module:
    """The same network for spconv."""
    levels = len(stages) // 2

    def unit(layer: nn.Module, relu: bool = True) -> nn.Module:
        return spconv.SparseSequential(layer, nn.BatchNorm1d(layer.out_channels), *[nn.ReLU()] * relu)

    class Block(spconv.SparseModule):
        def __init__(self, inputs: int, outputs: int, key: str) -> None:
            super().__init__()
            self.first = unit(spconv.SubMConv3d(inputs, outputs, 3, bias=False, indice_key=key))
            self.second = unit(spconv.SubMConv3d(outputs, outputs, 3, bias=False, indice_key=key), relu=False)
            narrows = spconv.SubMConv3d(inputs, outputs, 1, bias=False)
            self.shortcut = spconv.Identity() if inputs == outputs else unit(narrows, relu=False)

        def forward(self, x: Any) -> Any:
            y = self.second(self.first(x))
            return y.replace_feature((y.features + self.shortcut(x).features).relu())

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.stem = unit(spconv.SubMConv3d(3, stem, 5, padding=1, bias=False, indice_key="stem"))
            self.turns, self.stages = nn.ModuleList(), nn.ModuleList()
            width, skips = stem, [stem, *(channels for channels, _ in stages[: levels - 1])]
            for index, (channels, blocks) in enumerate(stages):
                level = index + 1 if index < levels else 2 * levels - 1 - index
                if index < levels:
                    turn = spconv.SparseConv3d(width, width, 2, 2, bias=False, indice_key=f"down{index}")
                else:
                    turn = spconv.SparseInverseConv3d(width, channels, 2, f"down{level}", bias=False)
                    width = channels + skips.pop()
                inputs = [width] + [channels] * (blocks - 1)
                self.turns.append(unit(turn))
                self.stages.append(spconv.SparseSequential(*(Block(one, channels, f"level{level}") for one in inputs)))
                width = channels
            self.head = spconv.SubMConv3d(width, CLASSES, 1)

        def forward(self, features: Tensor, coords: Tensor, shape: list[int], samples: int = 2) -> Tensor:
            x, skips = self.stem(spconv.SparseConvTensor(features, coords, shape, samples)), []
            for index, (turn, stage) in enumerate(zip(self.turns, self.stages, strict=True)):
                skips += [x] * (index < levels)
                x = turn(x)
                if index >= levels:
                    x = x.replace_feature(torch.cat([x.features, skips.pop().features], 1))
                x = stage(x)
            return self.head(x).features

    return Network()


class PlainUNet(nn.Module):
    """26 convolutions on 5 levels and nothing else, in `convgen.sparse.nn`."""

    def __init__(self, widths: tuple[int, ...] = (32, 32, 64, 64, 128)) -> None:
        super().__init__()

        def pair(width: int) -> nn.Module:
            return nn.Sequential(*(sparse.nn.Conv(width, width, 3, padding=1, dims=3, sites="input") for _ in range(2)))

        self.before, self.after = nn.ModuleList(map(pair, widths)), nn.ModuleList(map(pair, widths[:-1]))
        self.downs = nn.ModuleList(sparse.nn.Conv(*ends, 2, 2, dims=3) for ends in pairwise(widths))
        self.ups = nn.ModuleList(sparse.nn.ConvTranspose(*ends[::-1], 2, 2, dims=3) for ends in pairwise(widths))

    def forward(self, features: Tensor, coords: Tensor, shape: list[int]) -> Tensor:
        levels = [self.before[0](sparse.SparseTensor(features, coords, shape, 2))]
        for down, pair in zip(self.downs, self.before[1:], strict=True):
            levels.append(pair(down(levels[-1])))
        x = levels.pop()
        for up, pair in zip(self.ups[::-1], self.after[::-1], strict=True):
            x = pair(up(x, sites=levels.pop()))
        return x.features
