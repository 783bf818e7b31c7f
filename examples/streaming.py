"""Causal models that run chunk by chunk in a `convgen.Stream`, and give the whole run's values and gradients."""

import torch
from torch import Tensor, nn

import convgen


def codec() -> nn.Module:
    """Of PyTorch's own layers, on (batch, channels, time)."""
    down = nn.ConstantPad1d((2, 0), 0), nn.Conv1d(1, 8, 4, stride=2), nn.ELU()
    return convgen.convert(nn.Sequential(*down, nn.ConvTranspose1d(8, 1, 2, stride=2)))


class VideoDecoderBlock(nn.Module):
    """A residual block of a causal video VAE, on (batch, channels, frames, height, width)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        modes = ("replicate", "zeros", "zeros")  # the first frame stands in for those before it
        self.first, self.second = (
            convgen.nn.Conv(channels, channels, 3, dims=3, padding=("causal", "same", "same"), padding_mode=modes)
            for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x).relu())


def in_chunks(model: nn.Module, chunks: tuple[Tensor, ...]) -> Tensor:
    stream, results = convgen.Stream(), []
    for chunk in chunks:
        with stream:
            results.append(model(chunk))
    return torch.cat(results, 2)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for name, model, shape, lengths in (
        ("The codec", codec(), (2, 1, 12), [6, 1, 1, 4]),
        ("The video block", VideoDecoderBlock(4), (1, 4, 5, 4, 4), [1, 2, 2]),
    ):
        model.to(device, torch.float64)
        x = torch.randn(shape, device=device, dtype=torch.float64, requires_grad=True)
        whole, streamed = model(x), in_chunks(model, x.split(lengths, 2))
        torch.testing.assert_close(streamed, whole)
        grads = (torch.autograd.grad(y.square().sum(), [x, *model.parameters()]) for y in (streamed, whole))
        torch.testing.assert_close(*grads)
        print(f"{name} in chunks of {lengths} equals the whole run, gradients included.")


if __name__ == "__main__":
    main()
