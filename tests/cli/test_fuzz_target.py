"""Targets made of pieces of valid ones. Each gives a workflow or a `ConfigError`."""

from contextlib import suppress

from hypothesis import example, given, settings
from hypothesis import strategies as st

from rath import ConfigError, Workflow
from rath.cli.target import load_hook, load_workflow

SOURCES = ["app", "pkg", "pkg.app", "pkg/app", "pkg/__init__", "dir", "loop", "~nobody-here/app"]
ODD = [
    "",
    "",
    "",
    ".",
    "..",
    "/",
    "-",
    " ",
    ":",
    "\0",
    "\n",
    "\udcff",
    "é",
    "²",
    "x" * 5000,
    "a." * 2000,
]
NAMES = ["desk", "desk.name", "desk.forward", "lazy", "lazy.desk", "__class__", "rath.Agent"]
PIECES = (ODD, SOURCES, ODD, [":", ".py:"], NAMES, ODD)
APP = """
import rath

class Lazy:  # As the proxies of web frameworks are, outside a request.
    def __getattribute__(self, name):
        raise RuntimeError("Not yet.")

desk, lazy = rath.Workflow(), Lazy()
"""


def test_any_target(project):
    for folder in ("pkg", "dir.py"):
        (project / folder).mkdir()
    for name in ("app.py", "pkg/__init__.py", "pkg/app.py"):
        (project / name).write_text(APP)
    (project / "loop.py").symlink_to("loop.py")
    assert isinstance(load_workflow("app:desk"), Workflow)

    @settings(max_examples=200)
    @given(st.tuples(*map(st.sampled_from, PIECES)).map("".join))
    @example("app:lazy.desk")
    @example("\0.py:desk")
    @example("loop.py:desk")
    @example("a." * 2000 + "app:desk")
    @example("~nobody-here/app.py:desk")
    @example("x" * 5000 + ".py:desk")
    def load(target):
        with suppress(ConfigError):
            assert isinstance(load_workflow(target), Workflow)
            assert load_hook(target, "make_deps") is None

    load()
