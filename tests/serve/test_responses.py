"""The Responses API, against the openai package's types and the Open Responses specification."""

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import TypeAdapter

import rath
from rath.llm import ToolCall
from rath.serve.responses.request import ResponseRequest
from rath.testing import scripted
from tests.support.chat_server import DONE, ChatServer, chunk, drop, events, usage
from tests.support.served_protocols import data_of, recalling
from tests.support.served_runs import Runs, served

# What the specification's `ResponseResource` requires. The openai package requires fewer.
REQUIRED = """id object created_at completed_at status incomplete_details model previous_response_id
instructions output error tools tool_choice truncation parallel_tool_calls text top_p
presence_penalty frequency_penalty top_logprobs temperature reasoning user usage max_output_tokens
max_tool_calls store background service_tier metadata safety_identifier prompt_cache_key"""


def post(http, input="Hi", **fields):
    return http.post("/v1/responses", json={"model": "desk", "input": input, **fields})


def checked(data):
    assert set(REQUIRED.split()) <= set(data)
    return Response.model_validate(data, strict=True)


def create(http, input="Hi", **fields):
    return checked(post(http, input, **fields).json())


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


@pytest.fixture(scope="module")
def stream():
    kinds = TypeAdapter(ResponseStreamEvent)

    def read(http):
        response = post(http, stream=True)
        names = [line[7:] for line in response.text.splitlines() if line.startswith("event: ")]
        sent = data_of(response)
        assert response.text.endswith("\n\ndata: [DONE]\n\n")
        assert [(e["sequence_number"], e["type"]) for e in sent] == list(enumerate(names))
        for event in sent:
            kinds.validate_python(event, strict=True)
        return (
            [name.removeprefix("response.") for name in names],
            sent,
            checked(sent[-1]["response"]),
        )

    return read


def over(model, **settings):
    provider = rath.Provider("openai/m", base_url=model.url, max_retries=0)
    return served(rath.Agent(name="desk", **settings), provider=provider)


def test_a_stream_has_the_specified_events_and_the_plain_answer(stream):
    reply = chunk(reasoning_content="Hm."), chunk(content="Hello."), chunk("stop"), usage(), DONE
    with ChatServer(lambda _: events(*reply)) as model, over(model) as http:
        (names, _, streamed), plain = stream(http), create(http)
        stored = checked(http.get(f"/v1/responses/{streamed.id}").json())
    assert names == [
        *("created", "in_progress", "output_item.added", "reasoning_summary_part.added"),
        *("reasoning_summary_text.delta", "reasoning_summary_text.done"),
        *("reasoning_summary_part.done", "output_item.done", "output_item.added"),
        *("content_part.added", "output_text.delta", "output_text.done", "content_part.done"),
        *("output_item.done", "completed"),
    ]
    for each in (streamed, plain, stored):
        assert (each.status, each.output_text, each.usage.total_tokens) == (
            "completed",
            "Hello.",
            15,
        )
        assert each.output[0].summary[0].text == "Hm."
    assert stored.output == streamed.output


def test_words_around_the_workflows_own_call_are_one_message(stream):
    def add(a: int) -> int:
        """Add."""
        return a + 1

    with (
        ChatServer(["Let me see.", ToolCall("c", "add", '{"a": 2}')], "3") as model,
        over(model, tools=[add]) as http,
    ):
        [message] = stream(http)[2].output
    assert message.content[0].text == "Let me see.\n\n3"


def test_a_failure_is_an_error_event_and_a_failed_response(stream):
    with ChatServer(drop("Hel")) as model, over(model) as http:
        names, sent, last = stream(http)
        stored = checked(http.get(f"/v1/responses/{last.id}").json())
        assert refusal(post(http, previous_response_id=last.id)) == (409, "run_failed")
    assert names[-3:] == ["output_text.delta", "error", "failed"]
    assert sent[-2]["code"] == sent[-2]["error"]["code"] == "incomplete_answer"
    assert (last.status, stored.status, stored.error.code) == ("failed", "failed", "server_error")


def test_an_answer_that_is_cut_is_incomplete(stream):
    with (
        ChatServer(lambda _: events(chunk(content="So"), chunk("length"), usage(), DONE)) as model,
        over(model) as http,
    ):
        plain, (names, _, streamed) = create(http, max_output_tokens=20), stream(http)
        assert http.get(f"/v1/responses/{plain.id}").json()["status"] == "incomplete"
    assert 20 in model.requests[0].values() and names[-1] == "incomplete"
    for each in (plain, streamed):
        assert (each.output_text, each.output[0].status) == ("So", "incomplete")
        assert each.incomplete_details.reason == "max_output_tokens"


