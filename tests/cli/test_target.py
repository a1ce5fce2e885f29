import email
import sys

import pytest

from rath import ConfigError
from rath.cli.target import is_target, load_workflow, load_workflows

APP = "import rath\ndesk = rath.Workflow(name='desk')\ndef build(): ...\n"


def write(project, files):
    for name, text in files.items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(text)


@pytest.mark.parametrize(
    "target",
    ["app:desk", "app.py:desk", "pkg.main:desk", "pkg/main.py:desk", "my dir/my-app.py:parts.desk"],
)
def test_modules_and_files_load_with_their_neighbours(project, target):
    package = {"pkg/__init__.py": "", "pkg/base.py": APP, "pkg/main.py": "from .base import desk"}
    folder = {"my dir/parts.py": APP, "my dir/my-app.py": "import parts, app"}
    write(project, {"app.py": APP, **package, **folder})
    assert load_workflow(target).name == "desk"
    assert load_workflow(target) is load_workflow(target)


@pytest.mark.parametrize("target", ["pkg/pkg.py:desk", "pkg/__init__.py:desk"])
def test_a_file_that_its_package_imports_runs_once(project, target):
    files = {"pkg/__init__.py": "from .pkg import desk", "pkg/base.py": ""}
    write(project, {**files, "pkg/pkg.py": f"from . import base\n{APP}"})
    assert load_workflow(target) is sys.modules["pkg"].desk
    assert "pkg.__init__" not in sys.modules


def test_file_does_not_replace_a_loaded_module_of_its_name(project):
    write(project, {"email.py": APP, "email/__init__.py": "", "email/utils.py": APP})
    assert load_workflow("email.py:desk").name == "desk"
    assert load_workflow("email/utils.py:desk").name == "desk"
    assert sys.modules["email"] is email


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("app", "module:name or file.py:name"),
        ("absent.sub:desk", "no module 'absent.sub'"),
        ("absent.py:desk", "no file absent.py"),
        ("app:dsk", "no 'dsk'.*It has: desk"),
        ("app:build", "type function.*It has: desk"),
        ("app:rath.Agent", "a class, not an instance"),
        ("broken:desk", "broken.py, line 2: ModuleNotFoundError.*'absent'"),
        ("typo.py:desk", r"SyntaxError.*typo.py, line 1"),
        ("quits.py:desk", "quits.py, line 1: SystemExit"),
    ],
)
def test_errors_say_what_is_wrong(project, target, message):
    faulty = {"broken.py": "\nimport absent", "typo.py": "def", "quits.py": "raise SystemExit(0)"}
    write(project, {"app.py": APP, **faulty})
    with pytest.raises(ConfigError, match=message):
        load_workflow(target)


def test_a_users_workflow_gets_the_named_model_and_never_the_embedded_one(project, monkeypatch):
    write(project, {"app.py": APP, "reads.py": f"{APP}import os\nseen = os.environ['RATH_MODEL']"})
    assert load_workflows(["app:desk"], None)[1] is None
    monkeypatch.setenv("RATH_MODEL", "openai/a")
    assert load_workflows(["app:desk"], None)[1].model == "openai/a"
    assert load_workflows(["reads:desk"], "openai/b")[1].model == "openai/b"
    assert sys.modules["reads"].seen == "openai/b"


def test_drive_letter_does_not_make_a_target():
    assert is_target(r"C:\code\app.py:desk")
    assert not is_target(r"C:\data\dev.csv")
