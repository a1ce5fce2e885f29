"""The client for every other `VENDOR/NAME`: litellm translates the request, and signs it."""

import asyncio
import dataclasses
import functools
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

import attrs
import httpx

from rath._base.http_logs import urls_logged_as
from rath._base.jsonvalue import dumps
from rath._base.threads import in_thread
from rath.errors import ConfigError, ProviderError, RathError
from rath.llm.client import Item, Plan
from rath.llm.failures import Failures
from rath.llm.history import with_text_results
from rath.llm.litellm import litellm, transport
from rath.llm.litellm.anthropic import AnthropicAssembler
from rath.llm.litellm.bedrock import BedrockAssembler, FrameParser
from rath.llm.litellm.claude import ClaudeRequest, mark_for_cache, wants_cache
from rath.llm.litellm.gemini import GeminiAssembler, add_hosted_tools
from rath.llm.litellm.ollama import LineParser, OllamaAssembler, without_truncation
from rath.llm.litellm.options import fit, options_for, takes_schema
from rath.llm.litellm.other import Unseen, causes_of, is_a, is_broken, read_stream, read_whole
from rath.llm.messages import RathLLMChatRequest, RathLLMChatResponse
from rath.llm.openai import wire
from rath.llm.openai.body import Parser, Reader, read_body
from rath.llm.openai.chat.client import adapting, request_body, response_format, turns_of
from rath.llm.openai.dialects import dialect_of
from rath.llm.provider import Provider, public_url

MAX_PAUSES = 20
# As `ollama/`, litellm pastes tools into the prompt and forces every answer to be JSON. As
# `aiohttp_openai/`, it hides the connection.
_ALIASES = {"ollama": "ollama_chat", "aiohttp_openai": "custom_openai"}
_CANNOT_FORBID_CALLS = ("bedrock", "ollama_chat")
_on_openai_package: set[str] = set()
# The vendors for which litellm ignores `client=`. Any other is added when its first reply shows it.
_unseen = {"amazon_nova", "cloudflare", "cohere", "cohere_chat", "gradient_ai", "replicate"}
_unseen |= {"sagemaker", "triton"}


def stream(request: RathLLMChatRequest) -> AsyncGenerator[Item, None]:
    """Make one attempt, as `ChatClient.stream` describes."""
    provider = request.provider
    vendor, _, name = (provider.model or "").partition("/")
    if vendor in _ALIASES:
        vendor = _ALIASES[vendor]
        provider = dataclasses.replace(provider, model=f"{vendor}/{name}")
    plan = Plan(attrs.evolve(request, provider=provider), (provider.base_url, provider.model))
    if (form := response_format(request)) and not takes_schema(provider, form):
        plan.change(output_schema=None)
    if request.tools and request.tool_choice == "none" and vendor in _CANNOT_FORBID_CALLS:
        plan.change(tools=None, output_schema=None)
    if vendor == "deepseek":
        plan.change(messages=with_text_results(request.messages))
    return adapting(_send, plan, "max_tokens", api=None)


async def _send(request: RathLLMChatRequest, limit_name: str) -> AsyncGenerator[Item, None]:
    failures, vendor = _failures(request.provider), str(request.provider.model).partition("/")[0]
    try:
        if vendor not in _unseen:
            with suppress(Unseen):
                async with aclosing(_Attempt(request, limit_name, failures).items()) as items:
                    async for item in items:
                        yield item
                return
            _unseen.add(vendor)
        async with aclosing(
            read_whole(_Attempt(request, limit_name, failures).options, failures)
        ) as items:
            async for item in items:
                yield item
        return
    except RathError:
        raise
    except Exception as error:
        failure = _failure(error, failures)
    raise failure


