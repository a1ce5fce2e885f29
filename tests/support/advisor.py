"""A stand-in for Path of Building 2, and a way to call the advisor's tools as a model does."""

import json
import os
from pathlib import Path

import pytest

from rath.examples.build_advisor import advisor
from rath.testing import scripted

REAL_POB = os.environ.get("RATH_POB", "").strip()  # Tests run without rath's variables.
needs_pob = pytest.mark.skipif(not REAL_POB, reason="RATH_POB names no Path of Building 2")


def stand_in(folder, first=""):
    """Makes a folder that passes for a clone. `first` is Lua that runs before the rest."""
    source = Path(folder, "pob", "src")
    source.mkdir(parents=True)
    lua = Path(__file__).with_name("pob_stand_in.lua").read_text()
    (source / "HeadlessWrapper.lua").write_text(f"{first}\n{lua}")
    return source.parent


def results(session):
    return [json.loads(chunk.text) for chunk in session.chunk_table if chunk.kind == "tool"]


def ask(deps, *calls):
    """The result of each call, in a round of its own, and the session."""
    session = advisor.run("Go.", provider=scripted(*calls, "Done."), deps=deps)
    return *results(session), session


def names(page):
    return [entry["name"] for entry in page["results"]]
