"""A request as routing sees it: the user's turn, and the exchange before it."""

from __future__ import annotations

import reprlib
from collections.abc import Container, Iterator
from itertools import chain, dropwhile, pairwise, takewhile

import attrs

from rath.errors import DataError
from rath.session.chunk import Chunk
from rath.session.notes import Route
from rath.session.session import Session

REPLAYED = 4  # How many imported turns are classified to find the previous route.
MAX_REQUEST = 10_000  # Characters of a request that a store keeps for learning.
CONTEXT = 300  # Characters from the start of the last request, and from the end of its answer.


def _start(text: str) -> str:
    return text[:CONTEXT]


def _end(text: str) -> str:
    return text[-CONTEXT:]


@attrs.frozen
class Exchange:
    """The turn before, cut to what routing reads. `route` is `None` if the default answered it."""

    route: str | None
    request: str = attrs.field(converter=_start)
    answer: str = attrs.field(converter=_end)

    @property
    def text(self) -> str:
        """The request and its answer as one text."""
        return f"{self.request} {self.answer}".strip()


@attrs.frozen
class Turn:
    """A user's message and what followed it.

    Attributes:
        answer: The last thing that was said in reply, or `""`.
        author: Who said it. Imported messages have no author.
        routes: The router's own decisions, the latest first.
    """

    request: str
    answer: str
    author: str | None
    routes: tuple[Route, ...]

    @property
    def taken_up(self) -> bool:
        """Whether the turn got any response. The first of two user messages in a row did not."""
        return bool(self.answer) or any(route.workflow for route in self.routes)

    @property
    def unsure(self) -> bool:
        """Whether the router could not choose, and ran its `unsure` workflow."""
        return bool(self.routes) and self.routes[0].outcome == "unsure"

    @property
    def declined(self) -> list[str]:
        """The workflows that handed it off."""
        pairs = pairwise(self.routes)
        return [old.workflow for new, old in pairs if new.decided_by == "handoff" and old.workflow]

    @property
    def imported(self) -> bool:
        """Whether the turn was imported, so that nothing records which workflow answered it."""
        return self.author is None and not self.routes


def turns_of(session: Session, router: str | None, names: Container[str]) -> Iterator[Turn]:
    """The turns, the latest first, with the decisions of this router, or with `None` of any.

    `names` are those of the router's workflows.
    """
    answer, author = "", None
    routes: list[Route] = []
    for chunk in reversed(session.chunk_table):
        if chunk.kind == "user":
            yield Turn(chunk.text, answer, author, tuple(routes))
            answer, author, routes = "", None, []
        elif chunk.kind == "assistant" and not answer:
            answer, author = chunk.text, chunk.author
        elif chunk.kind == "note":
            for route in chunk.parts_of(Route):
                # An agent deep inside one workflow may have handed off to another.
                own = router in (None, chunk.author) or (
                    route.decided_by == "handoff" and route.workflow
                )
                # A nested router may have the same name, since all have one by default.
                if own and (not route.workflow or route.workflow in names):
                    routes.append(route)


def talking_guest(session: Session, router: str, names: Container[str]) -> str | None:
    """The workflow that had the last turn, if a hand-off brought it in from outside the router."""
    earlier = dropwhile(lambda chunk: chunk.kind != "user", reversed(session.chunk_table))
    notes = (chunk for chunk in earlier if chunk.kind == "note" and chunk.author == router)
    routes = (route for chunk in notes for route in chunk.parts_of(Route))
    if (last := next(routes, None)) is None or last.workflow is None or last.workflow in names:
        return None
    since = takewhile(lambda route: route.workflow == last.workflow, chain([last], routes))
    return last.workflow if any(route.decided_by == "handoff" for route in since) else None


def exchange_of(turn: Turn, names: Container[str]) -> Exchange | None:
    """The turn as an exchange with one of `names` or the default, if it was one."""
    if turn.unsure:
        return None
    # A later "none" only ends a chain of routes, so prefer a decision that chose a workflow.
    route = next((r.workflow for r in turn.routes if r.workflow or r.decided_by == "handoff"), None)
    if route is None and not turn.routes:
        if turn.author is None or turn.author not in names:
            return None
        route = turn.author  # It was run without the router.
    return Exchange(route, turn.request, turn.answer)


def answered(session: Session, router: str, route: str | None, answer: str) -> Session:
    """The session as it would be if the router had chosen this route, and that had answered."""
    decision = Route("none" if route is None else "selected", route, "classifier")
    routed = Session(session.chunk_table.appended(Chunk("note", [decision], router)))
    return routed.assistant(answer, author=route or router)


def checked_request(request: object, where: str) -> str | Session:
    """The request, if it is a string or a session that ends with the user's turn."""
    if isinstance(request, str):
        return request
    if not isinstance(request, Session):
        raise DataError(
            f"{where} needs one request as a string or a Session, not {reprlib.repr(request)}."
        )
    messages = (chunk for chunk in reversed(request.chunk_table) if chunk.kind != "note")
    if (latest := next(messages, None)) is None or latest.kind != "user":
        raise DataError(f"{where} needs a Session that ends with the user's turn.")
    return request
