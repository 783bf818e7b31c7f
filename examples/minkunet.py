"""A MinkUNet, written as for MinkowskiEngine, learns to tell floor, wall and balls apart in a synthetic scene."""

from itertools import pairwise

import torch
from torch import Tensor, nn

import convgen.compat.minkowski

convgen.compat.minkowski.install()

import MinkowskiEngine as ME  # noqa: E402 - from here on, nothing knows of convgen
from MinkowskiEngine.modules.resnet_block import BasicBlock  # noqa: E402


def scene(side: int, points: int) -> tuple[Tensor, Tensor]:
    """Points on a floor, a wall and two balls, in voxels, and their labels."""
    flat = torch.rand(2, points, 3) * side
    flat[0, :, 2], flat[1, :, 0] = 0, 0
    centres = (0.35 + 0.4 * torch.rand(2, 1, 3)) * side
    balls = centres + nn.functional.normalize(torch.randn(2, points // 2, 3), dim=2) * side / 5
    return torch.cat([*flat, *balls]), torch.arange(3).repeat_interleave(points)


def normalised(layer: nn.Module) -> nn.Module:
    return nn.Sequential(layer, ME.MinkowskiBatchNorm(layer.out_channels), ME.MinkowskiReLU())


def block(inputs: int, outputs: int) -> nn.Module:
    shortcut = None if inputs == outputs else ME.MinkowskiConvolution(inputs, outputs, 1, dimension=3)
    return BasicBlock(inputs, outputs, downsample=shortcut, dimension=3)


class MinkUNet(ME.MinkowskiNetwork):
    def __init__(self, widths: tuple[int, ...], classes: int, stem: int) -> None:
        super().__init__(D=3)
        self.stem = normalised(ME.MinkowskiConvolution(1, widths[0], stem, dimension=3))
        self.downs, self.ups, self.merges = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for fine, coarse in pairwise(widths):
            down = normalised(ME.MinkowskiConvolution(fine, fine, 2, stride=2, dimension=3))
            self.downs.append(nn.Sequential(down, block(fine, coarse)))
            self.ups.insert(0, normalised(ME.MinkowskiConvolutionTranspose(coarse, fine, 2, stride=2, dimension=3)))
            self.merges.insert(0, block(2 * fine, fine))
        self.head = ME.MinkowskiConvolution(widths[0], classes, 1, bias=True, dimension=3)

    def forward(self, x: ME.SparseTensor) -> ME.SparseTensor:
        x, skips = self.stem(x), []
        for down in self.downs:
            skips.append(x)
            x = down(x)
        for up, merge in zip(self.ups, self.merges, strict=True):
            x = merge(ME.cat(up(x), skips.pop()))
        return self.head(x)


def main(steps: int = 30, side: int = 24, widths: tuple[int, ...] = (16, 32, 64), stem: int = 5) -> list[float]:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, losses = MinkUNet(widths, 3, stem).to(device), []
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(steps):  # each on new scenes, with other numbers of sites
        voxels = [
            ME.utils.sparse_quantize(points, labels=labels)
            for points, labels in (scene(side, 2 * side**2) for _ in range(2))
        ]
        coords, features, labels = ME.utils.batch_sparse_collate([(c, torch.ones(len(c), 1), y) for c, y in voxels])
        scores, labels = model(ME.SparseTensor(features, coords, device=device)).F, labels.to(device)
        loss = nn.functional.cross_entropy(scores, labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
        right = (scores.argmax(1) == labels)[labels >= 0].float().mean()
        print(f"step {step}: {len(coords)} voxels, loss {losses[-1]:.3f}, {right:.0%} right")
    return losses


if __name__ == "__main__":
    main()
