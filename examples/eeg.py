"""An EEG recording with gaps, through sparse convolutions that shrink it as dense ones would and leave the gaps empty.

Run it with a path to save the plot there: python examples/eeg.py eeg.png
"""

import sys

import torch
from torch import Tensor, nn

import convgen.compat.minkowski as ME
from convgen import sparse

GAPS = ((100, 200), (300, 350), (500, 600))


def recording(electrodes: int = 62) -> Tensor:
    """(2, 1, electrodes, 1000), with time steps that were rejected set to zero."""
    time, phases = torch.arange(1000) / 250, 6 * torch.rand(2, 1, electrodes, 1)
    signal = (2 * torch.pi * 10 * time + phases).sin() + 0.3 * torch.randn(2, 1, electrodes, 1000)
    for start, end in GAPS:
        signal[..., start:end] = 0
    return signal


def native_network(electrodes: int) -> nn.Module:
    layers = sparse.nn
    return nn.Sequential(
        *(layers.Conv(1, 4, (1, 10), dims=2), layers.ELU()),
        *(layers.Conv(4, 4, (electrodes, 1), dims=2, bias=False), layers.BatchNorm(4), layers.ReLU()),
        *(layers.MaxPool((1, 4)), layers.Dropout(0.25), layers.Linear(4, 2)),
    )


def minkowski_network(electrodes: int) -> nn.Module:
    valid = {"padding": "valid", "dimension": 2}
    return nn.Sequential(
        *(ME.MinkowskiConvolution(1, 4, (1, 10), bias=True, **valid), ME.MinkowskiELU()),
        *(ME.MinkowskiConvolution(4, 4, (electrodes, 1), **valid), ME.MinkowskiBatchNorm(4), ME.MinkowskiReLU()),
        *(ME.MinkowskiMaxPooling((1, 4), (1, 4), **valid), ME.MinkowskiDropout(0.25), ME.MinkowskiLinear(4, 2)),
    )


def filtered(x: Tensor, kernel: tuple[int, int]) -> Tensor:
    """One filter, both ways."""
    layer = ME.MinkowskiConvolution(1, 1, kernel, padding="valid", dimension=2).to(x.device)
    native = sparse.conv(sparse.from_dense(x), layer.kernel.view(1, 1, *kernel)).dense()
    torch.testing.assert_close(layer(ME.to_sparse(x)).dense()[0], native)
    print(f"kernel {kernel}: {tuple(x.shape)} -> {tuple(native.shape)}")
    return native.detach()


def plot(pictures: dict[str, Tensor], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5), layout="constrained")
    for axes, (title, picture) in zip(figure.subplots(len(pictures), sharex=True), pictures.items(), strict=True):
        first = picture[0, 0].cpu()
        axes.imshow(first.masked_fill(first == 0, torch.nan), aspect="auto", cmap="coolwarm", interpolation="nearest")
        axes.set(title=f"{title}: {tuple(picture.shape)}", ylabel="electrode", facecolor="0.2")
    figure.supxlabel("time step; dark where there is no site")
    figure.savefig(path)


def main(path: str | None = None, electrodes: int = 62) -> None:
    x = recording(electrodes).to("cuda" if torch.cuda.is_available() else "cpu")
    pictures = {"input": x, "along time": filtered(x, (1, 10)), "across electrodes": filtered(x, (electrodes, 1))}
    native, minkowski = (make(electrodes).to(x.device) for make in (native_network, minkowski_network))
    for name, scores in (
        ("native", native(sparse.from_dense(x)).dense()),
        ("Minkowski", minkowski(ME.to_sparse(x)).dense()[0]),
    ):
        scores.square().mean().backward()
        print(f"{name} network: {tuple(scores.shape)}, with sites at {int(scores[0, 0, 0].count_nonzero())} time steps")
    if path:
        plot(pictures, path)


if __name__ == "__main__":
    main(*sys.argv[1:2])
