"""OpenTelemetry spans, in the GenAI semantic conventions."""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from types import TracebackType
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from rath._base.extras import needs_extra
from rath._base.jsonvalue import loads, well_formed
from rath.engine.middleware import Layer, Middleware, ToolRequest, off_the_record
from rath.engine.scope import Scope, current_scope
from rath.errors import ConfigError, DataError, Paused
from rath.llm.masking import masked
from rath.llm.messages import RathLLMChatRequest, RathLLMChatResponse, RathLLMMessage
from rath.llm.parts import File, Image
from rath.llm.provider import Provider, url_of
from rath.session.notes import Route
from rath.tools.context import Context
from rath.tools.result import ToolResult, render

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer, TracerProvider

_SETTINGS = ("temperature", "top_p", "max_tokens", "seed", "frequency_penalty", "presence_penalty")
_VENDORS = {
    "azure": "azure.ai.openai",
    "azure_ai": "azure.ai.inference",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex_ai": "gcp.vertex_ai",
    "watsonx": "ibm.watsonx.ai",
    "xai": "x_ai",
}
_tracer: Tracer | None = None
_content = False


def instrument(tracer_provider: TracerProvider | None = None, *, content: bool = False) -> None:
    """Configure where this process's OpenTelemetry spans go, and what they contain.

    Without this call they go to OpenTelemetry's global tracer provider, if one is set.

    Args:
        tracer_provider: Used instead of the global one. A `NoOpTracerProvider()` turns spans off.
        content: Also record messages, tools' arguments and results, and the text of errors.
    """
    global _tracer, _content
    with needs_extra("otel", "OpenTelemetry"):
        from opentelemetry.trace import TracerProvider
    if not isinstance(tracer_provider, TracerProvider | None) or not isinstance(content, bool):
        raise ConfigError(
            "instrument takes an OpenTelemetry TracerProvider, and content=True or False, not a "
            f"{type(tracer_provider).__name__} and a {type(content).__name__}."
        )
    _tracer, _content = tracer_provider.get_tracer("rath") if tracer_provider else None, content


def _active() -> bool:
    """Whether tracing is on. If a global provider is set, the package is already imported."""
    global _tracer
    if _tracer is None and (trace := sys.modules.get("opentelemetry.trace")):
        with suppress(AttributeError):  # Another thread is still importing it.
            if not isinstance(provider := trace.get_tracer_provider(), trace.ProxyTracerProvider):
                _tracer = provider.get_tracer("rath")
    return _tracer is not None


def _has_content() -> bool:
    return _content and not off_the_record.get()


class Span:
    """A span, which `with` makes current. This base class does nothing, for when tracing is off."""

    def __enter__(self) -> Span:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        pass

    def decided(self, route: Route) -> None:
        """Note a router's decision."""


class _Live(Span):
    def __init__(self, name: str, attributes: dict[str, Any], *, client: bool = False) -> None:
        from opentelemetry.trace import NoOpTracer, SpanKind, use_span

        # `instrument` may have turned tracing off since the caller checked.
        tracer = _tracer if _active() and _tracer else NoOpTracer()
        kind = SpanKind.CLIENT if client else SpanKind.INTERNAL
        self.span = tracer.start_span(name.strip(), kind=kind, attributes=_known(attributes))
        self.content = _has_content() and self.span.is_recording()
        # Do not let OpenTelemetry record exceptions, since it would include their message and
        # traceback.
        self.current = use_span(self.span, True, False, False)

    def __enter__(self) -> _Live:
        self.current.__enter__()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, Paused) and current_scope().branch.run.journal:
            self.span.set_attribute("rath.waiting", True)
        elif error is not None:
            from opentelemetry.trace import StatusCode

            self.span.set_attribute("error.type", type(error).__name__)
            message = self.content and well_formed(
                masked(str(error), current_scope().known_providers())
            )
            self.span.set_status(StatusCode.ERROR, message or None)
            if not isinstance(error, Exception):
                self.span.set_attribute("rath.cancelled", True)
        self.current.__exit__(None, None, None)

    def answered(self, response: RathLLMChatResponse) -> None:
        if not self.span.is_recording():
            return
        usage, choice = response.usage, response.primary_choice
        facts = {
            "gen_ai.response.id": response.id,
            "gen_ai.response.model": response.model,
            "gen_ai.response.finish_reasons": [choice.finish_reason],
            "gen_ai.usage.input_tokens": usage.input_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens or None,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
            "rath.usage.cost": usage.cost,
        }
        if self.content:
            reason = "tool_call" if choice.finish_reason == "tool_calls" else choice.finish_reason
            reply = _message(choice.message) | {"finish_reason": reason}
            facts["gen_ai.output.messages"] = _json([reply])
        self.span.set_attributes(_known(facts))

    def decided(self, route: Route) -> None:
        names = ["outcome", "workflow", "decided_by", "confidence"] + ["reply"] * self.content
        self.span.set_attributes(_known({f"rath.route.{n}": getattr(route, n) for n in names}))

    def returned(self, result: object) -> None:
        if self.content:
            with suppress(DataError):  # Other middleware may yet give it a JSON form.
                text = render(result.value if isinstance(result, ToolResult) else result).text
                self.span.set_attribute("gen_ai.tool.call.result", well_formed(text))


