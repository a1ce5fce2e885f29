"""Broken copies of valid input. Each ends in a usable result or a `RathError`.

For a longer run: `FUZZ_ROUNDS=20000 pytest tests/llm/test_fuzz.py`.
"""

import asyncio
import json
import os
import random
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import attrs
import pytest
from pydantic import Field

import rath
from rath._base.schema import json_schema, parse_json
from rath.errors import DataError, RathError
from rath.events import FileSearchDone, ReasoningDelta, TextDelta
from rath.llm import Price, Provider, RathLLMChatRequest, ToolSpec
from rath.llm.client import priced
from rath.llm.failures import Failures
from rath.llm.openai.body import EventParser, read_body
from rath.llm.openai.chat import client as chat_wire
from rath.llm.openai.responses import client as responses_wire
from rath.llm.openai.responses.continuation import Continuation
from rath.llm.openai.responses.reply import ResponseAssembler
from rath.session.chunk import chunk_table_to_messages, reply_chunk
from tests.support.chat_server import chunk, fragment, usage

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 300))
CAPTURES = Path(__file__).parents[1] / "fixtures" / "captures"
KEY = "made-up-0123456789"
TOOLS = (ToolSpec("f", "Does it.", {"type": "object"}),)
HI = rath.Session.from_user_message("Hi")
# These stand for JSON text that `json.dumps` could not write.
RAW = {"DEEP": "[" * 900 + "]" * 900, "DEEPER": "[" * 9999 + "]" * 9999, "LONG": "9" * 5000}
JUNK = [None, True, False, 0, -1, 7, 10**400, 1.5, float("nan"), float("inf"), *RAW]
JUNK += ["", " ", "x", "{", "\ud800", "\0\x1b[2J", "<think>", "error", "é" * 3000, KEY]
JUNK += [[], [None], [[]], ["x"], [1], [{}], {}, {"text": 1}, {"type": "message"}, {"error": 1}]


