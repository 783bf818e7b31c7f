"""The counts of bytes are those that can be worked out by hand. This also fails if Inductor's insides move."""

import pytest
import torch
from torch import nn

from benchmarks import traffic
from convgen.tools.models import Model

ACTIVATION = 8 * 64 * 32 * 32 * 2  # bytes. Weights and statistics add a few percent


def passes(training):
    layers = nn.Sequential(
        nn.Conv2d(64, 64, 1, bias=False), nn.BatchNorm2d(64), nn.SiLU(), nn.Conv2d(64, 64, 1, bias=False)
    )
    layers.to(torch.bfloat16, memory_format=torch.channels_last).train(training)
    model = Model(layers, (torch.empty(8, 64, 32, 32, dtype=torch.bfloat16, memory_format=torch.channels_last),), {})
    found = [traffic.compiled(model, fused=False), traffic.compiled(model, fused=True), traffic.eager(model)]
    return [[round(one.nbytes / ACTIVATION) for one in launches if one.nbytes > 0.9 * ACTIVATION] for launches in found]


def test_inference():
    assert passes(training=False) == [[2, 2, 2], [2, 2], [2, 2, 2, 2]]


@pytest.mark.long
def test_training():
    inductor, fused, _ = map(sum, passes(training=True))
    assert inductor >= 18 and fused <= 16
