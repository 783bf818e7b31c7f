"""ResNet's blocks with squeeze and excitation. The names of their parts are keys of MinkowskiEngine's checkpoints."""

from typing import Any

from torch import nn

from convgen.compat.minkowski.modules.resnet_block import BasicBlock, Bottleneck
from convgen.compat.minkowski.samplewise import MinkowskiBroadcastMultiplication, MinkowskiGlobalPooling
from convgen.compat.minkowski.sitewise import NONLINEARITIES, MinkowskiLinear


class SELayer(nn.Module):
    """Scales each sample's channels by a gate that is computed from their means."""

    def __init__(self, channel: int, reduction: int = 16, D: int = -1) -> None:  # noqa: ARG002 - it suits any rank
        super().__init__()
        few, relu, gate = channel // reduction, NONLINEARITIES["MinkowskiReLU"](), NONLINEARITIES["MinkowskiSigmoid"]()
        self.fc = nn.Sequential(MinkowskiLinear(channel, few), relu, MinkowskiLinear(few, channel), gate)
        self.pooling, self.broadcast_mul = MinkowskiGlobalPooling(), MinkowskiBroadcastMultiplication()

    def forward(self, x: Any) -> Any:
        return self.broadcast_mul(x, self.fc(self.pooling(x)))


class SEBasicBlock(BasicBlock):
    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        reduction: int = 16,
        D: int = -1,
    ) -> None:
        super().__init__(inplanes, planes, stride, dilation, downsample, dimension=D)
        self.se = SELayer(planes, reduction)

    def forward(self, x: Any) -> Any:
        return self._through(x, self.se)


class SEBottleneck(Bottleneck):
    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        D: int = 3,
        reduction: int = 16,
    ) -> None:
        super().__init__(inplanes, planes, stride, dilation, downsample, dimension=D)
        self.se = SELayer(planes * self.expansion, reduction)

    def forward(self, x: Any) -> Any:
        return self._through(x, self.se)
