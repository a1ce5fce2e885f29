import sys

import pytest

from tests.support.browser import RATH, ROOT, App, chromium
from tests.support.chat_server import ChatServer


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def model_server():
    with ChatServer() as server:
        yield server


@pytest.fixture(scope="package")
def running_app(model_server, tmp_path_factory):
    command = [*RATH, "ui", "tests.support.ui_desk:desk", "--model", "openai/m", "--store", "a.db"]
    folder = tmp_path_factory.mktemp("ui")
    with App(folder, lambda port: [*command, "--port", port], model_server.url) as app:
        yield app


@pytest.fixture(scope="package")
def running_host(model_server, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("host")).joinpath("page.py").write_text(
        (ROOT / "tests/support/ui_host.py").read_text()
    )
    flags = "server.address=127.0.0.1 server.headless=true server.fileWatcherType=none"
    flags += " browser.gatherUsageStats=false runner.postScriptGC=false"
    command = [sys.executable, "-m", "streamlit", "run", "page.py"]
    command += [f"--{flag}" for flag in flags.split()]
    with App(folder, lambda port: [*command, f"--server.port={port}"], model_server.url) as app:
        yield app


def _checked(app):
    (app.folder / "effects.txt").write_text("")
    (app.folder / "go.txt").unlink(missing_ok=True)
    logged = len(app.read("log.txt"))
    yield app
    app.let_tools_go_on()
    assert app.read("outside.txt") == ""
    assert "Traceback" not in app.read("log.txt")[logged:]


@pytest.fixture
def app(running_app):
    """`rath ui`."""
    yield from _checked(running_app)


@pytest.fixture
def host(running_host):
    """A user's own page around `rath.ui.chat`."""
    yield from _checked(running_host)


@pytest.fixture
def model(model_server):
    model_server.replies.clear()
    model_server.requests.clear()
    return model_server


@pytest.fixture
def visit(browser):
    """Opens a URL in a browser with its own cookies. No page may ask another host for anything."""
    contexts, asked = [], []

    def visit(url):
        contexts.append(context := browser.new_context())
        context.set_default_timeout(45_000)
        context.on("request", lambda request: asked.append(request.url))
        page = context.new_page()
        page.goto(url)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert [url for url in asked if not url.startswith(("http://127.0.0.1:", "blob:"))] == []
