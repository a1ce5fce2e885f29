"""Valid requests, damaged at random. Each gets an answer or a refusal: never a 5xx, or a hang."""

import asyncio
import json
import random
from urllib.parse import quote

import pytest

import rath
from rath.serve import Caller, create_app
from tests.support.chat_server import ChatServer
from tests.support.served_runs import refund_desk

CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
PARTS = [
    {"type": "text", "text": "Look."},
    {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "detail": "low"}},
    {"type": "file", "file": {"filename": "a.txt", "file_data": "data:text/plain;base64,SGk="}},
]
MESSAGES = [
    {"role": "developer", "content": PARTS[:1]},
    {"role": "user", "content": "Hi", "name": "ann"},
    {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "Hm."},
    {"role": "tool", "tool_call_id": "c", "content": "1"},
    {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
    {"role": "user", "content": PARTS},
]
CHAT = {"model": "agent", "messages": MESSAGES, "stream": True, "max_tokens": 9, "n": 1}
CHAT |= {"stream_options": {"include_usage": True}, "tools": [], "metadata": {"a": "b"}}
RESPONSE = {
    "model": "agent",
    "stream": True,
    "instructions": "Be brief.",
    "conversation": {"id": "c"},
}
RESPONSE |= {"max_output_tokens": 20, "text": {"format": {"type": "text"}}, "store": True}
RESPONSE["input"] = [
    {"role": "assistant", "content": [{"type": "output_text", "text": "Hi."}]},
    {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "1"},
    {"role": "user", "content": [{"type": "input_file", "filename": "a.txt", "file_data": "SGk="}]},
]
SOURCE = {"type": "data", "mimeType": "text/plain", "value": "SGk="}
AG_UI = {"threadId": "t", "runId": "r", "context": [{"description": "Page", "value": "cart"}]}
AG_UI["messages"] = [
    {"id": "1", "role": "user", "content": "Hi"},
    {"id": "2", "role": "assistant", "toolCalls": [CALL]},
    {"id": "3", "role": "tool", "toolCallId": "c", "content": "1"},
    {"id": "4", "role": "user", "content": [{"type": "document", "source": SOURCE}]},
]
RESUME = AG_UI | {
    "resume": [{"interruptId": "i", "status": "resolved", "payload": {"approved": True}}]
}
MCP = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
MCP["params"] = {"name": "agent", "arguments": {"input": "Hi", "conversation": "m"}}
TEXTS = [
    *("", " ", "\0", "\ud800", "a\r\nb", "²", "٣", "-1", "0", "9" * 18, "9" * 5000, "x" * 70_000),
    *("user", "tool", "system", "assistant", "text", "file", "done", "a", "..", "%", "[", "a/b"),
    *("data:", "data:;base64,", "data:\0;base64,/w==", "data:text/plain;base64,/w==", "[" * 3000),
]
VALUES = [
    *(None, True, 0, -1, 1.5, 2**31, 10**400, [], {}, [[]], [None], {"": None}, ["user", "Hi"]),
    *(json.loads("[" * 90 + "]" * 90), CALL, *PARTS, *MESSAGES),
]
BYTES = [b"\xff", b"\0", b"1e999", b"NaN", b"\\", b'"', b"[" * 200, b"\\ud800", b"\xef\xbb\xbf"]


def damaged(dice, value):
    """`value` with one part of it replaced, dropped or repeated."""
    if not (isinstance(value, dict | list) and value) or dice.random() < 0.08:
        return dice.choice(TEXTS if isinstance(value, str) and dice.random() < 0.7 else VALUES)
    value = value.copy()
    keys = list(value) if isinstance(value, dict) else range(len(value))
    [key] = dice.choices(keys, [len(str(value[key])[:500]) + 20 for key in keys])
    if (roll := dice.random()) < 0.1:
        del value[key]
    elif roll > 0.2:
        value[key] = damaged(dice, value[key])
    elif isinstance(value, list):
        value.insert(dice.randrange(len(value)), value[key])
    else:
        value[dice.choice(TEXTS)] = value[key]
    return value


def body(dice, value):
    for _ in range(dice.choice([0, 1, 1, 1, 2, 4])):
        value = damaged(dice, value)
    data = json.dumps(value).encode()
    if dice.random() < 0.1:
        at = dice.randrange(len(data))
        data = data[:at] + dice.choice(BYTES) + data[at + dice.randrange(3) :]
    return data


def text(dice, valid):
    return valid if dice.random() < 0.7 else dice.choice(TEXTS)


def raw(text):
    return text.encode("utf-8", "surrogatepass")


def headers(dice):
    valid = {"host": "localhost", "origin": "http://localhost", "last-event-id": "1"}
    valid |= {"content-length": "9", "x-user": "ann", "authorization": "Bearer key"}
    if dice.random() < 0.3:
        valid[dice.choice(list(valid))] = dice.choice(TEXTS)
    return valid


async def ask(app, method, path, data=b"", headers=(), query=b""):
    """The status and the body. It calls the app itself, since a client would mend the request."""
    pairs = [(name.encode(), raw(value)) for name, value in dict(headers).items()]
    scope = {"type": "http", "method": method, "path": path, "headers": pairs}
    unread, sent = asyncio.Queue(), asyncio.Queue()
    unread.put_nowait({"type": "http.request", "body": data})
    async with asyncio.timeout(30):
        await app(scope | {"query_string": query}, unread.get, sent.put)
    start, *pieces = (sent.get_nowait() for _ in range(sent.qsize()))
    status, answer = start["status"], b"".join(piece["body"] for piece in pieces)
    case = f"{method} {path:.200} {query!r:.200} {headers!r:.400} {data!r:.3000} {answer!r:.500}"
    assert status < 500 and b'data: {"error"' not in answer, case
    assert b"internal_error" not in answer and b"-32603" not in answer, case
    assert status < 400 or (json.loads(answer)["error"]["code"] and len(answer) < 2000), case
    return status, answer


def identify(request):
    return Caller(user, can_approve=True) if (user := request.headers["x-user"]) else None


async def fuzz_chat(dice, count, provider):
    app = create_app(rath.Agent(), provider=provider, api_key="key", allowed_hosts=["a.example"])
    statuses = []
    for _ in range(count):
        request = "POST", "/v1/chat/completions", body(dice, CHAT), headers(dice)
        statuses.append((await ask(app, *request))[0])
    return statuses


async def fuzz_stored(dice, count, provider, path, valid):
    app = create_app(rath.Agent(), provider=provider, store=":memory:", can_approve=True)
    sent = {"host": "localhost", "accept": "*/*", "content-type": "application/json"}
    async with app.router.lifespan_context(app):
        return [await ask(app, "POST", path, body(dice, valid), sent) for _ in range(count)]


async def fuzz_runs(dice, count, provider, store):
    agent = rath.Agent(provider=provider)
    app = create_app(agent, refund_desk(), store=store, identify=identify)
    ann, statuses = {"x-user": "ann"}, []

    async def start(id, workflow, status):
        new = {"id": id, "workflow": workflow, "input": "Go."}
        await ask(app, "POST", "/runs", json.dumps(new).encode(), ann)
        while True:
            run = json.loads((await ask(app, "GET", f"/runs/{id}", headers=ann))[1])
            if run["status"] == status:
                return run
            await asyncio.sleep(0.01)

    async with app.router.lifespan_context(app), asyncio.timeout(60 + count):
        await start("a", "agent", "done")
        [asked] = (await start("w", "desk", "waiting"))["pending"]
        for at in range(count):
            new = {"workflow": "agent", "id": f"n{at}", "continues": "a", "input": MESSAGES}
            listing = {"limit": "5", "after": "9", "status": "done"}
            query = "&".join(
                f"{quote(raw(text(dice, name)))}={quote(raw(text(dice, value)))}"
                for name, value in dice.sample(list(listing.items()), 2)
            )
            end = dice.choice(["cancel", "resume", "approvals"])
            method, path, data, query = dice.choice(
                [
                    ("POST", "/runs", body(dice, new), ""),
                    (
                        "POST",
                        "/runs/w/approvals",
                        body(dice, {"verdicts": {asked["id"]: "No"}}),
                        "",
                    ),
                    ("POST", f"/runs/{text(dice, 'a')}/{end}", b"", ""),
                    ("GET", "/runs", b"", query),
                    ("GET", f"/runs/{text(dice, 'a')}/events", b"", ""),
                    ("GET", f"/v1/models/{text(dice, 'agent')}", b"", ""),
                ]
            )
            statuses.append((await ask(app, method, path, data, headers(dice), raw(query)))[0])
    return statuses


@pytest.fixture
def provider():
    with ChatServer(lambda _: "Hello.", strict=False) as model:
        yield rath.Provider("openai/m", base_url=model.url)


def test_damaged_chat_requests(provider):
    statuses = asyncio.run(fuzz_chat(random.Random(1), 150, provider))
    assert statuses.count(200) > 20 and statuses.count(400) > 20


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": PARTS[:1] * 20_001},
        {"role": "assistant", "tool_calls": [CALL] * 20_001},
        ["user", PARTS[:1] * 20_001],
    ],
)
def test_one_message_cannot_outgrow_the_limit_on_all(message):
    data = json.dumps(CHAT | {"messages": [message, MESSAGES[1]]}).encode()
    request = "POST", "/v1/chat/completions", data, {"host": "localhost"}
    assert asyncio.run(ask(create_app(rath.Agent()), *request))[0] == 400


@pytest.mark.parametrize(
    ("path", "valid", "reached"),
    [
        ("/v1/responses", RESPONSE, b"response.completed"),
        ("/ag-ui/agent", AG_UI, b"RUN_FINISHED"),
        ("/ag-ui/agent", RESUME, b"run_not_found"),
        ("/mcp", MCP, b"Hello."),
    ],
)
def test_damaged_requests_on_the_other_protocols(provider, path, valid, reached):
    answers = asyncio.run(fuzz_stored(random.Random(1), 40, provider, path, valid))
    assert 4 < sum(reached in answer for _, answer in answers) < 36


def test_damaged_runs_requests(provider):
    with rath.open_store(":memory:") as store:
        statuses = asyncio.run(fuzz_runs(random.Random(1), 60, provider, store))
        assert not store.list_runs(status="failed")
    assert {200, 201, 400, 404} <= set(statuses)
