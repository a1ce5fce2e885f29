"""What an AG-UI client sends: the whole conversation, and its replies to interrupts."""

from collections.abc import Sequence
from typing import Annotated, Any

from ag_ui import core
from pydantic import Field

from rath.serve.answer import BETWEEN
from rath.serve.errors import invalid
from rath.serve.messages import read_session
from rath.serve.prompt import Prompt

_INSTRUCTING = (core.SystemMessage, core.DeveloperMessage)


class AgUiRequest(core.RunAgentInput):
    """AG-UI's `RunAgentInput`. Its `tools`, `state` and `forwardedProps` are ignored."""

    thread_id: Annotated[str, Field(pattern=r"^[^\x00-\x1f]{1,200}$")]

    def prompt(self, workflow: str, start: int = 0) -> Prompt:
        """The messages from `start` on. System messages and `context` instruct this turn."""
        told = [message.content for message in self.messages if isinstance(message, _INSTRUCTING)]
        told += [f"{each.description}:\n{each.value}" for each in self.context or ()]
        messages = [chat for message in self.messages[start:] if (chat := _as_chat(message))]
        return Prompt(workflow, read_session(messages, "messages"), BETWEEN.join(told))


def since_user(messages: Sequence[core.Message]) -> Sequence[core.Message]:
    """What the client has of the latest turn, after the user's message."""
    users = [at for at, message in enumerate(messages) if message.role == "user"]
    return messages[users[-1] + 1 :] if users else ()


def _as_chat(message: core.Message) -> dict[str, Any] | None:
    match message:
        case core.UserMessage():
            return {"role": "user", "content": _content(message.content)}
        case core.ToolMessage():
            content = _content(message.content)
            return {"role": "tool", "tool_call_id": message.tool_call_id, "content": content}
        case core.AssistantMessage() if message.content or message.tool_calls:
            calls = [call.model_dump() for call in message.tool_calls or ()]
            return {"role": "assistant", "content": message.content, "tool_calls": calls}
    return None


def _content(content: str | Sequence[Any]) -> str | list[dict[str, Any]]:
    return content if isinstance(content, str) else [_part(part) for part in content]


def _part(part: Any) -> dict[str, Any]:
    if part.type == "text":
        return {"type": "text", "text": part.text}
    if (source := part.source).type == "file":
        raise invalid("messages", "must hold each attachment's data, and not a provider's file id")
    url = (
        f"data:{source.mime_type};base64,{source.value}" if source.type == "data" else source.value
    )
    if part.type == "image":
        return {"type": "image_url", "image_url": url}
    name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
    return {"type": "file", "file": {"file_data": url, "filename": name}}
