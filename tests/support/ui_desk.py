"""The workflow that the browser tests talk to. It writes its effects to files in the folder."""

import re
import sys
import time
from pathlib import Path
from typing import Literal

import pydantic

import rath
from rath.routing import Classifier
from tests.support.documents import search_over
from tests.support.hashing_encoder import HashingEncoder


def _loopback_only(event, args):
    """Note and refuse any attempt of this process to reach another host, before it is made."""
    host = args[0] if event in ("socket.getaddrinfo", "socket.gethostbyname") else None
    if event == "socket.connect" and isinstance(args[1], tuple):
        host = args[1][0]
    if host not in (None, "127.0.0.1", "localhost", "::1"):
        Path("outside.txt").write_text(str(host))
        raise OSError("Only loopback is allowed.")


sys.addaudithook(_loopback_only)


def make_deps(context):
    return "sample-1"


def _effect(line):
    with open("effects.txt", "a") as file:
        print(line, file=file)


@rath.tool
def leave_balance(kind: str, ctx: rath.Context[str]) -> rath.ToolResult:
    """The days that are left."""
    _effect(f"balance {kind} {ctx.deps}")
    sheet = rath.Artifact("balance.csv", f"kind,days\n{kind},17\n")
    return rath.ToolResult(f"17 {kind} days left", [sheet])


@rath.tool(approval=True)
def book(day: str) -> str:
    """Book a day off."""
    _effect(f"book {day}")
    return f"Booked {day}."


@rath.tool
def echo(text: str) -> rath.ToolResult:
    """Say it back."""
    return rath.ToolResult(text, [rath.Artifact(text, b"\0")])


@rath.tool
def export(ctx: rath.Context[str]) -> str:
    """Export the sheets, once the test lets it."""
    ctx.progress("1 of 2 sheets")
    while not Path("go.txt").exists():
        time.sleep(0.02)
    _effect("export")
    return "Exported."


@rath.tool(approval=True)
def refund(amount: int, note: str = "") -> str:
    """Pay money back."""
    _effect(f"refund {amount} {note!r}")
    return f"Refunded {amount}."


class Trip(pydantic.BaseModel):
    city: str
    nights: int = pydantic.Field(ge=1, description="At least one.")
    by: Literal["train", "plane"]
    note: str | None = None


@rath.tool
def plan_trip(ctx: rath.Context[str]) -> str:
    """Plan a trip with the user."""
    _effect(f"{ctx.ask('Which trip?', Trip)} {ctx.ask('Book it?', bool)}")
    return "Planned."


class Report(rath.Workflow):
    """A clerk works in a session of its own, and two agents answer in the user's."""

    def forward(self, session):
        rath.Agent(name="clerk", tools=[echo]).run("Collect the files.")
        draft = rath.Agent(name="writer").run(session)
        return rath.Agent(name="critic").run(draft.user("Review it."))


def _check(text, ctx):
    while "slowly" in text and not Path("go.txt").exists():
        time.sleep(0.02)
    if "forbidden" in text:
        raise rath.GuardError("We do not talk about that.")
    return re.sub("s3cret|Zebras", "[hidden]", text)


guard = rath.Guard(input=_check, output=_check, tool_result=_check)
handbook = search_over(
    Path("handbook").absolute(),
    {
        "leave.md": "Up to 5 unused vacation days carry over to the next year.",
        "<img src=x> :red[odd] **name**.md": "Zebras <img src=x> may ![not](x) park here.",
    },
)
tools = [leave_balance, book, echo, handbook, rath.Agent(name="expert").as_tool()]
tools += [export, refund, plan_trip, rath.ask_user]
leave = rath.Agent(name="leave", description="Time off", tools=tools)
both = rath.Parallel(
    [rath.Agent("Be for.", name="pro"), rath.Agent("Be against.", name="con")],
    name="debate",
    description="Both sides",
)
examples = {
    "leave": ["vacation days", "book a day", "how many days do I have", "tell me", "carry over"],
    "report": ["write a report", "write the report", "write report", "report", "write"],
    "debate": ["debate it", "debate this", "debate that", "debate now", "debate both sides"],
}
desk = rath.Router(
    [leave, both, Report()],
    name="hr_desk",
    description="Ask about time off.",
    classifier=Classifier.fit(
        [(text, label) for label in examples for text in examples[label]], encoder=HashingEncoder()
    ),
    min_confidence=0,
)
