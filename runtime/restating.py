"""Ids and carried state for any convolution: PyTorch's operators do that part, around a plain call."""

from dataclasses import replace
from typing import Any

from convgen.codegen.specs import sequences
from convgen.runtime.base.tensors import Tensors, in_layout, joined_along, widened
from convgen.runtime.calls.request import Request, Runner, channels_back, channels_second, with_all_axes
from convgen.runtime.calls.sequence import SequenceCall
from convgen.runtime.passes import sequence
from convgen.runtime.torch_backend.sequences import Rows, State, sum_dtype


def run(subject: str, call: SequenceCall, given: Tensors, plainly: Runner) -> Any:
    sequence.check_no_gradient(call, given)
    spec, moves = call.spec, call.channel_axis != 1
    given = channels_second(given) if moves else given
    x, ids = given["x"], given.get("sequence_ids")
    tensors = {name: one for name, one in given.items() if name not in (*sequences.TENSORS, "extra")}
    rows = Rows(spec, x, given.get("prefix"), ids)
    if state := "state" in given and State(given, call.kept):
        tensors["prefix"] = state.past
    if ids is not None:
        tensors.pop("prefix", None)
        tensors["x"] = joined_along([cells.unsqueeze(3) for cells in rows.taps()], 3, call.channels_last).flatten(2, 3)
        # What they hold at padding must not reach a gradient. An operand may be a divisor.
        for name, one in spec.arguments.items():
            if not one.is_summed:
                tensors[name] = rows.without_padding(with_all_axes(tensors[name], x.ndim), 1)
    if given["weight"].dtype != x.dtype:
        tensors = {name: widened(one, sum_dtype(given)) for name, one in tensors.items()}

    if (resolver := call.memo.get("restated")) is None:
        request = Request(sequences.restated(replace(spec, dtype=None, dtypes=())), call.package, 1, call.channels_last)
        resolver = call.memo["restated"] = request.resolver()
    result = rows.without_padding(plainly(subject, resolver, (), tensors).to(x.dtype))
    results = [in_layout(state.finish(result) if state else result, call.channels_last)]
    if spec.return_prefix:
        results.append(sequence.filled(given.get("extra"), rows.next_prefix()))
    found = channels_back(tuple(results)) if moves else tuple(results)
    return found if len(found) > 1 else found[0]
