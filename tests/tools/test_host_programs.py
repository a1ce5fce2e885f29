"""Users' functions inside Django, gevent and sqlite3."""

import asyncio
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import rath
from rath.testing import call, scripted

DJANGO = """
import asyncio, sys, django, rath
from django.conf import settings
from rath.testing import call, scripted

database = {"ENGINE": "django.db.backends.sqlite3", "NAME": sys.argv[1]}
settings.configure(DATABASES={"default": database}, INSTALLED_APPS=["django.contrib.contenttypes"])
django.setup()
from django.contrib.contenttypes.models import ContentType
from django.core.management import call_command
call_command("migrate", verbosity=0)
count = ContentType.objects.count

@rath.tool(enabled=lambda ctx: count() == 1, approval=lambda: count() == 0)
def rows():
    return count()

agent = rath.Agent(lambda ctx: f"There is {count()}.", tools=[rows])
def model():
    return scripted(call("rows"), lambda r: r.messages[0].content + r.messages[-1].content)
print(agent.run("Go", provider=model()).text, asyncio.run(agent.arun("Go", provider=model())).text)
"""

GEVENT = """
import gevent.monkey
gevent.monkey.patch_all()
import time, rath
from rath.testing import call, scripted

def wait():
    time.sleep(0.2)

def job():
    try:
        return rath.Agent(tools=[wait]).run("Go", provider=scripted(call("wait"), "Done.")).text
    except rath.ConfigError as error:
        return "Named." if "gevent" in str(error) else str(error)

print(job(), *sorted(one.value for one in gevent.joinall([gevent.spawn(job) for _ in "ab"])), job())
"""


def printed(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_blocking_functions_can_use_djangos_orm(tmp_path):
    assert printed(DJANGO, str(tmp_path / "db")) == "There is 1.1 There is 1.1"


def test_under_gevent_a_run_works_and_one_that_overlaps_it_says_why_not():
    assert printed(GEVENT) == "Done. Done. Named. Done."


@pytest.mark.parametrize(("amount", "asked"), [(5, []), (500, ["pay"])])
def test_instructions_enabled_and_approval_may_be_async(amount, asked):
    async def later(value):
        await asyncio.sleep(0)
        return value

    async def large(amount):
        return await later(amount > 100)

    async def never(ctx):
        return await later(False)

    async def instructions(ctx):
        return await later("Pay.")

    @rath.tool(approval=large, enabled=lambda ctx: later(True))
    def pay(amount: int) -> str:
        return "Paid."

    model, seen = scripted(call("pay", amount=amount), "Done."), []
    agent = rath.Agent(instructions, tools=[pay, rath.tool(pay, name="hidden", enabled=never)])
    agent.run("Go", provider=model, approve=lambda approval: seen.append(approval.name) or True)
    last = model.client.requests[-1]
    assert ([tool.name for tool in last.tools], seen) == (["pay"], asked)
    assert (last.messages[0].content, last.messages[-1].content) == ("Pay.", "Paid.")


@pytest.mark.parametrize(("same_thread", "words"), [(True, "same thread"), (False, "[1]")])
def test_a_sqlite_connection_must_allow_the_tools_thread(same_thread, words):
    with closing(sqlite3.connect(":memory:", check_same_thread=same_thread)) as db:
        one = rath.tool(lambda: db.execute("select 1").fetchone(), name="one")
        session = rath.Agent(tools=[one]).run("Go", provider=scripted(call("one"), "Done."))
    assert words in session.chunk_table[2].text
