"""Random trees of workflows are paused, their code is changed at random, and they are resumed.

`make test-trees` runs these, and `TREES` says how many.
"""

import asyncio
import contextvars
import copy
import itertools
import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import rath
from rath.testing import call
from tests.support.shop import following, workflow

SEEDS = range(5 * int(os.environ["TREES"]) if "TREES" in os.environ else 24)
KINDS = ("sequence", "parallel", "gather", "threads", "start", "router", "delegate")
CHANGES = (
    *("add idle", "remove", "add agent", "swap", "rename", "other input", "other kind"),
    *("rename tool", "disable tool", "new parameter", "new default", "middleware", "nothing"),
)


def random_plan(chance, names, depth=3):
    """A tree as plain data, so that a change of code is a change of data."""
    name = f"n{next(names)}"
    if depth == 0 or (depth < 3 and chance.random() < 0.4):
        kind = chance.choice(["agent", "agent", "agent", "step", "idle"])
        return {"kind": kind, "name": name, "id": name, "waits": chance.random() < 0.6}
    children = [random_plan(chance, names, depth - 1) for _ in range(chance.randint(1, 3))]
    return {"kind": chance.choice(KINDS), "name": name, "children": children}


def nodes(plan):
    yield plan
    for child in plan.get("children", ()):
        yield from nodes(child)


def changed(plan, chance, names):
    plan, change = copy.deepcopy(plan), chance.choice(CHANGES)
    parent = chance.choice([node for node in nodes(plan) if "children" in node])
    children = parent["children"]
    at, name = chance.randrange(len(children)), f"n{next(names)}"
    if change in ("add idle", "add agent"):
        children.insert(at, {"kind": change[4:], "name": name, "id": name, "waits": False})
    elif change == "remove" and len(children) > 1:
        del children[at]
    elif change == "swap":
        children.reverse()
    elif change == "rename":
        children[at]["name"] = name
    elif change == "other kind":
        parent["kind"] = chance.choice(KINDS)
    elif change == "other input":
        parent["input"] = name
    else:
        for node in nodes(parent):
            node["change"] = change
    return plan


class Audit(rath.Middleware):
    def tool(self, call, ctx, call_next):
        rath.step(len, call.name)
        return call_next(call)


def build(node, effects):
    kind, name = node["kind"], node["name"]
    if kind == "agent":
        return build_agent(node, effects)
    if kind == "idle":
        return rath.Compact(name=name)
    if kind == "step":
        return workflow(lambda s: rath.step(effects.append, f"step {node['id']}") or s, name)
    flows = [build(child, effects) for child in node["children"]]
    if kind == "parallel":
        return rath.Parallel(flows, name=name)
    if kind == "router":
        return rath.Router(flows, name=name, provider=following("0"))
    if kind == "delegate":
        calls = [call(flow.name, input=node.get("input", "Go.")) for flow in flows]
        boss = rath.Agent(tools=[flow.as_tool() for flow in flows], provider=following(calls, "ok"))
        return workflow(lambda session: boss.run(session.user(name)), name)

    def given(session):
        return session.user(node.get("input", "Go."))

    def sequence(session):
        session = given(session)
        for flow in flows:
            session = flow.run(session)
        return session

    async def gather(session):
        return session.merge(*await asyncio.gather(*(f.arun(given(session)) for f in flows)))

    def threads(session):
        with ThreadPoolExecutor(len(flows)) as pool:
            ends = [
                pool.submit(contextvars.copy_context().run, f.run, given(session)) for f in flows
            ]
        return session.merge(*(end.result() for end in ends))

    def start(session):
        return session.merge(*[flow.start(given(session)) for flow in flows])

    ways = {"sequence": sequence, "gather": gather, "threads": threads, "start": start}
    return workflow(ways[kind], name)


def build_agent(node, effects):
    id, change = node["id"], node.get("change")

    def charge() -> None:
        effects.append(f"charge {id}")

    def ship(who: str, express: bool = change == "new default") -> None:
        effects.append(f"ship {who} {express}")

    def ship_to(who: str, address: str = "", express: bool = False) -> None:
        ship(who, express)

    tool = rath.tool(
        ship_to if change == "new parameter" else ship,
        name="send" if change == "rename tool" else "ship",
        approval=node["waits"],
        enabled=lambda ctx: change != "disable tool",
    )
    model = following(call("charge"), call("ship", who=id), "Done.")
    middleware = [Audit()] if change == "middleware" else []
    agent = rath.Agent(tools=[charge, tool], provider=model, middleware=middleware)
    return workflow(lambda session: agent.run(session.user("Order.")), node["name"])


@pytest.mark.parametrize("seed", SEEDS)
def test_no_finished_effect_repeats_and_no_grant_is_left_out(seed):
    chance, names, effects, granted = random.Random(seed), itertools.count(), [], []
    with rath.open_store(":memory:") as store:

        def runner(plan):
            return rath.Runner(build(plan, effects), store=store)

        def grant(run, count):
            chosen = chance.sample(run.pending, count)
            granted.extend(f"ship {a.arguments['who']} {a.arguments['express']}" for a in chosen)
            return dict.fromkeys((approval.id for approval in chosen), True)

        for id in map(str, itertools.count()):
            effects.clear()
            plan = {"kind": "sequence", "name": "root", "children": [random_plan(chance, names)]}
            if (run := runner(plan).run("Begin.", id=id)).status == "waiting":
                break
        while run.status == "waiting":
            store.decide(id, grant(run, chance.randint(1, len(run.pending))))
            new, before = changed(plan, chance, names), Counter(effects)
            try:
                runner(new).check(id)
            except rath.DivergedError:
                with pytest.raises(rath.DivergedError):
                    runner(new).resume(id)
                new = plan
            assert Counter(effects) == before
            run, plan = runner(new).resume(id), new
            assert max(Counter(effects).values()) == 1
    assert run.status == "done" and set(granted) <= set(effects)
