import pytest

from convgen.tools import hazards
from tests.public.tools.test_machine_code import listing

PRODUCT = "HGMMA.64x32x16.F32.BF16 R24, R8, gdesc[UR4], R24"  # sums in R24 to R39, left operand in R8 to R11
COMMITTED = PRODUCT + ", gsb0"
OTHER = "HGMMA.64x32x16.F32.BF16 R24, R12, gdesc[UR8], R24, gsb0"
LOAD = "LDSM.16.M88.4 R8, [R0+UR6]"


def wait(left_running):
    return f"WARPGROUP.DEPBAR.LE gsb0, {left_running:#x}"


def found(*lines):
    """The numbers of the offending lines."""
    return [line.address // 16 for line in hazards.find(listing(*lines, "EXIT"))]


@pytest.mark.parametrize(("left_running", "offenders"), [(0, []), (1, [0])])
def test_a_loop_must_wait_for_a_product_before_it_reloads_the_operand(left_running, offenders):
    assert found(LOAD, COMMITTED, wait(left_running), "@P0 BRA 0x0", wait(0)) == offenders


def test_a_wait_frees_the_older_groups_alone():
    assert found(COMMITTED, OTHER, wait(1), LOAD, "MOV R12, RZ", wait(0), "MOV R12, RZ") == [4]


def test_a_wait_frees_nothing_that_was_not_committed():
    assert found(PRODUCT, wait(0), LOAD) == [2]


def test_an_operand_in_shared_memory_holds_no_register_but_the_sums_do():
    assert found("HGMMA.64x32x16.F32.BF16 R24, gdesc[UR8].tnspA, R24, gsb0", LOAD, "MOV R39, RZ", "MOV R40, RZ") == [2]


def test_an_empty_group_ages_the_others():
    assert found(COMMITTED, "HGMMA.64x8x16.F16 RZ, gdesc[URZ], RZ, !UPT, gsb0", wait(1), LOAD) == []


@pytest.mark.parametrize(
    ("line", "offends"),
    [
        ("MOV R11, R2", True),
        ("MOV R12, R8", False),
        ("@!P1 PRMT R9, R2, 0x7632, R3", True),
        ("LDS.128 R5, [R0]", True),
        ("LDS.128 R4, [R0]", False),
        ("LDSM.16.MT88.2 R7, [R0]", True),
        ("LDSM.16.M88 R7, [R0]", False),
        ("IMAD.WIDE R7, R2, 0x2, R4", True),
        ("CS2R R7, SRZ", True),
        ("SHFL.BFLY PT, R8, R2, 0x10, 0x1f", True),
        ("LOP3.LUT P0, R8, R2, 0x7f, RZ, 0xc0, !PT", True),
        ("ISETP.GE.AND P0, PT, R8, RZ, PT", False),
        ("STS.128 [R8], R8", False),
        ("R2UR UR8, R8", False),
        ("WARPSYNC R8", False),
    ],
)
def test_it_knows_which_registers_an_instruction_writes(line, offends):
    assert found(COMMITTED, line) == [1] * offends


@pytest.mark.parametrize("branch", ["@P0 BRA 0x30", "BRA.DIV UR4, 0x30", "BRA.U !UP0, 0x30"])
def test_both_ways_from_a_branch_count(branch):
    assert found(COMMITTED, branch, wait(0), LOAD) == [3]
    assert found(COMMITTED, branch, LOAD, wait(0)) == [2]


def test_a_wait_or_a_commit_that_may_not_run_frees_nothing():
    assert found(COMMITTED, "@P0 " + wait(0), LOAD) == [2]
    assert found(COMMITTED, "@P0 " + OTHER, wait(1), LOAD) == [3]


def test_code_that_no_path_reaches_does_not_count():
    assert found(COMMITTED, "BRA 0x30", LOAD, "EXIT", LOAD) == []
    assert found(COMMITTED, "@P0 EXIT", LOAD) == [2]


def test_a_subroutine_and_the_code_after_its_call_both_count():
    assert found(COMMITTED, "CALL.REL.NOINC 0x40", LOAD, "EXIT", "MOV R9, RZ", "RET.REL.NODEC R8 0x0") == [2, 4]


@pytest.mark.parametrize("text", ["no machine code", listing(COMMITTED, "BRX R2 -0x20")])
def test_what_it_cannot_follow_is_an_error_and_not_a_pass(text):
    with pytest.raises(ValueError, match=r"no instruction|cannot be followed"):
        hazards.find(text)
