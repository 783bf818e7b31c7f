"""Traces a model as AOTInductor does, over a driver that compiles for an H100 and computes nothing."""

import json
import warnings
from unittest import mock

import torch
from torch._functorch.aot_autograd import aot_export_module
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor.codegen.wrapper import user_defined_triton_kernel_transitive_closure_source_code as source_of
from torch._inductor.virtualized import V

import convgen
from convgen.codegen.planning.target import TARGETS
from convgen.runtime.gpu import device, triton_internals

gpu, grids, report = device.Device(), [], {}
gpu.target = TARGETS["sm_90"]
triton_internals.use_stand_in_driver(gpu.target, grids.append)
layers = torch.nn.Conv2d(64, 64, 3, padding=1), torch.nn.MaxPool2d(2), torch.nn.Conv2d(64, 64, 3, groups=64)
like = {"dtype": torch.bfloat16, "memory_format": torch.channels_last}
model, x = convgen.convert(torch.nn.Sequential(*layers).to(**like)), torch.randn(4, 64, 16, 16).to(**like)
with (
    mock.patch.object(device, "device_for", lambda _: gpu),
    mock.patch.object(device, "kernels_can_race", lambda _: True),
    convgen.backend("triton"),
    torch.no_grad(),
    warnings.catch_warnings(),
):
    warnings.filterwarnings("error", "convgen")
    for name, sizes in {"fixed": {}, "varying": dict.fromkeys((0, 2), torch.export.Dim.DYNAMIC)}.items():
        program = torch.export.export(model, (x,), dynamic_shapes=(sizes,))
        examples = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
        with V.set_aot_compilation(True):
            graph, _ = aot_export_module(program.graph_module, examples, trace_joint=False)
        launches = [node.kwargs for node in graph.graph.nodes if "triton_kernel_wrapper" in str(node.target)]
        grids.clear()
        graph(*model.parameters(), x)
        report[name] = {
            "has_operators": "ops.convgen" in graph.code,
            "sources": [source_of(kernel_side_table.get_kernel(one["kernel_idx"]).fn) for one in launches],
            "written": [one["tensors_to_clone"] for one in launches],
            "grids": grids.copy(),
        }
print(json.dumps(report))
