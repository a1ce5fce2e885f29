"""Importing this makes a durable run, so that processes forked later pay for no imports."""

import rath
from rath.testing import call, scripted


def echo(text: str) -> str:
    return text


with rath.open_store(":memory:") as store:
    agent = rath.Agent(tools=[rath.tool(echo, approval=True), rath.CodeMode()])
    runner = rath.Runner(agent, store=store, provider=scripted(call("echo", text="a"), "b"))
    run = runner.run("Hi")
    runner.resume(run.id, {run.pending[0].id: rath.Grant(text="c")})
