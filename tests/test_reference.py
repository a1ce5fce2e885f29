"""Every public name is in the API reference, and has a docstring for it to show."""

import ast
import functools
import importlib
import inspect
import re
import textwrap
from pathlib import Path

import pytest

REFERENCE = Path(__file__).parent.parent / "docs" / "api"
ENTRY = re.compile(r"^::: (\S+)\n((?:    .*\n)*)", re.MULTILINE)
METHOD = (property, functools.cached_property, classmethod, staticmethod)
PACKAGES = "errors events flow llm routing runs serve session testing tools ui"
MODULES = ["rath", *(f"rath.{name}" for name in PACKAGES.split())]


def public(module_name):
    module = importlib.import_module(module_name)
    own = [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == module_name
    ]
    found = {name: getattr(module, name) for name in getattr(module, "__all__", own)}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def methods(cls):
    """Each public method and property, with the class of ours that defines it."""
    for base in getattr(cls, "__mro__", ()):
        if base.__module__.startswith("rath."):
            for name, value in vars(base).items():
                if name[0] != "_" and (inspect.isfunction(value) or isinstance(value, METHOD)):
                    yield base, name


def has_docstring(value):
    if inspect.isclass(value):  # A dataclass or a named tuple makes up a `__doc__`.
        return ast.get_docstring(ast.parse(textwrap.dedent(inspect.getsource(value))).body[0])
    return (value.__doc__ or "").strip()


@pytest.fixture(scope="module")
def entries():
    """The options of each object that a page of the reference names."""
    found = {}
    for page in REFERENCE.glob("*.md"):
        for path, options in ENTRY.findall(page.read_text(encoding="utf-8")):
            module, _, name = path.rpartition(".")
            value = getattr(importlib.import_module(module), name)
            assert value not in found, f"{path} is in the reference twice."
            found[value] = options
    return found


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_is_in_the_reference(module, entries):
    names = public(module)
    assert names
    assert [name for name, value in names.items() if value not in entries] == []


def test_every_entry_and_its_methods_have_docstrings(entries):
    defined = [value for value in entries if inspect.isclass(value) or inspect.isfunction(value)]
    missing = [value.__name__ for value in defined if not has_docstring(value)]
    for value in entries:
        missing += [
            f"{base.__name__}.{name}"
            for base, name in methods(value)
            if not has_docstring(getattr(base, name))
        ]
    assert missing == []


def test_methods_from_a_private_base_are_shown(entries):
    hidden = [
        f"{value.__name__}.{name}"
        for value, options in entries.items()
        for base, name in methods(value)
        if base not in entries and "inherited_members: true" not in options
    ]
    assert hidden == []
