"""A throw-away Temporal server on loopback, and `rath worker` processes for it."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Still not so after {seconds} s."
        time.sleep(0.05)
    return value


@contextmanager
def own_settings():
    """Keep the developer's cluster, namespace and key out of this process and its children."""
    saved = {
        name: os.environ.pop(name) for name in list(os.environ) if name.startswith("TEMPORAL_")
    }
    with tempfile.NamedTemporaryFile(suffix=".toml") as empty:
        os.environ["TEMPORAL_CONFIG_FILE"] = empty.name
        try:
            yield
        finally:
            del os.environ["TEMPORAL_CONFIG_FILE"]
            os.environ.update(saved)


@contextmanager
def temporal_server():
    """The address of a server that keeps its state in memory."""
    if not (program := shutil.which("temporal")):
        raise RuntimeError(
            "These tests need Temporal's command on PATH. Install it: "
            "micromamba create -p DIR -c conda-forge temporalio-cli"
        )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "server", "start-dev", "--headless", "--ip=127.0.0.1", f"--port={port}"]
    with own_settings(), tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            until(lambda: server.poll() is not None or f":{port}" in Path(log.name).read_text())
            assert server.poll() is None, Path(log.name).read_text()
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()
            server.wait()


def histories(address, store):
    """The histories of this store's Temporal workflows, by the id of the run."""
    from temporalio.client import Client

    from rath.runs.temporal import workflow_id

    async def read():
        client = await Client.connect(address)
        return {
            row.id: await client.get_workflow_handle(workflow_id(row)).fetch_history()
            for row in [store._runs.info(info.id) for info in store.list_runs(limit=1000)]
        }

    return asyncio.run(read())


class Workers:
    """Starts workers, and kills those that are left."""

    def __init__(self, address, store_url, folder):
        self._options = ["--temporal", address, "--store", store_url]
        self._folder, self._logs = Path(folder), {}

    def start(self, *arguments, count=1, wait=True):
        command = [sys.executable, "-c", "import rath.cli; rath.cli.main()", "worker"]
        started = []
        for _ in range(count):
            with tempfile.NamedTemporaryFile(dir=self._folder, suffix=".out", delete=False) as log:
                process = subprocess.Popen(
                    [*command, *arguments, *self._options], cwd=ROOT, stdout=log, stderr=log
                )
            self._logs[process] = Path(log.name)
            started.append(process)
        for process in started if wait else ():
            until(lambda p=process: p.poll() is not None or "Working on" in self.log(p))
            assert process.poll() is None, self.log(process)
        return started

    def log(self, process):
        return self._logs[process].read_text()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self._logs:
            process.kill()
            process.wait()
            if error[0]:
                print(self.log(process)[-3000:])
