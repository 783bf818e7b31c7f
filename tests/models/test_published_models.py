"""Published models give the same after `convert`, and none of their convolutions or pools goes around convgen.

`make models` installs what these need. The speech models' weights come from Hugging Face.
"""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import convgen
from convgen.runtime.base import scopes
from tests.support import DEVICE, tensor

pytestmark = pytest.mark.long

TIMM = """resnet18 resnetv2_50x1_bit tf_efficientnet_b0 mobilenetv3_small_100 convnext_atto regnety_002 densenet121
inception_v3 xception41 nfnet_l0 resnetblur50 mixnet_s efficientnet_cc_b0_4e ghostnet_100 hrnet_w18_small
vit_tiny_patch16_224 swin_tiny_patch4_window7_224 coatnet_nano_rw_224 poolformer_s12 ecaresnet26t resnest14d
mobilevit_xxs repvgg_a0 nasnetalarge""".split()  # noqa: SIM905
SMALL = {"resnet18": 32, "tf_efficientnet_b0": 33}  # these also run on generated kernels, at this size


class Strays(TorchDispatchMode):
    """Counts PyTorch's convolutions and pools that convgen did not ask for."""

    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, operator, _types, arguments=(), keys=None):
        name = operator.overloadpacket.__name__
        is_windowed = operator.namespace == "aten" and ("convolution" in name or "pool" in name)
        if is_windowed and not scopes.own_operators.is_raised():
            self.seen[name] += 1
        return operator(*arguments, **keys or {})


def check(model, x, backend, output=lambda y: y):
    model = model.to(DEVICE).eval()
    with torch.no_grad():
        with Strays() as before:
            expected = output(model(x))
        convgen.convert(model)
        with convgen.backend(backend), convgen.trace() as calls:
            got = output(model(x))
        # A torch function mode makes convgen raise its flag around all of its own calls.
        with convgen.backend("torch"), torch.device(DEVICE), Strays() as after:
            model(x)
    assert before.seen and not after.seen
    assert len(calls) >= before.seen.total()
    assert {(call.backend, call.reason) for call in calls} == {(backend, None)}
    assert expected.abs().max() > 0
    assert (got - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.parametrize(("name", "backend"), [(name, "torch") for name in TIMM] + [(name, "triton") for name in SMALL])
def test_timm(name, backend):
    import timm

    model = timm.create_model(name)
    size = SMALL[name] if backend == "triton" else model.default_cfg["input_size"][-1]
    check(model, tensor(1, 3, size, size), backend)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_encoder_of_whisper(backend):
    from transformers import WhisperModel

    encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    check(encoder, tensor(1, 80, 3000), backend, lambda y: y.last_hidden_state)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_wav2vec2(backend):
    from transformers import Wav2Vec2Model

    model = Wav2Vec2Model.from_pretrained("facebook/wav2vec2-base-960h")
    check(model, tensor(1, 16000 if backend == "torch" else 1000), backend, lambda y: y.last_hidden_state)
