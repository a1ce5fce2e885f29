from __future__ import annotations

import asyncio
import functools
import json
import socket
import subprocess
import sys
import threading
from typing import TYPE_CHECKING, Annotated, Optional

import attrs
import pytest
from pydantic import Field

import rath.tools
from rath.errors import ConfigError, DataError
from rath.tools import Context, Tool, tool
from rath.tools import Context as Ctx
from rath.tools.collect import collect_tools
from tests.support.chat_server import ChatServer

if TYPE_CHECKING:
    import decimal
    from fractions import Fraction


def use(it, text=None, /, **arguments):
    (it,) = collect_tools([it])
    bound = it._bind(it._parse(json.dumps(arguments) if text is None else text), Context("deps"))
    result = asyncio.run(it._invoke(bound))
    return result.value if isinstance(result, rath.ToolResult) else result


def parameters(it):
    return collect_tools([it])[0].schema["properties"]


def add(a: int, b: int = 1) -> int:
    """Add."""
    return a + b


async def async_add(a: int, b: int = 1) -> int:
    """Add."""
    return a + b


def logged(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


def positional(a: int, ctx: Context[str], b: int = 1, /):
    """Add."""
    return a + b


def keyword(*rest, a: int, b: int = 1, **more):
    """Add."""
    return a + b


def with_secrets(db: socket.socket, a: int, key: Fraction, b: int = 1):
    """Add."""
    return a + b


class Adder:
    """Add."""

    def __call__(self, a: int, b: int = 1):
        return a + b

    def method(self, a: int, b: int = 1):
        """Add."""
        return a + b

    @tool
    async def decorated(self, a: int, b: int = 1):
        """Add."""
        return a + b

    @tool
    @logged
    def odd_self(this, a: int, b: int = 1):
        """Add."""
        return a + b

    @tool
    @classmethod
    def over_class(cls, a: int, b: int = 1):
        """Add."""
        return a + b

    @classmethod
    @tool
    def under_class(cls, a: int, b: int = 1):
        """Add."""
        return a + b

    @tool
    @staticmethod
    def over_static(a: int, b: int = 1):
        """Add."""
        return a + b

    @staticmethod
    @tool
    def under_static(a: int, b: int = 1):
        """Add."""
        return a + b

    borrowed = tool(add)


class AsyncAdder:
    async def __call__(self, a: int, b: int = 1):
        """Add."""
        return a + b


@pytest.mark.parametrize(
    "it",
    [
        add,
        async_add,
        tool(add),
        tool(timeout=5)(async_add),
        tool(tool(add), name="again"),
        tool(lambda a, b=1: a + b, name="add", description="Add."),
        logged(add),
        logged(async_add),
        logged(Adder().method),
        functools.cache(add),
        positional,
        keyword,
        functools.partial(with_secrets, None, key="k"),
        functools.update_wrapper(functools.partial(with_secrets, None, key="k"), with_secrets),
        Adder(),
        AsyncAdder(),
        functools.partial(AsyncAdder()),
        Adder().method,
        Adder().decorated,
        tool(Adder().decorated, name="renamed"),
        Adder().odd_self,
        Adder.over_class,
        Adder().over_class,
        Adder.under_class,
        Adder().over_static,
        Adder().under_static,
        Adder().borrowed,
    ],
)
def test_any_callable_shows_only_its_real_parameters(it):
    assert list(parameters(it)) == ["a", "b"]
    assert collect_tools([it])[0].description == "Add."
    assert (use(it, a=2), use(it, a=2, b=3)) == (3, 5)


def test_a_tool_is_still_the_function():
    assert tool(add)(1, b=2) == 3
    assert tool(add).__name__ == "add"
    assert asyncio.run(Adder.decorated(Adder(), 1)) == 2


def test_each_instance_keeps_its_own_state():
    @attrs.define
    class Counter:
        total: int = 0

        @tool
        def bump(self, by: Later):
            self.total += by.n
            return self.total

    @attrs.frozen
    class Later:
        n: int

    one, two = Counter(), Counter()
    assert [use(c.bump, by={"n": 2}) for c in (one, two, one)] == [2, 2, 4]
    with pytest.raises(ConfigError, match=r"instance\.bump"):
        collect_tools([Counter.bump])


def test_context_is_hidden_however_it_is_written():
    @tool
    def look(
        a: Context[Fraction],
        b: Ctx[decimal.Decimal | None],
        c: rath.tools.Context,
        d: Annotated[Context[dict[str, Fraction]], "x"],
        e: Context | None = None,
        f: Optional["Context[Fraction]"] = None,  # noqa: UP037, UP045
    ):
        return [ctx.deps for ctx in (a, b, c, d, e, f)]

    assert parameters(look) == {}
    assert use(look, "") == ["deps"] * 6
    with pytest.raises(DataError, match="a: Extra inputs"):
        use(look, a="forged")


@pytest.mark.parametrize("annotation", ["Context[Db]", "rath.Context[Db] | None"])
def test_context_itself_may_be_imported_for_typing_only(annotation):
    namespace = {}
    exec(f"def look(ctx: {annotation!r}): return ctx.deps", namespace)
    assert use(namespace["look"]) == "deps"


def test_annotations_of_a_tool_and_its_predicate_may_name_what_does_not_exist():
    source = "def look(a: int, ctx: Context[Db]) -> Db: return a\ndef ask(a: Db) -> Db: return a"
    namespace = {"Context": Context}
    # From Python 3.14 they are lazy without this module's `from __future__`.
    exec(compile(source, "", "exec", dont_inherit=sys.version_info >= (3, 14)), namespace)
    assert use(tool(namespace["look"], approval=namespace["ask"]), a=1) == 1


def test_names_that_pydantic_reserves_are_ordinary():
    def odd(schema: int, model_config: int, _x: int, title: int, self: int, func: int):
        return schema + model_config + _x + title + self + func

    assert use(odd, **dict.fromkeys(parameters(odd), 1)) == 6


def test_defaults():
    unset = object()

    @tool
    def fill(
        seen: list[int] = [],  # noqa: B006
        mark: int = unset,
        limit: float = float("inf"),
        text: str = None,  # noqa: RUF013
        n: int = Field(3, gt=0, description="How many."),
        unit: Annotated[str, "The unit."] = "m",
    ):
        seen.append(n)
        return seen, mark, text

    assert use(fill) == use(fill, text=None) == ([3], unset, None)
    shown = parameters(fill)
    assert (shown["mark"], shown["limit"]) == ({"type": "integer"}, {"type": "number"})
    assert (shown["n"]["description"], shown["unit"]["description"]) == ("How many.", "The unit.")
    assert "required" not in fill.schema
    with pytest.raises(DataError, match="n: Input should be greater than 0"):
        use(fill, n=0)


@pytest.mark.parametrize(
    ("section", "rest"),
    [
        ("Args:\n    a: The first\n        number.\n\n    ctx: Hidden.\n\n", "Warning:\n    Once."),
        ("Arguments:\n  a (int): The first number.\n\n", "Call it once."),
        ("Parameters\n----------\na : int\n    The first number.\n\n", "Returns\n-------\nint"),
        (":param a: The first\n    number.\n:type a: int\n", ":returns: The sum."),
    ],
)
def test_docstring_loses_only_its_parameter_section(section, rest):
    def fn(a: int, ctx: Context): ...

    fn.__doc__ = f"Add.\n\nQuickly.\n\n{section}{rest}"
    assert tool(fn).description == f"Add.\n\nQuickly.\n\n{rest}"
    assert parameters(fn)["a"]["description"] == "The first number."


def unresolved(amount: Fraction): ...
def no_json(a: int, connection: socket.socket): ...
def only_stars(*numbers: int): ...
def bare_context(ctx): ...
def größe(): ...


def generator():
    yield


async def async_generator():
    yield


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (unresolved, {}, "'unresolved', parameter 'amount'.*Fraction.*TYPE_CHECKING"),
        (no_json, {}, "parameter 'connection'.*no JSON form.*rath.Context"),
        (only_stars, {}, r"\*numbers"),
        (bare_context, {}, "ctx: rath.Context"),
        (generator, {}, "Return a list"),
        (async_generator, {}, "Return a list"),
        (Adder, {}, "class Adder"),
        ("search", {}, "name="),
        (lambda: 1, {}, "name="),
        (größe, {}, "name="),
        (max, {}, "Wrap it"),
        (add, {"name": "a" * 65}, "1 to 64"),
        (add, {"name": "a\n"}, "1 to 64"),
        (add, {"timeout": 0}, "timeout"),
        (add, {"timeout": "5"}, "timeout"),
        (add, {"enabled": False}, "enabled"),
        (add, {"on_error": "ignore"}, "on_error"),
        (add, {"timout": 1}, "no option 'timout'"),
    ],
)
def test_what_cannot_be_a_tool_fails_at_once(fn, options, message):
    with pytest.raises(ConfigError, match=message):
        tool(fn, **options)


