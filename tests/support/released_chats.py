"""The chats behind chats.db in tests/fixtures/released. Their content is made up.

With release 0.1.0 first on the path, `python tests/support/released_chats.py FOLDER` wrote them
through `rath chat`, the browser chat and `/runs`.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import rath
from rath.testing import call, scripted

BROWSER = "0123456789abcdef01234567"


@rath.tool(approval=True)
def pay(amount: int) -> str:
    """Pay."""
    return f"Paid {amount}."


def note() -> str:
    """Take a note."""
    return "Noted."


def _reply(request):
    last = request.messages[-1]
    asked = [message.content for message in request.messages if message.role == "user"]
    if last.role == "user" and last.content in _CALLS:
        return _CALLS[last.content]
    if asked[-1] in ("down", "note and fail"):
        raise rath.ProviderError("The model is down.")
    return f"Heard {'+'.join(asked)}."


_CALLS = {
    "pay": call("pay", amount=5),
    "note and fail": call("note"),
    "search": call("file_search", query="carry over"),
}


def make_desk(*tools):
    return rath.Agent(name="desk", tools=[pay, note, *tools], provider=scripted(*[_reply] * 50))


desk = make_desk()


def _page(workflow, options):
    import rath.ui

    rath.ui.chat(workflow, **options)


def _in_a_browser(store, workflow, owner, *actions):
    """Each action is a question, or a button's label in a list. It gives the page's link."""
    from streamlit.testing.v1 import AppTest

    page = AppTest.from_function(_page, args=(workflow, {"store": store, "owner": owner}))
    page.session_state["rath_visitor"] = BROWSER
    page.run(timeout=60)
    for action in actions:
        if isinstance(action, str):
            page.chat_input[0].set_value(action)
        else:
            next(button for button in page.button if [button.label] == action).click()
        while "Working…" in "".join(e.proto.body for e in page.run(timeout=60).get("html")):
            time.sleep(0.2)
    return page.query_params["chat"]


def write(folder):
    from starlette.testclient import TestClient
    from typer.testing import CliRunner

    from rath.cli import app
    from rath.serve import create_app

    path = str(folder / "chats.db")
    for name, lines in (("desk", "one\ntwo"), ("cut", "one\nnote and fail")):
        command = ["chat", f"{__file__}:desk", "--store", path, "--name", name]
        CliRunner().invoke(app, command, input=lines)
    with rath.open_store(path) as store, tempfile.TemporaryDirectory() as files:
        Path(files, "leave.md").write_text("Five days carry over.")
        searching = make_desk(rath.FileSearch(files))
        branch = "ann-one", "search", ["Branch from here"], "ann-three"
        links = {
            "branched": _in_a_browser(store, searching, "ann", *branch),
            "waiting": _in_a_browser(store, desk, "ann", "pay"),
            "stopped": _in_a_browser(store, desk, None, "one", "down"),
        }
        with TestClient(create_app(desk, store=store), base_url="http://localhost") as http:
            for id, more in (("a", {}), ("b", {"continues": "a"}), ("c", {})):
                http.post("/runs", json={"workflow": "desk", "id": id, "input": id, **more})
                assert "event: done" in http.get(f"/runs/{id}/events").text
    (folder / "chats.json").write_text(json.dumps(links, indent=1) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
