"""Sets what the stub received of each launch beside what the plan asked for."""

import struct

from convgen.codegen.planning.plan import Boxes, Given, RowsOf
from convgen.codegen.planning.view import View
from convgen.runtime.gpu import kernels, launcher
from tests.runtime.stub_cuda import machine


def install():
    """Returns the list that gets a record for each launch."""
    records, lookups = [], []
    launch, look_up = launcher._Bound.__call__, launcher._Bound.through_triton

    def watched_launch(self, tensors):
        machine.launches.clear()
        lookups.clear()
        launch(self, tensors)
        (received,) = machine.launches
        facts = {"template": self.launch.kernel.template, "warm": not lookups}
        records.append(facts | {"received": received, "planned": planned(self.launch, tensors)})

    def watched_lookup(self, *arguments):
        lookups.append(self)
        return look_up(self, *arguments)

    launcher._Bound.__call__, launcher._Bound.through_triton = watched_launch, watched_lookup
    return records


def planned(launch, tensors):
    parameters = []
    for parameter in kernels.load(launch.kernel).function.params:
        value = launch.arguments[parameter.name]
        if not (parameter.is_constexpr or value is None or (value == 1 and not parameter.do_not_specialize)):
            parameters += _passed(value, tensors)
    return {
        "name": launch.kernel.name,
        "device": 0,
        "stream": machine.current_stream(0),
        "grid": [launch.grid.of(tensors) if launch.grid else launch.programs, 1, 1],
        "block": [32 * launch.warps, 1, 1],
        "parameters": [*parameters, 0, 0],  # Triton adds two scratch pointers, which no kernel should need
    }


def _passed(value, tensors):
    if isinstance(value, Boxes):
        view = value.view
        # Triton copies a box in pieces: at most 256 cells along an axis, and rows as wide as the widest swizzle.
        box = [*(min(size, 256) for size in value.box[:-1]), min(value.box[-1], 128 // view.itemsize)]
        axes = zip(view.shape, (stride * view.itemsize for stride in view.strides), box, strict=True)
        return [{"address": tensors[view.buffer].data_ptr(), "axes": list(map(list, axes))}, *view.shape, *view.strides]
    if isinstance(value, View):
        return [tensors[value.buffer].data_ptr()]
    number = value.of(tensors) if isinstance(value, RowsOf | Given) else value
    return list(struct.unpack("i", struct.pack("f", number))) if isinstance(number, float) else [number]
