"""OpenAI's chat messages, to which the other protocols' inputs are converted, as a session."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from rath.errors import DataError
from rath.llm.parts import File
from rath.serve.bodies import MAX_ITEMS, Part
from rath.serve.errors import ApiError, invalid
from rath.session.session import Session


class TextPart(Part):
    type: Literal["text"]
    text: str


class RefusalPart(Part):
    type: Literal["refusal"]
    refusal: str


class ImageUrl(Part):
    url: str


class ImagePart(Part):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class FileData(Part):
    file_data: str
    filename: str | None = None


class FilePart(Part):
    type: Literal["file"]
    file: FileData


class Function(Part):
    name: str
    arguments: str | dict[str, Any] | None = None


class FunctionCall(Part):
    id: str
    function: Function


ContentPart = Annotated[TextPart | RefusalPart | ImagePart | FilePart, Field(discriminator="type")]


class Message(Part):
    """A message of Chat Completions."""

    role: Literal["user", "assistant", "system", "developer", "tool"]
    content: str | list[ContentPart] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[FunctionCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_ITEMS)]


def read_session(given: str | Sequence[Message | dict[str, Any]], name: str) -> Session:
    """The text or the messages of the field `name`, as a session that a workflow can answer."""
    if isinstance(given, str):
        if not given.strip():
            raise invalid(name, "must not be blank")
        return Session.from_user_message(given)
    try:
        session = Session.from_messages(given)
    except DataError as error:
        raise ApiError(400, str(error), code="invalid_value", param=name) from None
    turns = [chunk for chunk in session.chunk_table if chunk.kind != "system"]
    if not turns or turns[-1].kind != "user":
        raise invalid(name, "must end with a user's message")
    if any(file.url for chunk in turns for file in chunk.parts_of(File)):
        raise invalid(name, "must hold each file's content as a data: URL")
    return session
