"""A Responses server on loopback that keeps history by id, and is as strict as OpenAI's.

Every event that it makes is checked against the openai package's types before it is sent.
"""

import email
import functools
import itertools
import json
from urllib.parse import urlsplit

import attrs
from openai.types.responses import ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import TypeAdapter

from rath.llm import Provider, ToolCall
from tests.support.chat_server import (
    ChatServer,
    Raw,
    _Handler,
    as_json,
    error,
    events,
    is_legal,
    schema_complaint,
)

USAGE = {
    "input_tokens": 10,
    "input_tokens_details": {"cached_tokens": 4, "cache_write_tokens": 0},
    "output_tokens": 5,
    "output_tokens_details": {"reasoning_tokens": 2},
    "total_tokens": 15,
}


@attrs.frozen
class Think:
    text: str


@attrs.frozen
class Search:
    """A hosted search: it finds the uploaded files that have the query in them."""

    query: str
    status: str = "completed"


@attrs.frozen
class Say:
    text: str
    phase: str | None = None
    refusal: bool = False
    annotations: tuple[dict, ...] = ()


@attrs.frozen
class Browse:
    """A hosted web search."""

    query: str


@attrs.frozen
class End:
    """Last in a reply: "failed" with a code, "incomplete" with a reason, or "cut"."""

    status: str
    reason: str = ""


class Refused(Exception):
    pass


def need(condition, message, code=None):
    if not condition:
        raise Refused(message, code)


@functools.cache
def _event_type():
    return TypeAdapter(ResponseStreamEvent)


class _Routes(_Handler):
    def do_GET(self):
        self.do_POST()

    def do_POST(self):
        path = urlsplit(self.path).path
        if path.endswith("/responses"):
            super().do_POST()
            return
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        with self.server.owner._lock:
            reply = self.server.owner._store(path.split("/v1/")[1].split("/"), self.headers, data)
        self.send_response(reply.status)
        self.send_header("content-length", str(len(reply.body)))
        self.end_headers()
        self.wfile.write(reply.body)


