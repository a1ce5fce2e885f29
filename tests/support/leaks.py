"""Looking for a made-up card number in every place where a run could have left it."""

import traceback
from pathlib import Path

import attrs

import rath
from rath import events
from rath.llm.messages import RathLLMChatResponse, RathLLMChoice, RathLLMMessage

CARD = "4111111111111111"


def reply(text, calls=(), finish="stop", **more):
    message = RathLLMMessage("assistant", text, calls, **more)
    return RathLLMChatResponse(RathLLMChoice(message, finish), rath.Usage(5, 7))


class Streaming:
    """A client that sends reasoning and text in pieces of these sizes.

    A reply is a response, or a text and the error that follows it.
    """

    def __init__(self, *replies, sizes=(3,)):
        self.replies, self.sizes, self.requests = list(replies), sizes, []
        self.provider = rath.Provider("streaming", client=self, max_retries=0)

    def _pieces(self, text):
        at = count = 0
        while at < len(text or ""):
            size = self.sizes[count % len(self.sizes)]
            yield text[at : at + size]
            at, count = at + size, count + 1

    async def stream(self, request):
        self.requests.append(request)
        given = self.replies.pop(0)
        response, error = (reply(given[0]), given[1]) if isinstance(given, tuple) else (given, None)
        for piece in self._pieces(response.primary_choice.message.reasoning):
            yield events.ReasoningDelta(piece)
        for piece in self._pieces(response.text):
            yield events.TextDelta(piece)
        if error:
            raise error
        yield response


def heard(stream):
    """A stream's events, and the error that ended it, if one did."""
    seen = []
    try:
        seen.extend(stream)
    except Exception as error:
        return seen, error
    return seen, None


def everything_in(thing, visited=None):
    """All the text that can be reached from a value. For a folder, that is each file's bytes."""
    visited = {} if visited is None else visited
    if isinstance(thing, str | int | float | None):
        return str(thing)
    if isinstance(thing, bytes):
        return thing.replace(b"\0", b"").decode("latin-1")
    if id(thing) in visited or isinstance(thing, rath.Provider | rath.Workflow | type):
        return ""
    visited[id(thing)] = thing
    if isinstance(thing, Path):
        inside = [file.read_bytes() for file in thing.rglob("*") if file.is_file()]
    elif isinstance(thing, rath.Session):
        inside = list(thing.chunk_table)
    elif isinstance(thing, BaseException):
        shown = "".join(traceback.format_exception(thing))
        inside = [shown, thing.args, vars(thing), thing.__cause__, thing.__context__]
    elif isinstance(thing, dict):
        inside = list(thing.items())
    elif isinstance(thing, list | tuple):
        # Deltas are also read as a listener joins them.
        kinds = events.TextDelta, events.ReasoningDelta
        inside = [*thing, *("".join(e.text for e in thing if type(e) is kind) for kind in kinds)]
    elif attrs.has(type(thing)):
        inside = [getattr(thing, field.name) for field in attrs.fields(type(thing))]
    else:
        inside = [thing.to_json() if hasattr(thing, "to_json") else repr(thing)]
    return "\n".join(everything_in(each, visited) for each in inside)


def assert_clean(*places, secret=CARD):
    for place in places:
        text = everything_in(place)
        at = text.find(secret)
        assert at < 0, f"{type(place).__name__} has it: {text[max(at - 200, 0) : at + 100]!r}"
