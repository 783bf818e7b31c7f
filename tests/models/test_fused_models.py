"""Published models under `convgen.fusing`: what they still write, and their values on generated kernels."""

import copy
from collections import Counter

import pytest
import torch

import convgen
from convgen.fusion import leftovers
from tests.support import DEVICE, tensor

pytestmark = pytest.mark.long


def features(name):
    import timm

    model = timm.create_model(name)
    for layer in model.modules():  # some start as zeros, which would hide a whole branch
        if isinstance(layer, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(layer.weight, 0.5, 1)
            layer.momentum = None
    for name, parameter in model.named_parameters():
        if name.endswith("gamma"):
            torch.nn.init.ones_(parameter)
    with torch.no_grad():
        model(torch.randn(8, 3, 64, 64))  # for statistics that keep the activations in range
    return model.to(DEVICE).eval().forward_features, tensor(2, 3, 64, 64)


def decoder(_):
    from diffusers.models.autoencoders.vae import Decoder

    sizes = {"block_out_channels": (32, 32, 64, 64), "up_block_types": ("UpDecoderBlock2D",) * 4}
    return Decoder(4, 3, mid_block_add_attention=False, norm_num_groups=8, **sizes).to(DEVICE).eval(), tensor(
        2, 4, 3, 4
    )


@pytest.mark.parametrize(
    ("name", "make", "allowed"),
    [
        *((name, features, set()) for name in ("resnet50", "efficientnet_b0", "mobilenetv3_large_100")),
        ("convnext_atto", features, {"layer_norm"}),
        ("decoder", decoder, set()),
    ],
)
def test_a_model_writes_no_activation_outside_its_layers_and_gives_pytorchs_values(name, make, allowed):
    torch.compiler.reset()
    (run, x), left = make(name), Counter()

    def noting(graph, _):
        left.update(one.operator for one in leftovers.of(graph.graph))
        return graph

    with torch.no_grad(), convgen.trace() as calls:
        got, expected = torch.compile(run, backend=convgen.fusing(noting), fullgraph=True)(x), run(x)
    assert left.keys() <= allowed, left
    assert {call.backend for call in calls} == {"triton"}
    assert (got - expected).abs().max() <= 1e-4 * expected.abs().max()


def test_resnet18_with_fused_batch_norm_trains_to_pytorchs_losses_and_statistics():
    import timm

    theirs = timm.create_model("resnet18", num_classes=4, zero_init_last=False, channels=(8, 16, 16, 32))
    ours = copy.deepcopy(theirs.to(DEVICE, torch.float64))
    x, labels = tensor(4, 3, 40, 40, dtype=torch.float64), torch.arange(4, device=DEVICE)

    def losses(model, run):
        optimizer, curve = torch.optim.SGD(model.parameters(), 0.02, 0.9), []
        for _ in range(5):
            optimizer.zero_grad()
            curve.append(loss := torch.nn.functional.cross_entropy(run(x), labels))
            loss.backward(), optimizer.step()
        return torch.stack(curve).detach()

    torch.compiler.reset()
    with convgen.trace() as calls:
        curve = losses(ours, torch.compile(ours, backend=convgen.fusing("aot_eager"), fullgraph=True))
    torch.testing.assert_close(curve, losses(theirs, theirs), rtol=1e-9, atol=0)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-8, atol=1e-10)
    assert curve[-1] < curve[0] / 2 and {(call.backend, call.spec.moments) for call in calls} == {("triton", "batch")}
