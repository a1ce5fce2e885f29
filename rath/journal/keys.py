"""Step keys. They are a stored format, and idempotency keys are derived from them.

A key is the path from the run to a step, such as `/2w/3`. Each segment is one of these:

    3             the third step of its branch
    2w            the workflow in the place of the second step
    HASH.1        a task or thread of the user's, named by its first step
    mHASH.1       the steps that one middleware takes, named by the first of them
    r1            the first real call below a step's middleware
    pID           a pause, such as an approval

Steps nested in a step's first real call sit directly under that step, so adding middleware changes
none of their keys.
"""

from collections.abc import Iterator

from rath._base.jsonvalue import digest


def step_id(key: str) -> str:
    """The id that events and traces give the step."""
    return digest(key)


def ancestors(key: str) -> Iterator[str]:
    """The keys that enclose this one, the nearest first. The last is the run's, which is empty."""
    while key:
        key = key.rpartition("/")[0]
        yield key


def ordinal(segment: str) -> int | None:
    """The position of a step or a workflow in its branch, or `None` for any other segment."""
    number = segment.removesuffix("w")
    return int(number) if number.isdecimal() else None


def following(key: str, count: int) -> str:
    """The key of the step that comes `count` places after this one in the same branch."""
    branch, _, last = key.rpartition("/")
    return f"{branch}/{int(last) + count}"


def is_nested(key: str) -> bool:
    """Whether the step was taken inside another step, such as a tool call."""
    return any(segment.isdecimal() for segment in key.split("/")[:-1])


def is_from_middleware(key: str, step: str) -> bool:
    """Whether a key nested in this step exists only because of middleware."""
    return key.startswith((f"{step}/m", f"{step}/r"))


def real_call(key: str, number: int) -> str:
    return f"{key}/r{number}"


def real_call_number(key: str) -> int:
    return int(key.rpartition("/r")[2])


def is_real_call(key: str) -> bool:
    return key.rpartition("/")[2].startswith("r")


def pause(key: str, id: str) -> str:
    return f"{key}/p{id}"