class ResponsesServer(ChatServer):
    """Used like `ChatServer`. A reply may also hold `Think`, `Search`, `Browse`, `Say` or `End`.

    Attributes:
        stored: The items behind each response id. Clear it to let them expire.
        seen: For each request that was answered, all the items that the model saw.
        verified: Whether the organization may have summaries of reasoning.
        refused: Why requests were refused.
        files: The uploaded files by id, as (name, bytes). A text of "broken" fails to index, and
            "slow" never finishes.
    """

    verified = True
    _numbers = itertools.count(1)

    def __init__(self, *replies):
        super().__init__(*replies)
        self.stored, self.seen, self.refused = {}, [], []
        self.files, self.stores, self._made, self._kept = {}, {}, {}, set()

    def __enter__(self):
        super().__enter__()
        self._server.RequestHandlerClass = _Routes
        return self

    def provider(self, model="openai/m", **settings):
        return Provider(model, **{"base_url": self.url, "api": "responses"} | settings)

    def expire(self):
        self.stored.clear()
        self._kept.clear()

    def _id(self, kind):
        return f"{kind}_{next(self._numbers)}"

    def _answer(self, handler, body):
        with self._lock:
            self.requests.append(body)
            self.headers.append({name.lower(): value for name, value in handler.headers.items()})
            self.paths.append(handler.path)
            try:
                history = self._history(body)
                need(self.replies, "The test server has no reply left.")
            except Refused as refusal:
                self.refused.append(refusal.args[0])
                return error(400, refusal.args[0], code=refusal.args[1])
            self.seen.append(history)
            stays = len(self.replies) == 1 and callable(self.replies[0])
            reply = self.replies[0] if stays else self.replies.pop(0)
        reply = reply(body) if callable(reply) else reply
        if isinstance(reply, Raw):
            return reply
        return self._stream(body, history, list(reply) if isinstance(reply, list) else [reply])

    def _history(self, body):
        unknown = body.keys() - ResponseCreateParamsStreaming.__annotations__.keys()
        need(not unknown, f"Unknown parameter: {unknown}.")
        need(body["input"], "Input is empty.")
        settings = body.keys() & {"tools", "tool_choice", "parallel_tool_calls"}
        need(body.get("tools") or not settings, "Tool settings without tools.")
        need(body.get("max_output_tokens", 16) >= 16, "max_output_tokens is below its minimum.")
        unverified = "Your organization must be verified to generate reasoning summaries."
        need(self.verified or "summary" not in body.get("reasoning", {}), unverified)
        need(not (why := schema_complaint([body.get("tools"), body.get("text")])), why)
        for tool in body.get("tools", ()):
            need(len(tool.get("vector_store_ids", ())) <= 2, "Too many vector stores.")
            need(tool["type"] != "function" or "strict" in tool, "A function without strict.")
            for store in tool.get("vector_store_ids", ()):
                need(store in self.stores, f"Vector store with id [{store!r}] not found.")
        history = body["input"]
        if previous := body.get("previous_response_id"):
            gone = f"Previous response with id {previous!r} not found."
            need(previous in self.stored, gone, "previous_response_not_found")
            history = self.stored[previous] + history
        for item, after in itertools.zip_longest(body["input"], body["input"][1:], fillvalue={}):
            self._check_item(item, after, {other.get("id") for other in history})
        ids = [item["id"] for item in history if "id" in item]
        need(len(ids) == len(set(ids)), "Duplicate item found.")
        ours, waiting = set(), set()
        for at, item in enumerate(history):
            if item["type"] == "function_call":
                new = at >= len(history) - len(body["input"])
                need(not new or item["call_id"] not in ours, "Duplicate call id.")
                need(is_legal(item["name"]), "Invalid name: string does not match pattern.")
                ours.add(item["call_id"])
                waiting.add(item["call_id"])
            elif item["type"] == "function_call_output":
                need(item["call_id"] in waiting, "No tool call found for function call output.")
                waiting.remove(item["call_id"])
            elif item.get("role") == "user":
                need(not waiting, "No tool output found for function call.")
        need(not waiting, "No tool output found for function call.")
        return history

    def _check_item(self, item, after, ids):
        if "id" in item:
            need(item["id"] in self._made, f"Item with id {item['id']!r} not found.")
            thought = self._made[item["id"]]
            need(thought is None or thought in ids, "Provided without its required reasoning.")
        if item["type"] == "reasoning":
            if "encrypted_content" in item:
                need(item["encrypted_content"] == f"sealed {item['id']}", "Bad encrypted content.")
            else:
                need(item["id"] in self._kept, f"Item with id {item['id']!r} not found.")
            need("id" in after, "Provided without its required following item.")
        elif item["type"] == "function_call":
            need(0 < len(item["call_id"]) <= 64, "Invalid call_id: string too long.")
            need(isinstance(json.loads(item["arguments"]), dict), "Invalid arguments.")
        elif item["type"] == "function_call_output":
            parts = item["output"] if isinstance(item["output"], list) else ()
            need(all(part["type"].startswith("input_") for part in parts), "Invalid output part.")
        elif item["type"] == "message":
            need(item["content"] and item["role"] in ("user", "assistant"), "Invalid message.")
            prefix = "input_" if item["role"] == "user" else "output_"
            parts = item["content"] if isinstance(item["content"], list) else ()
            need(all(part["type"].startswith(prefix) for part in parts), "Invalid content part.")

    def _stream(self, body, history, reply):
        end = reply.pop() if reply and isinstance(reply[-1], End) else End("completed")
        response = {
            "id": self._id("resp"),
            "object": "response",
            "created_at": 1,
            "model": "served",
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "previous_response_id": body.get("previous_response_id"),
            "status": "in_progress",
        }
        sent, output, thought = [("created", {"response": response})], [], None
        for at, step in enumerate(reply):
            item, deltas = self._item(Say(step) if isinstance(step, str) else step, body)
            self._made[item["id"]] = None if isinstance(step, Think) else thought
            thought = item["id"] if isinstance(step, Think) else thought
            early = item | {"status": "in_progress"}
            early |= {"encrypted_content": "early"} if "encrypted_content" in item else {}
            sent.append(("output_item.added", {"item": early, "output_index": at}))
            sent += [(k, {"item_id": item["id"], "output_index": at, **d}) for k, d in deltas]
            sent.append(("output_item.done", {"item": item, "output_index": at}))
            output.append(item)
        bare = [{k: v for k, v in item.items() if k != "encrypted_content"} for item in output]
        response = response | {"status": end.status, "output": bare, "usage": USAGE}
        if end.status == "failed":
            response["error"] = {"code": end.reason, "message": "It failed."}
        elif end.status == "incomplete":
            response["incomplete_details"] = {"reason": end.reason}
        if end.status != "cut":
            sent.append((end.status, {"response": response}))
            if body.get("store", True):
                self.stored[response["id"]] = history + output
                self._kept |= {item["id"] for item in output}
        pieces = []
        for number, (kind, fields) in enumerate(sent):
            data = json.dumps({"type": f"response.{kind}", "sequence_number": number, **fields})
            _event_type().validate_json(data, strict=True)
            pieces.append(f"event: response.{kind}\ndata: {data}\n\n".encode())
        return events(*pieces)

    def _item(self, step, body):
        """An output item, and the events between its start and its end."""
        include = body.get("include", ())
        if isinstance(step, ToolCall):
            item = {"type": "function_call", "id": self._id("fc"), "status": "completed"}
            item |= {"call_id": step.id, "name": step.name, "arguments": step.arguments}
            return item, [("function_call_arguments.delta", {"delta": step.arguments})]
        if isinstance(step, Browse):
            item = {"type": "web_search_call", "id": self._id("ws"), "status": "completed"}
            item["action"] = {"type": "search", "query": step.query}
            return item, [("web_search_call.completed", {})]
        if isinstance(step, Search):
            [tool] = [tool for tool in body["tools"] if tool["type"] == "file_search"]
            files = [self.files[id] for s in tool["vector_store_ids"] for id in self.stores[s]]
            hits = [
                {"filename": name, "score": 0.5, "text": data.decode()}
                for name, data in files
                if step.query.encode() in data.lower()
            ]
            item = {"type": "file_search_call", "id": self._id("fs"), "status": step.status}
            item["queries"] = [step.query]
            asked = "file_search_call.results" in include
            item["results"] = hits[: tool["max_num_results"]] if asked else None
            return item, [(f"file_search_call.{s}", {}) for s in ("searching", "completed")]
        halves = step.text[: len(step.text) // 2], step.text[len(step.text) // 2 :]
        if isinstance(step, Think):
            part = {"type": "summary_text", "text": step.text}
            item = {"type": "reasoning", "id": self._id("rs"), "summary": [part]}
            if "reasoning.encrypted_content" in include:
                item["encrypted_content"] = f"sealed {item['id']}"
            kind = "reasoning_summary_text.delta"
            return item, [
                ("reasoning_summary_part.added", {"part": part, "summary_index": 0}),
                *[(kind, {"delta": half, "summary_index": 0}) for half in halves],
            ]
        item = {"type": "message", "id": self._id("msg"), "role": "assistant"}
        item |= {"status": "completed", "phase": step.phase}
        if step.refusal:
            return item | {"content": [{"type": "refusal", "refusal": step.text}]}, []
        item["content"] = [
            {"type": "output_text", "text": step.text, "annotations": [*step.annotations]}
        ]
        fields = {"content_index": 0, "logprobs": []}
        return item, [("output_text.delta", {"delta": half, **fields}) for half in halves]

    def _store(self, path, headers, data):
        if path == ["files"]:
            head = f"content-type: {headers['content-type']}\r\n\r\n".encode()
            purpose, file = email.message_from_bytes(head + data).get_payload()
            assert purpose.get_payload() == "assistants"
            if file.get_payload(decode=True) == b"rejected":
                return error(400, "Invalid file.")
            self.files[id := self._id("file")] = file.get_filename(), file.get_payload(decode=True)
            return as_json({"id": id})
        if path == ["vector_stores"]:
            self.stores[id := self._id("vs")] = []
            return as_json({"id": id})
        if path[1] not in self.stores:
            return error(404, f"No vector store found with id {path[1]!r}.")
        if len(path) == 2:
            return as_json({"id": path[1]})
        if len(path) == 3:
            return as_json({"id": json.loads(data)["file_id"], "status": "in_progress"})
        status = {b"broken": "failed", b"slow": "in_progress"}.get(self.files[path[3]][1])
        if status is None:
            self.stores[path[1]].append(path[3])
        fault = {"code": "invalid_file", "message": "The file could not be parsed."}
        last_error = fault if status == "failed" else None
        return as_json({"id": path[3], "status": status or "completed", "last_error": last_error})