def test_a_wrapped_tool_keeps_its_options():
    guarded = tool(add, timeout=2, enabled=bool)
    for again in (tool(guarded, name="other"), tool(functools.partial(guarded, b=2))):
        assert (again.timeout, again.enabled) == (2, bool)


SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/n"}, "b": {"type": "integer"}},
    "$defs": {"n": {"type": "integer"}},
}


@pytest.mark.parametrize("it", [tool(add), Tool("add", "Add.", SCHEMA, add)])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[1]", "an object"),
        ("null", "an object"),
        ('{"a": 1', "JSON"),
        ('{"a": NaN}', "NaN"),
        ("", "a: Field required"),
        ('{"a": "one"}', "a: .*integer"),
        ('{"a": 1, "c": 1}', "c: Extra inputs"),
    ],
)
def test_bad_arguments_are_refused_before_the_call(it, text, message):
    with pytest.raises(DataError, match=message):
        it._parse(text)


def test_schema_tool_gets_keywords_and_a_context_that_the_model_cannot_set():
    async def echo(ctx: Context, key=None, **arguments):
        return ctx.deps, key, arguments

    it = Tool("echo", "", {"type": "object"}, functools.partial(echo, key="k"))
    assert use(it, **{"a-b": 1}) == ("deps", "k", {"a-b": 1})
    for name in ("ctx", "key"):
        with pytest.raises(DataError, match=name):
            use(it, **{name: "forged"})


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "array"}, "describes an object"),
        ({"properties": {"a": {"type": "int"}}}, r"properties\.a\.type"),
        ({"properties": {"a": {}, "c": {}}}, "has 'c'"),
        ({"properties": {"b": {}}}, "needs 'a'"),
    ],
)
def test_bad_schema_fails_at_once(schema, message):
    with pytest.raises(ConfigError, match=message):
        Tool("add", "", schema, add)


