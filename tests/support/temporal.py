"""A throw-away Temporal server on loopback, and `rath worker` processes for it."""

import asyncio
import os
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, contextmanager, suppress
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
    # Low enough for a test to reach, and above what a run with a few verdicts takes.
    command.append("--dynamic-config-value=limit.historyCount.suggestContinueAsNew=60")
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

    from rath.runs.temporal.client import workflow_id

    async def read():
        client = await Client.connect(address)
        return {
            row.id: await client.get_workflow_handle(workflow_id(row)).fetch_history()
            for row in [store._runs.info(info.id) for info in store.list_runs(limit=1000)]
        }

    return asyncio.run(read())


def record_history(address):
    """As JSON, the history of a run that waits, is woken, fails, is resumed at once, and ends."""
    from temporalio import activity
    from temporalio.client import Client
    from temporalio.worker import Worker

    from rath.runs.temporal.workflow import ATTEMPT, RunWorkflow, Ticket

    async def record():
        client = await Client.connect(address, identity="made-up")
        statuses, ticket = iter(["waiting", "failed", "done"]), Ticket("run", "nonce", 10.0)
        handle = await client.start_workflow(RunWorkflow.run, ticket, id="run", task_queue="queue")

        @activity.defn(name=ATTEMPT)
        async def attempt(ticket: Ticket) -> str:
            if (status := next(statuses)) == "failed":
                await handle.signal("wake")
            return status

        parts = {"workflows": [RunWorkflow], "activities": [attempt], "max_cached_workflows": 0}
        async with Worker(client, task_queue="queue", **parts):
            while "TIMER_STARTED" not in (await handle.fetch_history()).to_json():
                await asyncio.sleep(0.05)
            await handle.signal("wake")
            await handle.result()
        return (await handle.fetch_history()).to_json()

    return asyncio.run(asyncio.wait_for(record(), 60))


@asynccontextmanager
async def behind_tls(address, folder):
    """Another address for the server, which takes only TLS from a client with the certificate.

    Both sides use `cert.pem` and `key.pem`, which are made in the folder.
    """
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    for extension in ("subjectAltName=IP:127.0.0.1", "basicConstraints=CA:FALSE"):
        make += f" -addext {extension}"
    subprocess.run(make.split(), cwd=folder, check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=folder / "cert.pem")
    tls.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    tls.set_alpn_protocols(["h2"])
    tls.verify_mode = ssl.CERT_REQUIRED

    transports, forwarders = [], []

    async def pipe(reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def forward(reader, writer):
        forwarders.append(asyncio.current_task())
        inner_reader, inner_writer = await asyncio.open_connection(*address.split(":"))
        transports.extend([writer.transport, inner_writer.transport])
        await asyncio.gather(pipe(reader, inner_writer), pipe(inner_reader, writer))

    server = await asyncio.start_server(forward, "127.0.0.1", 0, ssl=tls)
    try:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()
        for transport in transports:
            transport.abort()  # A close would wait for the client, which keeps its connection.
        await asyncio.gather(*forwarders)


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
