"""Damaged session JSON and odd replies to a menu end in a result or a `RathError`.

For a longer search: `FUZZ=100 pytest tests/session/test_fuzz.py`.
"""

import contextlib
import json
import os
import random

import rath
from rath import Artifact, Chunk, File, Image, Session, Usage, llm
from rath.llm import RathLLMChatResponse, RathLLMChoice, RathLLMMessage
from rath.session import Route, ServerHistory, Summary
from rath.session.session_json import chunk_from_json
from rath.testing import scripted

ROUNDS = int(os.environ.get("FUZZ", 1))
HUGE, DEEP = "<huge>", "<deep>"
JUNK = [None, True, 0, -1, 1.5, 10**30, 10**400, HUGE, DEEP, "", "x", "\ud800", "\0", "text"]
JUNK += ["note", "http://x", "AA==", [], [[]], [None], ["x"], {}, {"a": 1}, {"type": "text"}]
SAID = [llm.Reasoning("Hm."), llm.Text("So."), llm.ToolCall("a", "f", "{}"), llm.Opaque("x", {})]
EVERYTHING = Session(
    [
        Chunk("system", [llm.Text("Rules.")]),
        Chunk("user", [Image("https://example.com/a.png"), File(b"x", filename="a.txt")]),
        Chunk("note", [Route("selected", "a", "model", "0", 0.5)], "desk", usage=Usage(cost=0.5)),
        Chunk("assistant", SAID, "a", usage=Usage(1, 2, cost=0.5), receipt={"at": 1}),
        Chunk("tool", [llm.ToolOutput("a", "1"), Artifact("a", [1.5]), Artifact("b", b"\0")]),
        Chunk("note", [Summary("Short.", 0, Session().id), ServerHistory("resp_1")]),
    ]
).user("Well?")


def places(value):
    """Each container in a JSON value, with each of its keys."""
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], list | dict):
            yield from places(value[key])


def damaged(text, chance):
    """One value is changed, moved or gone. The id is then made to fit, if it can be."""
    data = json.loads(text)
    spots = list(places(data))
    (holder, key), (other, other_key) = chance.choice(spots), chance.choice(spots)
    junk = chance.choice([*JUNK, json.loads(json.dumps(other[other_key]))])
    if (how := chance.random()) < 0.1:
        del holder[key]
    else:
        holder[str(other_key) if how < 0.2 and isinstance(holder, dict) else key] = junk

    def written():
        text = json.dumps(data).replace(f'"{HUGE}"', "1e999")
        return text.replace(f'"{DEEP}"', "[" * 150 + "]" * 150)

    with contextlib.suppress(Exception):
        data["id"] = Session(map(chunk_from_json, json.loads(written())["chunks"])).id
    return written()


def check(text):
    try:
        session = Session.from_json(text)
    except rath.DataError:
        return False
    again = Session.from_json(session.to_json())
    assert (again, again.usage, again.lineage) == (session, session.usage, session.lineage)
    hash((session.lineage, session.usage, *(p for c in session.chunk_table for p in c.parts)))
    assert session._repr_html_()
    try:
        json.dumps(session.to_messages())
        session = rath.Agent().run(session.merge(again).user("Hi"), provider=scripted("Hello."))
    except rath.RathError:
        return True
    assert session.text == "Hello."
    return True


def test_a_damaged_value_is_refused_or_gives_a_session_that_works():
    chance, text = random.Random(0), EVERYTHING.to_json()
    assert {check(damaged(text, chance)) for _ in range(600 * ROUNDS)} == {True, False}


def test_damaged_bytes_are_refused_or_give_a_session_that_works():
    chance, opened = random.Random(0), set()
    for _ in range(300 * ROUNDS):
        data = bytearray(EVERYTHING.to_json().encode(chance.choice(["utf-8", "utf-16"])))
        at = chance.randrange(len(data))
        data[at : at + chance.choice([0, 1, 1, 40, len(data)])] = chance.randbytes(at % 3)
        opened.add(check(bytes(data)))
    assert opened == {True, False}


PIECES = [*"0129-.,:_ \n*\u2212\u0663\u00b2\uff11\ud800e", "-1", "<think>", "</think>", "9" * 5000]


def test_any_reply_to_a_menu_is_a_choice_none_or_a_routing_error():
    chance, outcomes = random.Random(0), set()
    router = rath.Router([rath.Agent(name=f"a{at}") for at in range(12)])
    for _ in range(300 * ROUNDS):
        pieces = chance.choices(PIECES, k=chance.randint(0, 5))
        weights = [0.0, -0.5, 3.0, -1e308, float("inf"), float("-inf"), float("nan")]
        tokens = pieces[chance.randint(0, 1) :]
        logprobs = tuple((token, chance.choice(weights)) for token in tokens)
        message = RathLLMMessage("assistant", "".join(pieces))
        reply = RathLLMChatResponse(RathLLMChoice(message, "stop", logprobs=logprobs))
        decision = router.select("Hi", provider=scripted(reply, reply))
        assert decision.confidence is None or 0 <= decision.confidence <= 1
        outcomes.add(decision.outcome)
        try:
            index, _ = rath.select_session(Session(), "", *"ab", agent_provider=scripted(reply))
        except rath.RoutingError:
            assert not message.content.strip()
        else:
            assert index in (-1, 0, 1)
    assert outcomes == {"selected", "none", "unreadable"}
