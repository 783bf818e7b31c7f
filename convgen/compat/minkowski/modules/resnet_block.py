"""ResNet's two blocks. The names of their parts are keys of MinkowskiEngine's checkpoints."""

from typing import Any

from torch import nn

from convgen.compat.minkowski.convolutions import MinkowskiConvolution
from convgen.compat.minkowski.sitewise import NONLINEARITIES, MinkowskiBatchNorm

_Arguments = tuple[int, int, int, Any, Any]  # of a convolution: channels in and out, kernel size, stride, dilation


class _Block(nn.Module):
    expansion: int

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        layers = self._layers(inplanes, planes, stride, dilation)
        for number, arguments in enumerate(layers, start=1):
            self.add_module(f"conv{number}", conv := MinkowskiConvolution(*arguments, dimension=dimension))
            self.add_module(f"norm{number}", MinkowskiBatchNorm(conv.out_channels, momentum=bn_momentum))
        self.relu, self.downsample, self._depth = NONLINEARITIES["MinkowskiReLU"](inplace=True), downsample, len(layers)

    def _layers(self, inplanes: int, planes: int, stride: Any, dilation: Any) -> list[_Arguments]:
        raise NotImplementedError

    def forward(self, x: Any) -> Any:
        out = x
        for number in range(1, self._depth + 1):
            out = getattr(self, f"norm{number}")(getattr(self, f"conv{number}")(self.relu(out) if number > 1 else out))
        return self.relu(out + (x if self.downsample is None else self.downsample(x)))


class BasicBlock(_Block):
    expansion = 1

    def _layers(self, inplanes: int, planes: int, stride: Any, dilation: Any) -> list[_Arguments]:
        return [(inplanes, planes, 3, stride, dilation), (planes, planes, 3, 1, dilation)]


class Bottleneck(_Block):
    expansion = 4

    def _layers(self, inplanes: int, planes: int, stride: Any, dilation: Any) -> list[_Arguments]:
        widest = planes * self.expansion
        return [(inplanes, planes, 1, 1, 1), (planes, planes, 3, stride, dilation), (planes, widest, 1, 1, 1)]
