"""The ways to run a pass. A schedule is one template and one small module, listed here."""

from convgen.codegen.schedules import gemm, gemm_weight

SCHEDULES = (gemm.SCHEDULE, gemm_weight.SCHEDULE)
