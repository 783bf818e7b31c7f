"""Causal layers that run chunk by chunk with `prefix=`, and give what the whole run gives, gradients included."""

import torch
from torch import Tensor, nn

import convgen


class StreamingConv(nn.Module):
    """A convolution that is causal on its first spatial axis, and remembers the cells that the next chunk needs."""

    def __init__(self, channels: int, kernel: tuple[int, ...], groups: int = 1, **options: object) -> None:
        super().__init__()
        layer = convgen.nn.Conv(channels, channels, kernel, groups=groups, dims=len(kernel))
        self.weight, self.bias = layer.weight, layer.bias
        self.options = {"groups": groups, "padding": ("causal", *["same"] * (len(kernel) - 1)), **options}
        self.time_axis, self.reach = 1 if options.get("channel_axis") == -1 else 2, kernel[0] - 1
        self.past: Tensor | None = None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = convgen.conv(x, self.weight, self.bias, prefix=self.past, residual=residual, **self.options)
        # Usually the past is a view of this chunk. Only a chunk shorter than the window needs older cells too.
        if self.past is not None and x.shape[self.time_axis] < self.reach:
            x = torch.cat([self.past, x], self.time_axis)
        kept = min(self.reach, x.shape[self.time_axis])
        self.past = x.narrow(self.time_axis, -kept, kept)
        return y


def mamba_layer(channels: int) -> StreamingConv:
    """The depthwise convolution in a Mamba block, on (batch, time, channels)."""
    return StreamingConv(channels, (4,), groups=channels, activation="silu", channel_axis=-1)


class VideoDecoderBlock(nn.Module):
    """A residual block of a causal video VAE, on (batch, channels, frames, height, width)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        modes = ("replicate", "zeros", "zeros")  # the first frame stands in for those before it
        self.first = StreamingConv(channels, (3, 3, 3), padding_mode=modes, activation="silu")
        self.second = StreamingConv(channels, (3, 3, 3), padding_mode=modes)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x), residual=x)


def run(model: nn.Module, chunks: tuple[Tensor, ...], axis: int) -> Tensor:
    for layer in model.modules():
        if isinstance(layer, StreamingConv):
            layer.past = None
    return torch.cat([model(chunk) for chunk in chunks], axis)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for name, model, shape, axis, lengths in (
        ("Mamba's layer", mamba_layer(16), (2, 12, 16), 1, [6, 1, 1, 4]),
        ("The video block", VideoDecoderBlock(4), (1, 4, 5, 4, 4), 2, [1, 2, 2]),
    ):
        model.to(device, torch.float64)
        x = torch.randn(shape, device=device, dtype=torch.float64, requires_grad=True)
        whole, streamed = (run(model, chunks, axis) for chunks in ((x,), x.split(lengths, axis)))
        torch.testing.assert_close(streamed, whole)
        grads = (torch.autograd.grad(y.square().sum(), [x, *model.parameters()]) for y in (streamed, whole))
        torch.testing.assert_close(*grads)
        print(f"{name} in chunks of {lengths} equals the whole run, gradients included.")


if __name__ == "__main__":
    main()
