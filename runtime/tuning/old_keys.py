"""The names under which convgen 0.1.0 stored entries of formats 1 and 2.

They hash the text of its templates, and which kernels it had for a pass. So those hashes stand here, and kernels that
came later are left out. When a template no longer renders the same code, add it to `CHANGED`, as
tests/test_stored_formats.py will say. Its candidates then race again.
"""

from collections.abc import Iterable

from convgen.codegen import bucket, planner
from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import Plan
from convgen.codegen.planning.problem import ConvProblem, Problem
from convgen.runtime.tuning.entries import digest

TEMPLATES = {
    "band": "ad60da745f89cea3ae5815a35e7a67a9e319e1ed1fb17602f6dddcea320c34b7",
    "banded": "cbfd7cdff25a7d28ef04bb8eec3a16166f7d6313ae018e46ba71719190e8ebc5",
    "banded_weight": "3e27fd76a59dfea23f3073598c3536a2a0f403acfd1dbc227eb62514f1a15cc3",
    "clear": "12fcb89117a76713ae7528bccd3a3f5ebce10354d5c5af339e025c56bb9250f7",
    "depthwise": "538c441e43040d40596be481e19053b51fda97213798949ff2aa60273b0fed1b",
    "depthwise_weight": "dd0ffeca7d356e8030ccbc2d5e92390344f943fdfee88afb0c1a588870185350",
    "epilogue_grad": "75cf4913dada44eeb0e80d7ecfe4ded28960c6f2f0369c0df9e1fb71cc6a0348",
    "fold": "c8e9edb2795e3d00d62b98fd3a420ed84d25e90104e9e83df1b26568687d7652",
    "gemm": "668f7ed3400dcd24e47c9739ca67e8ba74b9bf9bd12d57aab751880540e3bfa0",
    "gemm_weight": "db1801c38c622c8268ba407960e0f10aa94414a274d7bfa7da59bec005f50028",
    "pool": "3f6fb59218f1d5cdb26f4039f1e0416491a2bebf59a0b218410deddceb4db6fe",
    "pool_combine": "d3d5b7e5b203ac6ca690cca771cf38fd1ce143f5673f1b14b31a575d186f3758",
    "pool_global_grad": "2e24fac1bfe69b742dd94204711379075b190f0a018df5ed47bb6d66be23b4bb",
    "pool_grad": "679944e1bbbae4be0fe4b5737fb9eb32b778cc7df8c6e642a1b0172b08791b9c",
    "pool_wide": "e1ad35801cae09e411b001dde7dbc90e2695200c794edd9728f1067d25d72598",
    "pool_wide_grad": "915a21f65b7b84a9b9993cae111f76d3822de88453e7504a3a13c18048c1cbc8",
    "reduce": "085a5565bb5db6855401cde13c90923ca6bd9b98b76f5143531e11c7bcb24f03",
    "repack": "677da9480308c87d6c35db7a15e73ba91a27d03f02ae2f332f076a13e6e8fe1b",
    "rolling": "b7ab62365276bb81478dde8bf0d2176da32072afe137529bdcf5a79a549d1398",
    "rolling_weight": "df1b5b2782d2e7e303c3bd764e58da057ebbbecab68769275ac95111483ae965",
    "shift_copy": "c24a155bfbee69bf4e1629a245ef13f87eb692dfb9b745ffa026df186707e30b",
    "shift_sum": "9c0637b1e5fc2c999360a19939ffafc365135a94917d541d925c1b6ac87b8a73",
    "sparse_depthwise": "9659f04272f80bb19607568974d6e625f713b3f9eae7f4313b3253a116389166",
    "sparse_depthwise_weight": "cc970ef591aa88af647023adf2ccfe6677ab2b4b141b535d58cefa388b9776f2",
    "sparse_gemm": "b2034ef2c3aeee7d0335bd527960a475c64b8c7b9554b5266da4b9886bbc4e37",
    "sparse_gemm_weight": "a30ed989163d9b42a7d188ad066702f2507c63729f7d2faf2d53486666a76f05",
    "sparse_pool": "df41997e9f3db537f8e5731dd96110fc5d59fda8a4c9477f0689aba67deac97f",
    "spread": "ad482f66786b4af52852e0e8bbf35088595d87efd4633babe7c262a54615a22e",
    "tma": "47b7c2e3ffda1a991d16fb2ecd367113fc88e9f10a39958ac59b0605c24e91d9",
    "tma_weight": "c8efe3e25bea0947e039e2dbe6e6868da1015a60d111f7fe7da4026c174f4808",
    "unpool": "a16bf81672852f493883e4bebb0a6fadeb3f3f3a9422828aea5f664ccc501676",
}
CHANGED = {"banded", "banded_weight", "depthwise_weight"}
_LATER = {
    "thirds",
    "tma_store",
    "strided",
    "pinned",
    "splits_taps",
}  # in the context of a later kernel of one of those templates
_SPARSE = ("kind", "pass", "epilogue", "tf32", "pool", "window", "taps", "rows")
_DENSE = ("pass", "window", "epilogue", "tf32", "pool", "outputs", "groups", "weight", "bias", "sizes")


def keys_of_format_2(problem: Problem, architecture: str, versions: dict[str, str]) -> tuple[str, str]:
    """For the very shape, and for its bucket."""
    named = bucket.bucket(problem)
    first = [named[name] for name in (_SPARSE if problem.sparse else _DENSE) if name in named]
    parts = (*first, *named["tensors"], *(() if problem.sparse else [named["whole_rows"]]))
    key = digest(repr((2, parts, architecture, _sources(planner.kernels(problem.task)), versions)))
    return digest(repr((key, problem.x.shape))), key


def keys_of_format_1(problem: Problem, architecture: str, versions: dict[str, str], plans: Iterable[Plan]) -> list[str]:
    """Those entries serve one shape each. They name the kernels of the few plans that raced, which may be any."""
    raced = {frozenset[str]()}
    for own in {frozenset(launch.kernel for launch in plan.launches) for plan in plans}:
        if all(map(is_released, own)):
            raced |= {others.union(_sources(own)) for others in raced}
    texts = [repr((1, problem, architecture, sorted(sources), tuple(versions.values()))) for sources in raced]
    if isinstance(problem, ConvProblem):  # it had a field for each of these
        slots = "".join(f", {name}={problem.named_operands.get(name)}" for name in ("bias", "residual"))
        texts = [text.replace(f"weight={problem.weight}", f"weight={problem.weight}{slots}") for text in texts]
    return sorted(map(digest, texts))


def is_released(kernel: Kernel) -> bool:
    return kernel.template in TEMPLATES and _LATER.isdisjoint(name for name, _ in kernel.context)


def variant(plan: Plan) -> str:
    return digest(repr([(_key(launch.kernel), *launch.variant[1:5]) for launch in plan.launches]))


def _sources(kernels: Iterable[Kernel]) -> list[str]:
    return sorted(set(map(_key, filter(is_released, kernels))))


def _key(kernel: Kernel) -> str:
    return digest(f"{TEMPLATES.get(kernel.template)}\0{kernel.context!r}")
