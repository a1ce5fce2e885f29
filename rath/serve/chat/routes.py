"""OpenAI's routes: the list of models, and a chat completion, plain or streamed."""

import asyncio
import os
import threading
import time
from contextlib import suppress
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rath._base.jsonvalue import dumps
from rath._base.threads import cancel_and_wait
from rath.errors import IncompleteError
from rath.events import Done, Event
from rath.flow.workflow import RunOptions
from rath.llm.provider import Provider, layered
from rath.llm.usage import UNKNOWN_USAGE, Usage
from rath.serve.access import Caller
from rath.serve.answer import Answer, answer_of
from rath.serve.chat.request import ChatRequest, read_request
from rath.serve.errors import FINAL, ApiError, Json, public_error
from rath.serve.service import Service

PING_SECONDS = 10.0  # Proxies close a connection that stays silent.
STALL_SECONDS = 60.0  # How long a client may leave what was sent unread.
_PIECE = 2**14
_STARTED = int(time.time())
_SSE = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}


async def list_models(service: Service, request: Request) -> Response:
    await service.caller(request)
    return Json({"object": "list", "data": [_model(name) for name in service.workflows]})


async def show_model(service: Service, request: Request) -> Response:
    await service.caller(request)
    return Json(_model(service.workflow(request.path_params["model"]).name))


def _model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "rath"}


async def complete(service: Service, request: Request) -> ASGIApp:
    caller = await service.caller(request)

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        with service.slot():  # Before the body is read, so that the slots bound memory too.
            asked = await service.read_json(request, read_request)
            await _Completion(service, caller, asked, send).serve(receive)

    return respond


