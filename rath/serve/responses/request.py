"""The body that creates a response: what is honoured, what is ignored and what is refused."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, field_validator

from rath.serve.bodies import MAX_ITEMS, Ignored, Only, Part, TokenLimit, unsupported
from rath.serve.messages import read_session
from rath.serve.openai_request import OpenAiRequest
from rath.serve.owned import ConversationName
from rath.serve.prompt import Prompt


class InputText(Part):
    type: Literal["input_text", "output_text"]
    text: str

    def as_chat(self) -> dict[str, Any]:
        return {"type": "text", "text": self.text}


class InputRefusal(Part):
    type: Literal["refusal"]
    refusal: str

    def as_chat(self) -> dict[str, Any]:
        return {"type": "text", "text": self.refusal}


class InputImage(Part):
    type: Literal["input_image"]
    image_url: str

    def as_chat(self) -> dict[str, Any]:
        return {"type": "image_url", "image_url": self.image_url}


class InputFile(Part):
    type: Literal["input_file"]
    file_data: str = Field(description="A data: URL, or base64.")
    filename: str | None = None

    def as_chat(self) -> dict[str, Any]:
        url = "" if self.file_data.startswith("data:") else "data:;base64,"
        file = {"file_data": url + self.file_data, "filename": self.filename}
        return {"type": "file", "file": file}


_Part = Annotated[InputText | InputRefusal | InputImage | InputFile, Field(discriminator="type")]


def _content(content: str | list[_Part]) -> str | list[dict[str, Any]]:
    return content if isinstance(content, str) else [part.as_chat() for part in content]


class InputMessage(Part):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[_Part]


class InputCall(Part):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class InputCallOutput(Part):
    type: Literal["function_call_output"]
    call_id: str
    output: str | list[_Part]


class InputReasoning(Part):
    """Clients send earlier reasoning back. It is dropped."""

    type: Literal["reasoning"]


_Item = Annotated[
    Annotated[InputMessage, Tag("message")]
    | Annotated[InputCall, Tag("function_call")]
    | Annotated[InputCallOutput, Tag("function_call_output")]
    | Annotated[InputReasoning, Tag("reasoning")],
    Discriminator(
        lambda item: str(item.get("type", "message")) if isinstance(item, dict) else None,
        custom_error_type="item",
        custom_error_message="An item is a whole message, function_call, function_call_output or "
        "reasoning. In place of references to earlier items, send previous_response_id",
    ),
]


class ConversationReference(Part):
    id: ConversationName


class ResponseRequest(OpenAiRequest):
    """An input for a workflow to answer, with its own tools and settings, as one text."""

    input: str | Annotated[list[_Item], Field(min_length=1, max_length=MAX_ITEMS)]
    instructions: str = ""
    max_output_tokens: TokenLimit | None = None
    store: bool = True
    previous_response_id: str | None = None
    conversation: ConversationName | ConversationReference | None = None

    text: dict[str, Any] = Field({}, description="Its `format` can only be plain text.")
    background: Annotated[Any, Only(False)] = None

    include: Ignored = None
    stream_options: Ignored = None
    reasoning: Ignored = None
    truncation: Ignored = None
    context_management: Ignored = None
    max_tool_calls: Ignored = None

    @field_validator("text")
    @classmethod
    def _plain_text(cls, text: dict[str, Any]) -> dict[str, Any]:
        if text.get("format") not in (None, {"type": "text"}):
            raise unsupported({"format": {"type": "text"}})
        return text

    @property
    def conversation_name(self) -> str | None:
        named = self.conversation
        return named.id if isinstance(named, ConversationReference) else named

    def prompt(self) -> Prompt:
        given = self.input if isinstance(self.input, str) else _messages(self.input)
        session = read_session(given, "input")
        return Prompt(self.model, session, self.instructions, self.max_output_tokens)


def _messages(items: list[_Item]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    for item in items:
        if isinstance(item, InputMessage):
            messages.append({"role": item.role, "content": _content(item.content)})
        elif isinstance(item, InputCallOutput):
            content = _content(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        elif isinstance(item, InputCall):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            function = {"name": item.name, "arguments": item.arguments}
            calls = messages[-1].setdefault("tool_calls", [])
            calls.append({"id": item.call_id, "function": function})
    return messages
