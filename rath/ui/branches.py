"""A conversation's turns as a tree, and the links by which the URL selects a branch."""

from __future__ import annotations

import re

import attrs

RUN_PREFIX = "chat-"
_ID = "[0-9a-f]{24}"
_LINK = re.compile(rf"({_ID})(?:\.({_ID}))?(?:~({_ID}))?")


@attrs.frozen
class TurnRef:
    """A turn's conversation, run id and parent's run id. A first turn's `parent` is `""`."""

    chat: str
    id: str
    parent: str


def link_to(end: TurnRef, hidden_from: TurnRef | None = None) -> str:
    """The link to the branch that ends at `end`, optionally with its last turns hidden."""
    link = f"{end.chat}.{end.id.removeprefix(RUN_PREFIX)}"
    return f"{link}~{hidden_from.id.removeprefix(RUN_PREFIX)}" if hidden_from else link


def chat_of(link: str) -> str | None:
    """The id of the conversation that a link names."""
    found = _LINK.fullmatch(link)
    return found[1] if found else None


@attrs.frozen
class Place:
    """One branch of a conversation. The next message follows the last turn that is `shown`."""

    tree: Tree
    shown: list[TurnRef]
    hidden: list[TurnRef]

    @property
    def end(self) -> TurnRef:
        return (self.hidden or self.shown)[-1]


class Tree:
    """The turns of one conversation, oldest first."""

    def __init__(self, turns: list[TurnRef]) -> None:
        self.turns = {turn.id: turn for turn in turns}
        self.children: dict[str, list[TurnRef]] = {}
        for turn in turns:
            self.children.setdefault(turn.parent, []).append(turn)

    def place(self, link: str) -> Place:
        """Resolve a link to a branch. A link that names no turn selects the latest turn."""
        found = _LINK.fullmatch(link)
        named = self.turns.get(f"{RUN_PREFIX}{found and found[2]}")
        last = named or list(self.turns.values())[-1]
        path = self._path(self.end(last))  # Another tab may have added turns since.
        first_hidden = self.turns.get(f"{RUN_PREFIX}{found and found[3]}")
        cut = path.index(first_hidden) if first_hidden in path else path.index(last) + 1
        return Place(self, path[:cut], path[cut:])

    def end(self, turn: TurnRef) -> TurnRef:
        """The last turn of the newest branch that goes through this one."""
        while later := self.children.get(turn.id):
            turn = later[-1]
        return turn

    def _path(self, turn: TurnRef) -> list[TurnRef]:
        path = [turn]
        while parent := self.turns.get(path[-1].parent):
            path.append(parent)
        return path[::-1]
