"""The server's OpenAPI document, made from its endpoints and their models."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pkgutil import resolve_name
from typing import Any, Literal

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

import rath
from rath.serve.bodies import WORKFLOW_TITLE, Shape
from rath.serve.endpoints import Endpoint

Schema = dict[str, Any]
_References = Mapping[Any, Schema]


class ErrorDetails(Shape):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(Shape):
    """An error, in OpenAI's shape."""

    error: ErrorDetails


def document(endpoints: Sequence[Endpoint], workflows: list[str], root: str) -> Schema:
    models: dict[type[BaseModel], Literal["validation", "serialization"]] = {Error: "serialization"}
    models |= {_body(each): "validation" for each in endpoints if each.body}
    models |= {each.answer: "serialization" for each in endpoints if each.answer}
    found, top = models_json_schema([*models.items()], ref_template="#/components/schemas/{model}")
    references = {model: schema for (model, _), schema in found.items()}
    for schema in top["$defs"].values():
        for field in schema.get("properties", {}).values():
            if field.get("title") == WORKFLOW_TITLE:
                field["enum"] = workflows
    paths: dict[str, Schema] = {}
    for endpoint in endpoints:
        operation = _operation(endpoint, references)
        operation["parameters"] = [*_parameters(endpoint, workflows)]
        paths.setdefault(endpoint.path.replace(":path", ""), {})[endpoint.method.lower()] = (
            operation
        )
    return {
        "openapi": "3.1.0",
        "info": {"title": "rath", "version": rath.__version__},
        "servers": [{"url": root}],
        "security": [{"key": []}, {}],
        "paths": paths,
        "components": {
            "schemas": top["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _body(endpoint: Endpoint) -> Any:
    return resolve_name(endpoint.body) if isinstance(endpoint.body, str) else endpoint.body


def _operation(endpoint: Endpoint, references: _References) -> Schema:
    def json(model: type[BaseModel] | None) -> Schema:
        return {"application/json": {"schema": references[model] if model else {}}}

    content = json(endpoint.answer) if endpoint.answer or endpoint.own_errors else {}
    content |= {"text/event-stream": {}} if endpoint.streams else {}
    responses = {
        str(s): {"description": "The answer", "content": content} for s in endpoint.statuses
    }
    responses["default"] = {"description": "An error", "content": json(Error)}
    if endpoint.own_errors:
        responses["default"] = {"description": "An acknowledgement or an error"}
    operation: Schema = {"operationId": endpoint.name, "summary": endpoint.summary}
    if endpoint.body:
        operation["requestBody"] = {"required": True, "content": json(_body(endpoint))}
    return operation | {"responses": responses} | ({"security": []} if endpoint.is_public else {})


def _parameters(endpoint: Endpoint, workflows: list[str]) -> Iterator[Schema]:
    for name in re.findall(r"{(\w+)", endpoint.path):
        schema = {"type": "string"} | ({} if name == "id" else {"enum": workflows})
        yield {"name": name, "in": "path", "required": True, "schema": schema}
    fields = endpoint.parameters.model_json_schema()["properties"] if endpoint.parameters else {}
    for name, field in fields.items():
        schema = field.get("anyOf", [field])[0]  # A parameter is left out, and is never null.
        yield {"name": name, "in": "header" if "-" in name else "query", "schema": schema}