class _Attempt:
    """One request, from the arguments for litellm to the end of the reply."""

    def __init__(self, request: RathLLMChatRequest, limit_name: str, failures: Failures) -> None:
        provider, model = request.provider, request.provider.model or ""
        self._request, self._failures = request, failures
        plain = _functions_only(request)
        self._turns = turns_of(plain)
        # Parsed from the bytes, because litellm changes the messages that it is given.
        options = options_for(provider, request_body(plain, model, limit_name), timeout=None)
        fit(options, provider)
        self.options, self._claude = options, None
        if dialect_of(provider).name == "anthropic":
            self._claude = ClaudeRequest(request, self._turns, options)
        elif model.startswith("openrouter/anthropic/") and wants_cache(request):
            mark_for_cache(options["messages"], last=True)

    async def items(self) -> AsyncGenerator[Item, None]:
        handler, reply = await transport.handler(), None
        exchange = transport.Exchange()
        items: AsyncGenerator[Item, None] | None = None
        try:
            try:
                with exchange.active(), urls_logged_as(public_url):
                    async with asyncio.timeout(self._request.provider.timeout):
                        reply = await self._complete(handler)
                    # For some vendors, litellm sends the request only when its stream is read.
                    items = read_stream(reply, exchange, self._failures)
                    first = await anext(items)
                yield first
            except transport.Built as built:
                items = self._send_directly(handler.client, built.form, built.request)
            async for item in items:
                yield item
        finally:
            for opened in filter(None, (items, reply, exchange.tap)):
                await opened.aclose()

    async def _complete(self, handler: object) -> Any:
        """Call litellm. The kind of `client=` that a vendor needs can only be found by trying."""
        model = self.options["model"]
        if model not in _on_openai_package:
            try:
                return await litellm.acompletion(**self.options, client=handler)
            except Exception as error:
                if not any("AsyncHTTPHandler" in str(cause) for cause in causes_of(error)):
                    raise
            _on_openai_package.add(model)
        return await litellm.acompletion(**self.options, client=self._sdk())

    def _sdk(self) -> Any:
        options = self.options
        _, _, key, url = litellm.get_llm_provider(
            options["model"], api_base=options["api_base"], api_key=options["api_key"]
        )
        url = options["api_base"] or url or litellm.api_base
        return transport.offline_sdk(url, options["api_key"] or key or litellm.api_key)

    def _send_directly(
        self, http: httpx.AsyncClient, form: str | None, request: httpx.Request
    ) -> AsyncGenerator[Item, None]:
        """Send the request that litellm built, and read the reply."""
        failures, body = self._failures, request.content
        read = functools.partial(self._post, http, request)
        prefix = self._claude.prefix if self._claude else None
        if form == "anthropic":
            return self._through_pauses(read, json.loads(body), prefix)
        if form == "gemini":
            add_hosted_tools(fields := json.loads(body), self._request, self._turns)
            return read(wire.encode(fields), GeminiAssembler(failures))
        if form == "bedrock":  # Its body is signed, and so cannot be changed.
            tools = json.loads(body).get("toolConfig", {}).get("tools", ())
            sent = [tool["toolSpec"]["name"] for tool in tools if "toolSpec" in tool]
            names = dict(zip(sent, (t.name for t in self._request.tools or ()), strict=False))
            return read(body, BedrockAssembler(failures, prefix, names), FrameParser())
        if form == "ollama":
            body = wire.encode(without_truncation(json.loads(body)))
            return read(body, OllamaAssembler(failures), LineParser())
        if form is None:
            raise ConfigError(f"{self.options['model']!r} is not a chat model. Choose one that is.")
        return read(body)

    async def _through_pauses(
        self, read: Any, body: dict[str, Any], prefix: str | None
    ) -> AsyncGenerator[Item, None]:
        """Anthropic pauses a long turn of hosted tools, and goes on if it is sent that turn."""
        if self._claude:
            self._claude.finish(body)
        reader, history = AnthropicAssembler(self._failures, prefix), body["messages"]
        for _ in range(MAX_PAUSES + 1):
            async with aclosing(read(wire.encode(body), reader)) as items:
                async for item in items:
                    if reader.finish_reason != "pause_turn" or not isinstance(
                        item, RathLLMChatResponse
                    ):
                        yield item
            if reader.finish_reason != "pause_turn":
                return
            body["messages"] = [*history, {"role": "assistant", "content": reader.content()}]
            reader.resume()
        raise ProviderError(
            f"{self._failures.where} paused one turn more than {MAX_PAUSES} times. Ask for less, "
            "or limit the hosted tool with max_uses.",
            code="pause_turn",
        )

    async def _post(
        self,
        http: httpx.AsyncClient,
        request: httpx.Request,
        body: bytes,
        reader: Reader | None = None,
        parser: Parser | None = None,
    ) -> AsyncGenerator[Item, None]:
        failures, timeout = self._failures, self._request.provider.timeout
        async with asyncio.timeout(timeout):
            with urls_logged_as(public_url):
                response = await http.send(transport.with_body(request, body), stream=True)
        async with aclosing(response):
            if not response.is_success:
                async with asyncio.timeout(timeout):
                    refusal = await response.aread()
                raise failures.reported(refusal, response.status_code, response.headers)
            pieces: Any = response.aiter_bytes()
            async with (
                aclosing(pieces),
                aclosing(read_body(pieces, failures, reader, parser)) as items,
            ):
                async for item in items:
                    yield item


def _functions_only(request: RathLLMChatRequest) -> RathLLMChatRequest:
    """The request without its hosted tools, which are added to the body that litellm builds."""
    if not (names := [tool.name for tool in request.tools or () if tool.hosted]):
        return request
    functions = tuple(tool for tool in request.tools or () if not tool.hosted)
    choice = "auto" if request.tool_choice in names else request.tool_choice
    return attrs.evolve(request, tools=functions or None, tool_choice=choice, output_schema=None)


async def embeddings(provider: Provider, texts: list[str]) -> Any:
    """One attempt at the vectors of `texts`: the reply as JSON, in OpenAI's form.

    Raises:
        ProviderError: The server failed.
    """
    body = dumps({"model": provider.model, "input": texts, **provider.extra})
    options = options_for(provider, body, provider.timeout)
    try:
        # litellm's async function would leave tasks running on the loop.
        with urls_logged_as(public_url):
            reply = await in_thread(lambda: litellm.embedding(**options))
        return reply.model_dump(warnings=False)
    except Exception as error:
        failure = _failure(error, _failures(provider))
    raise failure


def _failures(provider: Provider) -> Failures:
    where = provider.base_url or (provider.model or "").partition("/")[0]
    return Failures(provider, where, "Check api_key=, or the vendor's key in the environment.")


def _failure(error: Exception, failures: Failures) -> RathError:
    """Find the real cause of a failure, which litellm often reports as a generic 500."""
    if isinstance(error, TimeoutError):
        return failures.silent()
    if isinstance(error, litellm.UnsupportedParamsError):
        return ConfigError(
            f"{failures.reported(error.message)} Remove the setting from the provider, or pass "
            "extra={'drop_params': True}."
        )
    causes: list[Any] = list(causes_of(error))
    for cause in reversed(causes):
        if isinstance(cause, ConfigError):  # From a hook of ours, inside litellm.
            return ConfigError(str(cause))
        made_up = type(cause).__module__ == "litellm.exceptions"
        if not made_up and is_a(cause, "HTTPStatusError", "APIStatusError"):
            response = cause.response
            with suppress(RuntimeError):  # The body was not read.
                body = response.text or getattr(cause, "message", "")
                return failures.reported(body, response.status_code, response.headers)
    if is_broken(error):
        return failures.unreachable(causes[-1])
    body = getattr(error, "body", None) or str(error)
    return failures.reported(body, getattr(error, "status_code", None))
