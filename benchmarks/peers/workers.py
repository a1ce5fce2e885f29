"""Each library's worker process, and the turns in which the workers are measured."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from report import Row
from rig import HERE

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rath-bench"


def installed_peers() -> Path:
    """An environment with the pins in peers.txt, which is built again when they change."""
    venv, pins = CACHE / "venv", HERE / "peers.txt"
    stamp = venv / pins.name
    if not stamp.exists() or stamp.read_text() != sys.version + pins.read_text():
        print(f"Installing the peers in {venv}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "-qr", pins], check=True, stdout=sys.stderr)
        stamp.write_text(sys.version + pins.read_text())
    return venv


@contextmanager
def process(python: str, port: int, script: str, library: str) -> Iterator[subprocess.Popen[str]]:
    """Run a script in a fresh process and an empty folder. If it fails, so does the benchmark."""
    # Nothing else is inherited: no key, proxy or tracing switch can reach a library.
    env = {k: os.environ[k] for k in ("PATH", "HOME", "LD_LIBRARY_PATH") if k in os.environ}
    env |= {"BENCH_PORT": str(port), "PYTHONPYCACHEPREFIX": str(CACHE / "bytecode")}
    command, pipe = [python, HERE / script, library], subprocess.PIPE
    with (
        TemporaryDirectory() as cwd,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, cwd=cwd, text=True) as job,
    ):
        yield job
    if job.returncode:
        sys.exit(f"{script} {library} failed with status {job.returncode}.")


class Worker:
    """A process that has given its first answer, and now does a job whenever it is asked to.

    Attributes:
        start: The figures of that first answer.
    """

    def __init__(self, library: str, job: subprocess.Popen[str], began: float) -> None:
        self._library, self._job = library, job
        self.start: Row = self._reply() | {"cold_ms": (time.perf_counter() - began) * 1e3}

    def do(self, job: str) -> dict[str, Any]:
        print(job, file=self._job.stdin, flush=True)
        return self._reply()

    def _reply(self) -> dict[str, Any]:
        if not (line := self._job.stdout.readline()):
            sys.exit(f"The worker for {self._library} failed with status {self._job.wait()}.")
        return json.loads(line)


@contextmanager
def started(pythons: Mapping[str, str], port: int, script: str) -> Iterator[dict[str, Worker]]:
    """One worker for each library. They start one after another."""
    with ExitStack() as stack:
        workers = {}
        for library, python in pythons.items():
            began = time.perf_counter()
            job = stack.enter_context(process(python, port, script, library))
            workers[library] = Worker(library, job, began)
        yield workers


def take_turns(workers: Mapping[str, Worker], job: str, samples: dict[str, list[Row]]) -> None:
    """Add one sample of the job for each library, while the other workers sleep.

    A shared host changes speed every few seconds, so samples to be compared must be close in time.
    """
    for library, worker in workers.items():
        samples[library].append(worker.do(job))


def best_of(samples: list[Row]) -> Row:
    """The lowest of each figure, since other work on the machine can only add to a time."""
    keys = dict.fromkeys(key for row in samples for key in row)
    return {key: min(row[key] for row in samples if key in row) for key in keys}
