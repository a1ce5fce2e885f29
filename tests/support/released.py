"""The workflow and the session behind tests/fixtures/released. Their content is made up.

`python -m tests.support.released VERSION` adds a folder, and needs `temporal` on PATH. A folder
never changes, so neither may what this workflow does, and the session may only grow at its end.
"""

import asyncio
import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import rath
from rath import Agent, Artifact, Chunk, File, Image, Session, Usage
from rath.llm import Opaque, Reasoning, Text, ToolCall, ToolOutput
from rath.session import Route, ServerHistory, Summary
from rath.testing import call, scripted
from tests.support.temporal import record_history, temporal_server

FOLDER = Path(__file__).parents[1] / "fixtures" / "released"
QUESTION = "Refund order 7."


def every_part():
    asked = Text("a\0b \ud800 é😀"), Image(b"\x89PNG\0"), Image("https://example.com/a.png")
    said = Reasoning("Hm."), Text("Looking."), ToolCall("a", "find"), Opaque("vendor", {"s": [1]})
    found = ToolOutput("a", "No.", name="find", is_error=True), Artifact("t", {"b": 1, "a": None})
    usage = Usage(3, 2, cached_tokens=1, reasoning_tokens=1, cost=0.5)
    chunks = [
        Chunk("note", [ServerHistory("resp_0")]),
        Chunk("system", [Text("Be brief.")]),
        Chunk("user", [*asked, File(b"%PDF-", filename="a.pdf")]),
        Chunk("note", [Route("selected", "clerk", "classifier", "0", 0.75)], "router"),
        Chunk("assistant", said, "clerk", "m", "tool_calls", usage, "resp_1", receipt={"n": 1}),
        Chunk("tool", [*found, Artifact("raw", b"\xff")], "clerk"),
    ]
    chunks.append(Chunk("note", [Summary("So far.", 6, Session(chunks).id)]))
    # Release 0.1.0 ends here.
    source = rath.Citation(url="https://example.com", filename="a.md", title="A")
    chunks.append(Chunk("assistant", [source], usage=rath.Usage(9, cache_write_tokens=5)))
    # Release 0.2.0 ends here.
    return Session(chunks)


def desk(ran):
    """An approval inside `as_tool`, `asyncio.gather`, `Parallel` and a router.

    The name of whatever really runs is added to `ran`.
    """

    def model(name, text, first=None):
        def answer(request):
            ran.append(name)
            return first if first and request.messages[-1].role != "tool" else text

        return scripted(*[answer] * 4)

    @rath.tool(approval=True)
    def refund(order: int, ctx: rath.Context[None]) -> rath.ToolResult:
        """Pay money back."""
        ran.append(f"refund {ctx.idempotency_key}")
        return rath.ToolResult("Refunded.", Artifact("receipt", {"order": order}))

    def ticket(prefix: str) -> str:
        ran.append("ticket")
        return f"{prefix}-1"

    def lookup():
        ran.append("lookup")
        raise KeyError("no customer")

    def agent(name, first=None, *tools):
        provider = model(name, f"The {name} is done.", first)
        return Agent(f"Be the {name}.", name=name, description=name, tools=tools, provider=provider)

    clerk = agent("clerk", call("refund", order=7), refund)
    manager = agent("manager", call("clerk", input=QUESTION), clerk.as_tool())

    class Office(rath.Workflow):
        async def forward(self, session):
            try:
                rath.step(lookup)
            except KeyError as error:
                session = session.user(f"{rath.step(ticket, 'T')}: {error}")
            both = manager.arun(session), agent("auditor").arun(session)
            return Session.merge(*await asyncio.gather(*both))

    team = rath.Parallel([agent("greeter"), Office()])
    return rath.Router([agent("other"), team], provider=model("router", "1"))


def temporal_names(store):
    """Where Temporal has the waiting run: its queue and its workflow's id."""
    from rath.runs.temporal.client import Fleet, workflow_id

    run = store._runs.info("waiting")
    return [Fleet("unused:1", store._runs).queue(run.workflow), workflow_id(run)]


def write(folder):
    with temporal_server() as address:
        history = json.loads(record_history(address))
    folder.mkdir(parents=True)
    (folder / "temporal.json").write_text(json.dumps(history, separators=(",", ":")) + "\n")
    (folder / "session.json").write_text(every_part().to_json())
    ran = []
    with rath.open_store(folder / "rath.db") as store:
        store.save(every_part(), "every part")
        runner = rath.Runner(desk(ran), store=store)
        done = runner.run(QUESTION, id="done", approve=lambda approval: True)
        (folder / "run.json").write_text(store.export_run("done"))
        options = {"context": {"user": 7}, "budget": rath.Budget(requests=20)}
        [approval] = runner.run(QUESTION, id="waiting", **options).pending
        names = temporal_names(store)
        with suppress(rath.LimitError):
            runner.run(QUESTION, id="failed", budget=rath.Budget(requests=1), deps="made up")
    with rath.open_store(shutil.copy(folder / "rath.db", folder / "copy.db")) as store:
        rath.Runner(desk(ran := []), store=store).resume("waiting", {approval.id: True})
    (folder / "copy.db").unlink()
    facts = {
        "session": every_part().id,
        "done": done.session.id,
        "tokens": [done.trace.usage.input_tokens, done.trace.usage.output_tokens],
        "approval": approval.id,
        "resume runs": ran,
        "temporal": names,
    }
    (folder / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    write(FOLDER / sys.argv[1])
