import signal
import subprocess
import sys

import pytest

PROGRAM = """
import sys, threading
from rath._base import native

native._QUIET_SECONDS, entered = 0.01, threading.Event()

def work():
    with native.native_call():
        entered.set()
        sys.stdin.readline()
        print("the call ended", flush=True)

threading.Thread(target=work, daemon=True).start()
entered.wait()
"""


@pytest.mark.parametrize(("ctrl_c", "end"), [(False, (0, "the call ended\n")), (True, (130, ""))])
def test_an_exit_waits_for_a_native_call_until_ctrl_c(ctrl_c, end):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", PROGRAM], text=True, **pipes) as process:
        assert "waiting for the model to stop" in process.stderr.readline()
        if ctrl_c:
            process.send_signal(signal.SIGINT)
            process.wait(timeout=20)
        said = process.communicate("" if ctrl_c else "\n", timeout=20)[0]
    assert (process.returncode, said) == end
