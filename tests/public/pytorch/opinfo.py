"""PyTorch's own samples and error inputs for its convolutions and pools, through `convgen.functional`."""

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

import convgen
from tests.support import DEVICE

INFOS = {
    info.full_name.removeprefix("nn.functional."): info for info in op_db if info.name.startswith("nn.functional.")
}
INFOS = {name: info for name, info in INFOS.items() if name.partition(".")[0] in convgen.functional.__all__}
QUICK = 6  # samples of each function in CI. `make sweep` takes all
# PyTorch's refusals of what convgen defines: padding of any sign and width, and "same" at any stride.
DEFINED = {
    "negative padding is not supported",
    "pad must be non-negative",
    "pad should be at most half of effective kernel size",
    "padding='same' is not supported for strided convolutions",
}


def outcome(function, sample):
    """The results and the gradients."""
    results = function(sample.input, *sample.args, **sample.kwargs)
    first, *others = results if isinstance(results, tuple) else (results,)
    leaves = [one for one in (sample.input, *sample.args) if isinstance(one, torch.Tensor) and one.requires_grad]
    grad = torch.arange(first.numel(), device=first.device, dtype=first.dtype).cos().reshape(first.shape)
    return first, *others, *torch.autograd.grad(first, leaves, grad)


def check(name, most):
    info, ours = INFOS[name], getattr(convgen.functional, name.partition(".")[0])
    samples = list(info.sample_inputs(DEVICE, torch.float64, requires_grad=True))
    assert samples
    for sample in samples[:: -(-len(samples) // most) | 1] if most else samples:
        expected = outcome(getattr(torch.nn.functional, ours.__name__), sample)
        with convgen.trace() as calls:
            got = outcome(ours, sample)
        assert {call.backend for call in calls} == {"triton"} or not got[0].numel(), sample
        torch.testing.assert_close(got, expected, rtol=1e-10, atol=1e-10, msg=lambda text, s=sample: f"{s}\n{text}")


def test_every_function_but_the_lp_pools_has_samples():
    missing = set(convgen.functional.__all__) - INFOS.keys()
    assert missing <= {"lp_pool1d", "lp_pool2d", "lp_pool3d"}


@pytest.mark.parametrize("name", INFOS)
def test_some_samples(name):
    check(name, QUICK)


@pytest.mark.long
@pytest.mark.parametrize("name", INFOS)
def test_all_samples(name):
    check(name, None)


@pytest.mark.parametrize("name", [name for name, info in INFOS.items() if info.error_inputs_func])
def test_error_inputs(name):
    for error in INFOS[name].error_inputs(DEVICE):
        sample = error.sample_input
        try:
            getattr(convgen.functional, name)(sample.input, *sample.args, **sample.kwargs)
        except (error.error_type, convgen.SpecError):
            continue
        assert error.error_regex in DEFINED, sample
