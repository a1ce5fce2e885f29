"""The child process, which runs Path of Building. It imports nothing of rath, to start quickly.

Each line on stdin is a JSON list: a function of `bridge.lua`, then its arguments. Each line on
stdout is the answer: an object with `value` or `error`, and the size of Lua's heap as `mib`.
"""

import faulthandler
import json
import os
import sys
from pathlib import Path
from typing import Any


def main(time_limit: float, max_mib: float) -> None:
    """Answer requests until stdin closes. The current folder is Path of Building's `src`."""
    # The engine prints, and waits for a key after an error, so it must not share the pipes.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)

    from lupa.luajit21 import LuaError, LuaRuntime, lua_type

    def plain(value: Any) -> Any:
        if lua_type(value) != "table":
            return value
        pairs = {key: plain(each) for key, each in value.items()}
        return [pairs[key] for key in sorted(pairs)] if 1 in pairs or not pairs else pairs

    lua = LuaRuntime(register_eval=False, register_builtins=False)
    bridge = lua.execute(Path(__file__).with_name("bridge.lua").read_bytes())
    for line in requests:
        # The parent enforces the limit. This ends a hung engine whose parent was killed.
        faulthandler.dump_traceback_later(2 * time_limit, exit=True)
        name, *arguments = json.loads(line)
        try:
            answer = {"value": plain(bridge[name](*arguments))}
        except (LuaError, UnicodeError) as error:
            answer = {"error": str(error).partition("stack traceback:")[0]}
        answer["mib"] = bridge.heap(max_mib)
        answers.write(json.dumps(answer).encode() + b"\n")
        answers.flush()
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
