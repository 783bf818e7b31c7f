"""DTensors that are split on spatial axes, on several processes. `shards.py` has the checks."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import python


@pytest.mark.parametrize(
    ("ranks", "seeds"), [(3, 60), *(pytest.param(ranks, 300, marks=pytest.mark.long) for ranks in (3, 4))]
)
def test_shards_give_the_whole_result_and_its_gradients(tmp_path, ranks, seeds):
    def start(rank):
        on_the_cpu = {"TRITON_INTERPRET": 1, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        return python(Path(__file__).with_name("shards.py"), rank, ranks, tmp_path / "store", seeds, **on_the_cpu)

    with ThreadPoolExecutor(ranks) as pool:
        done = list(pool.map(start, range(ranks)))
    assert [one.stdout for one in done] == ["done\n"] * ranks, "\n".join(one.stderr[-3000:] for one in done)
