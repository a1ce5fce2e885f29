"""The server's OpenAPI document."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from rath.serve.chat.request import IGNORED, MAX_MESSAGES
from rath.serve.runs.request import CONVERSATION, ID, MAX_PAGE, NUMBER, STATUSES
from rath.serve.service import Service

Schema = dict[str, Any]
_TEXT: Schema = {"type": "string"}
_COUNT: Schema = {"type": "integer"}


def _object(optional: Mapping[str, Schema] | None = None, /, **required: Schema) -> Schema:
    properties = {**required, **(optional or {})}
    return {"type": "object", "properties": properties, "required": list(required)}


def _list(items: Schema, **limits: int) -> Schema:
    return {"type": "array", "items": items, **limits}


def _nullable(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "null"}]}


def _json(description: str, schema: Schema) -> Schema:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


_ERROR = _object(
    error=_object(message=_TEXT, type=_TEXT, param=_nullable(_TEXT), code=_nullable(_TEXT))
)
_MODEL = _object(id=_TEXT, object={"const": "model"}, created=_COUNT, owned_by=_TEXT)
_PARTS = [
    _object(type={"const": "text"}, text=_TEXT),
    _object(type={"const": "image_url"}, image_url=_object(url=_TEXT)),
    _object(type={"const": "file"}, file=_object({"filename": _TEXT}, file_data=_TEXT)),
]
_MESSAGE = _object(
    role={"enum": ["user", "assistant", "system", "developer", "tool"]},
    content=_nullable({"anyOf": [_TEXT, _list({"anyOf": _PARTS})]}),
)
_CHOICE = _object(
    index=_COUNT,
    message=_object({"reasoning_content": _TEXT}, role={"const": "assistant"}, content=_TEXT),
    finish_reason={"enum": ["stop", "length"]},
)
_COMPLETION = _object(
    id=_TEXT,
    object={"const": "chat.completion"},
    created=_COUNT,
    model=_TEXT,
    choices=_list(_CHOICE),
    usage=_nullable(_object(prompt_tokens=_COUNT, completion_tokens=_COUNT, total_tokens=_COUNT)),
)
_ID = _TEXT | {"pattern": f"^{ID}$"}
_CURSOR = _TEXT | {"pattern": f"^{NUMBER}$"}
_STATUS = _TEXT | {"enum": list(STATUSES)}
_SUMMARY = _object(
    id=_TEXT,
    object={"const": "run"},
    workflow=_TEXT,
    conversation=_nullable(_TEXT),
    status=_STATUS,
    error=_nullable(_object(code=_TEXT, message=_TEXT)),
    created={"type": "number"},
    updated={"type": "number"},
)
_APPROVAL = _object(
    id=_TEXT,
    name=_TEXT,
    arguments={},
    call_id=_TEXT,
    path=_list(_TEXT),
    warning={"type": ["string", "null"]},
)
_RUN = _json(
    "The run",
    _object(
        **_SUMMARY["properties"],
        text=_nullable(_TEXT),
        pending=_list(_APPROVAL),
        usage=_object(input_tokens=_nullable(_COUNT), output_tokens=_nullable(_COUNT)),
    ),
)
_PAGE = _object(object={"const": "list"}, data=_list(_SUMMARY), next=_nullable(_CURSOR))
_INPUT = {"anyOf": [_TEXT | {"minLength": 1}, _list(_MESSAGE, minItems=1, maxItems=MAX_MESSAGES)]}
_VERDICTS = {"type": "object", "additionalProperties": {"type": ["boolean", "string"]}}


def _parameter(name: str, place: str, schema: Schema) -> Schema:
    return {"name": name, "in": place, "required": place == "path", "schema": schema}


def _body(description: str, schema: Schema) -> Schema:
    return _json(description, schema | {"additionalProperties": False}) | {"required": True}


def _operation(name: str, summary: str, answer: Schema, **more: Any) -> Schema:
    failure = _json("An error", {"$ref": "#/components/schemas/Error"})
    responses = {"200": answer, "default": failure}
    return {"operationId": name, "summary": summary, "responses": responses, **more}


def _chat_paths(names: list[str]) -> Schema:
    model, limit = _TEXT | {"enum": names}, _COUNT | {"minimum": 1, "maximum": 2**31 - 1}
    options = {
        "stream": {"type": "boolean"},
        "stream_options": _object({"include_usage": {"type": "boolean"}}),
        "max_tokens": limit,
        "max_completion_tokens": limit,
        **{name: {"description": "Accepted and ignored."} for name in IGNORED},
    }
    messages = _list(_MESSAGE, minItems=1, maxItems=MAX_MESSAGES)
    body = _object(options, model=model, messages=messages)
    answer = _json("The answer, or with `stream` its chunks", _COMPLETION)
    answer["content"]["text/event-stream"] = {}
    chat = _operation(
        "createChatCompletion",
        "Run a workflow",
        answer,
        requestBody=_body("The conversation", body),
    )
    listed = _json("The workflows", _object(object={"const": "list"}, data=_list(_MODEL)))
    one = _operation(
        "getModel",
        "Get a workflow",
        _json("The workflow", _MODEL),
        parameters=[_parameter("model", "path", model)],
    )
    status = _object(status={"enum": ["ok", "draining"]})
    health = _operation("health", "Check the server", _json("It takes runs", status), security=[])
    health["responses"]["503"] = _json("It is stopping", status)
    return {
        "/v1/chat/completions": {"post": chat},
        "/v1/models": {"get": _operation("listModels", "List the workflows", listed)},
        "/v1/models/{model}": {"get": one},
        "/health": {"get": health},
    }


def _runs_paths(workflows: list[str]) -> Schema:
    optional = {"id": _nullable(_ID), "continues": _nullable(_ID)}
    optional["conversation"] = _nullable(_TEXT | {"pattern": f"^{CONVERSATION}$"})
    new = _object(optional, workflow=_TEXT | {"enum": workflows}, input=_INPUT)
    start = _operation(
        "startRun",
        "Start a run, or get the one with this id",
        _RUN,
        requestBody=_body("What to run", new),
    )
    start["responses"]["201"] = _RUN
    filters = [
        _parameter("limit", "query", _COUNT | {"minimum": 1, "maximum": MAX_PAGE}),
        _parameter("after", "query", _CURSOR),
        _parameter("status", "query", _STATUS),
    ]
    listing = _operation(
        "listRuns", "List the caller's runs", _json("The newest first", _PAGE), parameters=filters
    )
    named = [_parameter("id", "path", _ID)]
    verdicts = _body("The verdicts", _object(verdicts=_VERDICTS | {"minProperties": 1}))
    decide = _operation("decideRun", "Grant or deny tool calls", _RUN, requestBody=verdicts)
    follow = _operation(
        "followRun",
        "Follow a run until it ends",
        {"description": "Its events", "content": {"text/event-stream": {}}},
        parameters=[_parameter("Last-Event-ID", "header", _CURSOR)],
    )
    of_one_run = {
        "": {"get": _operation("getRun", "Get a run", _RUN)},
        "/cancel": {"post": _operation("cancelRun", "End a run for good", _RUN)},
        "/resume": {"post": _operation("resumeRun", "Try a failed run again", _RUN)},
        "/approvals": {"post": decide},
        "/events": {"get": follow},
    }
    return {
        "/runs": {"post": start, "get": listing},
        **{f"/runs/{{id}}{end}": item | {"parameters": named} for end, item in of_one_run.items()},
    }


def document(service: Service, root: str) -> Schema:
    names = [*service.workflows]
    return {
        "openapi": "3.1.0",
        "info": {"title": "rath", "version": version("rath-agents")},
        "servers": [{"url": root}],
        "security": [{"key": []}, {}],
        "paths": _chat_paths(names) | ({} if service.store is None else _runs_paths(names)),
        "components": {
            "schemas": {"Error": _ERROR},
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
