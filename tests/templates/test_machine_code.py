"""Guards on the machine code for an H100, for a layer of each kind. They count instructions and time nothing."""

import pytest

from convgen import Spec
from convgen.codegen import planner
from convgen.codegen.planning.target import TARGETS
from convgen.codegen.specs import specfile
from convgen.codegen.specs.epilogue import PLAIN
from convgen.codegen.step import steps
from convgen.runtime.gpu import triton_internals
from convgen.tools import machine_code
from convgen.tools.gauge import H100, gauge
from tests.support import WORKLOADS


def figures(name, file=WORKLOADS, over_roofline=3):
    rows = {row.pass_name: row for row in gauge(specfile.load(file, [name]))}
    assert all(row.spills == row.hazards == 0 and row.shared <= 232_448 for row in rows.values())
    roofline = sum(row.roofline_seconds for row in rows.values())
    assert sum(row.modelled_seconds for row in rows.values()) <= over_roofline * roofline
    return rows


@pytest.mark.parametrize(
    ("name", "ceiling"),
    [
        ("dense_resnet50_3x3_c128", 0.85),
        ("dense_resnet50_3x3_stride2", 0.9),
        ("dense_whisper_stride2_gelu", 0.8),
        ("dense_video_vae_causal", 0.7),  # smaller tiles would fill its last wave, but wait for L2
    ],
)
def test_dense_layers_keep_the_tensor_cores_fed(name, ceiling):
    for pass_name, row in figures(name, over_roofline=1.5).items():
        assert row.loop.issue <= (0.6 if pass_name == "grad_weight" else 0.45), pass_name
        assert row.loop.narrow_loads <= 2 and row.loop.copy in ("tma", "async") and row.stages >= 3, pass_name
        assert row.ceiling >= ceiling, pass_name


@pytest.mark.parametrize(
    ("name", "over_roofline"), [("dense_resnet50_3x3_default_layout", 1.8), ("depthwise_replknet_dw31", 1.8)]
)
def test_awkward_layers_still_reach_the_warpgroup_tensor_cores(name, over_roofline):
    assert all(
        row.loop.warpgroups and row.loop.copy != "plain" for row in figures(name, WORKLOADS, over_roofline).values()
    )


@pytest.mark.parametrize("name", ["thin_cyclegan_in", "thin_srcnn_out"])
def test_a_large_window_on_few_channels_is_close_to_its_roofline(name):
    rows = figures(name, WORKLOADS.with_name("narrow_workloads.toml"), over_roofline=1.4).values()
    assert all(row.schedule in ("widening", "narrowing") and row.loop.warpgroups for row in rows)


@pytest.mark.long
@pytest.mark.parametrize(("name", "over_roofline"), [("thin_cyclegan_out", 1.35), ("thin_video_vae_out", 1.6)])
def test_a_last_layer_with_a_padding_mode_writes_no_padded_gradient(name, over_roofline):
    rows = figures(name, WORKLOADS.with_name("narrow_workloads.toml"), over_roofline)
    assert [row.schedule for row in rows.values()] == ["narrowing", "widening", "widening"]
    assert rows["grad_input"].scratch_bytes == 0


def test_a_depthwise_loop_is_mostly_multiply_adds():
    for name, row in figures("depthwise_convnext_dw7", over_roofline=1.65).items():
        assert row.loop.multiply_adds >= (0.6 if name == "grad_weight" else 0.75), name


def direct_code(compiler, pass_name):
    """Of ConvNeXt's best candidate by the `depthwise` schedule."""
    (step,) = steps(*specfile.load(WORKLOADS, ["depthwise_convnext_dw7"]))
    plan = next(plan for plan in planner.candidates(step.problem(pass_name), H100) if plan.schedule == "depthwise")
    (binaries,) = compiler.compile([plan], H100)
    return triton_internals.cuobjdump("-sass", binaries[plan.launches.index(plan.main)].code)


@pytest.mark.parametrize("pass_name", ["forward", "grad_input"])
def test_the_direct_depthwise_kernel_loads_vectors(compiler, pass_name):
    loop = machine_code.measure(direct_code(compiler, pass_name))
    assert loop.multiply_adds >= 0.5 and loop.narrow_loads == 0


def test_a_depthwise_weight_gradient_adds_up_its_warps_with_few_barriers(compiler):
    assert sum(line.family == "BAR" for line in machine_code.parse(direct_code(compiler, "grad_weight"))) <= 24


def test_a_wide_channels_last_depthwise_window_needs_no_repacking():
    rows = figures("depthwise_unireplknet_dw13", WORKLOADS.with_name("more_workloads.toml")).values()
    assert all(row.loop.issue < 2 and row.loop.narrow_loads == 0 and row.scratch_bytes < 2**22 for row in rows)


@pytest.mark.parametrize("name", ["pool_resnet_max_pool", "pool_densenet_avg_pool"])
def test_pools_load_vectors_in_either_layout(name):
    assert all(row.loop.narrow_loads == 0 for row in figures(name).values())


def test_a_wide_pooling_window_does_not_spill():
    layer = {"dtype": "float16", "layout": "channels_last", "shapes": [[32, 64, 64, 64]], "name": "wide"}
    assert [row.spills for row in gauge([Spec("max_pool", dims=2, kernel_size=[4, 32], stride=1, **layer)])] == [0, 0]


def test_a_sparse_layer_keeps_the_tensor_cores_fed():
    for row in gauge(specfile.load(WORKLOADS.with_name("sparse_workloads.toml"), ["sparse_minkunet_c128"])):
        assert row.loop.issue <= 0.65 and row.loop.copy == "async" and row.loop.warpgroups and row.spills == 0
        assert row.hazards == 0


@pytest.mark.long
@pytest.mark.parametrize("target", ["sm_90", "sm_100"])
def test_the_largest_tile_of_a_split_sparse_layer_does_not_spill(compiler, target):
    (step,) = steps(*specfile.load(WORKLOADS.with_name("sparse_workloads.toml"), ["sparse_minkunet_c256_float32"]))
    splits = (one for one in planner.plans(step.problem("forward"), TARGETS[target]) if one.schedule == "sparse_split")
    plan = max(splits, key=lambda one: (one.config["BLOCK_M"] * one.config["BLOCK_N"], one.config["repack"]))
    (binaries,) = compiler.compile([plan], TARGETS[target])
    assert not any(one.spills for one in binaries)


@pytest.mark.parametrize("name", ["fused_resnet_eval", "fused_decoder_block"])
def test_a_fused_epilogue_and_moments_leave_the_loop_as_it_was(compiler, name):
    (step,) = steps(*specfile.load(WORKLOADS.with_name("fused_workloads.toml"), [name]))
    fused = planner.candidates(step.problem("forward", training=False), H100)[0]
    bare = step.problem("forward", training=False).replacing(epilogue=PLAIN, prologue=None)
    config = {key: value for key, value in fused.config.items() if key != "prologue_apart"}
    plans = [fused, planner.plan_like(bare, H100, fused.schedule, config)]
    binaries = list(compiler.compile(plans, H100))
    loops = [
        machine_code.read(own[plan.launches.index(plan.main)].code) for plan, own in zip(plans, binaries, strict=True)
    ]
    assert loops[0].instructions <= 1.1 * loops[1].instructions and not any(one.spills for one in binaries[0])
