import gc
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_ambient_provider(monkeypatch):
    """No test may reach a hosted model through the developer's own settings."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "AZURE_", "RATH_")) or name.endswith("_API_KEY"):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def private_cache(no_ambient_provider, request, monkeypatch, tmp_path_factory):
    """Only `real` tests may download an encoder or write to the developer's cache."""
    if not request.node.get_closest_marker("real"):
        monkeypatch.setenv("RATH_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))
        monkeypatch.setenv("RATH_SEARCH_ENCODER", "none")


@pytest.fixture(autouse=True)
def own_main_module(monkeypatch):
    """Streamlit leaves its script as `__main__`, which multiprocessing would run in a child."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])


@pytest.fixture
def no_component_scan(monkeypatch):
    """For each `AppTest`, Streamlit would search every installed package for components."""
    monkeypatch.setattr("streamlit.components.v2.manifest_scanner.scan_component_manifests", list)


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # Or each full collection goes through every imported package, for a second.


@pytest.fixture(autouse=True)
def no_wait_from_an_earlier_429():
    """A later test's server may get the same port."""
    from rath.llm.client import pauses

    pauses.clear()
