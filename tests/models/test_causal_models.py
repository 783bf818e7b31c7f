"""A language model of transformers does the same through the drop-in for causal-conv1d as through its own code."""

import pytest

from tests.support import DEVICE, python

PROGRAM = """
import sys
import torch
import convgen
from convgen.compat import causal_conv1d

causal_conv1d.install()
from transformers.integrations import hub_kernels

# transformers sends only these devices' tensors to the package. It keeps the list, so one model can go both ways.
devices = hub_kernels._PACKAGE_SUPPORTED_DEVICES["causal_conv1d"] = []
from transformers import Lfm2Config, Lfm2ForCausalLM

torch.manual_seed(0)
sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "conv_L_cache": 7}
layers = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True}
heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
config = Lfm2Config(**sizes, **layers, **heads, initializer_range=0.5, eos_token_id=None)
model = Lfm2ForCausalLM(config).to(sys.argv[1]).eval()
tokens = torch.randint(32, (2, 9), device=sys.argv[1])


def outcome():
    with convgen.trace() as calls:
        result = model(tokens, labels=tokens, use_cache=False)
        grads = torch.autograd.grad(result.loss, list(model.parameters()))
        text = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=5, do_sample=False)
    return [result.logits, *grads, text], [call.backend for call in calls]


expected, none = outcome()
devices.append(sys.argv[1])
got, backends = outcome()
torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
print(none, len(backends), set(backends))
"""


@pytest.mark.long
def test_lfm2_gives_the_same_logits_gradients_and_tokens(backend):
    done = python("-c", PROGRAM, DEVICE.type)
    # Each of two layers runs forward, backward, the prompt and four steps.
    assert done.stdout == f"[] 14 {{{backend!r}}}\n", done.stdout + done.stderr
