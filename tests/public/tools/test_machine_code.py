from convgen.tools import machine_code


def listing(*lines):
    return "\n".join(f"        /*{16 * index:04x}*/    {line} ;    /* 0x0 */" for index, line in enumerate(lines))


def test_the_hot_loop_is_the_innermost_with_a_product():
    loop = machine_code.measure(
        listing(
            "LDG.E R0, desc[UR4][R2.64]",
            "@P0 LDGSTS.E.BYPASS.128 [R1], desc[UR4][R2.64]",
            "LDG.E.U16 R0, desc[UR4][R2.64]",
            "NOP",
            "HGMMA.64x128x16.F32.BF16 R24, gdesc[UR8], R24",
            "@!UP1 BRA 0x10",
            "@P2 BRA 0x0",
            "EXIT",
            "BRA 0x40",
        )
    )
    assert (loop.instructions, loop.narrow_loads, loop.copy, loop.issue) == (4, 1, "async", 4 / 64)


def test_tf32_products_take_twice_the_slots():
    assert machine_code.measure(listing("HGMMA.64x128x8.F32.TF32 R24, gdesc[UR8], R24", "BRA 0x0")).issue == 2 / 64


def test_off_the_tensor_cores_it_counts_multiply_adds():
    lines = ("LDG.E.64 R0, desc[UR4][R2.64]", "FFMA R1, R0, R0, R1", "HFMA2.MMA R3, -RZ, RZ, 0, 0", "BRA 0x0")
    loop = machine_code.measure(listing(*lines))
    assert (loop.issue, loop.multiply_adds, loop.narrow_loads, loop.copy) == (None, 0.25, 0, "plain")
