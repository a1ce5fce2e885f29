import ssl
import uuid

import pytest
from openai._base_client import BaseClient

import rath
from rath.llm.openai import sdk as openai_sdk
from tests.support.chat_server import ChatServer, Raw


def test_each_request_has_its_own_key_headers_and_body():
    asked = [("k1", "a", "short"), ("k2", "a", "longer é"), ("k1", "b", "x" * 5000)] * 2
    with ChatServer(lambda body: body["messages"][0]["content"]) as server:
        for key, team, text in asked:
            provider = rath.Provider(
                "m", base_url=server.url, api_key=key, headers={"x-team": team}
            )
            assert rath.Agent().run(text, provider=provider).text == text
    sent = [(headers["authorization"], headers["x-team"]) for headers in server.headers]
    assert sent == [(f"Bearer {key}", team) for key, team, _ in asked]


@pytest.mark.parametrize("model", ["m", "azure/m"])
def test_a_redirect_keeps_the_body_and_takes_no_key_to_another_server(model):
    with ChatServer("a", "b") as other:
        moved = Raw(status=307, headers={"location": f"{other.url}/chat/completions"})
        with ChatServer(moved, moved) as server:
            provider = rath.Provider(model, base_url=server.url, api_key="SECRET")
            assert [rath.Agent().run(text, provider=provider).text for text in "12"] == ["a", "b"]
    assert other.requests == server.requests
    assert "SECRET" in str(server.headers[1]) and "SECRET" not in str(other.headers)


@pytest.fixture
def builds(monkeypatch):
    """Each request that the package builds itself goes through the functions in this list."""
    hooks, build = [], BaseClient._build_request

    def hooked(*args, **more):
        request = build(*args, **more)
        for hook in hooks:
            hook(request)
        return request

    monkeypatch.setattr(BaseClient, "_build_request", hooked)
    return hooks


def ask_four_times(model):
    with ChatServer(lambda body: "Hello") as server:
        provider = rath.Provider(model, base_url=server.url, api_key=str(uuid.uuid4()))
        for text in "abcd":
            rath.Agent().run(text, provider=provider)
    return server


@pytest.mark.parametrize("model", ["m", "azure/m"])
def test_the_package_builds_only_the_first_request_of_a_kind(model, builds):
    built = []
    builds.append(built.append)
    server = ask_four_times(model)
    assert len(built) == 2  # Once blank, and once to compare.
    assert "x-stainless" not in str(server.headers)


@pytest.mark.parametrize("make", [lambda body: str(uuid.uuid4()), bytes.hex])
def test_a_version_that_gives_each_request_its_own_header_builds_them_all(make, builds):
    builds.append(lambda request: request.headers.update({"x-own": make(request.content)}))
    assert len({headers["x-own"] for headers in ask_four_times("m").headers}) == 4


@pytest.mark.parametrize("loaded", [None, ssl._create_unverified_context()])
def test_certificates_are_checked_whatever_aiohttp_holds(loaded, monkeypatch):
    monkeypatch.setattr("aiohttp.connector._SSL_CONTEXT_VERIFIED", loaded)  # It fails if that goes.
    for context in (openai_sdk._TLS, openai_sdk._tls()):
        assert context.verify_mode == ssl.CERT_REQUIRED and context.check_hostname
