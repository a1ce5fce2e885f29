"""A Streamlit process, Chromium, and what a user does on the page."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from playwright.sync_api import TimeoutError as TimedOut
from playwright.sync_api import expect, sync_playwright

from rath.llm import ToolCall

ROOT = Path(__file__).parents[2]
RATH = [sys.executable, "-c", "from rath.cli import main; main()"]
IN_A_BROWSER = [pytest.mark.service, pytest.mark.timeout(240)]
_FLAGS = "gpu quic background-networking component-update sync"


@contextmanager
def chromium():
    program = shutil.which("chromium")
    assert program, "These tests need `chromium` on the PATH: apt-get install chromium"
    expect.set_options(timeout=45_000)
    flags = ["--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags += [f"--disable-{name}" for name in _FLAGS.split()]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags)


class App:
    """A server that `command(port)` starts in `folder`."""

    def __init__(self, folder, command, model_url):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.folder, self.command = folder, command(str(self.port))
        self.url = f"http://127.0.0.1:{self.port}/"
        self.link = f"{self.url}?token=made-up-token"
        own = {k: v for k, v in os.environ.items() if not k.startswith(("RATH_", "OPENAI_"))}
        self.env = own | {
            "PYTHONPATH": str(ROOT),
            "OPENAI_BASE_URL": model_url,
            "OPENAI_API_KEY": "sk-made-up",
            "RATH_UI_TOKEN": "made-up-token",
            "RATH_SEARCH_ENCODER": "none",
            "RATH_CACHE_DIR": str(folder / "cache"),
        }

    def __enter__(self):
        with open(self.folder / "log.txt", "a") as log:
            self.process = subprocess.Popen(
                self.command, cwd=self.folder, env=self.env, stdout=log, stderr=log
            )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + 90
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), direct.open(f"{self.url}_stcore/health", timeout=5):
                return self
            time.sleep(0.1)
        self.__exit__()
        raise AssertionError(self.read("log.txt"))

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.__exit__()
        self.__enter__()

    def let_tools_go_on(self):
        """The tool `export` waits for this."""
        (self.folder / "go.txt").touch()

    def read(self, name):
        path = self.folder / name
        return path.read_text() if path.exists() else ""


def call(name, **arguments):
    return ToolCall(f"call-{name}", name, json.dumps(arguments))


def say(page, message):
    box = page.get_by_placeholder("Message")
    box.fill(message)
    box.press("Enter")


def button(page, name):
    return page.get_by_role("button", name=re.compile(rf"^(\w+ icon )?{name}$"))


def click_slowly(element):
    """Streamlit sends a click from a timer. On a busy machine, that of a redraw can come first."""
    element.evaluate(
        """(button) => {
            const real = setTimeout;
            window.setTimeout = (work, ms, ...more) => real(work, ms || 600, ...more);
            button.click();
            window.setTimeout = real;
        }"""
    )


def settled(page, *answers):
    """Wait until these are the answers on the page, and the script has drawn all of it."""
    expect(page.locator(".rath-answer")).to_have_text(list(answers))
    expect(button(page, "Stop")).to_have_count(0)
    expect(page.get_by_test_id("stApp")).to_have_attribute("data-test-script-state", "notRunning")


def opened(page, label):
    step = page.locator("details", has=page.get_by_text(label, exact=True))
    step.locator("summary").click()
    return step


def choose(page, label, option):
    """Choose from a list. It closes when the page scrolls, as that does after new content."""
    for _ in range(15):
        page.get_by_role("combobox", name=label).click()
        with suppress(TimedOut):
            return page.get_by_role("option", name=option).click(timeout=3_000)
    raise AssertionError(f"{label} has no option {option!r}.")


def sent(request):
    """What the user and the model had said, in a request's body."""
    return [m["content"] for m in request["messages"] if m["role"] != "system"]


def downloaded(page, at=0):
    with page.expect_download() as download:
        button(page, "Download").nth(at).click()
    return download.value.suggested_filename, download.value.path().read_bytes()


def attach(page, files):
    """Attach files, from their names to their content, and wait until they are uploaded."""
    chosen = [{"name": n, "mimeType": "", "buffer": data} for n, data in files.items()]
    page.locator("input[type=file]").set_input_files(chosen)
    expect(page.get_by_test_id("stFileChip")).to_have_count(len(files))
    expect(page.get_by_test_id("stChatInputSubmitButton")).to_be_enabled()
