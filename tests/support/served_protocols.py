"""Bare clients of the server's protocols, which keep a conversation as their real ones do."""

import json
import uuid

import attrs

import rath
from rath.testing import scripted

MCP_HEADERS = {"accept": "application/json, text/event-stream"}


def data_of(response):
    """The JSON of each server-sent event."""
    lines = (
        line.removeprefix("data: ") for line in response.text.splitlines() if line[:5] == "data:"
    )
    return [json.loads(line) for line in lines if line != "[DONE]"]


def recall(request):
    """A model's reply: all that it was told."""
    return "+".join(message.content for message in request.messages if message.role != "assistant")


def recalling(**settings):
    return rath.Agent(name="desk", provider=scripted(*[recall] * 20), **settings)


@attrs.frozen
class Reply:
    """`error` is the code of a failure, and `body` is all that the server sent."""

    text: str
    error: str | None
    body: str = attrs.field(default="", eq=False)


def _refused(response):
    return Reply("", response.json()["error"]["code"], response.text)


class Chat:
    def __init__(self, http):
        self.http, self.messages = http, []

    def say(self, text):
        self.messages.append({"role": "user", "content": text})
        body = {"model": "desk", "messages": self.messages, "stream": True}
        if (response := self.http.post("/v1/chat/completions", json=body)).is_error:
            return _refused(response)
        *chunks, last = data_of(response)
        said = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
        self.messages.append({"role": "assistant", "content": said})
        return Reply(said, last["error"]["code"] if "error" in last else None, response.text)


class Responses:
    def __init__(self, http):
        self.http, self.previous = http, None

    def say(self, text):
        body = {
            "model": "desk",
            "input": text,
            "stream": True,
            "previous_response_id": self.previous,
        }
        if (response := self.http.post("/v1/responses", json=body)).is_error:
            return _refused(response)
        events = data_of(response)
        said = "".join(e["delta"] for e in events if e["type"] == "response.output_text.delta")
        if events[-1]["type"] == "response.failed":
            return Reply(said, events[-2]["error"]["code"], response.text)
        self.previous = events[-1]["response"]["id"]
        return Reply(said, None, response.text)


class AgUi:
    def __init__(self, http, path="/ag-ui/desk"):
        self.http, self.path, self.messages, self.events = http, path, [], []

    def say(self, text, **fields):
        self.messages.append({"id": uuid.uuid4().hex, "role": "user", "content": text})
        return self.run(**fields)

    def resume(self, *payloads, status="resolved"):
        pairs = zip(self.interrupts, payloads, strict=True)
        return self.run(
            resume=[{"interruptId": i["id"], "status": status, "payload": p} for i, p in pairs]
        )

    def run(self, **fields):
        body = {"threadId": "c", "runId": uuid.uuid4().hex, "messages": self.messages} | fields
        if (response := self.http.post(self.path, json=body)).is_error:
            return _refused(response)
        self.events, known = data_of(response), len(self.messages)
        for event in self.events:
            self._apply(event)
        last = self.events[-1]
        assert last["type"] in ("RUN_FINISHED", "RUN_ERROR")
        said = (m.get("content") for m in self.messages[known:] if m["role"] == "assistant")
        return Reply("|".join(filter(None, said)), last.get("code"), response.text)

    def _apply(self, event):
        match event["type"]:
            case "TEXT_MESSAGE_START":
                self.messages.append({"id": event["messageId"], "role": "assistant", "content": ""})
            case "TEXT_MESSAGE_CONTENT":
                self.messages[-1]["content"] += event["delta"]
            case "TOOL_CALL_START":
                function = {"name": event["toolCallName"], "arguments": "{}"}
                call = {"id": event["toolCallId"], "type": "function", "function": function}
                self.messages.append(
                    {"id": uuid.uuid4().hex, "role": "assistant", "toolCalls": [call]}
                )
            case "TOOL_CALL_RESULT":
                result = {name: event[name] for name in ("toolCallId", "content")}
                self.messages.append({"id": event["messageId"], "role": "tool"} | result)
            case "MESSAGES_SNAPSHOT":
                self.messages = event["messages"]
            case "RUN_FINISHED":
                self.interrupts = event["outcome"].get("interrupts", [])


class Mcp:
    def __init__(self, http):
        self.http = http

    def say(self, text):
        params = {"name": "desk", "arguments": {"input": text, "conversation": "c"}}
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        if (response := self.http.post("/mcp", json=body, headers=MCP_HEADERS)).is_error:
            return _refused(response)
        result = data_of(response)[-1]["result"]
        said = result["content"][0]["text"]
        if result["isError"]:
            return Reply("", said.rpartition("(")[2].rstrip(")"), response.text)
        return Reply(said, None, response.text)


class Background:
    def __init__(self, http):
        self.http = http

    def say(self, text):
        if (response := self.http.start(None, text, conversation="c")).is_error:
            return _refused(response)
        run = self.http.events(response.json()["id"])[-1]["data"]
        return Reply(run["text"] or "", run["error"] and run["error"]["code"], json.dumps(run))
