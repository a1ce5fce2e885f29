"""What the real openai client sees of a served workflow."""

import asyncio
import json
import threading
from contextlib import contextmanager

import httpx2
import openai
import pytest
from pydantic import BaseModel

import rath
from rath.llm import ToolCall
from rath.llm import client as retry
from rath.serve import create_app, replies, turn
from rath.testing import call, scripted
from tests.support.chat_server import DONE, ChatServer, chunk, drop, error, events, stall, usage
from tests.support.serving import serving, until

HI = [{"role": "user", "content": "Hi"}]
KEY = "sk-upstream-secret-123456"


@contextmanager
def client_of(workflow, **settings):
    app = create_app(workflow, **settings)
    http = httpx2.Client(verify=False)  # Loading certificates takes longer than most tests.
    with (
        serving(app) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", http_client=http) as client,
    ):
        client.service = app.state._service
        client.ask = lambda messages=HI, **fields: client.chat.completions.create(
            model=workflow.name, messages=messages, **fields
        )
        yield client


@contextmanager
def over_model(*replies, workflow=None, retries=0):
    with ChatServer(*replies) as model:
        provider = rath.Provider("openai/m", base_url=model.url, api_key=KEY, max_retries=retries)
        with client_of(workflow or rath.Agent(), provider=provider) as client:
            yield client, model


def text_of(chunks, field="content"):
    return "".join(getattr(c.choices[0].delta, field, None) or "" for c in chunks if c.choices)


def until_error(stream):
    """The text before the error event, and that error. There is no finish reason before it."""
    chunks = []
    with pytest.raises(openai.APIError) as raised:
        chunks.extend(stream)
    assert not any(c.choices[0].finish_reason for c in chunks)
    return text_of(chunks), raised.value


def says(name, *replies, **settings):
    return rath.Agent(name=name, provider=scripted(*replies * 2), **settings)


def add(a: int, b: int) -> int:
    """Add."""
    return a + b


def test_own_tool_is_not_shown_and_the_text_comes_once_with_one_stop():
    replies = ToolCall("a", "add", '{"a": 1, "b": 2}'), "It is 3."
    with over_model(*replies, workflow=rath.Agent(tools=[add])) as (client, _):
        *chunks, last = client.ask(stream=True, stream_options={"include_usage": True})
    assert text_of(chunks) == "It is 3."
    assert chunks[0].choices[0].delta.role == "assistant"
    assert not any(c.choices[0].delta.tool_calls for c in chunks)
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage.prompt_tokens, last.usage.total_tokens) == ([], 20, 30)


def test_lists_of_text_parts_are_the_same_as_strings():
    roles = ("system", "developer", "user")
    with over_model(lambda body: json.dumps(body["messages"])) as (client, _):
        plain = client.ask([{"role": r, "content": f"as {r}"} for r in roles])
        parts = client.ask(
            [{"role": r, "content": [{"type": "text", "text": f"as {r}"}]} for r in roles]
        )
    assert parts.choices[0].message.content == plain.choices[0].message.content
    assert all(f"as {role}" in plain.choices[0].message.content for role in roles)
    assert plain.usage.total_tokens == 15


def test_an_image_reaches_the_model():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with over_model("A cat.") as (client, model):
        client.ask([{"role": "user", "content": [image]}])
    assert model.requests[0]["messages"][0]["content"] == [image]


def test_reasoning_and_halves_of_a_character_arrive_whole():
    deltas = chunk(reasoning_content="Hm."), chunk(content="a\ud83d"), chunk(content="\ude00")
    with over_model(lambda _: events(*deltas, chunk("stop"), DONE)) as (client, _):
        chunks, whole = list(client.ask(stream=True)), client.ask()
    message = whole.choices[0].message
    assert text_of(chunks, "reasoning_content") == message.reasoning_content == "Hm."
    assert message.content == "a😀"
    assert text_of(chunks).encode("utf-16", "surrogatepass").decode("utf-16") == "a😀"
    assert whole.usage is None  # The model gave none, and 0 would be a lie.


