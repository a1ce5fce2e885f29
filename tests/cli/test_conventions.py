"""What holds for every registered command."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import rath
from rath.cli import app
from rath.cli.exits import exit_on_error


def leaves(command, words=()):
    if not hasattr(command, "commands"):
        return {" ".join(words): command}
    nested = (leaves(sub, (*words, name)) for name, sub in command.commands.items())
    return {name: leaf for some in nested for name, leaf in some.items()}


COMMANDS = leaves(typer.main.get_command(app))
# A command that is not here is given a target that raises when it is imported.
FAILING = {
    "demo": "--build missing.xml --model openai/m",
    "eval": "test.csv raising.py:app",
    "routes list": "",
    "routes correct": "id a",
    "runs list": "",
    "runs check": "raising.py:app",
    "runs show": "id",
    "runs export": "id",
    "runs cancel": "id",
    "runs delete": "id",
    "runs approve": "id a",
    "runs deny": "id a",
    "runs answer": "id a 7",
}
# Pydantic is not among the heavy ones, since typer itself imports it.
HELP = """
import sys
from rath.cli import app
for name in sys.argv[1:]:
    assert app([*name.split(), "--help"], standalone_mode=False) == 0
heavy = "aiohttp fastapi litellm numpy openai rich sqlalchemy starlette streamlit uvicorn"
sys.exit(" ".join(sys.modules.keys() & {*heavy.split(), "rath.flow", "rath.llm"}) or 0)
"""


def test_help_imports_nothing_heavy():
    done = subprocess.run([sys.executable, "-c", HELP, "", *COMMANDS], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout.count(b"Usage:") == len(COMMANDS) + 1


@pytest.mark.parametrize("name", COMMANDS)
def test_an_error_is_one_line_and_status_1_unless_debug(name, project):
    (project / "raising.py").write_text("raise OSError('two\\nlines')")
    arguments = f"{name} {FAILING.get(name, 'raising.py:app')}".split()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    values = {"port": str(port), "temporal": f"127.0.0.1:{port}", "store": "rath.db"}
    for option in COMMANDS[name].params:
        if option.name == "port" or (option.required and option.name in values):
            arguments += [f"--{option.name}", values[option.name]]
    result = CliRunner().invoke(app, arguments)
    [line] = result.stderr.splitlines()
    assert result.exit_code == 1 and line.startswith("error: ")
    assert name in FAILING or "raising.py, line 1: OSError: two lines" in line
    assert isinstance(CliRunner().invoke(app, [*arguments, "--debug"]).exception, Exception)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_wrong_command_line_is_status_2(name):
    assert CliRunner().invoke(app, [*name.split(), "--no-such-option"]).exit_code == 2


def test_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.stdout) == (0, f"rath {rath.__version__}\n")


def test_the_manual_lists_every_command():
    page = (Path(__file__).parents[2] / "docs/reference/cli.md").read_text(encoding="utf-8")
    assert [name for name in COMMANDS if f"`rath {name}" not in page] == []


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [
        (KeyError("a\x1b"), 1, "error: KeyError: 'a\\x1b' (--debug shows where)\n"),
        (TimeoutError(), 1, "error: TimeoutError (--debug shows where)\n"),
        (KeyboardInterrupt(), 130, ""),
        (typer.Exit(3), 3, ""),
    ],
)
def test_any_exception_becomes_a_status(error, status, said, capsys):
    with pytest.raises(typer.Exit) as caught, exit_on_error(False):
        raise error
    assert (caught.value.exit_code, capsys.readouterr().err) == (status, said)
