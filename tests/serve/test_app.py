"""Keys, callers, origins, limits, mounting, and the OpenAPI document."""

import asyncio
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import aiohttp
import httpx2
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

import rath
from rath.serve import Caller, bodies, create_app
from rath.testing import scripted
from tests.support.chat_server import ChatServer
from tests.support.serving import serving, until

CHAT = "/v1/chat/completions"
BODY = {"model": "agent", "messages": [{"role": "user", "content": "Hi"}]}


@contextmanager
def http_to(agent=None, **settings):
    app = create_app(agent or rath.Agent(), **{"provider": scripted(*["Hello."] * 9)} | settings)
    with serving(app) as url, httpx2.Client(base_url=url, timeout=20, verify=False) as http:
        http.service = app.state._service
        yield http


def said(response):
    return response.json()["choices"][0]["message"]["content"]


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


def test_the_key_guards_all_but_the_health_check(monkeypatch):
    monkeypatch.setenv("RATH_API_KEY", "right\n")
    with http_to() as http:
        for given in (b"", b"Bearer wrong", b"Basic right", b"Bearer r\xe9", b"right"):
            headers = {"authorization": given}
            assert refusal(http.post(CHAT, json=BODY, headers=headers)) == (401, "invalid_api_key")
        for path in ("/v1/models", "/v1/models/agent", "/openapi.json"):
            assert http.get(path).status_code == 401
        assert http.get("/health").json() == {"status": "ok"}
        right = {"authorization": "bearer right", "host": "api.example"}
        assert said(http.post(CHAT, json=BODY, headers=right)) == "Hello."


@pytest.mark.parametrize("kind", ["blocking", "async"])
def test_identify_gives_the_context_from_which_deps_are_made(kind):
    def identify(request):
        name = request.headers.get("x-user")
        return name == "true" or (Caller(name, {"name": name}) if name else None)

    async def identify_later(request):
        return identify(request)

    with http_to(
        rath.Agent(lambda ctx: ctx.deps),
        provider=scripted(lambda request: request.messages[0].content),
        identify=identify if kind == "blocking" else identify_later,
        make_deps=lambda context: context.pop("name").upper(),
    ) as http:
        assert http.post(CHAT, json=BODY).status_code == 401
        assert http.post(CHAT, json=BODY, headers={"x-user": "true"}).status_code == 500
        foreign = {"x-user": "a", "origin": "https://other.example"}
        assert http.post(CHAT, json=BODY, headers=foreign).status_code == 403
        assert said(http.post(CHAT, json=BODY, headers={"x-user": "a"})) == "A"


@pytest.mark.parametrize(
    "given", [{"owner": ""}, {"context": rath.Budget()}, {"can_approve": "false"}]
)
def test_a_bad_caller_is_named(given):
    with pytest.raises(rath.ConfigError, match=next(iter(given))):
        Caller(**{"owner": "ann"} | given)


def test_without_a_key_other_origins_and_hosts_are_refused():
    with http_to(allowed_origins="https://ours.example/", allowed_hosts=["Box.example"]) as http:
        for origin in ("https://other.example", "null", "http://127.0.0.1:1"):
            response = http.post(CHAT, json=BODY, headers={"origin": origin})
            assert refusal(response) == (403, "origin_not_allowed")
        for host in ("other.example", "localhost.other.example", "["):
            response = http.post(
                CHAT, json=BODY, headers={"host": host, "origin": f"http://{host}"}
            )
            assert refusal(response) == (403, "host_not_allowed")
        assert http.service.provider.client.requests == []
        for host in ("localhost:1", "[::1]:1", "box.example"):
            assert http.post(
                CHAT, json=BODY, headers={"host": host, "origin": f"http://{host}"}
            ).is_success
        ours = {"origin": "https://ours.example", "access-control-request-method": "POST"}
        for response in (
            http.options(CHAT, headers=ours),
            http.post(CHAT, json=BODY, headers=ours),
        ):
            assert response.is_success
            assert response.headers["access-control-allow-origin"] == "https://ours.example"
        assert "x-should-retry" in response.headers["access-control-expose-headers"]


def test_without_a_key_the_app_answers_only_on_loopback():
    async def ask():  # In memory: the address only fills the ASGI scope.
        async with httpx2.AsyncClient(
            transport=httpx2.ASGITransport(create_app(rath.Agent()))
        ) as http:
            return await http.get("http://192.0.2.1:8000/v1/models", headers={"host": "localhost"})

    assert refusal(asyncio.run(ask())) == (403, "host_not_allowed")


