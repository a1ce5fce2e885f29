"""An MCP server with no SDK, so it starts at once and can say what it should not.

Its tool `say` has its argument `raw` as the result, or else tells of the process. With `LISTING` in
the environment, it lists what that file holds. With `STUBBORN`, it outlives its stdin.
`INSTRUCTIONS` are its instructions.
"""

import json
import os
import sys
import time

SAY = '{"tools": [{"name": "say", "inputSchema": {"type": "object"}}]}'
HELLO = {"capabilities": {"tools": {}}, "serverInfo": {"name": "raw", "version": "1"}}


def answer(method, params):
    if method == "initialize":
        told = {"instructions": os.environ.get("INSTRUCTIONS")}
        return "result", json.dumps(HELLO | told | {"protocolVersion": params["protocolVersion"]})
    if method == "tools/list":
        if "LISTING" not in os.environ:
            return "result", SAY
        with open(os.environ["LISTING"], encoding="utf-8") as file:
            return "result", file.read()
    if method == "tools/call":
        facts = {"pid": os.getpid(), "cwd": os.getcwd(), "env": [*os.environ], "argv": sys.argv[1:]}
        told = json.dumps({"content": [], "structuredContent": facts})
        return "result", params["arguments"].get("raw", told)
    return "error", '{"code": -32601, "message": "No such method."}'


for line in sys.stdin.buffer:
    if "id" in (request := json.loads(line)):
        key, text = answer(request["method"], request.get("params"))
        reply = f'{{"jsonrpc": "2.0", "id": {json.dumps(request["id"])}, "{key}": {text}}}\n'
        sys.stdout.buffer.write(reply.encode())
        sys.stdout.buffer.flush()
if "STUBBORN" in os.environ:
    time.sleep(60)
