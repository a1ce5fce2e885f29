"""What a release offered is still there, unchanged: names, signatures, flags and routes.

`python -m tests.test_surface` adds what is new to the snapshot, and never removes a line. After a
change that keeps every old use working, such as a new optional parameter, edit its line by hand.
"""

import ast
import importlib
import inspect
import textwrap
from pathlib import Path

import attrs
import typer

import rath
import rath.cli
from rath.serve import create_app
from tests.test_reference import MODULES, methods, public

SNAPSHOT = Path(__file__).parent / "fixtures" / "surface.txt"
# The paths that the manual gives beside the packages' own names.
PATHS = [
    "rath.__version__",
    "rath.llm.local.DEFAULT_MODEL",
    "rath.session.chat_request_build.provider_into_chat_request",
    "rath.session.chunk.chunk_table_to_messages",
    "rath.session.loop.SessionLoopExecutor",
    "rath.session.loop.resolve_executor",
    "rath.session.loop.run_session_loop",
    "rath.session.select.select_session",
    "rath.session.session.Session",
]
# Only rath makes these, so their constructors may change.
RETURNED = {
    *("EventStream", "Classifier", "FunctionTool", "Upload", "Store"),
    *("Run", "RunInfo", "Page", "SavedSession"),
    *("Report", "Result", "RouteScore", "Confusion", "CoveragePoint"),
}
PROTOCOLS = {"await", "iter", "aiter", "len", "getitem", "enter", "aenter", "call", "add"}


class Shown(str):
    __repr__ = str.__str__


def signature(value):
    """Without annotations, which each Python spells in its own way."""
    parameters = []
    for each in inspect.signature(value).parameters.values():
        plain = each.default is each.empty or isinstance(each.default, str | int | float | tuple)
        default = each.default if plain or each.default is None else Shown("...")
        if each.name != "self" and not each.name.startswith("_"):
            parameters.append(each.replace(annotation=each.empty, default=default))
    return f"{inspect.Signature(parameters)}{' async' * inspect.iscoroutinefunction(value)}"


def attributes(cls):
    names = {field.name for field in attrs.fields(cls)} if attrs.has(cls) else set()
    for base in (base for base in cls.__mro__ if base.__module__.startswith("rath.")):
        names |= {*vars(base).get("__slots__", ())}  # attrs makes a slot of a cached property.
        names |= {*vars(base).get("__optional_keys__", ())}  # A TypedDict does not keep its bases.
        [body] = ast.parse(textwrap.dedent(inspect.getsource(base))).body
        names |= {node.target.id for node in body.body if isinstance(node, ast.AnnAssign)}
        for node in ast.walk(body):
            stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if stored and ast.unparse(node.value) == "self":
                names.add(node.attr)
    return {name for name in names if not name.startswith("_")}


def described(path, value):
    if not inspect.isclass(value):
        yield path + (signature(value) if inspect.isfunction(value) else "")
        return
    made_by_users = value.__name__ not in RETURNED and inspect.isfunction(value.__init__)
    protocol = getattr(value, "_is_protocol", False)
    yield path + (signature(value.__init__) if made_by_users and not protocol else "")
    for base in value.__mro__[1:-1]:
        if base in public("rath").values() or base.__module__ in ("builtins", "rath.events"):
            yield f"{path} is a {base.__name__}"
    yield from (f"{path}.{name}" for name in attributes(value))
    yield from (f"{path}.__{name}__" for name in PROTOCOLS if f"__{name}__" in dir(value))
    for owner, name in methods(value):
        if owner is value or owner not in public("rath").values():
            member = getattr(value, name)
            yield f"{path}.{name}{signature(member) if callable(member) else ''}"


def names():
    seen = {}
    for module in MODULES:
        for name, value in public(module).items():
            path = f"{module}.{name}"
            first = seen.setdefault(id(value), path)
            yield from described(path, value) if first == path else [f"{path} is {first}"]
    for path in PATHS:
        module, _, name = path.rpartition(".")
        value = getattr(importlib.import_module(module), name)
        yield f"{path} is {seen[id(value)]}" if id(value) in seen else path


def flags(command, words="$ rath"):
    yield words
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        facts = ["required" if each.required else f"default {each.default!r}"]
        facts += ["many"] * (each.multiple or each.nargs != 1)
        facts += [f"${each.envvar}"] * bool(each.envvar)
        spelt = [f"argument {arguments.index(each) + 1}"] if each in arguments else each.opts
        yield from (f"{words} {name}: {', '.join(facts)}" for name in spelt + each.secondary_opts)
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, f"{words} {name}")


def routes():
    with rath.open_store(":memory:") as store:
        for route in create_app(rath.Agent(provider="openai/m"), store=store).routes:
            yield from (f"{method} {route.path}" for method in route.methods - {"HEAD"})


def surface():
    return {*names(), *flags(typer.main.get_command(rath.cli.app)), *routes()}


def recorded():
    return set(SNAPSHOT.read_text(encoding="utf-8").splitlines())


def test_nothing_that_was_offered_is_gone_or_changed():
    assert sorted(recorded() - surface()) == []


def test_nothing_is_offered_by_accident():
    assert sorted(surface() - recorded()) == []


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(sorted(recorded() | surface())) + "\n", encoding="utf-8")
