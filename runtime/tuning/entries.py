"""What one race found, and its form as JSON. Nothing that is read back is trusted before it has passed here."""

import hashlib
import json
import math
import re
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from convgen.codegen.planning.plan import Plan
from convgen.codegen.planning.target import Target, describe
from convgen.runtime.gpu import faults

FORMAT = 3
FAULTED = "it faulted on the GPU: "  # starts the reason of the one candidate that ruined a context
NOISE = 0.03  # PyTorch keeps a pass unless it is beaten by more than this share
KEY = "[0-9a-f]{32}"


@dataclass(frozen=True)
class Candidate:
    """With `seconds` if it was timed, `dropped` if it cannot be used, and neither if it is still to race."""

    schedule: str
    config: dict[str, int]
    seconds: float | None = None
    dropped: str | None = None

    @property
    def is_faulty(self) -> bool:
        """Formats 1 and 2 also dropped candidates for the machine's faults, and for another candidate's."""
        why = self.dropped or ""
        return why.startswith(FAULTED) or bool(why and not (faults.blames_the_machine(why) or faults.is_sticky(why)))

    @property
    def is_open(self) -> bool:
        return self.seconds is None and not self.is_faulty

    def names(self, plan: Plan) -> bool:
        return (self.schedule, self.config) == (plan.schedule, plan.config)


@dataclass(frozen=True)
class Entry:
    key: str
    problem: str  # in words, for people
    device: str  # the GPU's model
    candidates: tuple[Candidate, ...]
    seconds: float | None  # the winner's; against PyTorch, with its launch. None if no candidate works
    torch_seconds: float | None  # from the last race against PyTorch, if there was one
    # Format 1 has none of these.
    shape: list[int] = field(default_factory=list)  # of x, where the bucket was timed
    variant: str = ""  # of the winner's binaries, whose values were checked
    gpu: list[Any] = field(default_factory=list)  # architecture, multiprocessors and bytes of shared memory
    versions: dict[str, str] = field(default_factory=dict)
    # Nor has format 2 these.
    rivals: dict[str, list[float]] = field(default_factory=dict)  # by `rival.of`: the winner's and PyTorch's seconds
    bucket: dict[str, Any] = field(default_factory=dict)  # what the key is made from
    kernels: dict[str, str] = field(default_factory=dict)  # by name, the code of those that raced

    @property
    def ranking(self) -> list[Candidate]:
        """Those that were timed, fastest first."""
        return sorted((one for one in self.candidates if one.seconds is not None), key=lambda one: one.seconds or 0)

    @property
    def complete(self) -> bool:
        return not any(one.is_open for one in self.candidates)

    @property
    def faulty(self) -> list[Candidate]:
        return [one for one in self.candidates if one.is_faulty]

    def was_timed_on(self, shape: tuple[int, ...]) -> bool:
        """Entries of format 1 name no shape, and serve only their own."""
        return self.shape in ([], list(shape))

    def against(self, rival: str | None) -> "Entry":
        """With the times of the race against that rival, and else of the last one."""
        times = self.rivals.get(rival or "")
        return replace(self, seconds=times[0], torch_seconds=times[1]) if times else self

    @property
    def torch_wins(self) -> bool:
        return self.seconds is None or (self.torch_seconds or math.inf) * (1 - NOISE) <= self.seconds

    @property
    def target(self) -> Target | None:
        return describe(*self.gpu) if self.gpu else None

    def table(self) -> dict[str, Any]:
        """As it is stored."""
        table = {"format": FORMAT, **asdict(self)}
        table["candidates"] = [{k: v for k, v in one.items() if v is not None} for one in table["candidates"]]
        return table | {"checksum": _checksum(table)}


def from_table(table: Any, key: str = "") -> Entry:
    """Raises ValueError, with the reason, for anything but a whole entry. Format 1 has its `key` in the file's name."""
    if not isinstance(table, dict) or type(table.get("format")) is not int:
        raise ValueError("it is not an entry of convgen's")
    given = {name: value for name, value in table.items() if name != "checksum"}
    if given["format"] == 1:
        given = {name: value for name, value in given.items() if name not in ("schedule", "config")} | {"key": key}
    elif given["format"] not in (2, FORMAT):
        raise ValueError(f"it has format {given['format']}, which needs another version of convgen")
    elif table.get("checksum") != _checksum(given):
        raise ValueError("its checksum does not match, so it was changed or damaged")
    del given["format"]
    try:
        given["candidates"] = tuple(Candidate(**one) for one in given["candidates"])
        entry = Entry(**given)
    except (TypeError, KeyError):
        raise ValueError("it does not have an entry's fields") from None
    if wrong := [one.name for one in fields(entry) if not _CHECKS[one.name](getattr(entry, one.name))]:
        raise ValueError(f"its {wrong[0]} is not valid")
    if (entry.seconds is None) != (not entry.ranking) or (entry.rivals and not entry.ranking):
        raise ValueError("its time belongs to no candidate")
    return entry


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def _checksum(table: dict[str, Any]) -> str:
    return digest(json.dumps(table, sort_keys=True))


def _is_time(value: Any) -> bool:
    return value is None or (type(value) is float and 0 < value < math.inf)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _maps_to(kind: type, value: Any) -> bool:
    return isinstance(value, dict) and all(type(one) is kind for one in value.values())


def _is_candidate(one: Candidate) -> bool:
    named = _is_text(one.schedule) and _maps_to(int, one.config)
    return named and _is_time(one.seconds) and (one.dropped is None or (_is_text(one.dropped) and one.seconds is None))


def _is_pair_of_times(value: list[Any]) -> bool:
    return len(value) == 2 and all(one is not None and _is_time(one) for one in value)


def _is_gpu(value: Any) -> bool:
    match value:
        case [str(name), int(multiprocessors), int(shared)]:
            return (
                bool(re.fullmatch(r"sm_\d{2,3}|gfx\w{3,4}", name))
                and 0 < multiprocessors < 2**16
                and 0 < shared < 2**24
            )
    return bool(value == [])


_CHECKS: dict[str, Any] = {
    "key": lambda value: _is_text(value) and re.fullmatch(KEY, value),
    "problem": _is_text,
    "device": _is_text,
    "candidates": lambda value: value and all(map(_is_candidate, value)),
    "seconds": _is_time,
    "torch_seconds": _is_time,
    "shape": lambda value: isinstance(value, list) and all(type(size) is int for size in value),
    "variant": _is_text,
    "gpu": _is_gpu,
    "versions": lambda value: _maps_to(str, value),
    "bucket": lambda value: isinstance(value, dict),
    "kernels": lambda value: _maps_to(str, value),
    "rivals": lambda value: _maps_to(list, value) and all(map(_is_pair_of_times, value.values())),
}