def test_remote_reference_is_not_fetched():
    with ChatServer() as server:
        it = Tool("add", "", {"properties": {"a": {"$ref": f"{server.url}/a.json"}}}, add)
        with pytest.raises(ConfigError, match="fetches no schemas"):
            use(it, a=1)
        assert server.connections == 0


def test_only_blocking_tools_leave_the_thread():
    def blocking():
        return threading.get_ident()

    async def inline():
        return threading.get_ident()

    assert use(inline) == threading.get_ident() != use(blocking)


def test_timeout_cancels_an_async_tool():
    async def slow():
        await asyncio.Event().wait()

    with pytest.raises(TimeoutError, match=r"'slow' timed out after 0\.01 s\. It was cancelled"):
        use(tool(slow, timeout=0.01))


def test_a_tools_own_timeout_error_passes_through():
    def query():
        raise TimeoutError("The database is slow.")

    with pytest.raises(TimeoutError, match="database"):
        use(tool(query, timeout=60))


def test_collect():
    class Search:
        def as_tool(self):
            return tool(add, name="search")

    assert [it.name for it in collect_tools(iter([add, Search()]))] == ["add", "search"]
    assert [it.name for it in collect_tools({keyword, add})] == ["add", "keyword"]
    with pytest.raises(ConfigError, match="Two tools are named 'add'"):
        collect_tools([add, tool(async_add, name="add")])
    for wrong in (add, tool(add), Search(), "add", {"add": add}):
        with pytest.raises(ConfigError, match=r"tools=\[\.\.\.\]"):
            collect_tools(wrong)
    for wrong in (None, 3, {"type": "function"}, Search):
        with pytest.raises(ConfigError, match="cannot be a tool"):
            collect_tools([wrong])
    with pytest.raises(ConfigError, match=r"Offload cannot be a tool.*in middleware=\["):
        collect_tools([rath.Offload()])


def test_heavy_packages_load_only_when_needed():
    code = """
import sys
from rath.tools import tool
assert "pydantic" not in sys.modules
@tool
def add(a: int):
    "Add."
assert not {"docstring_parser", "jsonschema"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
