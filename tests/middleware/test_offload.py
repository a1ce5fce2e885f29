import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rath
from rath import Agent, Artifact, Offload, ToolResult
from rath.testing import call, scripted

LONG = "".join(f"Line {n} of the report.\n" for n in range(10_000))  # Over 100,000 characters.


def returning(value):
    return rath.tool(lambda: value, name="report", description="Get the report.")


def handle_in(request):
    return re.search(r"result-\w{12}", str([m.content for m in request.messages]))[0]


def read(**arguments):
    return lambda request: call("read_result", handle=handle_in(request), **arguments)


def results(value, *replies, max_chars=2000):
    agent = Agent(tools=[returning(value)], middleware=[Offload(max_chars)])
    session = agent.run("Go", provider=scripted(call("report"), *replies, "Done."))
    return [chunk.text for chunk in session.chunk_table if chunk.kind == "tool"], session


def test_a_short_result_passes_unchanged():
    texts, session = results({"total": 3})
    assert texts == ['{"total":3}'] and not session.artifacts


@pytest.mark.parametrize("value", [LONG, {"lines": LONG.split("\n")}], ids=["text", "json"])
def test_a_large_result_is_kept_whole_and_the_model_gets_its_start(value):
    [start], session = results(value)
    [kept] = session.artifacts
    assert (kept.data if value is LONG else json.loads(kept.data)) == value
    assert start.startswith(kept.data[:100]) and len(start) <= 2000
    assert f"of {len(kept.data)}." in start and kept.label in start


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.text("ab 1.\n語", min_size=7, max_size=40), st.integers(500, 900))
def test_the_pages_add_up_to_the_result(seed, max_chars):
    def go_on(request):
        more = re.search(r"offset=(\d+)", request.messages[-1].content)
        return read(offset=int(more[1]))(request) if more else "Done."

    agent = Agent(tools=[returning(seed * 130)], max_tool_rounds=99)
    model = scripted(call("report"), *[go_on] * 99)
    session = agent.run("Go", provider=model, middleware=[Offload(max_chars)])
    texts = [chunk.text for chunk in session.chunk_table if chunk.kind == "tool"]
    assert "".join(text.rpartition("\n[")[0] for text in texts) == seed * 130
    assert max(map(len, texts)) <= max_chars


def test_a_page_does_not_end_inside_a_number():
    [start], _ = results("The card is 4111 1111 1111 1111 and " * 200, max_chars=1964)
    assert start.rpartition("\n[")[0].count("1111") == 3 * start.count("4111")


def test_a_search_is_literal_in_any_case_and_says_when_there_is_more():
    (_, found, none, many), _ = results(
        LONG, read(search="LINE 9876 of"), read(search="L.ne"), read(search="report")
    )
    offset = int(re.match(r"At offset (\d+)", found)[1])
    assert "Line 9876 of" in found and "Line 9876 of" in LONG[offset : offset + 200]
    assert none == "[It was not found.]"
    assert len(many) <= 2000 and re.search(r"There are more.*offset=\d+", many)


def test_a_wrong_handle_or_offset_is_an_error_and_other_artifacts_cannot_be_read():
    value = ToolResult(LONG, Artifact("secret", "For the program."))
    (_, other, late), session = results(
        value, call("read_result", handle="secret"), read(offset=10**9)
    )
    assert "No result has the handle" in other and session.artifacts[1].label in other
    assert f"from 0 to {len(LONG) - 1}" in late and session.artifacts[0].label == "secret"


def test_attachments_and_citations_stay_with_the_start():
    image, source = rath.Image(b"\x89PNG"), rath.Citation(url="https://example.com")
    _, session = results(ToolResult([LONG, image], citations=[source]))
    assert session.chunk_table[2].parts_of(rath.Image) == (image,)
    assert session.citations == (source,)


def test_a_value_with_no_json_form_is_the_tools_error_as_without_it():
    [text], session = results(object())
    assert "no JSON form" in text and session.text == "Done."


def test_a_later_turn_reads_it_from_the_store(tmp_path):
    agent = Agent(tools=[returning(LONG)], middleware=[Offload()])
    for model in scripted(call("report"), "Got it."), scripted(read(search="Line 77 "), "Done."):
        with rath.open_store(tmp_path / "rath.db") as store:
            runner = rath.Runner(agent, store=store, provider=model, middleware=[Offload()])
            run = runner.run("Go", conversation="c")
    assert "Line 77 of the report" in run.session.chunk_table[-2].text


def test_an_agent_without_tools_is_offered_none():
    Agent().run("Hi", provider=(model := scripted("Hello.")), middleware=[Offload()])
    assert model.client.requests[0].tools is None


@pytest.mark.parametrize("max_chars", [0, 499, 100_001, "8000", 8e3])
def test_a_bad_setting_is_named(max_chars):
    with pytest.raises(rath.ConfigError, match="max_chars"):
        Offload(max_chars)


def test_a_result_is_found_again_after_a_summary_has_dropped_its_handle():
    def report(n: int) -> str:
        return f"Report {n}. {'Words. ' * 500}The code is K{n}X."

    reports = [call("report", n=n) for n in range(30)]
    looking = call("read_result", search="k3x"), read(search="K3X"), call("read_result")
    compact = rath.Compact(4000, provider=scripted(*["Reports."] * 9))
    agent = Agent(tools=[report], middleware=[Offload(2000)], compact=compact)
    model = scripted(reports, *looking, "Done.")
    *_, found, text, listed = (used.result for used in agent.run("Go", provider=model).tool_calls)
    assert "result-" not in str(model.client.requests[1].messages)
    assert re.fullmatch(r"result-\w+: Report 3\. .*", found) and "The code is K3X." in text
    assert ": Report 29." in listed.splitlines()[0] and "of 30 results" in listed
    assert len(listed) <= 2000


def test_instructions_and_schemas_are_not_shortened(tmp_path):
    steps = "Take a step. " * 1000
    (tmp_path / "walk").mkdir()
    (tmp_path / "walk/SKILL.md").write_text(f"---\nname: walk\ndescription: Walk.\n---\n{steps}")
    search = rath.ToolSearch([rath.tool(lambda: LONG, name="report", description=steps)])
    model = scripted(
        call("load_skill", name="walk"),
        call("search_tools", query="report"),
        call("call_tool", name="report"),
        "Done.",
    )
    agent = Agent(tools=[rath.Skills(tmp_path), search], middleware=[Offload()])
    skill, found, report = (used.result for used in agent.run("Go", provider=model).tool_calls)
    assert skill == steps.strip() and json.loads(found)["tools"][0]["name"] == "report"
    assert len(report) < 8000
