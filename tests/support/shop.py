"""A made-up shop whose agent charges a card and then waits for approval to ship."""

import itertools

import rath
from rath.testing import call, scripted


def following(*replies, author=None):
    """A model whose reply depends only on how many it has given since the user spoke."""

    def answer(request):
        since = itertools.takewhile(lambda m: m.role != "user", reversed(request.messages))
        reply = replies[sum(m.role == "assistant" and author in (None, m.name) for m in since)]
        return reply(request) if callable(reply) else reply

    return scripted(*[answer] * 200)


def workflow(forward, name="flow"):
    return type(name, (rath.Workflow,), {"forward": staticmethod(forward)})()


def grants(run):
    return dict.fromkeys((approval.id for approval in run.pending), True)


class Shout(rath.Middleware):
    """Puts each answer in capitals."""

    def model(self, request, ctx, call_next):
        response = call_next(request, stream=False)
        return response.from_text(response.text.upper()) if response.text else response


class Shop:
    """`effects` has a line for each tool that really ran, and `keys` its idempotency key."""

    def __init__(self):
        self.effects, self.keys = [], []

    def tool(self, name, **options):
        def work(ctx: rath.Context[None]) -> rath.ToolResult:
            self.effects.append(name)
            self.keys.append(ctx.idempotency_key)
            return rath.ToolResult(f"{name} is done.", rath.Artifact(name, "made up"))

        return rath.tool(work, name=name, **options)

    def agent(self, name="orders", *, waits=True, **options):
        charge, ship = f"charge_{name}", f"ship_{name}"
        tools = [self.tool(charge), self.tool(ship, approval=waits)]
        options = {
            "tools": tools,
            "provider": following(call(charge), call(ship), "Done.", author=name),
        } | options
        return rath.Agent(name=name, **options)
