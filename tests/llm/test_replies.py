"""What the clients make of the replies that servers send."""

import asyncio
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rath.errors import IncompleteError, ProviderError
from rath.events import ReasoningDelta, TextDelta
from rath.llm import Provider, Usage
from rath.llm.failures import Failures
from rath.llm.openai.body import read_body
from rath.llm.think import ThinkSplitter
from tests.support.asking import LITELLM, OPENAI, TRANSLATED, answer
from tests.support.chat_server import DONE, Raw, as_json, chunk, events, usage
from tests.support.chat_server import fragment as tc

CAPTURES = Path(__file__).parents[1] / "fixtures" / "captures"
both = pytest.mark.parametrize("model", [OPENAI, LITELLM])
every = pytest.mark.parametrize("model", [OPENAI, LITELLM, *TRANSLATED])
X1, X2 = '{"x":1}', '{"x":2}'
TWO = [("a", "f", X1), ("b", "f", X2)]
CALLS = {
    "no index": ([tc('{"x":', id="a", name="f"), tc("1}"), tc(X2, id="b", name="f")], TWO),
    "one index": ([tc(X1, id="a", name="f", index=0), tc(X2, id="b", name="f", index=0)], TWO),
    "interleaved": (
        [tc('{"x":', id=i, name="f", index=n) for n, i in enumerate("ab")]
        + [tc("1}", index=0), tc("2}", index=1)],
        TWO,
    ),
    "id and name repeated": (
        [tc(piece, id="a", name="f", index=0) for piece in ('{"x":', "1}", "")],
        TWO[:1],
    ),
    "one id": (
        [tc(X1, id="a", name="f", index=0), tc(X1, id="a", name="f", index=1)],
        TWO[:1] * 2,
    ),
    "a new id each time": ([tc('{"x":', id="a", name="f"), tc("1}", id="z")], TWO[:1]),
    "no id or index": (
        [tc(X1, name="f"), tc("", name="f", id=""), tc(X2), tc(None, name="g")],
        [("", "f", X1), ("", "f", X2), ("", "g", "{}")],
    ),
    "a name in pieces": (
        [tc(id="a", name="f", index=0), tc(X1, name="g", index=0)],
        [("a", "fg", X1)],
    ),
    "empty arguments": ([tc("", id="a", name="f")], [("a", "f", "{}")]),
    "null arguments": ([tc(None, id="a", name="f")], [("a", "f", "{}")]),
    "an object": ([tc({"x": 1}, id="a", name="f")], [("a", "f", '{"x": 1}')]),
    "broken arguments": ([tc('{"x":"ab', id="a", name="f")], [("a", "f", '{"x":"ab')]),
}


@every
@pytest.mark.parametrize("case", CALLS)
def test_fragments_become_the_right_calls_even_after_stop(model, case):
    chunks, expected = CALLS[case]
    choice = answer(model, events(*chunks, chunk("stop"), DONE)).primary_choice
    assert [(c.id, c.name, c.arguments) for c in choice.message.tool_calls] == expected
    assert choice.finish_reason == "tool_calls"


HELLO, STOP = chunk(content="Hello"), chunk("stop")
LINES = json.dumps(HELLO, indent=1).replace("\n", "\r\ndata:").encode()
WHOLE = {
    "azure": events({"choices": []}, HELLO, STOP, {"choices": [{"index": 0}]}, DONE),
    "no finish reason": events(HELLO, DONE),
    "no done": events(HELLO, STOP),
    "dropped after the end": events(HELLO, STOP, then="drop"),
    "left open after the end": events(HELLO, STOP, DONE, then="stall"),
    "no last blank line": events(HELLO, b"data: [DONE]"),
    "odd framing": Raw(b"\xef\xbb\xbfdata:" + LINES + b"\r\r: hi\nid: 1\nevent: x\n\n" + DONE),
    "one json": as_json({"choices": [{"message": {"content": "Hello"}}]}),
    "parts": events(chunk(content=[{"type": "text", "text": "Hello"}]), DONE),
    "a synonym": events(HELLO, chunk("end_turn")),
}