def test_bodies_past_the_limits_are_refused():
    with http_to(max_body_bytes=300_000) as http:
        assert refusal(http.post(CHAT, content=b" " * 300_001)) == (413, "body_too_large")
        assert http.post(CHAT, content=iter([b" " * 200_000] * 2)).status_code == 413
        deep = b'{"metadata":' + b"[" * 101 + b"]" * 101 + b"}"
        for body in (deep, b"[" * 290_000, b"{", b"[]", b"\xff", b'{"n": NaN}', b"9" * 9000):
            assert refusal(http.post(CHAT, content=body)) == (400, "invalid_json")
        assert refusal(http.get(CHAT)) == (405, "method_not_allowed")
        assert "/v1" in http.post("/chat/completions").json()["error"]["message"]
        assert http.service.running == 0


def test_a_body_that_never_ends_is_refused(monkeypatch):
    monkeypatch.setattr(bodies, "BODY_SECONDS", 0.01)

    async def endless():
        yield b"{"
        await asyncio.Event().wait()

    async def ask():
        transport = httpx2.ASGITransport(create_app(rath.Agent()))
        async with httpx2.AsyncClient(transport=transport) as http:
            return await http.post(f"http://localhost{CHAT}", content=endless())

    assert refusal(asyncio.run(ask())) == (408, "body_too_slow")


def test_one_run_too_many_gets_a_429_and_a_budget_a_422():
    go = threading.Event()
    provider = scripted(lambda _: asyncio.to_thread(lambda: go.wait(20) and "One."), "Two.")
    with http_to(provider=provider, max_runs=1) as http, ThreadPoolExecutor() as pool:
        first = pool.submit(http.post, CHAT, json=BODY)
        until(lambda: provider.client.requests)
        second = http.post(CHAT, json=BODY)
        go.set()
        assert (refusal(second), second.headers["retry-after"]) == ((429, "too_many_runs"), "1")
        assert said(first.result()) == "One."
        until(lambda: http.service.running == 0)
        assert said(http.post(CHAT, json=BODY)) == "Two."
    with http_to(budget=rath.Budget(requests=0)) as http:
        assert refusal(http.post(CHAT, json=BODY)) == (422, "run_limit_reached")


def test_it_can_be_mounted():
    outer = Starlette(routes=[Mount("/ai", create_app(rath.Agent(), provider=scripted("Hello.")))])
    with serving(outer) as url:
        assert said(httpx2.post(f"{url}/ai{CHAT}", json=BODY)) == "Hello."
        assert httpx2.get(f"{url}/ai/openapi.json").json()["servers"] == [{"url": "/ai"}]
        assert httpx2.get(f"{url}/ai/health", headers={"host": "probe.example"}).is_success


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"api_key": ""}, "not empty"),
        ({"max_runs": 0}, "max_runs"),
        ({"identify": "me"}, "identify"),
        ({"temporal": "localhost:7233"}, "store"),
        ({"allowed_origins": ["example.com"]}, "https://example.com"),
        ({"allowed_origins": ["*"]}, "needs an API key"),
        ({"allowed_hosts": ["example.com:80"]}, "allowed host"),
    ],
)
def test_a_bad_setting_is_named(settings, words):
    with pytest.raises(rath.ConfigError, match=words):
        create_app(rath.Agent(), **settings)


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({"speaker": rath.Agent()}, "name= of its own"),
        ({"speaker": rath.Agent(name="a"), "drafter": rath.Agent(name="a")}, "name= of its own"),
        ({"speaker": "editor"}, "must be a workflow"),
    ],
)
def test_a_speaker_that_could_be_taken_for_another_is_refused(attributes, words):
    with pytest.raises(rath.ConfigError, match=words):
        create_app(type("Article", (rath.Workflow,), attributes)())


def test_the_deadline_of_an_earlier_stop_cuts_no_later_run():
    async def slow(_):
        await asyncio.sleep(0.1)
        return "Hello."

    async def ask():
        app = create_app(rath.Agent(), provider=scripted(slow), drain_seconds=0.05)
        async with app.router.lifespan_context(app):
            pass
        client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app))
        async with client, app.router.lifespan_context(app):
            return await client.post(f"http://localhost{CHAT}", json=BODY)

    assert said(asyncio.run(ask())) == "Hello."


def test_streams_that_are_all_open_at_once_end_with_their_own_answers():
    count = 100  # benchmarks/server.py has 500.
    all_there = threading.Barrier(count, timeout=60)

    def echo(body):
        all_there.wait()
        return f"<{body['messages'][0]['content']}>"

    async def ask_all(url):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:

            async def ask(n):
                body = BODY | {"stream": True, "messages": [{"role": "user", "content": str(n)}]}
                async with http.post(url + CHAT, json=body) as response:
                    return await response.text()

            return await asyncio.gather(*map(ask, range(count)))

    with ChatServer(echo) as model:
        provider = rath.Provider("openai/m", base_url=model.url)
        with serving(create_app(rath.Agent(), provider=provider)) as url:
            streams = asyncio.run(ask_all(url))
    for n, stream in enumerate(streams):
        assert "".join(re.findall(r'"content":"(.*?)"', stream)) == f"<{n}>"
        assert stream.endswith("data: [DONE]\n\n")
