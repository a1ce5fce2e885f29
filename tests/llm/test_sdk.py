import ssl

import httpx2
import openai
import pytest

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


def test_certificates_are_checked():
    context = openai_sdk._tls()
    assert context.verify_mode == ssl.CERT_REQUIRED and context.check_hostname


@pytest.mark.parametrize("more", [{}, {"params": "a=1"}, {"cookies": {"a": "1"}}])
def test_a_request_is_built_as_httpx2_would_build_it(more):
    ours, theirs = openai_sdk._Http(), openai.DefaultAioHttpClient()
    for body in (b"{}", b"[1, 2]"):
        parts = {
            "headers": [("accept", "x")],
            "content": body,
            "timeout": httpx2.Timeout(3),
            **more,
        }
        one, other = (http.build_request("post", "http://a/b", **parts) for http in (ours, theirs))
        for name in ("method", "url", "headers", "content", "extensions"):
            assert getattr(one, name) == getattr(other, name)
