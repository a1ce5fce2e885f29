"""Whatever a model writes, a schema says or a tool returns ends in a value or a `RathError`."""

import collections
import datetime
import decimal
import json
import pathlib
from contextlib import suppress
from typing import Any, Literal

import attrs
import pydantic
import pytest

import rath
from rath.errors import ConfigError, DataError
from rath.tools.result import render
from tests.tools.fuzzing import ODD_JSON, mutated, rounds, with_junk


@attrs.frozen
class Node:
    n: int
    children: list["Node"] = attrs.Factory(list)


class Point(pydantic.BaseModel):
    x: float


def typed(
    a: int,
    b: decimal.Decimal,
    c: str,
    d: datetime.date,
    e: Node,
    f: Point,
    g: set[Any],
    h: dict[int, bytes],
    i: Literal[1, "a"] | None,
): ...


def typed_any(a: int, g: Any): ...


ARGUMENTS = {"a": 1, "b": 2, "c": "x", "d": "2020-01-01", "e": {"n": 1, "children": [{"n": 2}]}}
ARGUMENTS |= {"f": {"x": 1}, "g": [1], "h": {"1": "a"}, "i": 1}
SCHEMA = {
    "required": ["a"],
    "properties": {
        "a": {"type": "integer", "multipleOf": 0.5, "maximum": 10},
        "c": {"type": "string", "pattern": "^x"},
        "e": {"$id": "urn:e", "anyOf": [{"enum": [1]}, {"type": "object"}]},
        "g": {"uniqueItems": True, "items": {"$ref": "#/$defs/nested"}},
    },
    "$defs": {"nested": {"items": {"$ref": "#/$defs/nested"}}},
}
DRAFTS = ["", *(f"http://json-schema.org/draft-0{n}/schema#" for n in (3, 4, 7))]


def by_schema(schema):
    return rath.Tool("it", "", schema, lambda **arguments: None)


def bind(tool, text):
    return tool._bind(tool._parse(text), rath.Context(None))


@pytest.mark.parametrize("make", [lambda: rath.tool(typed), lambda: by_schema(SCHEMA)])
def test_arguments_are_taken_or_go_back_to_the_model(make):
    bind(tool := make(), valid := json.dumps(ARGUMENTS))
    for rng in rounds(400):
        for text in with_junk(rng, ARGUMENTS), mutated(rng, valid, [*ODD_JSON, *'{}[]",:\\']):
            try:
                assert bind(tool, text).func is tool.fn
            except DataError as error:
                assert len(str(error)) < 2000


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"b": 1e999}', "too large"), (f'{{"a": {10**400}}}', "too large")],
    ids=["float", "int"],
)
def test_number_beyond_a_float_goes_back_to_the_model(text, message):
    with pytest.raises(DataError, match=message):
        bind(by_schema(SCHEMA), text)


@pytest.mark.parametrize(
    "text", [r'{"c": "\ud800"}', '{"c": "\udfff"}', r'{"\ud800": 1}'], ids=ascii
)
def test_half_a_surrogate_pair_is_refused(text):
    for tool in rath.tool(typed), by_schema(SCHEMA):
        with pytest.raises(DataError, match=r"surrogate|hex escape|unicode string"):
            bind(tool, text)


@pytest.mark.parametrize(
    ("make", "limit"), [(lambda: by_schema(SCHEMA), 100), (lambda: rath.tool(typed_any), 200)]
)
def test_arguments_may_nest_up_to_a_limit(make, limit):
    def nested(levels):
        return '{"a": 1, "g": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"

    assert bind(make(), nested(limit)).keywords["a"] == 1
    with pytest.raises(DataError, match=r"more than 100 levels|recursion limit"):
        bind(make(), nested(limit + 2))


def test_schema_works_or_is_a_config_error():
    junk = [*(text for text in ODD_JSON if len(text) < 2000), '"#/required"', '"#/required/x"']
    for rng in rounds(150):
        schema = json.loads(with_junk(rng, SCHEMA | {"$schema": rng.choice(DRAFTS)}, junk))
        with suppress(ConfigError, DataError):
            assert bind(by_schema(schema), json.dumps(ARGUMENTS)).keywords == ARGUMENTS


@pytest.mark.parametrize(
    "schema",
    [
        {"$schema": []},
        {"$schema": "http://["},
        {"properties": {"a": {"pattern": "a{99999999999999999999}"}}},
        {"required": ["a"], "properties": {"a": {"$ref": "#/required"}}},
        {"required": ["a"], "properties": {"a": {"$ref": "#/required/x"}}},
    ],
)
def test_fault_that_the_check_of_schemas_misses_is_a_config_error(schema):
    with pytest.raises(ConfigError, match=r"Tool 'it'.* schema"):
        bind(by_schema(schema), '{"a": 1}')


def test_result_is_strict_json_or_a_data_error():
    leaves = [None, 10**5000, float("nan"), 1j, b"\xff", "\ud800", dict, Node, len, object()]
    leaves += [decimal.Decimal("sNaN"), pathlib.Path("\udc80"), datetime.timedelta.max, range(2)]
    holders = [list, tuple, iter, collections.deque, Node, lambda items: dict(enumerate(items))]
    for rng in rounds(500):
        value = rng.choice(leaves)
        for _ in range(rng.choice([1, 1, 2, 3, 200])):
            value = rng.choice(holders)([value, rng.choice(leaves)])
        with suppress(DataError):
            json.loads(render(value)[0], parse_constant=pytest.fail)


@pytest.mark.parametrize("make", [lambda: 10**5000, lambda: dict, lambda: iter([b"\xff"])])
def test_result_that_python_cannot_write_is_a_data_error(make):
    with pytest.raises(DataError):
        render(make())