class Chain(rath.Workflow):
    def __init__(self, join, speaker=None):
        self.writer, self.editor = says("writer", "A draft."), says("editor", "The edit.")
        self.join, self.speaker = join, speaker and getattr(self, speaker)

    def forward(self, session):
        return self.join(self, session)


def edited(self, session):
    return self.editor.run(self.writer.run(session).user("Edit it."))


def guarded(self, session):
    self.writer.run(session)
    return self.editor.run(session)


def twice_at_once(self, session):
    begun, interrupted = threading.Event(), threading.Event()

    class Interrupted:
        async def stream(self, request):
            async for item in scripted("One two.").client.stream(request):
                yield item
                begun.set()
                await asyncio.to_thread(interrupted.wait, 10)

    first = self.editor.start(session, provider=rath.Provider(client=Interrupted()))
    begun.wait(10)
    second = self.editor.run(session, provider=scripted("Three four."))
    interrupted.set()
    return first.merge(second)


async def late(request):
    await asyncio.sleep(0.05)
    return "First of all."


def concurrent_speaker():
    chain = Chain(twice_at_once)
    chain.speaker = chain.editor = rath.Agent(name="editor")
    return chain


def hops():
    members = [Chain(lambda self, s: self.writer.run(s)), says("b", "Then b.")]
    return rath.Router(members, max_hops=2, provider=scripted(*"0101"))


SHAPES = {
    "parallel": (
        lambda: rath.Parallel([says("a", late), says("b", "Second one.")]),
        "First of all.\n\nSecond one.",
    ),
    "as_tool": (
        lambda: says("a", call("b", input="x"), "Outer.", tools=[says("b", "Inner.").as_tool()]),
        "Outer.",
    ),
    "router": (
        lambda: rath.Router([says("a", "A."), says("b", "B.")], provider=scripted(*"11")),
        "B.",
    ),
    "hops": (hops, "A draft.\n\nThen b."),
    "one turn": (
        lambda: Chain(lambda self, s: self.editor.run(self.writer.run(s))),
        "A draft.\n\nThe edit.",
    ),
    "draft": (lambda: Chain(edited), "The edit."),
    "speaker": (lambda: Chain(edited, "editor"), "The edit."),
    "guard": (lambda: Chain(guarded), "The edit."),
    "speaker twice at once": (concurrent_speaker, "One two.\n\nThree four."),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_streamed_text_equals_the_plain_answer(shape):
    make, expected = SHAPES[shape]
    with client_of(make()) as client:
        assert text_of(client.ask(stream=True)) == expected
        assert client.ask().choices[0].message.content == expected


@pytest.mark.parametrize(
    ("before", "expected"), [("Let me see.", "Let me see.\n\n 3"), ("\n\n", " 3")]
)
def test_words_before_a_tool_call_are_a_paragraph(before, expected):
    replies = [before, ToolCall("a", "add", '{"a": 1, "b": 2}')], " 3"
    with over_model(*replies * 2, workflow=rath.Agent(tools=[add])) as (client, _):
        assert text_of(client.ask(stream=True)) == expected
        assert client.ask().choices[0].message.content == expected


def speaking():
    chain = Chain(edited)
    chain.speaker = chain.editor = rath.Agent(name="editor")
    return chain


LIVE = {
    "agent": rath.Agent,
    "router": lambda: rath.Router([rath.Agent()], provider=scripted("0")),
    "parallel": lambda: rath.Parallel([rath.Agent(), says("b", "B.")]),
    "speaker": speaking,
}


@pytest.mark.parametrize("shape", LIVE)
def test_text_comes_before_the_end_and_a_disconnect_cancels_the_run(shape):
    with over_model(stall("Hel"), workflow=LIVE[shape]()) as (client, model):
        with client.ask(stream=True) as stream:
            assert text_of([next(stream), next(stream)]) == "Hel"
        assert model.hung_up.wait(10)
        until(lambda: client.service.running == 0)


def test_a_plain_request_that_is_given_up_cancels_the_run():
    with over_model(stall()) as (client, model):
        url = f"{client.base_url}chat/completions"

        async def leave():
            async with httpx2.AsyncClient() as http:
                task = asyncio.create_task(http.post(url, json={"model": "agent", "messages": HI}))
                assert await asyncio.to_thread(model.stalled.wait, 10)
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)

        asyncio.run(leave())
        assert model.hung_up.wait(10)
        until(lambda: client.service.running == 0)