def places(value):
    """Each container in a JSON value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutated(value, rng):
    value = json.loads(json.dumps(value))
    for _ in range(rng.choice([1, 1, 2, 4])):
        if not (found := list(places(value))):
            break
        (parent, key), (other, other_key) = rng.choice(found), rng.choice(found)
        if (luck := rng.random()) < 0.15:
            del parent[key]
        else:
            new = other[other_key] if luck < 0.3 else rng.choice(JUNK)
            parent[key] = json.loads(json.dumps(new))
    return value


def written(value):
    text = json.dumps(value)
    for name, raw in RAW.items():
        text = text.replace(f'"{name}"', raw)
    return text.encode()


def scrambled(body, rng):
    """Bytes with a piece dropped, doubled or replaced."""
    start = rng.randrange(len(body) + 1)
    end = start + rng.choice([0, 1, 9, len(body)])
    new = rng.choice([b"", b"\n", b"\r", b"\n\n", b"\xff", b'"', b"data:", body[start:end] * 2])
    return body[:start] + new + body[end:]


def split(body, rng):
    cuts = sorted(rng.randrange(len(body) + 1) for _ in range(rng.choice([0, 1, 8])))
    return [body[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]


def broken_body(seed, rng):
    """A list is a stream of events, and anything else a whole body."""
    value = mutated(seed, rng)
    if isinstance(value, list):
        body = b"".join(b"data: %b\n\n" % written(event) for event in value)
        body += rng.choice([b"", b"data: [DONE]\n\n"])
    else:
        body = written(value)
    return split(scrambled(body, rng) if rng.random() < 0.2 else body, rng)


def captured(name):
    lines = (CAPTURES / name).read_text(encoding="utf-8")
    if name.endswith(".json"):
        return json.loads(lines)
    return [json.loads(line[5:]) for line in lines.splitlines() if line.startswith("data: {")]


def fuzz(seeds, attempt):
    """Call `attempt(seed, rng)`, which may be async, `ROUNDS` times."""

    async def rounds():
        for number in range(ROUNDS):
            try:
                if work := attempt(seeds[number % len(seeds)], random.Random(number)):
                    await work
            except RathError as error:
                assert len(str(error)) < 3000 and str(error).isprintable(), number
            except Exception as error:
                error.add_note(f"In round {number}.")
                raise

    asyncio.run(rounds())


async def read_and_use(pieces, model, api):
    """Read a reply. Then price it, save it, load it, and send it back in the next request."""
    provider = Provider(model, api_key=KEY, price=Price(1, 1), store=False)

    def request(session):
        messages = chunk_table_to_messages(session.chunk_table)
        return RathLLMChatRequest(messages, TOOLS, provider=provider)

    async def source():
        for piece in pieces:
            yield piece

    failures = Failures(provider, "here", "")
    reader = ResponseAssembler(failures, Continuation(request(HI), "here"), "m") if api else None
    *events, response = [item async for item in read_body(source(), failures, reader)]
    texts = [event.text for event in events if isinstance(event, TextDelta | ReasoningDelta)]
    for done in (event for event in events if isinstance(event, FileSearchDone)):
        texts += *done.queries, *(text for r in done.results for text in (r.text, r.filename))
        json.dumps([result.score for result in done.results], allow_nan=False)
    assert all(type(text) is str for text in texts)
    try:
        response = priced(response, provider)
        reply = reply_chunk(response, "a")
        session = rath.Session.from_json(rath.Session([*HI.chunk_table, reply]).to_json())
        again = request(session.user("And?"))
        if api:
            json.loads(responses_wire.request_body(again, "m", Continuation(again, "here")))
        else:
            json.loads(chat_wire.request_body(again, "m", "max_tokens"))
    except RathError as error:
        raise AssertionError("A reply was accepted, and then could not be used.") from error


def test_event_streams_give_the_same_events_at_any_split():
    def events(pieces):
        parser = EventParser()
        return [event for piece in pieces for event in parser.feed(piece)] + parser.finish()

    def attempt(words, rng):
        body = b"".join(rng.choices(words, k=rng.randrange(30)))
        assert events(split(body, rng)) == events([body]) == events(bytes([b]) for b in body)

    words = [b"data", b"data:", b"event:", b"error:", b":", b" ", b"a", b"\xef\xbb\xbf", b"\xff"]
    fuzz([[*words, b"\n", b"\n", b"\r", b"\r\n", b"\x0b\x1c\x85"]], attempt)


THINKING = {"type": "thinking", "thinking": "Hm", "signature": "s"}
SIGNED = {"id": "b", "function": {"name": "f", "arguments": {"x": 1}}}
SIGNED["provider_specific_fields"] = {"thought_signature": "s"}
DETAILS = {"prompt_tokens_details": {"cached_tokens": 1}}
CHAT = [
    [chunk(content="<think>Hm</think>"), chunk(content="Hi"), chunk("stop"), usage(**DETAILS)],
    [fragment('{"x":', id="a", name="f", index=0), fragment("1}", index=0), chunk("tool_calls")],
    [chunk("stop", reasoning="Hm", thinking_blocks=[THINKING], refusal="No", content="Hi")],
    [chunk("stop", tool_calls=[SIGNED], provider_specific_fields={"thought_signatures": ["t"]})],
    [chunk("stop", content=[{"thinking": [{"text": "Hm"}]}, {"type": "text", "text": "Hi"}])],
    *map(captured, ["tool.json", "chat_logprobs.json", "tool_parallel.sse"]),
]


@pytest.mark.parametrize("model", ["m", "anthropic/m", "gemini/m"])
def test_chat_completions(model):
    fuzz(CHAT, lambda seed, rng: read_and_use(broken_body(seed, rng), model, None))


HIT = {"text": "t", "score": 0.5, "filename": "a.md"}
OUTPUT = [
    {"type": "reasoning", "id": "r", "summary": [{"text": "Hm"}], "encrypted_content": "e"},
    {"type": "file_search_call", "id": "s", "queries": ["q"], "results": [HIT], "status": "done"},
    {"type": "message", "phase": "p", "content": [{"text": "Hi", "refusal": "", "logprobs": []}]},
    {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
]
ENDED = {"id": "r", "status": "completed", "model": "m", "usage": {"input_tokens": 1}}
RESPONSES = [
    ENDED | {"output": OUTPUT, "usage": {"input_tokens": 1, "output_tokens": 1}},
    [
        {"type": "response.created", "response": {"id": "r"}},
        {"type": "response.reasoning_summary_text.delta", "delta": "Hm"},
        {"type": "response.output_item.added", "item": OUTPUT[1]},
        {"type": "response.output_text.delta", "delta": "Hi"},
        *({"type": "response.output_item.done", "item": item} for item in OUTPUT),
        {"type": "response.completed", "response": ENDED},
    ],
    captured("responses_tool_stream.sse"),
]


def test_responses():
    fuzz(RESPONSES, lambda seed, rng: read_and_use(broken_body(seed, rng), "m", "responses"))


ERRORS = [
    {"error": {"message": f"No {KEY}", "code": "a", "type": "b", "param": "c", "status": 400}},
    [{"error": {"code": 429, "detail": [{"msg": "No"}]}}],
    captured("overflow.json"),
]
WAITS = ["1", "-1", "nan", "1e999", "", "²", "Fri, 31 Dec 9999 23:59:59 -2359", "1 Jan 0001 0:0"]


def test_error_bodies():
    failures = Failures(Provider("m", api_key=KEY), "here", "")

    def attempt(seed, rng):
        body = written(mutated(seed, rng))
        body = scrambled(body, rng) if rng.random() < 0.3 else body
        headers = {rng.choice(["retry-after", "retry-after-ms"]): rng.choice(WAITS)}
        error = failures.reported(body, rng.choice([None, 400, 401, 429, 500]), headers)
        assert KEY not in f"{error} {error.code} {failures.unreadable(body)}"
        assert error.retry_after is None or 0 <= error.retry_after < float("inf")
        raise error

    fuzz(ERRORS, attempt)


PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw=="}}
FILE = {"type": "file", "file": {"filename": "a.txt", "file_data": "data:;base64,YQ=="}}
LINK = {"type": "file", "file": {"filename": "a.pdf", "file_data": "https://files.invalid/a"}}
CALL = {"id": "c", "function": {"name": "f", "arguments": {"x": [1]}}}
MESSAGES = [
    ["developer", "Be brief."],
    {"role": "user", "content": [{"type": "text", "text": "This?"}, PICTURE, FILE, LINK]},
    {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [CALL]},
    {"role": "tool", "content": "1", "tool_call_id": "c"},
    {"role": "assistant", "refusal": "No."},
]


def test_message_dicts():
    deep = []
    for _ in range(20_000):
        deep = [deep]
    unwritable = {"DEEP": deep, "LONG": 10**5000}

    def attempt(seed, rng):
        messages = mutated(seed, rng)
        for parent, key in list(places(messages)):
            if isinstance(parent[key], str):
                parent[key] = unwritable.get(parent[key], parent[key])
        session = rath.Session.from_messages(messages)
        try:
            assert rath.Session.from_json(session.to_json()) == session
            rath.Session.from_messages(json.loads(json.dumps(session.to_messages())))
        except RathError as error:
            raise AssertionError("Messages were accepted, and then could not be used.") from error
        turns = chunk_table_to_messages(session.chunk_table)
        request = RathLLMChatRequest(turns, TOOLS, provider=Provider("anthropic/m"))
        json.loads(chat_wire.request_body(request, "m", "max_tokens"))

    fuzz([MESSAGES], attempt)


@attrs.frozen
class Order:
    kind: Literal["a", "b"]
    prices: dict[str, float]
    rest: "list[Order | int]"
    note: Any = None


def test_values_of_a_type():
    order = {"kind": "a", "prices": {"x": 1.5}, "rest": [1], "note": "n"}

    def attempt(seed, rng):
        text = written(mutated(seed, rng))
        text = scrambled(text, rng) if rng.random() < 0.3 else text
        with suppress(DataError):  # It quotes the model, and goes back to it.
            assert type(parse_json(Order, text.decode(errors="surrogateescape"))) is Order

    fuzz([order | {"rest": [order]}], attempt)


def test_schemas_that_a_type_brings():
    def attempt(seed, rng):
        extra = mutated(seed, rng)
        assert type(json_schema(Annotated[int, Field(json_schema_extra=extra)])) is dict

    inner = {"title": "T", "anyOf": [{"$ref": "#/$defs/a"}], "items": {"default": {"title": 1}}}
    fuzz([{"properties": {"title": inner}, "$defs": {"a": {}}}, {"items": [{}], "a": 1}], attempt)
