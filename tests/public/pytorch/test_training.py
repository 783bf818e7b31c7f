"""A network on generated kernels follows PyTorch's loss step for step: alone, and on two processes."""

from concurrent.futures import ThreadPoolExecutor

import convgen
from tests.public.pytorch import ranks
from tests.support import DEVICE, python


def test_alone():
    with convgen.trace() as calls:
        curve = ranks.losses(convgen.convert(ranks.network().to(DEVICE)), device=DEVICE)
    ranks.assert_follows(curve.cpu(), calls, ranks.losses(ranks.network()))


def test_under_ddp_fsdp2_and_dtensor(tmp_path):
    def start(rank):
        on_the_cpu = {"TRITON_INTERPRET": 1, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        return python(ranks.__file__, rank, tmp_path / "store", **on_the_cpu)

    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(start, (0, 1)):
            assert done.stdout == "done\n", done.stderr
