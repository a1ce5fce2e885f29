"""The client for `local/HUB_ID` and `local/FOLDER`: a model in this process, with no key."""

import asyncio
import re
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from rath._base.native import native_call
from rath.errors import ConfigError, ProviderError
from rath.events import Event, ReasoningDelta, TextDelta
from rath.llm.local.calls import CallSplitter
from rath.llm.local.engine import engine_for
from rath.llm.local.prompt import offered, text_turns
from rath.llm.messages import RathLLMChatRequest, RathLLMChatResponse, RathLLMChoice, RathLLMMessage
from rath.llm.provider import Provider
from rath.llm.think import Delta, ThinkSplitter

DEFAULT_MODEL = "local/HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_MAX_TOKENS = 1024
_EXTRA = ("top_k", "min_p", "repetition_penalty", "grammar", "grammar_type", "enable_thinking")

# `None` means that the engine is making progress but has no text to show.
_Item = Delta | RathLLMChatResponse | BaseException | None


class LocalClient:
    """Answers with the model that `request.provider` names. All instances share the engines."""

    async def stream(
        self, request: RathLLMChatRequest
    ) -> AsyncIterator[Event | RathLLMChatResponse]:
        """Yield the reply's deltas, and last the whole response. A cancel stops the engine.

        Raises:
            ConfigError: The model cannot be found or loaded, or cannot take this request.
            ContextOverflowError: The prompt is too long.
            ProviderError: The engine failed, or was silent for longer than the timeout.
        """
        loop, cancel = asyncio.get_running_loop(), threading.Event()
        items: asyncio.Queue[_Item] = asyncio.Queue()

        def send(item: _Item) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(items.put_nowait, item)

        def work() -> None:
            try:
                send(_answer(request, send, cancel))
            except BaseException as error:
                send(error)

        threading.Thread(target=work, name="rath-local", daemon=True).start()
        timeout = None  # The timeout starts only after loading and queueing.
        try:
            while True:
                try:
                    async with asyncio.timeout(timeout):
                        item = await items.get()
                except TimeoutError:
                    raise ProviderError(
                        f"{request.provider.model} was silent for {timeout} s. "
                        "Raise the provider's timeout, or shorten the prompt."
                    ) from None
                timeout = request.provider.timeout
                if isinstance(item, BaseException):
                    raise item
                if item is not None:
                    yield item
                if isinstance(item, RathLLMChatResponse):
                    return
        finally:
            cancel.set()


def _sampling(provider: Provider) -> dict[str, Any]:
    if unknown := provider.extra.keys() - set(_EXTRA):
        raise ConfigError(
            f"A local model has no setting {', '.join(sorted(unknown))}. "
            f"Its extra= takes: {', '.join(_EXTRA)}."
        )
    temperature = provider.temperature
    if temperature is None:  # Greedy, unless a setting makes sense only with sampling.
        samples = provider.top_p is not None or provider.extra.keys() & {"top_k", "min_p"}
        temperature = 1.0 if samples else 0.0
    if not temperature >= 0:
        raise ConfigError(f"Provider's temperature must be 0 or more, not {temperature}.")
    if temperature and provider.seed is not None:
        raise ConfigError(
            "A local model cannot seed a request. For repeatable replies, set temperature=0."
        )
    stops = [provider.stop] if isinstance(provider.stop, str) else provider.stop or ()
    return {
        "temperature": temperature,
        "top_p": provider.top_p,
        "max_tokens": provider.max_tokens or DEFAULT_MAX_TOKENS,
        "stop_seqs": [stop for stop in stops if stop] or None,
        "frequency_penalty": provider.frequency_penalty,
        "presence_penalty": provider.presence_penalty,
        **provider.extra,
    }


def _answer(
    request: RathLLMChatRequest, send: Callable[[Delta | None], None], cancel: threading.Event
) -> RathLLMChatResponse:
    provider = request.provider
    name = (provider.model or "").removeprefix("local/")
    # Validate the request first, because loading the model may take minutes.
    settings = _sampling(provider)
    switches = {key: settings.pop(key) for key in settings.keys() & {"enable_thinking"}}
    tools, forced = offered(request)
    turns = text_turns(request.messages, bool(tools))

    thinking, calling = ThinkSplitter(), CallSplitter([tool.name for tool in tools])
    said: dict[type[Delta], list[str]] = {TextDelta: [], ReasoningDelta: []}

    def show(delta: Delta) -> None:
        if delta.text:
            said[type(delta)].append(delta.text)
            send(delta)

    def sort(deltas: list[Delta]) -> None:
        send(None)
        for delta in deltas:
            show(TextDelta(calling.feed(delta.text)) if isinstance(delta, TextDelta) else delta)

    with engine_for(name, cancel) as engine, native_call(cancel):
        prompt = engine.template.prompt(turns, tools, **switches)
        opened = "<think>" if prompt.rstrip().endswith("<think>") else ""
        start = ("</think>" if opened else "") + engine.template.call_start(tools) if forced else ""
        if request.choices and not opened:  # The pattern would constrain the thinking too.
            pattern = "|".join(map(re.escape, request.choices)).replace(r"\-", "-")
            settings |= {"grammar": f"({pattern})", "grammar_type": "regex"}
        sort(thinking.feed(opened + start))
        reason, usage = engine.generate(
            prompt + start, settings, lambda text: sort(thinking.feed(text)), cancel
        )
    sort(thinking.finish())
    rest, calls = calling.finish()
    show(TextDelta(rest))
    message = RathLLMMessage(
        "assistant",
        "".join(said[TextDelta]) or None,
        tuple(calls[:1] if provider.parallel_tool_calls is False else calls),
        reasoning="".join(said[ReasoningDelta]) or None,
    )
    reason = "tool_calls" if calls and reason == "stop" else reason
    return RathLLMChatResponse(RathLLMChoice(message, reason), usage, model=name)
