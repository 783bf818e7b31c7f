"""Whether a pass is likely to leave cuDNN. These are rules of thumb: only a race on the GPU decides."""

from convgen.codegen.planning.target import Target
from convgen.codegen.step import Step

CUDNN, PYTORCH, CONVGEN = "cuDNN", "PyTorch", "convgen"

_HOST_SECONDS = 15e-6  # what a whole call costs the host, which a shorter kernel cannot win back
_WORTH = 0.15  # the share of a pass's time that saved traffic must come to
_FEW_CHANNELS, _ALIGNMENT = 16, 8  # per group: below the one, or off the other, tensor cores are poorly fed


def likely(step: Step, pass_name: str, seconds: float, target: Target) -> tuple[str, str]:
    """Who is likely to run the pass, whose modelled time is `seconds`, and why."""
    spec = step.spec
    theirs = PYTORCH if spec.pool else CUDNN
    if spec.sparse or spec.quantised or spec.sequential or spec.dims > 3:
        return CONVGEN, "PyTorch has no such operator"
    if seconds < _HOST_SECONDS:
        return theirs, "too short to repay a launch from Python"
    if spec.pool:
        return (CONVGEN, "saves smaller indices") if spec.pool.selects else (PYTORCH, "the same bytes move either way")
    weight, groups = step.geometry.weight, step.geometry.groups
    channels = (weight[1], weight[0] // groups)
    if min(channels) < _FEW_CHANNELS or any(count % _ALIGNMENT for count in channels):
        kind = "depthwise" if groups > 1 and min(channels) == 1 else "small groups" if groups > 1 else "few channels"
        return CONVGEN, kind if min(channels) < _FEW_CHANNELS else "unaligned channels"
    saved = _saved_bytes(step, pass_name)
    if sum(saved.values()) / target.bandwidth >= _WORTH * seconds:
        return CONVGEN, f"fuses the {', '.join(saved)}"
    return CUDNN, "a plain dense layer, where a tie is the most to expect"


def _saved_bytes(step: Step, pass_name: str) -> dict[str, int]:
    """The traffic of the kernels that PyTorch runs around cuDNN's, beyond what a generated kernel adds for them."""
    spec, forward = step.spec, step.problem("forward")
    x, y = forward.source.nbytes, forward.result.nbytes
    pads = step.geometry.pads
    copies = not spec.transposed and (spec.window.has_modes or spec.prefix or any(a != b for a, b in pads))
    saved = {"padding": 2 * x * bool(copies and pass_name != "grad_weight")}
    if pass_name == "forward":
        saved |= dict.fromkeys((one.name for one in spec.epilogue.addends), 2 * y)
        saved |= {"epilogue": 2 * y * bool(spec.epilogue.formula), "activation": 2 * y * bool(spec.activation)}
    elif pass_name == "grad_weight":
        saved["bias's sum"] = y * spec.sums_bias_with_weight
    return {name: count for name, count in saved.items() if count}
