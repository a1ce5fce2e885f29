"""A client of /runs, and a workflow that waits for an approval."""

import json
from contextlib import contextmanager

import httpx

import rath
from rath.serve import Caller, create_app
from rath.testing import call, scripted
from tests.support.serving import serving, until


class Runs(httpx.Client):
    def __init__(self, url, user="ann"):
        super().__init__(base_url=url, headers={"x-user": user}, timeout=20, verify=False)

    def start(self, id, input="Go.", workflow="desk", **more):
        return self.post("/runs", json={"id": id, "workflow": workflow, "input": input, **more})

    def when(self, id, status):
        until(lambda: self.get(f"/runs/{id}").json()["status"] == status)
        return self.get(f"/runs/{id}").json()

    def decide(self, id, verdicts):
        return self.post(f"/runs/{id}/approvals", json={"verdicts": verdicts})

    @contextmanager
    def follow(self, id, after=None):
        headers = {"last-event-id": after} if after else {}
        with self.stream("GET", f"/runs/{id}/events", headers=headers) as response:
            assert response.status_code == 200
            yield _events(response.iter_lines())

    def events(self, id, after=None):
        with self.follow(id, after) as events:
            return [event for event in events if event["event"] not in ("delta", "comment")]


def _events(lines):
    fields = {}
    for line in lines:
        name, _, value = line.partition(": ")
        if line:
            fields[name] = json.loads(value) if name == "data" else value
        else:
            yield {"event": "comment"} | fields
            fields = {}


def up_to(events, name):
    """The events until one of this name, without the comments before it."""
    seen = []
    for event in events:
        if event["event"] == name:
            return [*seen, event]
        seen += [] if event["event"] == "comment" else [event]
    raise AssertionError(f"No {name} in {seen}")


def identify(request):
    user = request.headers.get("x-user")
    context, staff = {"user": user, "note": "private-context"}, "x-customer" not in request.headers
    return Caller(user, context, can_approve=staff) if user else None


@contextmanager
def served(*workflows, store=":memory:", **settings):
    app = create_app(*workflows, store=store, identify=identify, **settings)
    with serving(app) as url, Runs(url) as client:
        client.service = app.state._service
        yield client


@rath.tool(approval=True)
def refund(amount: int, ctx: rath.Context) -> str:
    """Pay money back."""
    return f"Paid {amount} to {ctx.deps}."


def refund_desk():
    def reply(request):
        last = request.messages[-1]
        return last.content if last.role == "tool" else call("refund", amount=250)

    return rath.Agent(name="desk", tools=[refund], provider=scripted(*[reply] * 50))
