import dataclasses

import pytest
import torch

from convgen import Spec, SpecError
from convgen.codegen.specs import geometry


def test_spellings_of_one_op_are_equal():
    short = Spec(dims=2, kernel_size=3, padding=1, dtype=torch.float16, activation="leaky_relu")
    long = Spec(
        "CONV", dims=2, kernel_size=[3, 3], padding=[[1, 1], 1], dtype="float16", activation=("leaky_relu", 0.01)
    )
    assert short == long and hash(short) == hash(long)


def test_any_sequence_of_whole_numbers_will_do():
    assert Spec(dims=2, kernel_size=range(1, 3), stride=torch.tensor([2, 3])) == Spec(
        dims=2, kernel_size=(1, 2), stride=(2, 3)
    )


def test_a_spec_is_frozen_all_the_way_down():
    spec = Spec(dims=1, kernel_size=[3], out_channels=2, shapes=[[1, 2, 5]])
    assert (spec.kernel_size, spec.shapes) == ((3,), ((1, 2, 5),))
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.stride = 2


@pytest.mark.parametrize(
    ("padding", "stride", "pads", "cells"),
    [
        (2, 1, (2, 2), 9),
        ([(-1, 2)], 1, (-1, 2), 6),
        ("VALID", 1, (0, 0), 5),
        ("same", 1, (1, 2), 8),
        ("same_lower", 1, (2, 1), 8),
        ("same", 3, (1, 1), 3),
        ("same", 5, (0, 1), 2),
        ("same", 8, (0, 0), 1),
        ("half", 1, (2, 2), 9),
        ("full", 1, (3, 3), 11),
        ("causal", 1, (3, 0), 8),
    ],
)
def test_padding_of_a_window_of_4_on_8_cells(padding, stride, pads, cells):
    sizes = geometry.resolve(Spec(dims=1, kernel_size=4, stride=stride, padding=padding, out_channels=1), (1, 1, 8))
    assert (sizes.pads, sizes.result_shape) == ((pads,), (1, 1, cells))


@pytest.mark.parametrize(
    ("kernel", "keys", "crop", "cells"),
    [
        (3, {"padding": "same"}, (0, 1), 10),
        (3, {"padding": "same_lower"}, (1, 0), 10),
        (5, {"padding": "causal"}, (0, 3), 10),
        (1, {"padding": "same"}, (0, -1), 10),
        (3, {"padding": 1, "output_padding": 1}, (1, 0), 10),
        (3, {"padding": -1}, (-1, -1), 13),
        (3, {"padding": "full"}, (2, 2), 7),
        (3, {"padding": "same", "output_size": 9}, (1, 1), 9),
        (3, {"padding": 1, "output_padding": 1, "output_size": 9}, (1, 1), 9),
    ],
)
def test_crop_of_a_transposed_convolution_of_5_cells_at_stride_2(kernel, keys, crop, cells):
    sizes = geometry.resolve(
        Spec("conv_transpose", dims=1, kernel_size=kernel, stride=2, out_channels=1, **keys), (1, 1, 5)
    )
    assert (sizes.pads, sizes.result_shape) == ((crop,), (1, 1, cells))


def test_depthwise_takes_its_channels_from_the_input():
    assert Spec(dims=1, kernel_size=3, groups="depthwise", in_channels=6).weight_shape == (6, 1, 3)
    assert Spec(dims=1, kernel_size=3, groups="depthwise").output_shape((2, 7, 5)) == (2, 7, 3)
    assert Spec(
        "conv_transpose", dims=1, kernel_size=3, groups="depthwise", in_channels=6, out_channels=12
    ).weight_shape == (6, 2, 3)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"in_channels": 16, "groups": 3}, "in_channels = 16 cannot be split into groups = 3. Use 1, 2, 4, 8 or 16."),
        (
            {"in_channels": 6, "out_channels": 4, "groups": 3},
            "out_channels = 4 cannot be split into groups = 3. Use 1 or 2.",
        ),
        ({"in_channels": 4, "out_channels": 6, "groups": "depthwise"}, "Use a multiple of 4"),
        ({"shapes": [[1, 4, 8, 8]]}, "out_channels is missing"),
        ({"out_channels": 4, "shapes": [[1, 4, 2, 8]]}, "does not fit"),
        ({"in_channels": 3, "out_channels": 4, "shapes": [[1, 4, 8, 8]]}, "in_channels = 3"),
        ({"out_channels": 4, "shapes": [[1, 4, 8]]}, "dims = 2 needs 4"),
        ({"shapes": [1, 4, 8, 8]}, "is not a list of shapes"),
        ({"out_channels": 4, "shapes": [[1, 4, 8, 8]] * 257}, "at most 256"),
        ({"dims": 7}, "from 1 to 6"),
        ({"dims": None}, "dims is missing"),
        ({"kernel_size": 1025}, "too many taps"),
        ({"in_channels": 2**20 + 1}, "to 1048576"),
        ({"output_padding": 1}, 'use op = "conv_transpose"'),
        ({"op": "conv_transpose", "padding_mode": "reflect"}, "does not apply to conv_transpose"),
        ({"op": "sum_pool", "groups": 2}, "groups = 2 does not apply to sum_pool"),
        ({"op": "adaptive_avg_pool"}, "output_size is missing"),
        ({"padding": "full", "dilation": 2**31 - 1}, "Use a smaller dilation"),
        ({"dtype": "int16"}, "is not known"),
        ({"dtype": "int8"}, "needs an out_dtype"),
        ({"bias": 1}, "Use true or false"),
    ],
)
def test_what_can_be_known_is_refused_at_once(keys, said):
    with pytest.raises(SpecError, match=r'^op "stem": ') as caught:
        Spec(**{"dims": 2, "kernel_size": 3, "name": "stem", **keys})
    assert said in str(caught.value)


@pytest.mark.parametrize("name", ["2x", "a b", "class", "__ops__", "x\nimport os", 'a"""', "ﬁ", ""])
def test_a_name_must_be_a_python_functions(name):
    with pytest.raises(SpecError, match="name cannot be"):
        Spec(dims=1, kernel_size=1, name=name)
