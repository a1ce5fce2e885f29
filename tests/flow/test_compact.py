import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rath
from rath import Agent, Chunk, Compact, Session
from rath.events import Done
from rath.llm import RathLLMChatResponse, RathLLMChoice, RathLLMMessage, Reasoning, Text
from rath.llm.parts import ToolCall, ToolOutput
from rath.testing import call, scripted
from tests.support.responses_server import ResponsesServer, Think

PAD = " pad" * 22  # With it, a message counts as about 35 tokens.


def talk(turns, session=None, first=0):
    chunks = list(session.chunk_table) if session else []
    for n in range(first, first + turns):
        chunks += Chunk("user", [Text(f"q{n}{PAD}")]), Chunk("assistant", [Text(f"a{n}{PAD}")])
    return Session(chunks)


def tool_round(n, pad=PAD):
    asks = Chunk("assistant", [Reasoning("Hm"), ToolCall(f"c{n}", "look")])
    return [asks, Chunk("tool", [ToolOutput(f"c{n}", f"r{n}{pad}", name="look")])]


def sent(session):
    return [(message.get("content") or "call").split()[0] for message in session.to_messages()]


def asked(model):
    return [request.messages[-1].content for request in model.client.requests]


def test_a_short_session_is_returned_as_it_is_and_needs_no_provider():
    session = talk(3)
    assert Compact(max_tokens=300).run(session) is session


def test_old_turns_are_summarised_and_nothing_is_removed():
    session = talk(10, Session.from_agent_prompt("Rules")).user("Now?")
    model = scripted("Earlier things.")
    compact = Compact(max_tokens=400, provider=model)
    [done] = compact.stream(session)
    assert isinstance(done, Done) and done.session.chunk_table[:-1] == session.chunk_table
    assert sent(done.session) == ["Rules", "A", "q8", "a8", "q9", "a9", "Now?"]
    assert "Earlier things." in done.session.to_messages()[1]["content"]
    assert done.session.usage == done.usage and done.usage.output_tokens == 2
    [text] = asked(model)
    assert "q0" in text and "a7" in text and "q8" not in text and "Rules" not in text
    assert compact.run(done.session) == done.session


def test_a_second_summary_builds_on_the_first():
    model = scripted("First.", "Second.")
    compact = Compact(max_tokens=400, provider=model)
    session = compact.run(talk(5, compact.run(talk(10)), first=10))
    text = asked(model)[1]
    assert "First." in text and "q8" in text and "a7" not in text
    assert sent(session) == ["A", "q13", "a13", "q14", "a14"]
    assert "First." not in str(session.to_messages()) and session.text.startswith("a14")


@pytest.mark.parametrize("huge", ["word " * 9000, "語" * 15_000, "x\ud800" * 20_000], ids=len)
def test_a_history_far_over_the_summarisers_context_goes_in_pieces_the_same_each_time(huge):
    session = talk(200, Session.from_user_message(huge)).user("Now?")

    def compacted(session):
        taken = []

        def answer(request):
            if len((text := request.messages[-1].content).encode()) > 5000:
                raise rath.ContextOverflowError("Too long.")
            assert not taken or f"Summary {len(taken)}." in text
            taken.append(text.partition("The transcript:\n")[2])
            return f"Summary {len(taken)}."

        return Compact(max_tokens=400).run(session, provider=scripted(*[answer] * 99)), taken

    result, taken = compacted(session)
    lines = [json.loads(line.partition(": ")[2]) for line in "".join(taken).splitlines()]
    texts = [chunk.text.replace("\ud800", "?") for chunk in session.chunk_table]
    assert len(taken) > 10 and lines == texts[:-5]
    assert compacted(Session.from_json(session.to_json())) == (result, taken)


def test_a_summariser_that_takes_nothing_raises():
    with pytest.raises(rath.ContextOverflowError):
        Compact(400).run(talk(99), provider=scripted(*[rath.ContextOverflowError("No.")] * 9))


def test_one_huge_turn_keeps_its_request_and_its_last_rounds():
    rounds = [chunk for n in range(50) for chunk in tool_round(n)]
    session = Session([Chunk("user", [Text("Find order 7.")]), *rounds])
    session = Compact(400).run(session, provider=scripted("Looked a lot."))
    assert sent(session) == ["A", "call", "r46", "call", "r47", "call", "r48", "call", "r49"]
    assert session.to_messages()[0]["content"].endswith("word for word:\nFind order 7.")


