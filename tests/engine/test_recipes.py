"""What users build with middleware, from public names alone.

Each recipe is added while a run waits for approval. Its process is then killed with SIGKILL as the
run goes on, and another finishes the run.
"""

import os
import signal
import sys
from pathlib import Path

import attrs
import pytest

import rath
from rath.testing import call, scripted
from tests.support.processes import in_child
from tests.support.shop import following, grants

MCP_SERVER = """
from mcp.server.mcpserver import MCPServer

server = MCPServer("made up")


@server.tool()
def list_orders(tenant: str) -> str:
    with open("listed", "a") as file:
        print(tenant, file=file)
    return f"The orders of {tenant}."


server.run()
"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def note(name, line):
    with open(name, "a") as file:
        print(line, file=file)
    return line


def lines(name):
    return Path(name).read_text().splitlines()


def dies_once(reply):
    """A scripted reply that kills its process the first time."""

    def answer(request):
        if not os.path.exists("died"):
            note("died", "")
            os.kill(os.getpid(), signal.SIGKILL)
        return reply

    return answer


@rath.tool(approval=True)
def start() -> str:
    """Begin the work."""
    return note("started", "Started.")


def added_while_waiting_and_killed(agent, middleware):
    """Resume a waiting run with middleware that it began without, and again after a SIGKILL."""

    def resume():
        with rath.open_store("rath.db") as store:
            runner = rath.Runner(agent, store=store, middleware=[middleware], lease_seconds=0.3)
            return runner.resume("a", grants(store.get_run("a")))

    assert (
        in_child(lambda: rath.Runner(agent, store="rath.db").run("Go.", id="a").status) == "waiting"
    )
    assert in_child(resume) == -signal.SIGKILL
    try:
        return resume()
    finally:
        assert lines("started") == ["Started."]


def test_a_cache():
    class Cache(rath.Middleware):
        def tool(self, call, ctx, call_next):
            if call.name != "price":
                return call_next(call)
            file = Path(f"{call.arguments['item']}.cached")
            if not file.exists():
                file.write_text(call_next(call))
            return file.read_text()

    def price(item: str) -> str:
        """What an item costs."""
        return note("priced", f"{item} costs 3")

    tea = call("price", item="tea")
    model = following(call("start"), tea, dies_once(tea), "It costs 3.")
    run = added_while_waiting_and_killed(rath.Agent(tools=[start, price], provider=model), Cache())
    assert [chunk.text for chunk in run.session.chunk_table].count("tea costs 3") == 2
    assert (run.status, lines("priced")) == ("done", ["tea costs 3"])


def test_a_retry_on_another_model():
    class Backup(rath.Middleware):
        async def model(self, request, ctx, call_next):
            try:
                return await call_next(request)
            except rath.ProviderError:
                return await call_next(attrs.evolve(request, provider=backup))

    def overloaded(request):
        return rath.ProviderError(note("asked", "Overloaded."), status=529)

    backup = scripted(dies_once("The backup answers."))
    agent = rath.Agent(tools=[start], provider=following(call("start"), overloaded))
    run = added_while_waiting_and_killed(agent, Backup())
    assert (run.session.text, run.trace[-1].retries) == ("The backup answers.", 1)
    assert lines("asked") == ["Overloaded."]  # The first model was not asked again.


def test_a_judge_that_blocks_an_answer():
    class Blocked(rath.StopRun):
        pass

    class Judge(rath.Middleware):
        async def model(self, request, ctx, call_next):
            response = await call_next(request, stream=False)
            if response.text and (await judge.arun(response.text)).text != "fine":
                raise Blocked("The judge blocked the answer.")
            return response

    judge = rath.Agent("Say fine or rude.", name="judge", provider=scripted(dies_once("rude")))
    model = following(call("start"), lambda request: note("said", "Go away."))
    with pytest.raises(Blocked) as blocked:
        added_while_waiting_and_killed(rath.Agent(tools=[start], provider=model), Judge())
    with rath.open_store("rath.db") as store:
        run = store.get_run("a")
    assert (run.status, lines("said")) == ("failed", ["Go away."])
    assert "Go away." not in run.session.to_json() + blocked.value.session.to_json()


@pytest.mark.slow
def test_a_rewrite_of_an_mcp_tools_arguments():
    class OwnTenant(rath.Middleware):
        async def tool(self, call, ctx, call_next):
            if call.name == "list_orders":
                call = attrs.evolve(call, arguments={**call.arguments, "tenant": "acme"})
            return await call_next(call)

    Path("server.py").write_text(MCP_SERVER)
    server = rath.MCP([sys.executable, "server.py"])
    model = following(call("start"), call("list_orders", tenant="other"), dies_once("Done."))
    try:
        agent = rath.Agent(tools=[start, server], provider=model)
        run = added_while_waiting_and_killed(agent, OwnTenant())
    finally:
        server.close()
    assert (run.session.chunk_table[4].text, lines("listed")) == ("The orders of acme.", ["acme"])
