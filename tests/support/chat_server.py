"""A Chat Completions server on loopback that answers from a script, and is as strict as any.

with ChatServer(ToolCall("a", "add", '{"x": 1}'), "Done.") as server:
    agent.run("Hi", provider=Provider("openai/m", base_url=server.url))
"""

import json
import re
import select
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import attrs

from rath.llm import ToolCall

DONE = b"data: [DONE]\n\n"
USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}


@attrs.frozen
class Raw:
    """Exact bytes, or a list of pieces, and what follows them.

    `then` is "end" (a proper end of the body), "drop" (the connection closes), "stall" (silence
    until the client hangs up) or "ping" (the same, with keep-alive comments). With `status=None`
    not even the headers are sent.
    """

    body: bytes | list[bytes] = b""
    then: str = "end"
    status: int | None = 200
    headers: dict[str, str] = attrs.Factory(dict)
    content_type: str = "text/event-stream"


def chunk(finish=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return {"id": "chatcmpl-1", "model": "served", "created": 1, "choices": [choice]}


def fragment(arguments=None, *, name=None, **fields):
    """A chunk with one entry in `tool_calls`. `fields` are its `id` and `index`."""
    function = {"arguments": arguments} | ({"name": name} if name else {})
    return chunk(tool_calls=[{**fields, "type": "function", "function": function}])


def usage(**counts):
    return chunk() | {"choices": [], "usage": USAGE | counts}


def events(*chunks, then="end"):
    """A stream of just these chunks (dicts, or bytes as they are)."""
    pieces = [c if isinstance(c, bytes) else f"data: {json.dumps(c)}\n\n".encode() for c in chunks]
    return Raw(pieces, then)


def as_json(value, status=200, headers=None):
    return Raw(json.dumps(value).encode(), "end", status, headers or {}, "application/json")


def error(status, message="It went wrong.", *, headers=None, **fields):
    return as_json({"error": {"message": message, **fields}}, status, headers)


def stall(text="Hel"):
    """Some text, then silence until the client hangs up."""
    return events(chunk(content=text), then="stall")


def drop(text="Hel"):
    """Some text, then the connection closes."""
    return events(chunk(content=text), then="drop")


def _whole(reply):
    items = reply if isinstance(reply, list | tuple) else [reply]
    chunks, calls = [chunk(role="assistant")], 0
    for item in items:
        if isinstance(item, ToolCall):
            chunks.append(fragment("", name=item.name, id=item.id, index=calls))
            chunks.append(fragment(item.arguments, index=calls))
            calls += 1
        else:
            half = len(item) // 2
            chunks += [chunk(content=text) for text in (item[:half], item[half:]) if text]
    return events(*chunks, chunk("tool_calls" if calls else "stop"), usage(), DONE)


def schema_complaint(schema):
    """OpenAI and Azure want `properties` on each object, and `items` on each array."""
    if isinstance(schema, dict):
        for kind, needed in (("object", "properties"), ("array", "items")):
            if schema.get("type") == kind and not isinstance(schema.get(needed), dict):
                return f"an {kind} schema without {needed}"
        schema = [inner for key, inner in schema.items() if key not in ("default", "const")]
    inner = schema if isinstance(schema, list) else ()
    return next(filter(None, map(schema_complaint, inner)), None)


def is_legal(name):
    return bool(re.fullmatch("[a-zA-Z0-9_-]{1,64}", name))


def complaint(body):
    """Why a strict server would refuse this request, or `None`."""
    try:
        json.dumps(body, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return "a lone surrogate"
    if not body.get("tools") and body.keys() & {"tools", "tool_choice", "parallel_tool_calls"}:
        return "tool settings without tools"
    if reason := schema_complaint([body.get("tools"), body.get("response_format")]):
        return reason
    last, seen, waiting = None, set(), set()
    for message in body["messages"]:
        role, calls, content = message["role"], message.get("tool_calls"), message.get("content")
        if role == "system" and last is not None:
            return "a system message that is not the first"
        if role == last != "tool":
            return f"two {role} messages in a row"
        if role == "assistant" and last in (None, "system"):
            return "the assistant speaks first"
        if not calls and not (content.strip() if isinstance(content, str) else content):
            return f"an empty {role} message"
        if role == "tool":
            if message["tool_call_id"] not in waiting:
                return "a result without a call"
            if isinstance(content, list) and any(part["type"] != "text" for part in content):
                return "an attachment in a tool message"
            waiting.remove(message["tool_call_id"])
        elif waiting:
            return "a call without a result"
        for call in calls or ():
            if not body.get("tools"):
                return "tool traffic without tools"
            if not call["id"] or call["id"] in seen:
                return "a missing or repeated call id"
            if not is_legal(call["function"]["name"]):
                return "a call with a name that is not legal"
            seen.add(call["id"])
            waiting.add(call["id"])
            try:
                json.loads(call["function"]["arguments"]).keys()
            except (ValueError, AttributeError):
                return "arguments that are not a JSON object"
        last = role
    return None if last in ("user", "tool") and not waiting else "nothing to answer"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        reply = self.server.owner._answer(self, body)
        self.close_connection = reply.then != "end"
        if reply.status is not None:
            self.send_response(reply.status)
            fixed = {"content-type": reply.content_type, "transfer-encoding": "chunked"}
            for name, value in (fixed | reply.headers).items():
                self.send_header(name, value)
            self.end_headers()
            pieces = [reply.body] if isinstance(reply.body, bytes) else reply.body
            framed = b"".join(b"%x\r\n%b\r\n" % (len(p), p) for p in pieces if p)
            self.wfile.write(framed + (b"0\r\n\r\n" if reply.then == "end" else b""))
        if reply.then in ("stall", "ping"):
            self.server.owner.stalled.set()
            with suppress(OSError):
                while not select.select([self.connection], [], [], 0.02)[0]:
                    if reply.then == "ping":
                        self.wfile.write(b"8\r\n: ping\n\n\r\n")
            self.server.owner.hung_up.set()


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024
    daemon_threads = False  # So that closing the server joins them.

    def process_request(self, request, client_address):
        self.owner._sockets.append(request)
        super().process_request(request, client_address)


class ChatServer:
    """Answers each request with the next reply.

    A reply is a string, a `ToolCall`, a list of those, a `Raw`, or a function from the request's
    body to any of them. If the last reply is a function, it answers all further requests too.

    Attributes:
        requests: The parsed bodies. `headers` (lower-case names) and `paths` run beside it.
        lacked: The paths of requests for Azure's Responses API, which get a 404.
        stalled: A `threading.Event`, set once a reply has stalled.
        hung_up: A `threading.Event`, set once a client has left a stalled reply.
    """

    def __init__(self, *replies, strict=True):
        self.replies, self.strict = list(replies), strict
        self.requests, self.headers, self.paths, self._sockets = [], [], [], []
        self.stalled, self.hung_up = threading.Event(), threading.Event()
        self._lock, self.lacked = threading.Lock(), []

    @property
    def connections(self):
        """How many connections were opened."""
        return len(self._sockets)

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.005,))
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._server.shutdown()
        self._thread.join()
        for connection in self._sockets:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._server.server_close()

    def _answer(self, handler, body):
        if self.strict and re.search(r"/openai(/v1)?/responses\b", handler.path):
            self.lacked.append(handler.path)
            return error(404, "Resource not found", code="404")
        with self._lock:
            self.requests.append(body)
            self.headers.append({name.lower(): value for name, value in handler.headers.items()})
            self.paths.append(handler.path)
            if self.strict and (reason := complaint(body)):
                return error(400, f"The strict test server refuses {reason}.")
            if not self.replies:
                return error(400, "The test server has no reply left.")
            stays = len(self.replies) == 1 and callable(self.replies[0])
            reply = self.replies[0] if stays else self.replies.pop(0)
        reply = reply(body) if callable(reply) else reply
        return reply if isinstance(reply, Raw) else _whole(reply)
