"""Models for the whole-model commands, as in `convgen explain examples/models.py:resnet50`. Most need a library."""

import torch
from torch import Tensor, nn

import convgen

Example = tuple[nn.Module, Tensor]


def small() -> Example:
    """Small enough for `verify` and `tune` in Triton's interpreter."""
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.MaxPool2d(2)]
    return _in_production(nn.Sequential(*layers), (2, 3, 8, 8))


def resnet18() -> Example:
    model, x = _classifier("resnet18")
    return model.eval(), x


def resnet50() -> Example:
    return _classifier("resnet50")


def convnext() -> Example:
    return _classifier("convnext_tiny")


def efficientnet() -> Example:
    return _classifier("efficientnet_b0")


def decoder() -> Example:
    """An image decoder with the layers of Stable Diffusion's, but for its attention, from 32x32 to 256x256."""
    layers: list[nn.Module] = [nn.Conv2d(4, 512, 3, padding=1), Residual(512, 512), Residual(512, 512)]
    for before, after in ((512, 512), (512, 512), (512, 256), (256, 128)):
        layers += [Residual(before, after), Residual(after, after), Residual(after, after)]
        layers += [nn.Upsample(scale_factor=2), nn.Conv2d(after, after, 3, padding=1)] if after > 128 else []
    return _in_production(nn.Sequential(*layers, *_normed_conv(128, 3)).eval(), (1, 4, 32, 32))


def stable_diffusion_decoder() -> Example:
    """The published one, without its attention. It needs diffusers."""
    from diffusers.models.autoencoders.vae import Decoder

    sizes = {"block_out_channels": (128, 256, 512, 512), "up_block_types": ("UpDecoderBlock2D",) * 4}
    return _in_production(Decoder(4, 3, mid_block_add_attention=False, **sizes).eval(), (1, 4, 128, 128))


def video_decoder() -> Example:
    """Wan's, from 2 frames of 30x52 to 5 of 240x416. It runs frame by frame, with a cache. It needs diffusers."""
    from diffusers import AutoencoderKLWan

    class Decoding(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.decoder = AutoencoderKLWan().decoder

        def forward(self, z: Tensor) -> list[Tensor]:
            cache = [None] * sum(isinstance(layer, nn.Conv3d) for layer in self.decoder.modules())
            return [self.decoder(frame, feat_cache=cache, feat_idx=[0]) for frame in z.split(1, 2)]

    model = convgen.revert(convgen.convert(Decoding().to(torch.bfloat16), channels_last=True))
    return model.eval(), torch.randn(1, 16, 2, 30, 52).to(torch.bfloat16, memory_format=torch.channels_last_3d)


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*_normed_conv(before, after), *_normed_conv(after, after))
        self.skip = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.body(x) + self.skip(x)
        return result


def _normed_conv(before: int, after: int) -> list[nn.Module]:
    return [nn.GroupNorm(32, before), nn.SiLU(), nn.Conv2d(before, after, 3, padding=1)]


def _classifier(name: str) -> Example:
    """In training mode."""
    import timm

    return _in_production(timm.create_model(name), (64, 3, 224, 224))


def _in_production(model: nn.Module, shape: tuple[int, ...]) -> Example:
    """Tensor cores want 16 bits, and channels last."""
    x = torch.randn(shape).to(torch.bfloat16, memory_format=torch.channels_last)
    return model.to(torch.bfloat16, memory_format=torch.channels_last), x