def test_a_speaker_whose_text_is_not_returned_is_an_error():
    with client_of(Chain(edited, "writer")) as client:
        text, failure = until_error(client.ask(stream=True))
    assert (text, failure.code) == ("A draft.", "answer_withdrawn")


def test_a_failure_in_mid_stream_is_an_error_event():
    with over_model(drop("Hel")) as (client, _):
        text, failure = until_error(client.ask(stream=True))
    assert (text, failure.code) == ("Hel", "incomplete_answer")


def test_a_retry_is_an_error_only_after_text_was_sent(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_WAIT", 0)
    with over_model(error(503), "Hello.", drop("Hel"), "Hello.", drop("Hel"), retries=1) as (
        client,
        _,
    ):
        assert text_of(client.ask(stream=True)) == "Hello."
        assert client.ask().choices[0].message.content == "Hello."
        text, failure = until_error(client.ask(stream=True))
    assert (text, failure.code) == ("Hel", "answer_withdrawn")


def test_an_invalid_typed_answer_is_an_error_event_and_is_mended_when_plain():
    class Count(BaseModel):
        n: int

    with client_of(says("a", "three", '{"n": 3}', output=Count)) as client:
        assert client.ask().choices[0].message.content == '{"n": 3}'
        text, failure = until_error(client.ask(stream=True))
    assert (text, failure.code) == ("three", "answer_withdrawn")


def test_max_tokens_reaches_the_model_and_a_cut_answer_says_length():
    with over_model(lambda _: events(chunk(content="So"), chunk("length"), usage(), DONE)) as (
        client,
        model,
    ):
        whole, chunks = client.ask(max_tokens=7), list(client.ask(stream=True))
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == ("So", "length")
    assert (text_of(chunks), chunks[-1].choices[0].finish_reason) == ("So", "length")
    assert whole.usage.total_tokens == 15
    assert 7 in (model.requests[0].get(name) for name in ("max_tokens", "max_completion_tokens"))


@pytest.mark.parametrize("own", [None, 500, 5])
def test_max_tokens_caps_the_answer_and_not_a_route_or_a_workflow_in_a_tool(own):
    inner = rath.Agent(name="inner")
    desk = rath.Router([rath.Agent(name="a", tools=[inner.as_tool()]), rath.Agent(name="b")])
    with ChatServer("0", ToolCall("c", "inner", '{"input": "x"}'), "In.", "Out.") as model:
        provider = rath.Provider("openai/m", base_url=model.url, max_tokens=own)
        with client_of(desk, provider=provider) as client:
            assert client.ask(max_tokens=7).choices[0].message.content == "Out."
    caps = [sent.get("max_tokens", sent.get("max_completion_tokens")) for sent in model.requests]
    assert caps == [own, min(7, own or 7)] * 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("reply", "status", "code"),
    [
        (error(401, f"Bad key {KEY} of org-private"), 502, "provider_error"),
        (error(429, "org-private is busy"), 429, "rate_limit_exceeded"),
        (error(400, "org-private's policy", code="content_filter"), 400, "content_filter"),
        (error(400, code="context_length_exceeded"), 400, "context_length_exceeded"),
    ],
)
def test_an_early_failure_has_a_status_tells_no_secret_and_is_not_repeated(
    reply, status, code, stream
):
    with (
        over_model(lambda _: reply) as (client, model),
        pytest.raises(openai.APIStatusError) as raised,
    ):
        client.ask(stream=stream)
    assert (raised.value.status_code, raised.value.code, len(model.requests)) == (status, code, 1)
    assert not any(word in raised.value.response.text for word in (KEY, "org-private", "127.0.0.1"))