@both
@pytest.mark.parametrize("case", WHOLE)
def test_a_whole_reply_is_read_in_any_form(model, case):
    choice = answer(model, WHOLE[case]).primary_choice
    assert (choice.message.content, choice.finish_reason) == ("Hello", "stop")


@every
@pytest.mark.parametrize(
    ("chunks", "tokens"),
    [
        ([HELLO, STOP, usage()], (10, 5)),
        ([HELLO | {"usage": usage(completion_tokens=1)["usage"]}, usage() | STOP], (10, 5)),
        ([HELLO, STOP], (None, None)),
    ],
)
def test_the_last_usage_counts_and_none_is_unknown(model, chunks, tokens):
    counted = answer(model, events(*chunks, DONE)).usage
    assert (counted.input_tokens, counted.output_tokens) == tokens


@both
@pytest.mark.parametrize(
    "chunks",
    [
        [chunk(reasoning_content="Hm"), HELLO],
        [chunk(reasoning="Hm"), HELLO],
        [chunk(content=text) for text in ("\n<thi", "nk>Hm</", "think>\n\n", "Hello")],
    ],
)
def test_reasoning_is_not_the_answer(model, chunks):
    message = answer(model, events(*chunks, STOP, DONE)).primary_choice.message
    assert (message.reasoning, message.content) == ("Hm", "Hello")


@both
@pytest.mark.parametrize(
    ("given", "reason"), [("MAX_TOKENS", "length"), ("safety", "content_filter"), ("odd", "odd")]
)
def test_finish_reasons_are_mapped_or_passed_on(model, given, reason):
    reply = events(HELLO, chunk(given), STOP, DONE)
    assert answer(model, reply).primary_choice.finish_reason == reason


@every
@pytest.mark.parametrize("then", ["end", "drop"])
@pytest.mark.parametrize("last", [b"", tc(X1, id="a", name="f")])
def test_a_reply_without_an_end_is_cut(model, then, last):
    with pytest.raises(IncompleteError) as caught:
        answer(model, events(HELLO, last, then=then))
    assert (caught.value.reason, caught.value.partial) == ("cut", "Hello")


@every
@pytest.mark.parametrize("reason", ["error", "abort"])
def test_a_finish_reason_that_reports_a_failure_raises(model, reason):
    with pytest.raises(ProviderError):
        answer(model, events(HELLO, chunk(reason), DONE))


@every
def test_a_long_repetitive_reply_is_whole(model):
    reply = events(*[HELLO] * 300, STOP, DONE)
    assert answer(model, reply).primary_choice.message.content == "Hello" * 300


@both
def test_a_reply_over_the_size_limit_is_refused(model, monkeypatch):
    monkeypatch.setattr("rath.llm.openai.body.MAX_REPLY_BYTES", 2**20)
    with pytest.raises(ProviderError, match="over the limit of 1 MiB"):
        answer(model, "x" * 2**21)


def test_a_surrogate_pair_split_over_chunks_is_one_character():
    reply = events(chunk(content="\ud83d"), chunk(content="\ude00"), DONE)
    assert answer(OPENAI, reply).primary_choice.message.content == "\N{GRINNING FACE}"


@both
@pytest.mark.parametrize(
    ("name", "reason", "text", "arguments"),
    [
        ("chat_stream.sse", "stop", "The capital of France is Paris.", []),
        ("tool_stream.sse", "tool_calls", None, ['{"city": "Paris"}']),
        ("tool_parallel.sse", "tool_calls", None, ['{"city": "Paris"}', '{"city": "Oslo"}']),
        ("tool.json", "tool_calls", None, ['{"city": "Paris"}']),
        ("tool_truncated.json", "length", None, ['{"city":']),
    ],
)
def test_replies_recorded_from_llama_cpp(model, name, reason, text, arguments):
    response = answer(model, Raw((CAPTURES / name).read_bytes()))
    message = response.primary_choice.message
    assert (response.primary_choice.finish_reason, message.content) == (reason, text)
    assert [call.arguments for call in message.tool_calls] == arguments
    assert response.model == "smollm2-1.7B-q4_0.gguf"
    assert not text or response.usage == Usage(37, 8, 36, None)


