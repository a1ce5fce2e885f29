"""The wheel, with one extra or none, in an empty environment and away from the checkout."""

import os
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path
from textwrap import dedent

import pytest

from tests.support.advisor import stand_in
from tests.support.documents import pdf
from tests.support.postgres import Cluster
from tests.support.temporal import temporal_server

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

ROOT = Path(__file__).parent.parent
APP = """
import rath
from rath.testing import call, scripted

agent = rath.Agent(provider=scripted("Hello."))
"""
SUMS = """
from mcp.server.mcpserver import MCPServer

server = MCPServer("sums")

@server.tool()
def add(a: int, b: int) -> int:
    return a + b

server.run()
"""
# Each runs after `APP`. Its first use of the feature is what fails without the extra.
FEATURES = {
    "local": """
        model = rath.Provider("local/HuggingFaceTB/SmolLM2-135M-Instruct", temperature=0)
        question = "Answer in one word. What is the capital of France?"
        assert "Paris" in rath.Agent().run(question, provider=model).text
    """,
    "routing": """
        examples = [("Where is my parcel?", "post"), ("Track the delivery.", "post")]
        examples += [("I was charged twice.", "money"), ("Send the invoice.", "money")]
        rath.routing.Classifier.fit(examples).save("routes")
        assert rath.routing.Classifier.load("routes").predict("A wrong bill").label == "money"
    """,
    "search": """
        search = rath.FileSearch("papers", encoder="sentence-transformers/all-MiniLM-L6-v2")
        assert search.search("maternity")[0].filename == "leave.pdf"
    """,
    "mcp": """
        with rath.MCP([sys.executable, "sums.py"]) as sums:
            model = scripted(call("add", a=2, b=3), lambda asked: asked.messages[-1].content)
            assert "5" in rath.Agent(tools=[sums]).run("Add.", provider=model).text
    """,
    "code": """
        code = rath.CodeMode([])
        model = scripted(call("run_python", code="6 * 7"), lambda asked: asked.messages[-1].content)
        assert rath.Agent(tools=[code]).run("Multiply.", provider=model).text == "42"
    """,
    "redact": """
        guard = rath.Guard(input=rath.redact("phone", "card"))
        session = agent.run("Call +44 20 7946 0958 about 4111 1111 1111 1111.", middleware=[guard])
        assert not any(map(str.isdigit, session.user_text))
    """,
    "pob": """
        from rath.examples.build_advisor import Engine
        from rath.examples.build_export import SAMPLE, Export

        with Engine("pob") as engine:
            assert engine.compute(Export.read(SAMPLE)).export.stats()["stats"]["ColdResist"] == 18
    """,
    "postgres": """
        with rath.open_store(sys.argv[1]) as store:
            rath.Runner(agent, store=store).run("Hi", id="a")
            assert store.get_run("a").session.text == "Hello."
    """,
    "otel": """
        rath.instrument()
        from opentelemetry import trace

        names = []

        class Tracer(trace.NoOpTracer, trace.TracerProvider):
            def get_tracer(self, *args):
                return self

            def start_span(self, name, **options):
                names.append(name)
                return trace.INVALID_SPAN

        rath.instrument(Tracer())
        agent.run("Hi")
        assert names == ["invoke_agent agent", "chat scripted"]
    """,
    "serve": """
        import socket

        import rath.serve

        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        model = rath.Provider("agent", base_url=f"http://127.0.0.1:{port}/v1", max_retries=12)
        with command("serve", "app:agent", f"--port={port}"):
            assert rath.Agent().run("Hi", provider=model).text == "Hello."
    """,
    "temporal": """
        runner = rath.Runner(agent, store="rath.db", temporal=sys.argv[1])
        with command("worker", "app:agent", "--store=rath.db", f"--temporal={sys.argv[1]}"):
            assert runner.run("Hi").session.text == "Hello."
    """,
    "ui": """
        import rath.ui
        from streamlit.testing.v1 import AppTest

        page = AppTest.from_file("page.py", default_timeout=60)
        page.run().chat_input[0].set_value("Hi").run()
        while "Working" in (shown := str([part.proto.body for part in page.get("html")])):
            page.run()
        assert "Hello." in shown, (shown, page.exception)
    """,
}
PRELUDE = f"""{APP}
import contextlib, subprocess, sys

@contextlib.contextmanager
def command(*arguments):
    with subprocess.Popen([sys.executable, "-m", "rath", *arguments]) as process:
        try:
            yield
        finally:
            process.terminate()
"""


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "-q", *map(str, arguments)], check=True)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Makes an environment with these extras, once, and gives its Python."""
    folder = tmp_path_factory.mktemp("installs")
    uv("build", "--wheel", "--out-dir", folder, ROOT)
    [wheel] = folder.glob("*.whl")

    def install(extra):
        python = folder / f"with-{extra}" / "bin" / "python"
        if not python.exists():
            uv("venv", "--python", sys.executable, python.parents[1])
            uv("pip", "install", "-p", python, "-c", ROOT / "constraints.txt", f"{wheel}[{extra}]")
        return python

    return install


def run(python, code, folder, *arguments):
    stand_in(folder)
    (folder / "papers").mkdir()
    (folder / "papers" / "leave.pdf").write_bytes(pdf([(0, "New mothers get 16 weeks off.")]))
    (folder / "papers" / "cars.md").write_text("Park behind the building.")
    (folder / "app.py").write_text(APP)
    (folder / "page.py").write_text("import app, rath.ui; rath.ui.chat(app.agent)")
    (folder / "sums.py").write_text(SUMS)
    (folder / "main.py").write_text(PRELUDE + dedent(code))
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(
        [python, "main.py", *arguments], cwd=folder, env=env, capture_output=True, text=True
    )


def test_every_extra_is_tried():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"].keys() == {*FEATURES, "all", "dev", "docs"}


@pytest.mark.parametrize("extra", FEATURES)
def test_an_extra_works_alone(installed, extra, tmp_path):
    with ExitStack() as services:
        address = ""
        if extra == "postgres":
            address = services.enter_context(Cluster()).new_database()
        elif extra == "temporal":
            address = services.enter_context(temporal_server())
        done = run(installed(extra), FEATURES[extra], tmp_path, address)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("extra", FEATURES)
def test_a_missing_extra_is_named(installed, extra, tmp_path):
    nowhere = f"postgresql://rath@/rath?host={tmp_path}" if extra == "postgres" else "127.0.0.1:0"
    last = run(installed(""), FEATURES[extra], tmp_path, nowhere).stderr.splitlines()[-1]
    assert last.startswith("rath.errors.ConfigError")
    assert f"'{extra}' extra" in last


def test_the_core_needs_no_extra(installed, tmp_path):
    code = """
        def add(a: int, b: int) -> int:
            return a + b

        desk = rath.Router([rath.Agent(tools=[add, rath.FileSearch("papers")], output=int)])
        model = scripted("0", [call("add", a=1, b=2), call("file_search", query="park")], "3")
        run = rath.Runner(desk, store="rath.db", provider=model).run("Hi")
        assert (run.session.parse(int), [step.error for step in run.trace]) == (3, [None] * 6)
        assert "Park behind" in model.client.requests[-1].messages[-1].content
    """
    done = run(installed(""), code, tmp_path)
    assert done.returncode == 0, done.stderr
