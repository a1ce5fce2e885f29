"""Reading a request's body into a pydantic model, with size limits and errors that name a field."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import CoreSchema, ErrorDetails, PydanticCustomError, core_schema
from starlette.requests import Request

from rath._base.jsonvalue import MAX_DEPTH, dumps, loads, too_deep
from rath._base.threads import in_thread
from rath.errors import DataError
from rath.serve.errors import ApiError, invalid

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)

BODY_SECONDS = 60.0
MAX_ITEMS = 10_000
MAX_PARTS = 20_000  # A body has room for a million, which would take seconds.
_MAX_FIELDS = 200
_LARGE_BYTES = 2**18  # Reading more than this would hold up the other requests.


class Part(BaseModel):
    """An object inside a body. Clients add fields of their own to these, which are dropped."""

    model_config = ConfigDict(strict=True, defer_build=True)


class Body(Part):
    """A whole body, in which an unknown field is refused. A null counts as left out."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if value is not None}


class Shape(BaseModel):
    """An object that the server sends, always with every field."""

    model_config = ConfigDict(
        json_schema_serialization_defaults_required=True, serialize_by_alias=True, defer_build=True
    )


class Only:
    """Marks a field that is accepted only with these values, which have no effect."""

    def __init__(self, *neutral: object) -> None:
        self._neutral = neutral

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self._check, handler(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: Any) -> dict[str, Any]:
        return {"enum": [*self._neutral, None]}

    def _check(self, value: object) -> object:
        if value not in self._neutral:
            raise unsupported(self._neutral[0])
        return value


def unsupported(instead: object) -> PydanticCustomError:
    """For a field's validator to raise, when the value asks for what a workflow cannot do."""
    return PydanticCustomError("unsupported", "Not supported", {"instead": dumps(instead)})


Ignored = Annotated[Any, Field(description="Accepted and ignored.")]
TokenLimit = Annotated[int, Field(ge=1, le=2**31 - 1)]
WORKFLOW_TITLE = "Workflow name"  # The OpenAPI document lists the names in fields of this title.
WorkflowName = Annotated[str, Field(title=WORKFLOW_TITLE)]


def validated(model: type[Model], given: Mapping[str, Any]) -> Model:
    """`given` as that model."""
    _check_sizes(given)
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise _refusal(error.errors(include_url=False), given) from None


def _check_sizes(given: Mapping[str, Any]) -> None:
    if len(given) > _MAX_FIELDS:
        raise ApiError(400, f"The body has over {_MAX_FIELDS} fields.", code="invalid_json")
    for name, items in given.items():
        if isinstance(items, list | dict) and len(items) > MAX_ITEMS:
            raise invalid(name[:80], f"must hold at most {MAX_ITEMS} items")
        objects = [i for i in items if isinstance(i, dict)] if isinstance(items, list) else []
        if sum(len(v) for item in objects for v in item.values() if type(v) is list) > MAX_PARTS:
            problem = f"must hold at most {MAX_PARTS} content parts and tool calls in all"
            raise invalid(name[:80], problem)


def _refusal(errors: list[ErrorDetails], given: Mapping[str, Any]) -> ApiError:
    """Build the 400. Among a union's errors, the deepest is for the form that the client meant."""
    field = errors[0]["loc"][:1]
    error = max((e for e in errors if e["loc"][:1] == field), key=lambda e: len(e["loc"]))
    name = str(field[0])[:80] if field else None
    if error["type"] in ("extra_forbidden", "unsupported") and len(error["loc"]) == 1:
        instead = f", or send {error['ctx']['instead']}" if "ctx" in error else ""
        message = f"{name!r} is not supported by a served workflow. Leave it out{instead}."
        return ApiError(400, message, code="unsupported_parameter", param=name)
    place = _place(error, given)
    reasons = dict.fromkeys(
        e["msg"].removeprefix("Value error, ").rstrip(".")[:300]
        for e in [*errors[:20], error]
        if _place(e, given) == place
    )
    problem = "is missing" if error["type"] == "missing" else f"is invalid: {'; '.join(reasons)}"
    return ApiError(400, f"{place!r:.200} {problem}.", code="invalid_value", param=name)


def _place(error: ErrorDetails, value: Any) -> str:
    """The path to an error in the body, without the union tags in pydantic's location."""
    steps = []
    for step in error["loc"]:
        is_key = isinstance(value, dict) and step in value and value.get("type") != step
        if is_key or (isinstance(value, list) and isinstance(step, int)):
            steps.append(step)
            value = value[step]
    steps += error["loc"][-1:] if error["type"] == "missing" else ()
    return ".".join(map(str, steps)) or "body"


async def read_json(request: Request, limit: int, read: Callable[[dict[str, Any]], T]) -> T:
    """Read the body, a JSON object of up to `limit` bytes, and pass it to `read`."""
    body = await read_bytes(request, limit)
    if len(body) > _LARGE_BYTES:
        return await in_thread(lambda: read(_parsed(body)))
    return read(_parsed(body))


async def read_bytes(request: Request, limit: int) -> bytearray:
    body, stated = bytearray(), request.headers.get("content-length", "")
    if not (stated.isdecimal() and float(stated) > limit):
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for piece in request.stream():
                    body += piece
                    if len(body) > limit:
                        break
                else:
                    return body
        except TimeoutError:
            message = f"The body took over {BODY_SECONDS:g} s to arrive."
            raise ApiError(408, message, code="body_too_slow") from None
    message = f"The body is larger than this server's limit of {limit} bytes."
    raise ApiError(413, message, code="body_too_large")


def _parsed(body: bytearray) -> dict[str, Any]:
    try:
        value = loads(body.decode("utf-8-sig") or "{}")
    except UnicodeDecodeError:
        raise ApiError(400, "The body must be JSON in UTF-8.", code="invalid_json") from None
    except DataError as error:
        raise ApiError(400, f"The body cannot be read. {error}", code="invalid_json") from None
    if not isinstance(value, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    if too_deep(value):
        message = f"The body is nested more than {MAX_DEPTH} levels deep."
        raise ApiError(400, message, code="invalid_json")
    return value
