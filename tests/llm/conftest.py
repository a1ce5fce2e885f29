import pytest


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr("rath.llm.client.FIRST_WAIT", 0.001)
