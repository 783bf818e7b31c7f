"""Each fault that `make fuzz` has found."""

import pytest

import convgen
from convgen.codegen.step import steps
from convgen.tools import verify
from tests.support import DEVICE


def test_a_nested_value_under_a_key_that_the_op_lacks():
    with pytest.raises(convgen.SpecError, match="out_channels"):
        convgen.Spec("avg_pool", dims=1, kernel_size=2, out_channels=(1.5, [[]]))


def test_verifying_sites_that_no_window_meets():
    (step,) = steps(
        convgen.Spec("sparse_avg_pool", dims=1, kernel_size=1, padding=[(-2, 2)], shapes=[[1, 4, 1]], rows=1)
    )
    assert [row["ok"] for row in verify.check(step, DEVICE)] == [True, True]
