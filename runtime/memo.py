"""A dictionary for what can be worked out again, so that a long run cannot fill the memory."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Memo(dict[K, V]):
    """Another thread may drop any key at any time, so read with `get`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def keep(self, key: K, value: V) -> V:
        self[key] = value
        if len(self) > self.limit:
            for oldest in list(self)[: -(-self.limit // 8)]:
                self.pop(oldest, None)
        return value


def describes_value(text: str) -> bool:
    """Whether a repr can be a key. An object without one shows as <... at address>, and an array's may be cut."""
    return not any(mark in text for mark in ("<", "array(", "tensor("))
