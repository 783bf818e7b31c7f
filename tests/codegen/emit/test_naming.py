"""A kernel's name tells it from its neighbours."""

import re

import pytest

from convgen import Spec
from convgen.codegen import step
from tests.covering import packages


def words(kernel):
    return re.sub(r"_[0-9a-f]{8}$", "", kernel.name)


def test_no_two_kernels_of_a_package_differ_only_in_their_digest():
    for name, kernels in packages().items():
        assert len(set(map(words, kernels))) == len(kernels) > 0, name


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"padding": 1, "stride": 2, "bias": True}, "gemm_forward_k3x3_s2_p1_bias"),
        ({"padding": ("causal", 1)}, "gemm_forward_k3x3_p2x1"),
        ({"padding": "same", "stride": 2}, "gemm_forward_k3x3_s2_pn"),
        ({"padding": ((0, 0), (0, 1))}, "gemm_forward_k3x3_tail_w"),
        ({"padding": 2}, "gemm_grad_input_k3x3_p2_full"),
        ({"padding": 1, "padding_mode": ("reflect", "zeros"), "flip": True}, "gemm_weight_k3x3_p1_flip_reflect_h"),
        ({"activation": ("leaky_relu", -0.25)}, "epilogue_grad_leaky_relu_m0p25"),
        ({"activation": "leaky_relu"}, "gemm_forward_k3x3_leaky_relu"),
        ({"op": "avg_pool", "divisor_override": 5}, "pool_sum_k3x3_s3_over_5"),
        ({"op": "max_pool", "return_indices": True}, "pool_max_k3x3_s3_indices"),
    ],
)
def test_a_name_shows_what_the_spec_asked_for(keys, name):
    assert name in map(words, step.kernels(Spec(dims=2, kernel_size=3, **keys)))