def test_responses_branch_and_instructions_hold_for_one_turn():
    with served(recalling()) as http:
        first = create(http, "one", instructions="A")
        same = create(http, "two", instructions="A", previous_response_id=first.id)
        other = create(http, "three", instructions="B", previous_response_id=same.id)
        branch = create(http, "four", previous_response_id=first.id)
        stored = http.get(f"/v1/responses/{branch.id}").json()
    said = [each.output_text for each in (first, same, other, branch)]
    assert said == ["A+one", "A+one+two", "one+two+B+three", "one+four"]
    assert stored["previous_response_id"] == first.id


def test_a_named_conversation_and_a_turn_that_is_not_stored():
    with served(recalling()) as http:
        first = create(http, "one", conversation="c")
        aside = create(http, "aside", previous_response_id=first.id, store=False)
        second = create(http, "two", conversation={"id": "c"})
        assert refusal(http.get(f"/v1/responses/{aside.id}")) == (404, "response_not_found")
        assert len(http.get("/runs").json()["data"]) == 2
    assert (aside.output_text, second.output_text) == ("one+aside", "one+two")
    assert second.conversation.id == "c"


def test_another_owner_cannot_read_continue_or_delete_a_response():
    with served(recalling()) as ann, Runs(ann.base_url, "bob") as bob:
        path = f"/v1/responses/{(id := create(ann).id)}"
        for refused in (
            bob.get(path),
            bob.delete(path),
            post(bob, previous_response_id=id),
            post(bob, previous_response_id=id, store=False),
            post(bob, previous_response_id=f"../ann/{id}"),
        ):
            assert refusal(refused) == (404, "response_not_found")
        assert ann.delete(path).json()["deleted"] and ann.get(path).status_code == 404


def test_without_a_store_a_client_sends_the_items():
    items = [
        {"role": "developer", "content": "Be brief."},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Add."}]},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"type": "function_call", "call_id": "c", "name": "add", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "3"},
        {"role": "assistant", "id": "msg_1", "content": [{"type": "output_text", "text": "3."}]},
        {
            "role": "user",
            "content": [
                {
                    "type": "input_image",
                    "image_url": "data:image/png;base64,AAAA",
                    "detail": "auto",
                },
                {"type": "input_file", "filename": "a.txt", "file_data": "SGk="},
            ],
        },
    ]
    desk = rath.Agent(name="desk", provider=(model := scripted("Seen.")))
    with served(desk, store=None) as http:
        answer = create(http, items, tools=[{"type": "web_search"}], temperature=0)
        assert refusal(post(http, previous_response_id=answer.id)) == (400, "no_store")
    sent = model.client.requests[0].messages
    assert [m.role for m in sent] == ["system", "user", "assistant", "tool", "assistant", "user"]
    assert [part.media_type for part in sent[-1].parts] == ["image/png", "text/plain"]
    assert (answer.output_text, answer.store) == ("Seen.", False)


def test_what_a_workflow_cannot_do_is_refused_by_name():
    refused = [
        ("tool_choice", "required", 'or send "auto"'),
        ("text", {"format": {"type": "json_schema"}}, "not supported"),
        ("background", True, "or send false"),
        ("prompt", {"id": "p"}, "not supported"),
        ("input", " ", "blank"),
        ("input", [{"type": "item_reference", "id": "m"}], "previous_response_id"),
        (
            "input",
            [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}],
            "'input.0.content.0.file_data' is missing",
        ),
        (
            "input",
            [{"role": "user", "content": [{"type": "input_image", "image_url": "a.png"}]}],
            "data:",
        ),
    ]
    with served(recalling(), store=None) as http:
        for name, value, words in refused:
            error = post(http, **{name: value}).json()["error"]
            assert error["param"] == name and words in error["message"], error
    nulls = dict.fromkeys(ResponseCreateParamsStreaming.__annotations__)
    assert ResponseRequest.model_validate(nulls | {"model": "desk", "input": "Hi"}).store


def test_whoever_takes_a_turn_over_sends_only_its_own_instructions(tmp_path):
    model = scripted("One.", rath.ProviderError("Down."), "Two.")
    desk = rath.Agent(name="desk", provider=model)
    with served(desk, store=tmp_path / "db") as http:
        first = create(http, "one", instructions="A")
        assert post(http, "two", instructions="B", previous_response_id=first.id).is_error
    runner = rath.Runner(desk, store=tmp_path / "db")  # It makes an attempt as a worker does.
    runner.resume(runner.store.list_runs(status="failed")[0].id)
    assert [m.content for m in model.client.requests[-1].messages if m.role == "system"] == ["B"]
