import subprocess
import sys

import pytest

from tests.support.chat_server import ChatServer

PROGRAM = """
import dataclasses, sys
import rath, rath.serve.process
from rath.cli.target import choose_model

provider = dataclasses.replace(choose_model("m"), base_url=sys.argv[1])
runner = rath.Runner(rath.Agent(provider=provider), store=rath.open_store(":memory:"))
assert runner.run("Hi").session.text == "Hello"
print(*sys.modules)
"""


@pytest.mark.slow
def test_a_server_on_sqlite_loads_nothing_large_that_it_does_not_use():
    with ChatServer("Hello") as server:
        loaded = subprocess.check_output([sys.executable, "-c", PROGRAM, server.url], text=True)
    unused = "ag_ui httpcore2 litellm mcp rath.llm.local sqlalchemy.dialects.postgresql"
    assert {*loaded.split()} & {*unused.split(), "sqlalchemy.orm"} == set()
