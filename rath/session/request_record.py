"""A model request and its response, as a journal keeps them."""

import itertools
import json

import attrs

from rath.llm.messages import RathLLMChatRequest, RathLLMChatResponse, RathLLMChoice
from rath.llm.parts import Text
from rath.llm.usage import UNKNOWN_USAGE
from rath.session.chunk import Chunk, as_message, reply_chunk
from rath.session.entry import Entry
from rath.session.steps import Saved


def prompt_of(request: RathLLMChatRequest, menu: str) -> Chunk:
    """The instructions, the tools and a router's menu, as lines that can be compared."""
    leading = itertools.takewhile(lambda message: message.role == "system", request.messages)
    texts = [message.content or "" for message in leading]
    for tool in request.tools or ():
        if "prompt" not in tool._encoded:
            schema = json.dumps(tool.schema, indent=1, sort_keys=True, ensure_ascii=False)
            tool._encoded["prompt"] = f"tool {tool.name}: {tool.description}\n{schema}"
        texts.append(tool._encoded["prompt"])
    return Chunk("system", [Text(text) for text in (*texts, menu) if text])


def saved_response(response: RathLLMChatResponse, author: str) -> Saved:
    message = response.primary_choice.message
    return {"refusal": message.refusal}, reply_chunk(response, message.tool_calls, author)


def recorded_response(entry: Entry) -> RathLLMChatResponse:
    chunk = entry.chunks[0]
    message = as_message(chunk)
    assert message is not None
    message = attrs.evolve(message, name=None, refusal=entry.data["value"]["refusal"])
    choice = RathLLMChoice(message, chunk.finish_reason or "stop")
    return RathLLMChatResponse(
        choice, chunk.usage or UNKNOWN_USAGE, id=chunk.response_id, model=chunk.model
    )
