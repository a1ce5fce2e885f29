from __future__ import annotations

import dataclasses
import datetime
import enum
import json
import socket
import sys
import types
from collections.abc import Callable, Sequence
from typing import Annotated, ClassVar, Generic, Literal, NewType, NotRequired, TypedDict, TypeVar

import attrs
import jsonschema
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field
from typing_extensions import TypeAliasType

from rath._base.jsonvalue import dumps, freeze
from rath._base.schema import json_schema, parse_json
from rath.errors import ConfigError, DataError

T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"


@attrs.frozen
class Cat:
    """A small animal."""

    lives: int = attrs.field(default=9, validator=attrs.validators.le(9))
    kind: Literal["cat"] = "cat"


@attrs.frozen
class Dog:
    _title: Annotated[str, Field(min_length=1, description="Its name.")]
    kind: Literal["dog"] = "dog"
    tricks: list[str] = attrs.Factory(list)
    fed: bool = attrs.field(default=False, init=False)


@attrs.frozen
class Tree:
    value: int
    children: tuple[Tree, ...] = ()


@dataclasses.dataclass
class Home:
    limit: ClassVar[int] = 3
    pets: list[Cat | Dog]
    since: datetime.date | None = None
    notes: dict[str, Colour] = dataclasses.field(default_factory=dict)
    seed: dataclasses.InitVar[int] = 0


class Street(TypedDict):
    home: Home
    number: NotRequired[int]


class Model(pydantic.BaseModel):
    title: str


@attrs.frozen
class Page(Generic[T]):
    items: list[T]


@attrs.frozen
class CatPage(Page[Cat]):
    last: Model | None = None


class Box(TypedDict, Generic[T]):
    item: T


class CatBox(Box[Cat]):
    pass


@attrs.define
class Old:
    size = attrs.field(type=int)
    anything = attrs.field(default=None)


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


@pytest.mark.parametrize(
    ("kind", "data", "value"),
    [
        (int, 3, 3),
        (Colour, "red", Colour.RED),
        (Literal["a", "b"], "b", "b"),
        (Cat, {}, Cat()),
        (Dog, {"title": "Rex"}, Dog("Rex")),
        (Pet, {"kind": "dog", "title": "Rex"}, Dog("Rex")),
        (Sequence[Cat | None], [None, {"lives": 1}], [None, Cat(1)]),
        (dict[str, tuple[Cat, int]], {"a": [{}, 1]}, {"a": (Cat(), 1)}),
        (Tree, {"value": 1, "children": [{"value": 2}]}, Tree(1, (Tree(2),))),
        (Home, {"pets": [{"title": "Rex"}, {}], "seed": 1}, Home([Dog("Rex"), Cat()])),
        (Home, {"pets": [], "since": "2020-01-02"}, Home([], datetime.date(2020, 1, 2))),
        (Street, {"home": {"pets": [{}]}}, {"home": Home([Cat()])}),
        (Model, {"title": "x"}, Model(title="x")),
        (Page[Dog], {"items": [{"title": "Rex"}]}, Page([Dog("Rex")])),
        (CatPage, {"items": [{}], "last": {"title": "x"}}, CatPage([Cat()], Model(title="x"))),
        (CatBox, {"item": {}}, {"item": Cat()}),
        (NewType("Stray", Cat), {}, Cat()),
        (Old, {"size": 1, "anything": [1]}, Old(1, [1])),
        (TypeAliasType("Cats", list[Cat]), [{}], [Cat()]),
        (Annotated[Cat, {"not": "hashable"}], {}, Cat()),
    ],
)
def test_what_the_schema_allows_is_parsed(kind, data, value):
    jsonschema.validate(data, json_schema(kind))
    assert parse_json(kind, json.dumps(data)) == value


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        (Cat, '{"lives": 10}', "'lives' must be <= 9: 10"),
        (Cat, '{"live": 1}', "live: Extra inputs"),
        (Cat, "[]", "Input should be an object"),
        (Cat, '{"lives": ', "Invalid JSON"),
        (Dog, '{"title": ""}', "title: String should have at least 1"),
        (Home, '{"pets": [{"lives": "x"}]}', "pets[0].Cat.lives: Input should be a valid integer"),
        (Tree, '{"value": 1, "children": [{}]}', "children[0].value: Field required"),
        (Street, "{}", "home: Field required"),
        (float, "NaN", "NaN is not a JSON value"),
        (list[int], json.dumps(["x" * 1000] * 1000), "and more"),
        (Cat, json.dumps({"x" * 10_000: 1}), "Extra inputs"),
        (list, "[" * 100_000, "recursion limit"),
    ],
    ids=range(12),
)
def test_bad_json_gets_a_short_message_with_the_path(kind, text, message):
    with pytest.raises(DataError) as caught:
        parse_json(kind, text)
    assert message in str(caught.value)
    assert len(str(caught.value)) < 600