@pytest.mark.parametrize("failure", [KeyError("hunter2"), asyncio.CancelledError("hunter2")])
def test_a_bug_in_the_workflow_is_a_500_that_points_at_the_log(failure, caplog):
    class Broken(rath.Workflow):
        async def forward(self, session):
            raise failure

    with client_of(Broken()) as client, pytest.raises(openai.InternalServerError) as raised:
        client.ask()
    message = raised.value.body["message"]
    assert "hunter2" not in message
    assert message.split()[-1].rstrip(".") in caplog.text


def test_no_answer_is_an_error():
    with (
        client_of(Chain(lambda self, s: s)) as client,
        pytest.raises(openai.APIError, match="without an"),
    ):
        client.ask()


def test_a_call_that_needs_approval_does_not_run_and_points_at_runs():
    paid = []

    @rath.tool(approval=True)
    def pay() -> None:
        """Pay."""
        paid.append(1)

    with (
        client_of(says("a", call("pay"), tools=[pay])) as client,
        pytest.raises(openai.BadRequestError, match=r"'pay' needs approval.*/runs"),
    ):
        client.ask(stream=True)
    assert not paid


def test_a_silent_run_sends_pings(monkeypatch):
    monkeypatch.setattr(turn, "PING_SECONDS", 0.02)
    with over_model(stall("")) as (client, _):
        body = {"model": "agent", "messages": HI, "stream": True}
        with httpx2.stream("POST", f"{client.base_url}chat/completions", json=body) as response:
            assert ": ping" in response.iter_lines()


def test_fields_are_refused_by_name_unless_harmless():
    refused = {
        "tool_choice": "required",
        "function_call": {"name": "f"},
        "n": 2,
        "stop": ["x"],
        "logprobs": True,
        "response_format": {"type": "json_object"},
        "strem": True,
        "stream": "yes",
        "max_tokens": 0,
        "messages": [{"role": "assistant", "content": "Hi"}],
    }
    with client_of(says("a", "Fine.")) as client:
        for name, value in refused.items():
            with pytest.raises(openai.BadRequestError, match=name) as raised:
                client.ask(extra_body={name: value})
            assert raised.value.param == name
        offered = [{"type": "function", "function": {"name": "get_current_timestamp"}}]
        harmless = client.ask(tools=offered, n=1, stop=None, temperature=0.7, user="u", store=False)
        assert harmless.choices[0].message.content == "Fine."
        with pytest.raises(openai.BadRequestError, match="must be a data:"):
            client.ask([{"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}])
        with pytest.raises(openai.NotFoundError, match="Use one of: a"):
            client.ask(extra_body={"model": "gpt"})
        assert [m.id for m in client.models.list()] == [client.models.retrieve("a").id] == ["a"]


def test_a_reader_that_stalls_holds_up_nobody_and_is_dropped(monkeypatch):
    long, ended = "x" * 2**24, threading.Event()

    class Long(rath.Workflow):
        speaker = rath.Agent(name="writer", provider=scripted(long, "Short.", long))

        async def forward(self, session):
            session = await self.speaker.arun(session)
            ended.set()
            return session

    with client_of(Long()) as client:
        with client.ask(stream=True) as slow:
            assert ended.wait(10)
            assert text_of(client.ask(stream=True)) == "Short."
            until(lambda: client.service.running == 1)
            assert text_of(slow) == long
        monkeypatch.setattr(replies, "STALL_SECONDS", 0.05)
        with client.ask(stream=True) as slow:
            until(lambda: client.service.running == 0)
            with pytest.raises((openai.APIError, httpx2.TransportError)):
                list(slow)
