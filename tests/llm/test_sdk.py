import gzip
import ssl
import subprocess

import httpx2
import openai
import pytest

import rath
from rath.llm.openai import sdk as openai_sdk
from tests.support.chat_server import ChatServer, Raw

WHOLE = b'{"choices": [{"message": {"content": "a"}, "finish_reason": "stop"}]}'


@pytest.fixture(params=[False, True], ids=["no proxy", "exempt from a proxy"])
def either_transport(request, monkeypatch):
    with ChatServer() as proxy:
        if request.param:
            monkeypatch.setenv("all_proxy", proxy.url.removesuffix("/v1"))
            monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield
    assert proxy.connections == 0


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
def test_a_redirect_keeps_the_body_and_takes_no_key_to_another_server(model, either_transport):
    with ChatServer("a", "b") as other:
        moved = Raw(status=307, headers={"location": f"{other.url}/chat/completions"})
        with ChatServer(moved, moved) as server:
            provider = rath.Provider(model, base_url=server.url, api_key="SECRET")
            assert [rath.Agent().run(text, provider=provider).text for text in "12"] == ["a", "b"]
    assert other.requests == server.requests
    assert "SECRET" in str(server.headers[1]) and "SECRET" not in str(other.headers)


def test_a_compressed_reply_is_read_and_its_connection_is_used_again(either_transport):
    packed = Raw(gzip.compress(WHOLE), headers={"content-encoding": "gzip"})
    with ChatServer(packed, packed) as server:
        agent = rath.Agent(provider=rath.Provider("m", base_url=server.url))
        assert [agent.run(text).text for text in "12"] == ["a", "a"]
    assert server.connections == 1


@pytest.mark.parametrize("redirected", [False, True])
def test_an_unknown_certificate_is_refused(redirected, either_transport, tmp_path):
    make = "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with ChatServer("a") as server:
        server._server.socket = tls.wrap_socket(server._server.socket, server_side=True)
        url = server.url.replace("http", "https")
        with ChatServer(Raw(status=307, headers={"location": url})) as plain:
            provider = rath.Provider("m", base_url=plain.url if redirected else url, max_retries=0)
            with pytest.raises(
                rath.ProviderError, match=r"Cannot reach.*CERTIFICATE_VERIFY_FAILED"
            ):
                rath.Agent().run("Hi", provider=provider)
    assert server.requests == []


def test_host_names_are_checked():
    assert openai_sdk._tls().check_hostname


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