def test_schema_has_descriptions_and_defaults_but_no_titles():
    assert json_schema(Dog) == {
        "type": "object",
        "properties": {
            "title": {"type": "string", "minLength": 1, "description": "Its name."},
            "kind": {"type": "string", "const": "dog", "default": "dog"},
            "tricks": {"type": "array", "items": {"type": "string"}},
        },
        "required": ["title"],
        "additionalProperties": False,
    }
    assert json_schema(Cat)["description"] == "A small animal."
    assert "description" not in json_schema(Home)


def test_recursive_type_has_its_object_at_the_root():
    assert json_schema(Tree)["type"] == "object"


def test_neither_classes_nor_cached_schemas_change():
    @attrs.define(slots=False)
    class Inner:
        x: int

    @dataclasses.dataclass
    class Outer:
        inner: Inner

    assert Outer.__doc__  # From Python 3.15, the first read of it changes the class.
    before = dict(vars(Inner)), dict(vars(Outer))
    json_schema(Outer)["properties"].clear()
    assert "inner" in json_schema(Outer)["properties"]
    assert parse_json(Outer, '{"inner": {"x": 1}}') == Outer(Inner(1))
    assert (dict(vars(Inner)), dict(vars(Outer))) == before


@pytest.mark.parametrize("kind", [socket.socket, list[socket.socket], Callable[[int], int], 3])
def test_type_without_a_json_form_is_a_config_error(kind):
    with pytest.raises(ConfigError, match="no JSON form"):
        json_schema(kind)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ({"type": "object"}, "not a JSON schema"),
        (Annotated[str, Field(pattern="(?=a)")], "look-around"),
        (Annotated[int, Field(json_schema_extra={"$ref": "#/nowhere"})], "no JSON form"),
        (enum.Enum("Odd", {"A": object()}), "no JSON form"),
        (Literal[b"\xff"], "no JSON form"),
    ],
)
def test_what_pydantic_cannot_build_is_a_config_error(kind, words):
    with pytest.raises(ConfigError, match=words):
        json_schema(kind)


def test_a_key_named_title_stays_where_it_is_data():
    extra = {"dependentRequired": {"title": ["a"]}, "x-form": {"title": "T", "properties": []}}
    assert json_schema(Annotated[int, Field(json_schema_extra=extra)]).items() >= extra.items()


@pytest.mark.parametrize(("kind", "text"), [(float, "1e999"), (list[float], '["nan"]')])
def test_a_number_must_be_finite_outside_a_record_too(kind, text):
    with pytest.raises(DataError, match="finite"):
        parse_json(kind, text)


UNQUOTED = """
@dataclasses.dataclass
class Node:
    leaf: Leaf
    kind: ClassVar[Missing] = None
class Leaf(TypedDict):
    up: list[Node]
class Broken(TypedDict):
    part: Missing
"""


def test_annotations_that_python_defers_are_read(monkeypatch):
    monkeypatch.setitem(sys.modules, "deferred", module := types.ModuleType("deferred"))
    vars(module).update(dataclasses=dataclasses, ClassVar=ClassVar, TypedDict=TypedDict)
    # From 3.14 it defers them by itself. Before, it takes this file's import from __future__.
    code = compile(UNQUOTED, "deferred", "exec", dont_inherit=sys.version_info >= (3, 14))
    exec(code, vars(module))
    assert parse_json(module.Node, '{"leaf": {"up": []}}') == module.Node({"up": []})
    with pytest.raises(ConfigError, match=r"Broken\.part.*Missing"):
        json_schema(module.Broken)


def test_unresolved_field_is_named():
    @attrs.frozen
    class Broken:
        part: Missing  # noqa: F821

    with pytest.raises(ConfigError, match=r"Broken\.part.*Missing"):
        json_schema(Broken)


@given(
    st.recursive(
        st.builds(Tree, st.integers(), st.just(())),
        lambda inner: st.builds(Tree, st.integers(), st.lists(inner, max_size=3).map(tuple)),
        max_leaves=8,
    )
)
def test_values_survive_a_round_trip(tree):
    assert parse_json(Tree, dumps(freeze(tree))) == tree
