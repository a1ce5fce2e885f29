import pytest


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr("rath.llm.client.FIRST_WAIT", 0.001)


@pytest.fixture(autouse=True)
def nothing_learnt(monkeypatch):
    """A later test's server may get the port of an earlier one."""
    monkeypatch.setattr("rath.llm.client._known_repairs", set())
    monkeypatch.setattr("rath.llm.openai.chat.reply._opens_think", set())
