"""Choosing a workflow with one completion that answers with an index."""

import dataclasses
import math
import re
from collections.abc import Sequence

import attrs

from rath.engine.request import Model, Validator, ask, build_request
from rath.engine.scope import Scope
from rath.llm.history import as_plain_text
from rath.llm.messages import RathLLMChatResponse, RathLLMChoice, RathLLMMessage
from rath.llm.provider import Provider
from rath.session.chunk import chunk_table_to_messages
from rath.session.session import Session

_RUBRIC = RathLLMMessage(
    "system",
    "You route a conversation to the workflow that should handle it next. "
    "You do not answer the user. You reply with one number.",
)
_QUESTION = (
    "Reply with the index of one workflow and nothing else, "
    "or with -1 if none applies or the task is done."
)
_TOOL_AND_OUTPUT_FIELDS = (
    *("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call"),
    *("response_format", "text", "json_schema", "grammar", "guided_json", "structured_outputs"),
)
_THOUGHT = re.compile(r"<think>.*?(?:</think>|\Z)", re.DOTALL | re.IGNORECASE)
# A word with its sign or its leading decimal point: `-1`, `.5`, `1.5`, `gpt-5` and `2nd`.
_WORD = re.compile(r"-?(?:(?<![.\w])\.)?\w+(?:[.-]\w+)*")
_DASHES = str.maketrans("\u2010\u2011\u2012\u2013\u2212\uff0d", "------")


async def ask_for_index(
    session: Session,
    rubric: Session,
    descriptions: Sequence[str],
    model: Model,
    scope: Scope,
    *,
    names: Sequence[str] = (),
    reminder: str = "",
    validate: Validator | None = None,
) -> RathLLMChatResponse:
    """Ask the model to pick from a menu. `reminder` is appended to the menu.

    If the workflows' `names` are given, the client is also told which replies are valid.
    """
    rules = chunk_table_to_messages((await rubric).chunk_table) or (_RUBRIC,)
    lines = [f"{index}: {' '.join(text.split())}" for index, text in enumerate(descriptions)]
    menu = "\n".join(["Which workflow should act next?", *lines, _QUESTION + reminder])
    history = as_plain_text([*rules, *chunk_table_to_messages(session.chunk_table)])
    messages = [*history, RathLLMMessage("user", menu)]
    request = build_request(messages, (), without_tools(model.provider), "none")
    choices = tuple(map(str, range(-1, len(lines)))) if names else ()
    request = attrs.evolve(request, choices=choices, menu=tuple(names or descriptions))
    return await ask(
        model.client,
        request,
        scope,
        session=session,
        key=session,
        emit_deltas=False,
        validate=validate,
        menu=menu,
    )


def without_tools(provider: Provider) -> Provider:
    """The provider without its tool and output settings."""
    extra = {k: v for k, v in provider.extra.items() if k not in _TOOL_AND_OUTPUT_FIELDS}
    fallback = provider.fallback
    fallback = without_tools(fallback) if isinstance(fallback, Provider) else fallback
    return dataclasses.replace(
        provider, tool_choice=None, parallel_tool_calls=None, extra=extra, fallback=fallback
    )


def fault_of(choice: RathLLMChoice) -> str | None:
    """Why no index can be read from this reply, or `None` if one might be."""
    if choice.message.tool_calls:
        return "it called a tool"
    if choice.finish_reason not in ("stop", "length", "content_filter"):
        return f"it ended with the finish reason {choice.finish_reason!r}"
    if not (choice.message.content or "").strip() and not choice.message.reasoning:
        return f"it was empty (finish reason: {choice.finish_reason})"
    return None


def integers_in(reply: str) -> list[int]:
    """The whole integers of a reply's answer, in order."""
    # Some chat templates open the block themselves, so that only its end shows.
    answer = _THOUGHT.sub(" ", reply).rpartition("</think>")[2].translate(_DASHES)
    words = (word.strip("_") for word in _WORD.findall(answer))
    # Twenty digits are out of any range, and `int` refuses thousands.
    return [int(word[:20]) for word in words if word.removeprefix("-").isdecimal()]


def confidence_in(choice: RathLLMChoice, index: int, count: int) -> float | None:
    """The probability that the model gave to writing `index`, in a menu of `count` lines."""
    text = "".join(token for token, _ in choice.logprobs).translate(_DASHES)
    # The tokens of its thinking may come first.
    start = text.rfind((choice.message.content or "").strip().translate(_DASHES))
    found = re.compile(rf"(?<![^\W_]){index}(?![^\W_])").search(text, max(start, 0))
    if start < 0 or not found:
        return None
    # Where digits are tokens, "1" may begin "12", and only the next token rules that out.
    end = found.end() + (0 < index * 10 < count)
    total, at = 0.0, 0
    for token, logprob in choice.logprobs:
        if at < end and at + len(token) > found.start():
            total += logprob
        at += len(token)
    return None if math.isnan(total) else math.exp(min(total, 0))
