"""Convolutions whose groups are too small for a matrix product over channels."""

from convgen.codegen.schedules.depthwise.direct import SCHEDULE

__all__ = ["SCHEDULE"]  # the manual of 0.1.0 has it here