def read(pieces):
    async def source():
        for piece in pieces:
            yield piece

    async def items():
        return [item async for item in read_body(source(), Failures(Provider(), "here", ""))]

    return asyncio.run(items())


@settings(max_examples=25)
@given(st.text(max_size=20), st.sampled_from(["\n", "\r", "\r\n"]), st.data())
def test_a_stream_split_at_any_byte_gives_the_same_result(text, newline, data):
    chunks = [chunk(content=f"é\u2028{text}"), tc(X1, id="a", name="f"), STOP, usage()]
    lines = "".join(f"data: {json.dumps(c, ensure_ascii=False)}\n: hi\n\n" for c in chunks)
    body = (
        ("\ufeff" + lines.replace(', "model"', ',\ndata: "model"')).replace("\n", newline).encode()
    )
    cuts = sorted(data.draw(st.lists(st.integers(0, len(body)))))
    whole = read([body])
    assert whole[-1].primary_choice.message.content == f"é\u2028{text}"
    assert read(body[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)) == whole
    if not text:
        assert read(bytes([byte]) for byte in body) == whole


def test_a_stream_that_stops_at_any_byte_before_its_end_is_cut():
    body = b"".join(events(HELLO, STOP).body).rstrip()
    for length in range(len(body)):
        with pytest.raises(IncompleteError):
            read([body[:length]])


@pytest.mark.parametrize("body", [DONE, b'data: {"text": "Hello"}\n\n' + DONE])
def test_an_end_without_a_reply_is_cut(body):
    with pytest.raises(IncompleteError):
        read([body])


@pytest.mark.parametrize(
    "body",
    [
        b'{"choices": [{}]}',
        b'{"choices": [{"text": "Hello"}]}',
        b'data: {"choices": [{"delta": {}, "error": {"message": "Boom"}}]}\n\n' + DONE,
        b"".join(events(chunk("stop", reasoning_details=[{"text": [1]}])).body),
    ],
)
def test_a_choice_that_is_no_reply_raises(body):
    with pytest.raises(ProviderError):
        read([body])


@pytest.mark.parametrize("depth", [150, 980, 40_000])  # From 3.14, the last loads and has no repr.
def test_json_of_any_depth_is_refused(depth):
    junk = b'"\\ud800", "more": ' + b'{"a":' * depth + b"1" + b"}" * depth
    for body in (b'{"choices": %b}' % junk, b'{"error": {"x": %b}}' % junk):
        with pytest.raises(ProviderError):
            read([b"data: %b\n\n" % body, DONE])
        assert Failures(Provider(), "here", "").reported(body, 500).status == 500


def test_a_name_that_never_ends_stops_growing():
    pieces = [tc(name=f"{number:100}", index=0) for number in range(100)]
    [call] = read(events(*pieces, STOP).body)[-1].primary_choice.message.tool_calls
    assert len(call.name) == 1100


def test_an_impossible_count_of_tokens_is_unknown():
    counted = read(events(HELLO, STOP, usage(prompt_tokens=10**400)).body)[-1].usage
    assert (counted.input_tokens, counted.output_tokens) == (None, 5)


def split(pieces):
    splitter = ThinkSplitter()
    deltas = [delta for piece in pieces for delta in splitter.feed(piece)] + splitter.finish()
    return ["".join(d.text for d in deltas if type(d) is t) for t in (ReasoningDelta, TextDelta)]


@given(st.lists(st.sampled_from(["<think>", "</think>", "<", "</", "th", " ", "\n", "a"])))
def test_think_blocks_do_not_depend_on_the_split(words):
    text = "".join(words)
    expected = ["", text]
    if text.lstrip().startswith("<think>"):
        thought, _, rest = text.lstrip().removeprefix("<think>").partition("</think>")
        expected = [thought, rest.lstrip()]
    assert split([text]) == split(text) == split(words) == expected