def test_a_huge_latest_message_is_kept_whole():
    assert sent(Compact(50).run("x" * 900)) == ["x" * 900]
    session = Compact(50).run(talk(2).user("x" * 900), provider=scripted("Before."))
    assert sent(session) == ["A", "x" * 900]


def test_attachments_count_and_text_files_are_summarised():
    files = rath.Image(b"\x89PNG"), rath.File(b"the code is 42", filename="notes.txt")
    model = scripted("Files.")
    Compact(1000).run(Session().user("See", *files).user("Now?"), provider=model)
    assert "Image" in asked(model)[0] and "the code is 42" in asked(model)[0]


@settings(max_examples=60)
@given(st.lists(st.sampled_from("uarti"), max_size=25), st.integers(1, 400))
def test_reasoning_calls_and_results_stay_together(kinds, limit):
    user, chunks = Chunk("user", [Text(PAD)]), []
    for n, kind in enumerate(kinds):
        asks, result = tool_round(n)
        chunks += {
            "u": [user],
            "a": [Chunk("assistant", [Text(PAD)])],
            "r": [asks, result],
            "t": [Chunk("assistant", [Reasoning("Apart")]), asks, result],
            "i": [asks, user, result],
        }[kind]
    compact = Compact(limit, provider=scripted("Short."))
    session = compact.run(Session(chunks))
    messages = rath.session.chunk_table_to_messages(session.chunk_table)
    assert not any(m.is_error or "[The tool" in (m.content or "") for m in messages)
    for summary in [s for c in session.chunk_table for s in c.parts_of(rath.session.Summary)]:
        assert chunks[summary.covers - 1].parts != (Reasoning("Apart"),)
    assert compact.run(session) == session


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (" \n", rath.OutputError),
        (call("look"), rath.OutputError),
        (
            RathLLMChatResponse(RathLLMChoice(RathLLMMessage("assistant", "Half"), "length")),
            rath.IncompleteError,
        ),
    ],
)
def test_a_cut_or_empty_summary_raises(reply, error):
    with pytest.raises(error) as caught:
        Compact(400).run(talk(10), provider=scripted(reply))
    assert caught.value.session == talk(10)


@pytest.mark.parametrize("limit", [0, -1, "8000", 1.5, None, True])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(rath.ConfigError, match="max_tokens"):
        Compact(max_tokens=limit)


@pytest.mark.parametrize("held", [False, True])
def test_responses_starts_a_new_chain_after_a_summary(held):
    def look() -> str:
        """Look."""
        return "Found"

    turn = [Think("Hm"), ToolCall("c", "look")], f"Answer{PAD}"
    with ResponsesServer("Held", *turn * 6, "After", "Later") as server:
        agent = Agent(tools=[look], provider=server.provider())
        agent.run("Only on the server")
        [first] = server.stored
        session = Session.from_response_id(first) if held else Session()
        for n in range(6):
            session = agent.run(session.user(f"q{n}{PAD}"))
        session = agent.run(Compact(300, provider=scripted("Recap")).run(session).user("Next"))
        agent.run(session.user("More"))
    fresh, chained = server.requests[-2:]
    assert not server.refused and fresh.get("previous_response_id") == (first if held else None)
    assert chained["previous_response_id"] == list(server.stored)[-2] and len(chained["input"]) == 1
    seen = str(server.seen[-1])
    assert "Recap" in seen and "q5" in seen and "Found" in seen and "q4" not in seen
    assert ("Only on the server" in seen) == held


def test_a_resumed_run_asks_for_no_piece_again(tmp_path):
    start = rath.ContextOverflowError("Too long."), "One."
    whole = scripted(*start, *["More."] * 9)
    broken = scripted(*start, rath.ProviderError("Down."), *["More."] * 9)
    runner = rath.Runner(Compact(400), store=tmp_path / "runs.db", provider=broken)
    with pytest.raises(rath.ProviderError, match="Down"):
        runner.run(talk(99), id="r")
    assert runner.resume("r").session == Compact(400).run(talk(99), provider=whole)
    runner.store.close()
    assert asked(broken)[3:] == asked(whole)[2:] != []
