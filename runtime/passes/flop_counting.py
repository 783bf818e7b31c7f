"""Tells PyTorch's FLOP counter what convgen's operators cost. As with PyTorch's own, pools count as nothing."""

import math
import sys
from functools import cache
from typing import Any

import torch

from convgen.codegen.specs import geometry
from convgen.runtime.base import torch_internals
from convgen.runtime.passes import operator_format


def teach() -> None:
    """Only once the program has imported the counter, since that imports Triton."""
    if "torch.utils.flop_counter" in sys.modules:
        for table in torch_internals.flop_tables():
            table |= _formulas() | table


@cache
def _formulas() -> dict[Any, Any]:
    from torch.utils.flop_counter import register_flop_formula

    names = [op + suffix for op in ("conv", "conv_transpose") for suffix in ("", "_grad_input", "_grad_weight")]
    operators = [getattr(torch.ops.convgen, name) for name in names]
    register_flop_formula(operators, get_raw=True)(_flops)
    return dict.fromkeys(operators, _flops)


def _flops(*given: Any, **_: Any) -> int:
    arguments = operator_format.Arguments(*given)
    spec, x, result = operator_format.parse(arguments.call)[0], arguments.input_shape, arguments.result_shape
    positions = x[0] * math.prod((x if spec.transposed else result)[2:])
    return 2 * positions * math.prod(geometry.weight_shape(spec, x[1], result[1]))
