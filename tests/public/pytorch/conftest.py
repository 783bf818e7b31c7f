import pytest
import torch


@pytest.fixture
def fresh_dynamo():
    torch.compiler.reset()
    torch.backends.cudnn.conv.fp32_precision = "tf32"  # export refuses any other; the tensors here are float64
