"""Ollama's `/api/chat`, whose reply has one JSON object on each line."""

from collections.abc import Iterator
from typing import Any

from rath.llm.litellm.native import NativeAssembler, call_chunk, chunk_of
from rath.llm.openai.body import EventParser


def without_truncation(body: dict[str, Any]) -> dict[str, Any]:
    """Have Ollama refuse a prompt that is too long. By default it drops some of it, and answers."""
    options = body.get("options", {})  # litellm puts the provider's `extra` there.
    return {name: options.pop(name, False) for name in ("truncate", "shift")} | body


class LineParser(EventParser):
    """Gives each line as an event, by framing it as a server-sent one."""

    def __init__(self) -> None:
        super().__init__()
        super().feed(b"data:")

    def feed(self, piece: bytes) -> list[tuple[bytes, bytes]]:
        return super().feed(piece.replace(b"\n", b"\n\ndata:"))


class OllamaAssembler(NativeAssembler):
    """Takes the lines of one reply."""

    def chunks(self, event: Any) -> Iterator[dict[str, Any]]:
        message = event.get("message") or {}
        said = chunk_of(content=message.get("content"), reasoning_content=message.get("thinking"))
        yield said | {"model": event.get("model")}
        for index, call in enumerate(message.get("tool_calls") or (), len(self._calls)):
            function = call["function"]
            yield call_chunk(index, function.get("arguments"), function["name"], call.get("id"))
        if event["done"]:
            self.ended = True
            given, made = event.get("prompt_eval_count"), event.get("eval_count")
            usage = {"prompt_tokens": given, "completion_tokens": made}
            yield chunk_of(event.get("done_reason") or "stop") | {"usage": usage}
