import asyncio
import traceback
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

import rath
from rath.errors import ConfigError, ProviderError
from rath.llm import Provider
from tests.support.asking import assert_a_timeout_hangs_up
from tests.support.chat_server import ChatServer, error, stall
from tests.support.responses_server import ResponsesServer

KEY = "their-own-key"
AGENT = rath.Agent()
both_kinds = pytest.mark.parametrize("kind", [openai.OpenAI, openai.AsyncOpenAI])
both_apis = pytest.mark.parametrize(
    ("api", "Server"), [("chat", ChatServer), ("responses", ResponsesServer)]
)


def close(client):
    assert not client.is_closed()
    if asyncio.iscoroutine(closing := client.close()):
        asyncio.run(closing)


def ask_from_everywhere(provider):
    texts = [asyncio.run(AGENT.arun("Hi", provider=provider)).text for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        texts += pool.map(lambda _: AGENT.run("Hi", provider=provider).text, range(8))
    assert texts == ["Hello"] * 10


@both_kinds
@both_apis
def test_an_instance_serves_many_threads_and_loops(kind, api, Server):
    with Server(lambda body: "Hello") as server:
        client = kind(base_url=server.url, api_key=KEY, default_headers={"X-Team": "hr"})
        ask_from_everywhere(Provider("openai/m", client=client, api=api, max_retries=0))
        close(client)
    assert {(h["authorization"], h["x-team"]) for h in server.headers} == {(f"Bearer {KEY}", "hr")}
    assert server.requests[0]["model"] == "m"


class Wrapped(httpx2.AsyncBaseTransport):
    def __init__(self):
        self.inner = httpx2.AsyncHTTPTransport()

    async def handle_async_request(self, request):
        return await self.inner.handle_async_request(request)

    async def aclose(self):
        await self.inner.aclose()


@pytest.mark.parametrize(
    "make",
    [
        httpx2.AsyncClient,
        openai.DefaultAioHttpClient,
        lambda **options: httpx2.AsyncClient(transport=Wrapped(), **options),
    ],
)
def test_their_http_client_is_used_and_still_works_on_their_loop(make):
    hooked = []

    async def hook(request):
        hooked.append(request)

    async def main():
        http = make(event_hooks={"request": [hook]})
        async with openai.AsyncOpenAI(base_url=server.url, api_key=KEY, http_client=http) as client:
            for _ in range(2):
                messages = [{"role": "user", "content": "Hi"}]
                await client.chat.completions.create(model="m", messages=messages)
                provider = Provider("m", client=client, max_retries=0)
                await asyncio.to_thread(ask_from_everywhere, provider)

    with ChatServer(lambda body: "Hello") as server:
        asyncio.run(main())
    assert len(hooked) == len(server.requests) == 22


@pytest.mark.parametrize("kind", [openai.AzureOpenAI, openai.AsyncAzureOpenAI])
@pytest.mark.parametrize("deployment", [None, "d"])
@both_apis
def test_azure_instances_reach_their_urls_with_their_token(kind, deployment, api, Server):
    with Server("Hello") as server:
        client = kind(
            azure_endpoint=server.url.removesuffix("/v1"),
            azure_deployment=deployment,
            api_version="v",
            azure_ad_token_provider=lambda: "token",
        )
        assert AGENT.run("Hi", provider=Provider("azure/d", client=client, api=api)).text == "Hello"
        close(client)
    path = "deployments/d/chat/completions" if api == "chat" else "responses"
    assert server.paths == [f"/openai/{path}?api-version=v"]
    assert server.headers[0]["authorization"] == "Bearer token"


@both_kinds
def test_their_retries_do_not_stack_and_their_key_stays_out_of_errors(kind):
    with ChatServer(lambda body: error(500, f"Bad {KEY}")) as server:
        client = kind(base_url=server.url, api_key=KEY, max_retries=5)
        with pytest.raises(ProviderError) as caught:
            AGENT.run("Hi", provider=Provider("m", client=client, max_retries=1))
        close(client)
    assert (len(server.requests), client.max_retries) == (2, 5)
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_their_token_and_headers_stay_out_of_errors():
    token = "made.up-0123456789-0123456789"
    with ChatServer(error(401, f"No Bearer {token}, {KEY} for application/json")) as server:
        client = openai.AzureOpenAI(
            azure_endpoint=server.url,
            api_version="v",
            azure_ad_token_provider=lambda: token,
            default_headers={"X-Gate": KEY},
        )
        with pytest.raises(ProviderError, match=r"No Bearer \*+, \*+ for application/json"):
            AGENT.run("Hi", provider=Provider("d", client=client))
        close(client)


def test_an_instance_with_the_default_http_client_reuses_its_connection():
    with ChatServer("a", "b") as server:
        client = openai.AsyncOpenAI(base_url=server.url, api_key=KEY)
        for _ in range(2):
            AGENT.run("Hi", provider=Provider("m", client=client))
        close(client)
    assert server.connections == 1


def test_an_http_client_that_is_built_differently_is_a_config_error(monkeypatch):
    with ChatServer() as server:
        http = httpx2.AsyncClient()
        client = openai.AsyncOpenAI(base_url=server.url, api_key=KEY, http_client=http)
        with monkeypatch.context() as patch, pytest.raises(ConfigError, match="Pass a blocking"):
            patch.delattr(http, "_mounts")
            AGENT.run("Hi", provider=Provider("m", client=client))
        close(client)


@both_kinds
def test_a_timeout_hangs_up(kind):
    def ask(timeout):
        AGENT.run("Hi", provider=Provider("m", client=client, timeout=timeout, max_retries=0))

    with ChatServer(lambda body: stall()) as server:
        client = kind(base_url=server.url, api_key=KEY)
        assert_a_timeout_hangs_up(server, ask)
        close(client)


def test_a_provider_that_does_not_fit_its_instance_says_why():
    with ChatServer() as server:
        client = openai.OpenAI(base_url=server.url, api_key=KEY)
        close(client)
        for provider, words in [
            (Provider(client=client), "no model"),
            (Provider("m", client=client, api_key="k"), "on that client"),
            (Provider("m", client=client), "is closed"),
        ]:
            with pytest.raises(ConfigError, match=words):
                AGENT.run("Hi", provider=provider)
