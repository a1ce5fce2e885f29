import copy
import json
import pickle
from collections import Counter

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rath
from rath import Artifact, Chunk, ChunkTable, DataError, Session, Usage
from rath.llm import Opaque, Text, ToolCall, ToolOutput
from rath.session import Route, Summary, chunk_table_to_messages
from tests.support.sessions import answer, chunks, grown, sessions

HI = Session.from_user_message("hi")


@given(sessions, sessions)
def test_json_and_pickle_lose_nothing(left, right):
    session = left.merge(right)
    for back in (Session.from_json(session.to_json()), pickle.loads(pickle.dumps(session))):
        assert (back, hash(back), back.lineage) == (session, hash(session), session.lineage)
        assert list(map(repr, back.chunk_table)) == list(map(repr, session.chunk_table))
        assert back.to_json() == session.to_json()
        assert back.merge(right) == session


@given(sessions, st.lists(st.lists(chunks, max_size=3), min_size=1, max_size=4))
def test_merge_keeps_every_chunk_once(base, tails):
    tails = [[attrs.evolve(c, author=f"b{n}") for c in tail] for n, tail in enumerate(tails)]
    first, *others = branches = [grown(base, *tail) for tail in tails]
    merged = first.merge(*others)
    assert list(merged.chunk_table) == [*base.chunk_table, *(c for tail in tails for c in tail)]
    assert merged.merge(*branches, base, merged) == merged
    assert Counter(
        others[-1].merge(merged).chunk_table if others else merged.chunk_table
    ) == Counter(merged.chunk_table)


@given(sessions, sessions)
def test_no_operation_changes_its_input(session, other):
    before = session.to_json(), other.to_json()
    session.user("more"), session.merge(other), other.merge(session), session.to("gpt-5.2")
    for message in session.to_messages():
        message.clear()
    rath.Agent().run(session, provider=rath.testing.scripted("ok"))
    assert (session.to_json(), other.to_json(), session.provider) == (*before, None)


@given(sessions)
def test_each_call_is_sent_with_one_result_under_its_own_id(session):
    messages = list(chunk_table_to_messages(session.chunk_table))
    ids = [call.id for message in messages for call in message.tool_calls]
    assert len(set(ids)) == len(ids) and all(ids)
    assert [m.tool_call_id for m in messages if m.role == "tool"] == ids


@given(st.lists(st.integers(), max_size=40), st.slices(40))
def test_a_table_indexes_and_slices_like_a_list(numbers, where):
    items = [answer(str(number)) for number in numbers]
    table = ChunkTable(items)
    assert list(table[where]) == items[where]
    assert [table[at] for at in range(-len(items), len(items))] == items * 2
    with pytest.raises(IndexError):
        table[len(items)]


def test_a_branch_that_went_on_adds_only_what_is_new():
    left, right = grown(HI, answer("L", "l")), grown(HI, answer("R", "r"))
    merged = left.merge(right).user("next").merge(grown(right, answer("R2", "r")))
    assert [chunk.text for chunk in merged.chunk_table] == ["hi", "L", "R", "next", "R2"]


def test_shared_history_counts_once():
    base = grown(HI, answer("a", usage=Usage(10, 1))).user("more")
    left = grown(base, answer("l", usage=Usage(20, 2, 5, 1)))
    merged = left.merge(grown(base, answer("r", usage=Usage(30, 3))), left)
    assert (merged.usage, merged.usage.total_tokens) == (Usage(60, 6, 5, 1), 66)


def test_a_sum_with_an_unknown_is_unknown():
    session = grown(HI, answer("a", usage=Usage(1, 1, cost=0.5)), answer("b", usage=Usage(None, 2)))
    assert (session.usage, session.usage.total_tokens) == (Usage(None, 3), None)
    assert Session().usage.total_tokens == 0


def test_identity_is_content_and_authors():
    def made(author="a", confidence=0.1, **fields):
        note = Chunk("note", [Route("selected", "x", "classifier", None, confidence)])
        return grown(HI, note, answer("yes", author, **fields))

    same = made(confidence=0.9, usage=Usage(5), response_id="r", model="m").to("gpt-5.2")
    assert (made(), made().id, hash(made())) == (same, same.id, hash(same))
    assert made(author="b") != made()
    assert HI.user("a").user("b") != HI.user("b").user("a")


def test_ids_never_change():
    assert HI.id == "3c3b909e73fb2371406674014da1e8e7"


def test_text_is_never_an_earlier_answer():
    calling = Chunk("assistant", [Text("Let me look."), ToolCall("a", "f")])
    done = grown(HI, calling, answer("draft", "writer"), answer("final", "editor"))
    assert done.text == "final"
    assert [(a.author, a.text) for a in done.answers] == [("writer", "draft"), ("editor", "final")]
    assert (grown(done.user("and?"), calling).text, done.user("and?").answers) == ("", ())


def test_lineage_names_the_operation_and_the_parents():
    turn = HI.user("x")
    ran = rath.Agent().run(turn, provider=rath.testing.scripted("ok"))
    found = [attrs.astuple(s.lineage, recurse=False) for s in (HI, turn, ran, ran.merge(HI))]
    assert found == [
        ("new", ()),
        ("user", (HI.id,)),
        ("run", (turn.id,)),
        ("merge", (ran.id, HI.id)),
    ]


