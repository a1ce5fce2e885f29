"""Reads from a session which of a router's workflows was talking."""

from collections.abc import Container, Iterator

import attrs

from rath.routing.classifier.followup import Exchange
from rath.session.notes import Route
from rath.session.session import Session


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


def turns_of(session: Session, router: str, names: Container[str]) -> Iterator[Turn]:
    """The turns, the latest first. `names` are those of the router's workflows."""
    answer, author, routes = "", None, list[Route]()
    for chunk in reversed(session.chunk_table):
        if chunk.kind == "user":
            yield Turn(chunk.text, answer, author, tuple(routes))
            answer, author, routes = "", None, []
        elif chunk.kind == "assistant" and not answer:
            answer, author = chunk.text, chunk.author
        elif chunk.kind == "note" and chunk.author == router:
            # A nested router may have the same name, since all have one by default.
            routes += [r for r in chunk.parts_of(Route) if not r.workflow or r.workflow in names]


def exchange_of(turn: Turn, names: Container[str]) -> Exchange | None:
    """The turn as an exchange with one of `names` or the default, if it was one."""
    # A later hop's none only ends the run, so a chosen workflow counts before it.
    route = next((route.workflow for route in turn.routes if route.workflow), None)
    if route is None and not turn.routes:
        if turn.author is None or turn.author not in names:
            return None
        route = turn.author  # It was run without the router.
    return Exchange(route, turn.request, turn.answer)
