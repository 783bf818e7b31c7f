"""`make demo`: ranks ResNet-18's layers, runs it on generated kernels beside PyTorch, and builds a spec."""

import argparse
import importlib
import os
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch

# Triton reads this when it is first imported, which timm can bring about.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import timm
from PIL import Image, ImageOps
from skimage import data

import convgen
from convgen import cli
from convgen.tools import machine_code

SPEC, MODELS = Path(__file__).with_name("ops.toml"), Path(__file__).with_name("models.py")
MODEL = "resnet18.a1_in1k"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = 1e-3  # on logits, in exact float32


def command(*words: object) -> None:
    print("$ convgen", *words, flush=True)
    if status := cli.main([str(word) for word in words]):
        raise SystemExit(status)


def build(folder: Path) -> None:
    command("build", os.path.relpath(SPEC), "-o", folder / "my_ops")
    sys.path.insert(0, str(folder))
    x, weight, bias = (torch.randn(shape, device=DEVICE) for shape in ((1, 8, 16), (8, 1, 4), (8,)))
    with convgen.backend("triton"), convgen.trace() as calls:
        y = importlib.import_module("my_ops").causal_depthwise(x, weight, bias)
    ran = f"{calls[0].schedule} kernel from the {calls[0].origin}"
    print(f"my_ops.causal_depthwise took {tuple(x.shape)} to {tuple(y.shape)} with a {ran}.")


def load_model() -> tuple[torch.nn.Module, bool]:
    try:
        return timm.create_model(f"hf_hub:timm/{MODEL}", pretrained=True), True
    except Exception as error:  # the hub's client has many ways to say that it cannot be reached
        print(f"No network, or no access to Hugging Face ({type(error).__name__}): using random weights.")
        return timm.create_model(MODEL, pretrained=False, zero_init_last=False), False


def load_picture(path: Path | None, model: torch.nn.Module, size: int) -> torch.Tensor:
    try:
        picture = ImageOps.exif_transpose(Image.open(path)) if path else Image.fromarray(data.chelsea())
    except OSError as error:
        print(f"{path} cannot be read as a picture ({error}). Name a JPEG or PNG file.", file=sys.stderr)
        raise SystemExit(2) from None
    settings = timm.data.resolve_data_config({"input_size": (3, size, size)}, model=model)
    batch: torch.Tensor = timm.data.create_transform(**settings)(picture.convert("RGB"))[None]
    return batch


def on_convgen(name: str, layer: Any, x: torch.Tensor) -> torch.Tensor:
    start = time.perf_counter()
    options = {key: getattr(layer, key) for key in ("stride", "padding", "dilation", "groups", "padding_mode")}
    y = convgen.conv(x, layer.weight, layer.bias, **options)
    print(
        f"  {name:22} {tuple(x.shape)!s:18} -> {tuple(y.shape)!s:18} {time.perf_counter() - start:5.1f} s", flush=True
    )
    return y


def classify(model: torch.nn.Module, picture: torch.Tensor, pretrained: bool) -> bool:
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Conv2d)}
    with torch.no_grad():
        expected = model(picture)[0]
        for name, layer in layers.items():
            layer.forward = partial(on_convgen, name, layer)
        with convgen.backend("triton"), convgen.trace() as calls:
            logits = model(picture)[0]

    schedules = ", ".join(f"{count} {name}" for name, count in Counter(call.schedule for call in calls).items())
    generated = sum(call.backend == "triton" for call in calls)
    print(f"{generated} of {len(layers)} convolutions ran on generated kernels ({schedules}).\n")
    describe = timm.data.ImageNetInfo().index_to_description
    print(f"  {'convgen':40}PyTorch")
    tops = [zip(*scores.softmax(0).topk(5), strict=True) for scores in (logits, expected)]
    for pair in zip(*tops, strict=True):
        print(
            "  "
            + "".join(f"{f'{share:6.1%} ' + describe(int(index)).split(',')[0]:40}" for share, index in pair).rstrip()
        )
    difference = float((logits - expected).abs().max())
    print(
        f"Largest difference in the logits: {difference:.1e}"
        + ("" if pretrained else " (random weights: no meaning in the classes)")
    )
    return generated == len(layers) and difference <= TOLERANCE * max(float(expected.abs().max()), 1)


def compile_for_h100(folder: Path) -> None:
    command("compile", os.path.relpath(SPEC), "--only", "resnet_3x3", "--target", "sm_90", "-o", folder / "sm_90")
    for path in sorted((folder / "sm_90").glob("*.cubin")):
        loop = machine_code.read(path.read_bytes())
        if loop.issue:
            print(f"{path.name}: a loop of {loop.instructions}, {loop.copy} copies, issue load {loop.issue:.0%}")
    print("Issue load is the share of instruction slots needed at tensor-core peak. It is counted, not timed.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", type=Path, help="default: the cat that scikit-image ships")
    parser.add_argument("--size", type=int, default=224 if DEVICE == "cuda" else 160, help="pixels per side")
    arguments = parser.parse_args()
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    os.environ.setdefault("CONVGEN_TUNE", "off")  # one picture does not repay tuning

    with tempfile.TemporaryDirectory() as folder:
        print("1. Which layers of ResNet-18 could gain, when it serves batches of 64 on an H100?\n")
        command("explain", f"{os.path.relpath(MODELS)}:resnet18")
        where = torch.cuda.get_device_name() if DEVICE == "cuda" else "the CPU, in Triton's interpreter"
        print(f"\n2. ResNet-18 on {where}\n")
        model, pretrained = load_model()
        picture = load_picture(arguments.picture, model, arguments.size)
        # Channels last is what tensor cores prefer. The default layout works too.
        layout = torch.channels_last
        agrees = classify(
            model.eval().to(DEVICE, memory_format=layout), picture.to(DEVICE, memory_format=layout), pretrained
        )
        print("\n3. A spec becomes a package\n")
        build(Path(folder))
        print("\n4. One layer, compiled for an H100\n")
        compile_for_h100(Path(folder))
    if not agrees:
        print("The generated kernels do NOT agree with PyTorch.", file=sys.stderr)
    return 0 if agrees else 1


if __name__ == "__main__":
    raise SystemExit(main())
