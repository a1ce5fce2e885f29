import pytest


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr("rath.llm.retry.FIRST_WAIT", 0.001)
