"""The unfinished runs in tests/fixtures/released/VERSION/waiting.db. Their content is made up.

`python -m tests.support.released_waiting VERSION` adds the files. They never change, so neither
may what these workflows do.
"""

import asyncio
import dataclasses
import json
import pickle
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import rath
from rath.testing import call, scripted

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "tests" / "fixtures" / "released"
QUESTION = "Send order 7."


@dataclasses.dataclass
class Count:
    count: int


def workflows(ran, *, down=False):
    """A workflow for each run's id. Whatever really runs adds a line to `ran`.

    With `down`, the model of the run "cleanup" fails.
    """

    def charge(ctx: rath.Context[None]) -> rath.ToolResult:
        """Charge the card."""
        ran.append(f"charge {ctx.idempotency_key}")
        return rath.ToolResult("Charged.", rath.Artifact("receipt", {"order": 7}))

    @rath.tool(approval=True)
    def ship(order: int, ctx: rath.Context[None], express: bool = False) -> str:
        """Ship an order."""
        ran.append(f"ship {order} {express} {ctx.idempotency_key}")
        return "Shipped."

    def model(name, *replies):
        def answer(request):
            ran.append(f"ask {name}")
            own = [m for m in request.messages if m.role == "assistant" and m.name in (name, None)]
            return replies[len(own)]

        return scripted(*[answer] * 9)

    def clerk(name):
        replies = call("charge"), [call("charge"), call("ship", order=7)], f"{name} is done."
        return rath.Agent(name=name, tools=[charge, ship], provider=model(name, *replies))

    def flow(forward):
        return type("Flow", (rath.Workflow,), {"forward": staticmethod(forward)})()

    async def gather(session):
        both = clerk("left").arun(session), clerk("right").arun(session)
        return rath.Session.merge(*await asyncio.gather(*both))

    def budget(session):
        with suppress(rath.LimitError):
            clerk("thrifty").run(session, budget=rath.Budget(requests=0))
        return clerk("clerk").run(session)

    def typed(session):
        provider = model("counter", "Seven.", '{"count": 7}')
        counted = rath.Agent(name="counter", output=Count, provider=provider).run(session)
        return clerk("clerk").run(counted)

    def cleanup(session):
        provider = model("greeter", rath.ProviderError("Down.") if down else "Hello.")
        try:
            return rath.Agent(name="greeter", provider=provider).run(session)
        finally:
            rath.step(lambda: ran.append("cleanup"))

    team = [rath.Agent(name="other"), clerk("clerk")]
    asks = model("manager", call("clerk", input=QUESTION), "All done.")
    return {
        "routed": rath.Router(team, provider=model("router", "1")),
        "parallel": rath.Parallel([clerk("left"), clerk("right")]),
        "as_tool": rath.Agent(name="manager", tools=[clerk("clerk").as_tool()], provider=asks),
        "gather": flow(gather),
        "granted": clerk("clerk"),
        "budget": flow(budget),
        "typed": flow(typed),
        "cleanup": flow(cleanup),
    }


def manual():
    """The Python examples of each page that needs no download."""
    pages = {
        str(path.relative_to(ROOT)): path.read_text()
        for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    }
    return {
        name: blocks
        for name, text in sorted(pages.items())
        if "<!-- test: real -->" not in text
        and (blocks := re.findall(r"^```python\n(.*?)^```$", text, re.DOTALL | re.MULTILINE))
    }


def write(folder):
    with rath.open_store(folder / "waiting.db") as store:
        for id, workflow in workflows([], down=True).items():
            with suppress(rath.ProviderError):
                rath.Runner(workflow, store=store).run(QUESTION, id=id)
        facts = {id: {"pending": [a.id for a in store.get_run(id).pending]} for id in workflows([])}
        store.decide("granted", dict.fromkeys(facts["granted"]["pending"], True))
        run = store.get_run("routed")
        (folder / "run.pickle").write_bytes(pickle.dumps((run.session, run.trace, run.pending)))
    with rath.open_store(shutil.copy(folder / "waiting.db", folder / "copy.db")) as store:
        for id, known in facts.items():
            runner = rath.Runner(workflows(ran := [])[id], store=store)
            run = runner.resume(id, dict.fromkeys(known["pending"], True))
            assert run.status == "done"
            known |= {"done": run.session.id, "resume runs": sorted(ran)}
    (folder / "copy.db").unlink()
    (folder / "waiting.json").write_text(json.dumps(facts, indent=1) + "\n")
    (folder / "manual.json").write_text(json.dumps(manual(), indent=1) + "\n")


if __name__ == "__main__":
    # Under its own name, since a recorded error or a pickle may name this module.
    from tests.support import released_waiting

    released_waiting.write(FOLDER / sys.argv[1])
