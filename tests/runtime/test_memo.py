from convgen.runtime.memo import Memo


def test_a_full_memo_drops_its_oldest_keys_and_never_the_newest():
    memo = Memo(16)
    for key in range(100):
        assert memo.keep(key, -key) == memo[key] and len(memo) <= 16
    assert list(memo) == list(range(100 - len(memo), 100)) and len(memo) > 8
