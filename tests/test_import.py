import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import rath


def test_importing_rath_loads_nothing_heavy():
    names = "set(dir(rath)) - {'ask_user'}"  # It is a tool, and pydantic makes a tool's schema.
    code = f"import sys, rath; [getattr(rath, name) for name in {names}]; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"openai", "litellm", "pydantic", "numpy", "rich", "httpx2"} & set(loaded)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("Classifier", "from rath.routing import Classifier"),
        ("scripted", "from rath.testing import scripted"),
        ("TextDelta", "from rath.events import TextDelta"),
        ("nothing", "no attribute 'nothing'$"),
    ],
)
def test_a_name_in_the_wrong_place_says_where_it_is(name, hint):
    with pytest.raises(AttributeError, match=hint):
        getattr(rath, name)


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())
    assert rath.__version__ == project["project"]["version"]


def test_the_package_runs_as_a_module():
    assert b"Usage: rath" in subprocess.check_output([sys.executable, "-m", "rath", "--help"])
