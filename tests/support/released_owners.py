"""The conversations, memories and traffic in tests/fixtures/released/VERSION/owners.db.

Their content is made up. `python -m tests.support.released_owners VERSION` adds the files. They
never change, so neither may what these workflows do.
"""

import json
import shutil
import sys

import rath
from rath.routing import Classifier
from rath.testing import call, scripted
from tests.support.hashing_encoder import HashingEncoder
from tests.support.released import FOLDER

OWNERS = "first-owner", "second-owner"
EXAMPLES = [("where is my invoice", "billing"), ("the reader is broken", "repairs")]
WAITING = "question", "edit", "code", "long"


def model(ran, name, replies):
    """It gives the reply whose key is in the request's last message, so it needs no state."""

    def answer(request):
        ran.append(f"ask {name}")
        return next(reply for key, reply in replies.items() if key in request.messages[-1].content)

    return scripted(*[answer] * 20)


def desk(ran):
    """A router whose first choice hands the turn off."""
    passes_on = {"reader": call("hand_off", reason="It is a fault."), "": "It is paid."}
    billing = rath.Agent(name="billing", provider=model(ran, "billing", passes_on))
    repairs = rath.Agent(name="repairs", provider=model(ran, "repairs", {"": "Plug it in."}))
    chooser = model(ran, "router", {"": "0"})
    return rath.Router([billing, repairs], name="desk", handoffs=True, provider=chooser)


def workflows(ran):
    """A workflow for each id in WAITING. Whatever really runs adds a line to `ran`."""

    def locate(ctx: rath.Context[None]) -> str:
        """Find an order."""
        order = ctx.ask("Which order?", int)
        ran.append(f"locate {order} {ctx.ask('Which address?', str)}")
        return "Located."

    @rath.tool(approval=True)
    def refund(order: int, ctx: rath.Context[None]) -> str:
        """Pay an order back."""
        ran.append(f"refund {order} {ctx.idempotency_key}")
        return "Refunded."

    def fetch(page: int) -> str:
        """Fetch a page."""
        ran.append(f"fetch {page}")
        return f"Page {page}. " + "Filler. " * 200

    def agent(name, replies, **options):
        return rath.Agent(name=name, provider=model(ran, name, replies), **options)

    done = {"Located": "Done.", "Refunded": "Done."}
    code = call("run_python", code="[refund(n) for n in (1, 2)]")
    pages = {f"Page {n}.": call("fetch", page=n + 1) for n in range(6)}
    return {
        "question": agent(
            "question",
            done | {"": call("locate")},
            tools=[locate],
            middleware=[rath.Guard(input=rath.redact("email"))],
        ),
        "edit": agent("edit", done | {"": call("refund", order=7)}, tools=[refund]),
        "code": agent("code", done | {"": code}, tools=[rath.CodeMode([refund])]),
        "long": agent(
            "long",
            done | pages | {"Page 6.": call("refund", order=6), "": call("fetch", page=0)},
            tools=[fetch, refund],
            middleware=[rath.Offload(max_chars=1000)],
            compact=rath.Compact(700, provider=model(ran, "summary", {"": "Filler so far."})),
        ),
    }


def verdicts(run):
    def verdict(pause):
        if isinstance(pause, rath.Approval):
            return True
        return rath.Answer(7 if "order" in pause.text else "made-up@example.com")

    return {pause.id: verdict(pause) for pause in run.pending}


def finish(store, id):
    """Resume a run of WAITING, and say what came of it."""
    runner = rath.Runner(workflows(ran := [])[id], store=store)
    pending = [pause.id for pause in store.get_run(id).pending]
    run = runner.resume(id, verdicts(store.get_run(id)))
    chunks = " ".join(chunk.kind for chunk in run.session.chunk_table)
    return {"pending": pending, "status": run.status, "chunks": chunks, "ran": ran}


def contents(store):
    """What the store says of each owner and of the router, as JSON values."""

    def of(owner):
        listed = store.list_conversations(owner=owner)
        usage = store.usage(owner=owner)
        return {
            "titles": {each.name: each.title for each in listed},
            "sessions": {e.name: store.conversation(e.name, owner=owner).id for e in listed},
            "turns": [[turn.id, turn.parent] for turn in store.list_turns("help", owner=owner)],
            "tokens": [usage.input_tokens, usage.output_tokens],
            "memories": [[fact.id, fact.text] for fact in memory(store).search(owner, "likes")],
        }

    traffic = [[each.label, each.source, each.weight] for each in store.traffic("desk")]
    return {owner: of(owner) for owner in OWNERS} | {"traffic": traffic}


def memory(store):
    return rath.Memory(store, owner=lambda ctx: ctx.deps, encoder=HashingEncoder())


def guesses(classifier):
    made = map(classifier.predict, ["my reader", "an invoice again"])
    return [[guess.label, guess.confidence] for guess in made]


def write(folder):
    first, second = OWNERS
    with rath.open_store(folder / "owners.db") as store:
        runner = rath.Runner(desk([]), store=store)
        runner.run("Is my invoice paid?", id="turn", conversation="help", owner=first)
        runner.run("My reader is dead.", id="handed", conversation="help", owner=first)
        runner.run("And the next?", id="branch", conversation="help", owner=first, after="turn")
        runner.run("The cable is cut.", id="wrong", conversation="help", owner=second)
        store.correct_route("wrong", "repairs")
        memory(store).add(first, "Likes green tea.")
        memory(store).add(second, "Likes coffee.")
        for id, workflow in workflows([]).items():
            runner = rath.Runner(workflow, store=store)
            run = runner.run("Write to made-up@example.com.", id=id, conversation=id, owner=first)
            if id == "edit":
                runner.decide(id, {run.pending[0].id: rath.Grant(order=8)})
            elif id != "long":  # These two now wait for the second time.
                runner.resume(id, verdicts(run))
        facts = {"contents": contents(store)}
        traffic = store.traffic("desk")
        learnt = Classifier.fit(EXAMPLES, traffic=traffic, encoder=HashingEncoder())
        learnt.save(folder / "traffic.rath")
        facts["guesses"] = guesses(learnt)
    with rath.open_store(shutil.copy(folder / "owners.db", folder / "copy.db")) as store:
        facts["resumed"] = {id: finish(store, id) for id in WAITING}
    (folder / "copy.db").unlink()
    (folder / "owners.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    write(FOLDER / sys.argv[1])
