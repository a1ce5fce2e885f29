"""A Streamlit process, and Chromium."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
RATH = [sys.executable, "-c", "from rath.cli import main; main()"]
_FLAGS = "gpu quic background-networking component-update sync"


@contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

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

    def read(self, name):
        path = self.folder / name
        return path.read_text() if path.exists() else ""