def test_nothing_in_a_session_can_be_changed():
    source = {"rows": [{"n": 1}]}
    session = grown(HI, Chunk("tool", [ToolOutput("a", ""), Artifact("t", source)]))
    source["rows"].clear()
    data = session.artifacts[0].data
    for change in (data.clear, lambda: data["rows"].append(1), lambda: data["rows"][0].update(n=2)):
        with pytest.raises(TypeError, match="immutable"):
            change()
    for value, name in [
        (session, "provider"),
        (session.chunk_table[0], "kind"),
        (Opaque("o", 1), "data"),
    ]:
        with pytest.raises(attrs.exceptions.FrozenInstanceError):
            setattr(value, name, None)
    copy.deepcopy(data)["rows"].append(2)
    assert data == {"rows": [{"n": 1}]}


def test_the_binding_is_never_saved():
    bound = HI.to(rath.Provider("gpt-5.2", api_key="sk-secret"))
    assert "secret" not in bound.to_json() + repr(bound) + str(pickle.dumps(bound))
    assert bound.user("x").provider is copy.deepcopy(bound).provider is bound.provider


def test_twenty_thousand_chunks_need_no_recursion():
    session = Session()
    for number in range(20_000):
        session = session.user(str(number))
    fork = session.user("fork")
    assert fork.chunk_table[:-1] == session.chunk_table and fork != session
    assert Session.from_json(session.to_json()) == pickle.loads(pickle.dumps(session)) == session
    assert len(fork.merge(session.user("other")).chunk_table) == 20_002
    assert session.chunk_table[3_141].text == "3141"


def edited(change):
    data = json.loads(grown(HI, answer("a", usage=Usage(1))).to_json())
    change(data)
    return json.dumps(data)


def with_part(**part):
    return edited(lambda data: data["chunks"][0].update(parts=[part]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Not valid JSON"),
        (bytes(range(256)), "not text"),
        ({}, "not a dict"),
        ("[" * 100_000, "nested too deeply"),
        ('[{"role": "user"}]', "from_messages"),
        (edited(lambda d: d.update(version=2)), "version 2.*Upgrade"),
        (edited(lambda d: d["chunks"].pop()), "does not match its id"),
        (edited(lambda d: d["chunks"][1].pop("parts")), "chunk 1: 'parts' is missing"),
        (edited(lambda d: d["chunks"][1].update(usage={"cost": "x"})), "usage must hold numbers"),
        (edited(lambda d: d["chunks"][1].update(kind="robot")), "robot"),
        (with_part(type="video"), "video"),
        (with_part(type="text", text=3), "chunk 0"),
        (with_part(type="file", url=__file__, data=None), "http"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_json_names_its_fault(text, message):
    with pytest.raises(DataError, match=message):
        Session.from_json(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_opens_as_an_editor_saved_it(encoding):
    saved = json.dumps(json.loads(HI.to_json()), indent=2, sort_keys=True).replace("\n", "\r\n")
    assert Session.from_json(saved.encode(encoding)) == HI


def test_openai_messages_go_both_ways():
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw=="}}
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "This?"}, picture]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "1", "tool_call_id": "c"},
        {"role": "assistant", "content": "One."},
    ]
    assert Session.from_messages(messages).to_messages() == messages
    assert Session.from_messages([("user", "hi")]) == HI


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"role": "robot", "content": "x"}, "robot"),
        ({"role": "user"}, "'content' is missing"),
        ({"role": "user", "content": 3}, "string or a list"),
        ({"role": "user", "content": [{"type": "input_audio"}]}, "input_audio"),
        ({"role": "user", "content": [{"type": "file", "file": {"file_data": __file__}}]}, "URL"),
        ("text", "not a dict"),
    ],
)
def test_a_bad_message_is_named(bad, message):
    with pytest.raises(DataError, match=f"Message 1 .*{message}"):
        Session.from_messages([("user", "hi"), bad])


def test_a_summary_is_sent_in_place_of_what_it_covers():
    old = Session.from_messages([("system", "rules"), ("user", "old"), ("assistant", "older")])
    note = Chunk("note", [Summary("It was old.", 3, old.id)])
    session = grown(old.user("new"), note)
    rules, recap, new = (message["content"] for message in session.to_messages())
    assert (rules, recap.endswith("It was old."), new) == ("rules", True, "new")
    assert len(session.chunk_table) == 5
    assert "older" in str(HI.merge(session).to_messages())


@pytest.mark.parametrize("text", ['{"n": 1}', '```json\n{"n": 1}\n```'])
def test_parse_validates_the_answer(text):
    assert grown(HI, answer(text)).parse(dict[str, int]) == {"n": 1}
    with pytest.raises(rath.OutputError, match="not a valid list") as caught:
        grown(HI, answer(text)).parse(list[int])
    assert caught.value.session.text == text


@pytest.mark.parametrize("parts", [(), (None,), (b"x",), (["a"],)])
def test_a_user_turn_refuses_other_types(parts):
    with pytest.raises(rath.ConfigError, match="A user turn is made of"):
        HI.user(*parts)
