"""Workflows for workers. Each step notes in a file that it began, under a token of its own."""

import asyncio
import os
import time
import uuid
from pathlib import Path

import rath
from rath.testing import call, scripted
from tests.support.shop import Shout


def make_deps(context):
    return Path(context["folder"])


def began(folder, step):
    token = uuid.uuid4().hex
    with open(folder / "steps", "a") as steps:
        steps.write(f"{step} {token} {os.getpid()}\n")
    return token


def steps(folder):
    """(step, token, pid) in the order in which they began."""
    lines = (folder / "steps").read_text().split("\n")[:-1] if (folder / "steps").exists() else []
    return [tuple(line.split()) for line in lines]


def agent(name, tool, *, calls=1):
    """It calls the tool with the user's text, and answers with what the tool returned."""

    def reply(request):
        asked = next(message.content for message in request.messages if message.role == "user")
        results = [message.content for message in request.messages if message.role == "tool"]
        if len(results) < calls:
            return call(tool.name, text=f"{asked}-{len(results)}")
        return " ".join([asked, *results])

    return rath.Agent(name=name, tools=[tool], provider=scripted(*[reply] * 10_000))


@rath.tool
async def pack(ctx: rath.Context, text: str) -> str:
    """Take a while."""
    token = began(ctx.deps, text)
    await asyncio.sleep(0.3)
    return token


@rath.tool(approval=True)
def pay(ctx: rath.Context, text: str) -> str:
    """Need approval."""
    began(ctx.deps, text)
    return "classified-result"


@rath.tool
async def hold(ctx: rath.Context, text: str) -> str:
    """Wait for the file `go`, and block the event loop if the text says so."""
    began(ctx.deps, text)
    while not (ctx.deps / "go").exists():
        time.sleep(0.05) if "block" in text else await asyncio.sleep(0.05)
    return "released"


class Flaky(rath.Workflow):
    """Its input is a folder. It fails until that has the file `go`."""

    def forward(self, session):
        folder = Path(session.chunk_table[0].text)
        rath.step(self.first, str(folder))
        began(folder, "attempt")
        if (folder / "outage").exists():
            raise rath.StoreError("classified-outage")
        if not (folder / "go").exists():
            raise rath.ProviderError("classified-error", status=429, code="slow_down")
        return session

    def first(self, folder):
        return began(Path(folder), "first")


packer, payer, holder = agent("packer", pack, calls=3), agent("payer", pay), agent("holder", hold)
flaky = Flaky()
loud = [Shout()]
