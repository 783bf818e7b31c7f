import numpy
import torch

from convgen.runtime.base.memo import Memo, key_of


def test_a_full_memo_drops_its_oldest_keys_and_never_the_newest():
    memo = Memo(16)
    for key in range(100):
        assert memo.keep(key, -key) == memo[key] and len(memo) <= 16
    assert list(memo) == list(range(100 - len(memo), 100)) and len(memo) > 8


def test_arrays_are_keys_by_their_values_and_not_by_how_they_print():
    def keys():
        arrays = [numpy.array([1, 2, 1]), numpy.array([1, 3, 1]), numpy.array([1.0, 2.0, 1.0]), [1, 2, 1]]
        return [key_of({"stride": one}) for one in (*arrays, torch.tensor(0.100001), torch.tensor(0.100002))]

    with numpy.printoptions(threshold=2, edgeitems=1):
        assert keys() == keys() and None not in keys() and len(set(keys())) == 6
    assert {key_of([one]) for one in (object(), numpy.zeros(10**6), torch.ones(2, device="meta"))} == {None}
