"""Settings that programs assign to. They chose among spconv's implementations, and change nothing here."""

SPCONV_USE_DIRECT_TABLE = True
SPCONV_ALLOW_TF32 = False
SPCONV_DO_SORT = True
ALL_WEIGHT_IS_KRSC = True  # a weight is (out, *kernel, in)
