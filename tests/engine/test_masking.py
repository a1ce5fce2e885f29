"""Passwords and keys in a tool's error reach no model, event, store or log."""

import dataclasses

import pytest

import rath
from rath.llm.masking import masked
from rath.testing import call, scripted

SECRETS = ("made-up-password", "made-up-agent-key", "made-up-env-key")
MESSAGE = "postgresql://app:{}@db/x refused {} and {}".format(*SECRETS)


@pytest.mark.parametrize(
    ("text", "safe"),
    [
        ("postgresql://app:pw@db:5432/x failed", "postgresql://app:***@db:5432/x failed"),
        ("redis://:p@ss/w#rd@cache/0", "redis://:***@cache/0"),
        ("'https://a.example/?q=1&api_key=abc'", "'https://a.example/?q=1&api_key=***'"),
        ("host=db password=abc user=app", "host=db password=*** user=app"),
        ("Incorrect key sk-proj-abcdef123.", "Incorrect key ***."),
        ("https://a.example:8080/@ann and ann@a.example", None),
        ("No task-123456 with sort key=name within 100000 tokens", None),
    ],
)
def test_only_the_secret_is_masked(text, safe, monkeypatch):
    monkeypatch.setenv("MAX_TOKENS", "100000")
    assert masked(text) == (safe or text)


class Twice(rath.Middleware):
    """It makes the journal keep the first call's own error."""

    async def tool(self, call, ctx, call_next):
        try:
            return await call_next(call)
        except OSError:
            return await call_next(call)


def connect() -> str:
    raise OSError(MESSAGE)


def in_a_step() -> str:
    return rath.step(connect)


@pytest.mark.parametrize("middleware", [[], [Twice()]])
@pytest.mark.parametrize("on_error", ["report", "raise"])
@pytest.mark.parametrize("fn", [connect, in_a_step])
def test_a_tools_error_is_masked_everywhere(
    fn, on_error, middleware, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("SOME_API_KEY", SECRETS[2])
    model = dataclasses.replace(scripted(call("t"), "Sorry."), api_key=SECRETS[1])
    agent = rath.Agent(provider=model, tools=[rath.tool(fn, name="t", on_error=on_error)])
    with rath.open_store(tmp_path / "a.db") as store:
        events = []
        try:
            with rath.Runner(agent, store=store, middleware=middleware).stream(
                "Go", id="r"
            ) as stream:
                events.extend(stream)
        except OSError:
            assert on_error == "raise"
        stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    seen = f"{events} {[r.messages for r in model.client.requests]} {caplog.text} {stored}"
    assert b"app:***@db/x refused *** and ***" in stored
    assert [secret for secret in SECRETS if secret in seen] == []


def test_the_error_that_fails_a_run_is_stored_masked_however_it_makes_its_text(tmp_path):
    class Unreachable(Exception):
        def __init__(self, url):
            self.url = url

        def __str__(self):
            return f"No answer from {self.url}"

    @rath.tool(on_error="raise")
    def fetch() -> str:
        raise Unreachable(f"https://app:{SECRETS[0]}@a.example/")

    with rath.open_store(tmp_path / "a.db") as store:
        with pytest.raises(Unreachable):
            runner = rath.Runner(rath.Agent(tools=[fetch]), store=store)
            runner.run("Go", id="r", provider=scripted(call("fetch")))
        assert "https://app:***@a.example/" in store.get_run("r").error
        assert all(SECRETS[0].encode() not in file.read_bytes() for file in tmp_path.iterdir())
