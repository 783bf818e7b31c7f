"""Which call a dense spec gets."""

from typing import Any

from convgen.codegen.specs.spec import Spec
from convgen.runtime.calls.conv import ConvCall
from convgen.runtime.calls.dense import DenseCall
from convgen.runtime.calls.pool import PoolCall
from convgen.runtime.calls.sequence import SequenceCall


def make_call(spec: Spec, *others: Any) -> DenseCall:
    return (PoolCall if spec.pool else SequenceCall if spec.sequential else ConvCall)(spec, *others)
