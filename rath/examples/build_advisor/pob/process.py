"""One child process that runs the engine, with a time limit on each request."""

import json
import os
import re
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from rath.errors import RathError

_WORKER = Path(__file__).with_name("worker.py")
# What Python needs to start and to find lupa. The engine sees no other variable, and so no key.
_INHERITED = ("APPDATA", "HOME", "LD_LIBRARY_PATH", "PATH", "PYTHONPATH", "SYSTEMROOT")
_COLOUR = re.compile(r"\^(?:\d|x[0-9A-Fa-f]{6})")


class EngineError(RathError):
    """Path of Building crashed or ran out of time. The next call uses a new process."""


class LuaFailure(Exception):
    """The engine answered a request with an error."""


class Process:
    """It starts in the background, and the first request waits for that. Use it from one thread."""

    def __init__(self, source: Path, timeout: float, max_mib: float) -> None:
        self.mib = 0.0
        self._timeout = timeout
        self._starting = True
        self._child = subprocess.Popen(
            [sys.executable, "-P", str(_WORKER), str(timeout), str(max_mib)],
            cwd=source,
            env={name: os.environ[name] for name in _INHERITED if name in os.environ},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the parent.
        )
        self.close = weakref.finalize(self, _end, self._child)
        self._send(["start"])

    def ask(self, *request: object) -> Any:
        """The value of a function of `bridge.lua`. After any error, only `close` may be called."""
        if self._starting:
            self._starting = False
            self._exchange(None)
        return self._exchange(request)

    def _send(self, request: object) -> None:
        assert self._child.stdin
        with suppress(OSError):  # If the child is gone, reading its answer says so.
            self._child.stdin.write(json.dumps(request).encode() + b"\n")
            self._child.stdin.flush()

    def _exchange(self, request: object) -> Any:
        assert self._child.stdout
        late = threading.Event()

        def stop() -> None:
            late.set()
            self._child.kill()  # That ends a blocked read or write.

        timer = threading.Timer(self._timeout, stop)
        timer.daemon = True
        timer.start()
        try:
            if request:
                self._send(request)
            line = self._child.stdout.readline()
            status = None if line.endswith(b"\n") else self._child.wait()
        finally:
            timer.cancel()
        if late.is_set():
            raise EngineError(f"Path of Building took over {self._timeout:g} s, and was stopped.")
        if status is not None:
            raise EngineError(f"Path of Building crashed, with exit status {status}.")
        answer = json.loads(line)
        if "error" in answer:
            reason = _COLOUR.sub("", answer["error"]).partition("Press Enter")[0]
            raise LuaFailure(" ".join(reason.split())[:500])
        self.mib = answer["mib"]
        return answer["value"]


def _end(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    with suppress(OSError), child:  # This closes the pipes, and waits.
        pass
