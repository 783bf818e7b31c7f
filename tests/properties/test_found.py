"""Each fault that `make fuzz` has found."""

import pytest

import convgen


def test_a_nested_value_under_a_key_that_the_op_lacks():
    with pytest.raises(convgen.SpecError, match="out_channels"):
        convgen.Spec("avg_pool", dims=1, kernel_size=2, out_channels=(1.5, [[]]))