_OFF = Span()


class Spans(Middleware):
    """Makes a span of each real request and tool call."""

    async def model(self, request: RathLLMChatRequest, ctx: Context[Any], call_next: Any) -> Any:
        with _request_span(request) as span:
            span.answered(response := await call_next(request))
        return response

    async def tool(self, call: ToolRequest, ctx: Context[Any], call_next: Any) -> Any:
        with _tool_span(call) as span:
            span.returned(result := await call_next(call))
        return result


def add_spans(scope: Scope) -> None:
    """Add the tracing middleware to a scope, if tracing is on and the scope lacks it."""
    if _active() and not any(isinstance(layer.middleware, Spans) for layer in scope.innermost):
        scope.innermost += (Layer(Spans(), scope.branch),)


def workflow_span(name: str, *, agent: bool) -> Span:
    if not _active():
        return _OFF
    kind = "agent" if agent else "workflow"
    facts = {"gen_ai.operation.name": f"invoke_{kind}", f"gen_ai.{kind}.name": name}
    return _Live(f"invoke_{kind} {name}", facts)


def route_span(router: str) -> Span:
    return _Live(f"route {router}", {"rath.router.name": router}) if _active() else _OFF


def _request_span(request: RathLLMChatRequest) -> _Live:
    provider = request.provider
    stop = [provider.stop] if isinstance(provider.stop, str) else provider.stop
    facts = _destination(provider) | {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.stop_sequences": stop,
        "gen_ai.output.type": "json" if request.output_schema else None,
        **{f"gen_ai.request.{name}": getattr(provider, name) for name in _SETTINGS},
    }
    live = _Live(f"chat {facts['gen_ai.request.model'] or ''}", facts, client=True)
    if live.content:
        sent = [_message(message) for message in request.messages if not message.held_by_server]
        live.span.set_attribute("gen_ai.input.messages", _json(sent))
        if tools := request.tools:
            specs = [
                {
                    "type": "function",
                    "name": t.name,
                    "description": t.description,
                    "parameters": t.schema,
                }
                for t in tools
            ]
            live.span.set_attribute("gen_ai.tool.definitions", _json(specs))
    return live


def _tool_span(call: ToolRequest) -> _Live:
    name = call.name if call.tool else "unknown"  # A name that the model made up is content.
    facts = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": call.id,
        "gen_ai.tool.call.arguments": _json(call.arguments) if _has_content() else None,
    }
    return _Live(f"execute_tool {name}", facts)


def _destination(provider: Provider) -> dict[str, Any]:
    model = provider.model or ""
    vendor, name = model.split("/", 1) if "/" in model else ("openai", model)
    facts: dict[str, Any] = {"gen_ai.request.model": name or None}
    with suppress(ValueError):  # The request itself will say what is wrong with the URL.
        url = urlsplit(url_of(provider) if vendor == "openai" else provider.base_url or "")
        if url.hostname:
            port = url.port or (443 if url.scheme == "https" else 80)
            facts |= {"server.address": url.hostname, "server.port": port}
    if "/" not in model and callable(getattr(provider.client, "stream", None)):
        vendor = "custom"
    return facts | {"gen_ai.provider.name": _VENDORS.get(vendor, vendor)}


def _message(message: RathLLMMessage) -> dict[str, Any]:
    if message.role == "tool":
        result = {"id": message.tool_call_id, "response": message.content}
        return {"role": "tool", "parts": [{"type": "tool_call_response", **result}]}
    texts = ("reasoning", message.reasoning), ("text", message.content or message.refusal)
    parts: list[dict[str, Any]] = [{"type": kind, "content": text} for kind, text in texts if text]
    for part in message.parts:
        # Leave out the content, which is large, and the URL, which may be signed.
        if isinstance(part, Image | File):
            parts.append({"type": "attachment", "mime_type": part.media_type})
    for call in message.tool_calls:
        arguments = call.arguments
        with suppress(DataError):
            arguments = loads(arguments)
        parts.append(
            {"type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments}
        )
    return {"role": message.role, "parts": parts}


def _json(value: object) -> str:
    return well_formed(json.dumps(value, ensure_ascii=False))


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        k: well_formed(v) if type(v) is str else v for k, v in attributes.items() if v is not None
    }