class _Completion:
    """One run, and the response that reports it. The run never waits for the client."""

    def __init__(self, service: Service, caller: Caller, asked: ChatRequest, send: Send) -> None:
        self.service, self.caller, self.asked, self.send = service, caller, asked, send
        self.workflow = service.workflow(asked.model)
        self.answer = Answer(service.live_paths[asked.model], final=asked.stream)
        self.head = {
            "id": f"chatcmpl-{os.urandom(12).hex()}",
            "object": "chat.completion.chunk" if asked.stream else "chat.completion",
            "created": int(time.time()),
            "model": asked.model,
        }
        self.loop, self.thread = asyncio.get_running_loop(), threading.get_ident()
        self.changed = asyncio.Event()
        self.usage = UNKNOWN_USAGE
        self.begun = self.overdue = False

    async def serve(self, receive: Receive) -> None:
        run, gone = asyncio.create_task(self._run()), asyncio.create_task(_disconnect(receive))
        run.add_done_callback(lambda _: self.changed.set())
        gone.add_done_callback(lambda _: self.changed.set())
        self.service.cut_offs.add(self._cut_off)
        try:
            await self._follow(run, gone)
            await (self._end_stream if self.asked.stream else self._send_whole)(*run.result())
        except ClientDisconnect:
            pass
        except Exception as error:
            run.cancel()  # Now, since the client may be slow to take the rest.
            if self.asked.stream:
                await self._flush()
            if not self.begun:
                raise
            await self._write(_event(public_error(error).body()), last=True)
        finally:
            self.service.cut_offs.discard(self._cut_off)
            gone.cancel()
            if run.cancelling():  # A second cancel would cut its clean-up.
                await asyncio.gather(run, return_exceptions=True)
            else:
                await cancel_and_wait([run])

    async def _run(self) -> tuple[str, tuple[str, str] | None]:
        """The finish reason, and the text and reasoning if the run returned."""
        service, limit = self.service, self.asked.max_tokens
        provider = service.provider
        if limit is not None:
            own = provider.max_tokens if provider else None
            provider = layered(Provider(max_tokens=min(limit, own or limit)), provider)
        deps = await service.deps(self.caller)
        options = RunOptions(
            provider=provider, deps=deps, budget=service.budget, middleware=service.middleware
        )
        try:
            session = await self.workflow._run(self.asked.session, options, self._hear)
        except IncompleteError as error:
            if error.reason != "length":
                raise
            self.usage = error.trace.usage if error.trace else UNKNOWN_USAGE
            return "length", None
        if not session.answers:
            message = "The workflow ended without an answer."
            raise ApiError(502, message, code="no_answer", headers=FINAL)
        return "stop", answer_of(session)

    def _hear(self, event: Event) -> None:
        if type(event) is Done:
            self.usage = event.usage
            return
        self.answer.hear(event)
        if not self.asked.stream:
            return
        if threading.get_ident() == self.thread:
            self.changed.set()
        else:
            with suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(self.changed.set)

    def _cut_off(self) -> None:
        self.overdue = True
        self.changed.set()

    async def _follow(self, run: asyncio.Task[Any], gone: asyncio.Task[None]) -> None:
        """Until the run has ended. The status waits for the first text, so that it can be true."""
        ping_at = self.loop.time() + PING_SECONDS
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(ping_at if self.asked.stream else None):
                    await self.changed.wait()
            self.changed.clear()
            if gone.done():
                raise ClientDisconnect
            if self.answer.withdrawn:
                message = "The model's reply failed after some of it was sent. Discard that text."
                raise ApiError(502, message, code="answer_withdrawn")
            if run.cancelled():
                raise RuntimeError("The workflow raised CancelledError.")
            if run.done():
                return
            if self.overdue:
                message = "The server stopped before the run ended."
                raise ApiError(503, message, code="draining", headers=FINAL)
            if self.asked.stream:
                await self._flush()
                if self.loop.time() >= ping_at:
                    await self._write(b": ping\n\n")
                    ping_at = self.loop.time() + PING_SECONDS

    async def _send_whole(self, finish: str, whole: tuple[str, str] | None) -> None:
        text, reasoning = whole or (self.answer.text.take(), self.answer.reasoning.take())
        message = {"role": "assistant", "content": text, "refusal": None}
        message |= {"reasoning_content": reasoning} if reasoning else {}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": finish}
        response = Json(self.head | {"choices": [choice], "usage": _usage(self.usage)})
        start = {"type": "http.response.start", "status": 200, "headers": response.raw_headers}
        await self._send(start)
        await self._send({"type": "http.response.body", "body": response.body})

    async def _end_stream(self, finish: str, whole: tuple[str, str] | None) -> None:
        if whole:
            if not self.answer.text.complete(whole[0]):
                message = "The workflow did not return the text that was sent. Discard that text."
                raise ApiError(502, message, code="answer_withdrawn")
            self.answer.reasoning.complete(whole[1])
        await self._flush()
        tail = self._chunk({}, finish)
        if self.asked.include_usage:
            tail += _event(self.head | {"choices": [], "usage": _usage(self.usage)})
        await self._write(tail + b"data: [DONE]\n\n", last=True)

    async def _flush(self) -> None:
        """Send what has come. What a slow reader has missed goes in fewer, larger chunks."""
        new = {
            "reasoning_content": self.answer.reasoning.take(),
            "content": self.answer.text.take(),
        }
        for name, text in new.items():
            for at in range(0, len(text), _PIECE):
                await self._write(self._chunk({name: text[at : at + _PIECE]}))

    def _chunk(self, delta: dict[str, str], finish: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return _event(self.head | {"choices": [choice]})

    async def _write(self, data: bytes, *, last: bool = False) -> None:
        if not self.begun:
            self.begun = True
            headers = [(name.encode(), value.encode()) for name, value in _SSE.items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            data = self._chunk({"role": "assistant", "content": ""}) + data
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _send(self, message: Message) -> None:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                await self.send(message)
        except OSError:  # That is a `TimeoutError` too.
            raise ClientDisconnect from None


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _event(value: object) -> bytes:
    return f"data: {dumps(value)}\n\n".encode()


def _usage(usage: Usage) -> dict[str, Any] | None:
    if usage.total_tokens is None:
        return None
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
