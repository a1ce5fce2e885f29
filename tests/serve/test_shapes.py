"""The JSON that clients depend on. A field may be added here, but none renamed or removed."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
from openai.types import ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

import rath
from rath.llm.parts import UnreadableAttachment
from rath.serve import create_app
from rath.serve.chat.request import ChatRequest
from rath.serve.errors import public_error
from rath.testing import scripted
from tests.support.served_runs import refund_desk, served, up_to

HI = {"model": "agent", "messages": [{"role": "user", "content": "Hi"}]}
SUMMARY = {"id", "object", "workflow", "status", "error", "created", "updated", "conversation"}
APPROVAL = {"type", "id", "name", "arguments", "schema", "call_id", "path", "warning"}
DELTA = {"type", "step", "path", "text", "first", "scope_id", "step_id"}
RUN = SUMMARY | {"text", "pending", "usage"}


def test_answers_are_valid_as_the_openai_packages_types():
    """Its client builds them with no check, so a missing field would show only when it is read."""
    with served(rath.Agent(), provider=scripted("One.", "Two.")) as http:
        whole = http.post("/v1/chat/completions", json=HI).json()
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, end = http.post("/v1/chat/completions", json=HI | options).text.split("data: ")[1:]
        [model], refusal = http.get("/v1/models").json()["data"], http.get("/v1/models/a").json()
    assert ChatCompletion.model_validate(whole, strict=True).usage.total_tokens
    *_, last = (ChatCompletionChunk.model_validate_json(chunk, strict=True) for chunk in chunks)
    assert last.usage.total_tokens and end == "[DONE]\n\n"
    assert Model.model_validate(model, strict=True).id == "agent"
    assert ErrorObject.model_validate(refusal["error"], strict=True).code == "model_not_found"


def test_each_field_that_the_openai_package_knows_may_be_null():
    fields = dict.fromkeys(CompletionCreateParamsStreaming.__annotations__)
    assert ChatRequest.model_validate(fields | HI).model == "agent"


def test_runs_and_their_events_have_the_released_fields_and_fit_the_document():
    with served(rath.Router([refund_desk()], provider=scripted("0"))) as runs:
        paths = (document := runs.get("/openapi.json").json())["paths"]
        runs.start("a", workflow="router")
        waiting, page = runs.when("a", "waiting"), runs.get("/runs").json()
        runs.decide("a", {waiting["pending"][0]["id"]: True})
        with runs.follow("a") as events:
            fields = {event["event"]: set(event["data"]) for event in up_to(events, "done")}
    assert (set(waiting), set(waiting["usage"])) == (RUN, {"input_tokens", "output_tokens"})
    assert set(waiting["pending"][0]) == APPROVAL
    assert (set(page), set(page["data"][0])) == ({"object", "data", "next"}, SUMMARY)
    assert fields.pop("delta", None) in (None, DELTA)
    assert fields == {
        "route": {"step", "path", "name"},
        "reply": {"step", "path", "text"},
        "tool": {"step", "path", "name", "is_error", "denied"},
        "done": RUN,
    }
    for path, value in (("/runs/{id}", waiting), ("/runs", page)):
        [content] = paths[path]["get"]["responses"]["200"]["content"].values()
        jsonschema.validate(value, content["schema"] | {"components": document["components"]})
    with rath.open_store(":memory:") as store:
        routes = create_app(rath.Agent(), store=store).routes
    assert {route.path_format for route in routes} == {*paths, "/openapi.json"}


def test_the_manual_has_every_error_code():
    root = Path(__file__).parents[2]
    manual = "".join(page.read_text("utf-8") for page in root.glob("docs/*/server*.md"))
    source = "".join(file.read_text("utf-8") for file in root.glob("rath/serve/**/*.py"))
    codes = re.findall(r'(?:code=|return \d+, |Error": |40[45]: )"([a-z]+_[a-z_]+)"', source)
    assert len(codes) > 20
    assert [code for code in codes if f"`{code}`" not in manual] == []


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (rath.IncompleteError("refusal", "private"), 400, "content_filter"),
        (UnreadableAttachment("private"), 400, "unsupported_content"),
        (rath.OutputError("private"), 502, "invalid_output"),
        (rath.DivergedError("private"), 409, "workflow_changed"),
        (rath.StopRun("private"), 422, "run_stopped"),
        (rath.RoutingError("private"), 422, "no_route"),
        (rath.StoreError("private"), 503, "store_unavailable"),
        (rath.ConfigError("private"), 500, "internal_error"),
    ],
)
def test_a_failure_has_its_status_and_code_and_not_its_words(error, status, code):
    told = public_error(error)
    assert (told.status, told.code) == (status, code)
    assert "private" not in json.dumps(told.body())
