"""User code gets useful types. Both checkers also fail on an ignore comment that is not needed."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.service  # Each reads all that rath imports, which is slow.
ROOT = Path(__file__).parents[1]
STRICT, MISTAKES = "typed_program.py", "five_mistakes.py"
FOUR = {"wrong deps", "no deps", "wrong output", "not a tool"}


def check(folder, *command):
    for name in STRICT, MISTAKES:
        shutil.copy(ROOT / "tests/fixtures" / name, folder)
    command = [sys.executable, "-m", *command]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


def caught(errors):
    """The name of each marked mistake among the errors. Any other error is given whole."""
    lines = (ROOT / "tests/fixtures" / MISTAKES).read_text().splitlines()
    return {
        (name == MISTAKES and lines[number - 1].partition("# mistake: ")[2])
        or f"{name}:{number}: {message}"
        for name, number, message in errors
    }


def test_mypy_passes_a_strict_program_and_catches_four_mistakes(tmp_path):
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {ROOT}\nfollow_imports = silent\nstrict = True\n"
        "[mypy-five_mistakes]\ndisallow_untyped_defs = False\ndisallow_incomplete_defs = False\n"
        "disallow_any_generics = False\n"
        # These take a minute to read, and no public signature names them.
        "[mypy-litellm.*,openai.*,sqlalchemy.*,mcp.*,huggingface_hub.*,onnx.*]\n"
        "follow_imports = skip\n"
    )
    output = check(tmp_path, "mypy", STRICT, MISTAKES)
    errors = re.findall(r"^(\S+):(\d+): error: (.*)", output, re.MULTILINE)
    assert caught((name, int(at), text) for name, at, text in errors) - {"deps clash"} == FOUR


def test_pyright_passes_a_strict_program_and_catches_five_mistakes(tmp_path):
    config = {
        "typeCheckingMode": "standard",
        "strict": [STRICT],
        "extraPaths": [str(ROOT)],
        "enableTypeIgnoreComments": True,
        "reportUnnecessaryTypeIgnoreComment": "error",
    }
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(config))
    output = check(tmp_path, "basedpyright", "--pythonpath", sys.executable, "--outputjson")
    errors = [
        (Path(found["file"]).name, found["range"]["start"]["line"] + 1, found["message"])
        for found in json.loads(output)["generalDiagnostics"]
    ]
    assert caught(errors) == FOUR | {"deps clash"}
