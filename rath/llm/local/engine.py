"""This process's mistral.rs engines, one for each model. Every function here blocks."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rath._base.extras import needs_extra
from rath.errors import ConfigError, ContextOverflowError, ProviderError
from rath.llm.local.cache import POLL_SECONDS, Source, check, find_source, gist, weights
from rath.llm.local.prompt import Template
from rath.llm.usage import UNKNOWN_USAGE, Usage

# No tokenizer averages more characters than this, so longer text is rejected without tokenising.
_MAX_CHARS_PER_TOKEN = 32


class Engine:
    """A loaded model."""

    def __init__(self, source: Source, cancel: threading.Event) -> None:
        with needs_extra("local", "A local/ model"), _quiet():
            import filelock  # noqa: F401
            import huggingface_hub  # noqa: F401
            import jinja2  # noqa: F401
            import mistralrs
            import psutil  # noqa: F401

        self.source = source
        self._api: Any = mistralrs
        with weights(source, cancel) as folder:
            self.template = Template.read(folder)
            shards = sorted(str(file) for file in folder.glob("*.uqff"))
            check(cancel)
            try:
                self._runner = self._api.Runner(
                    self._api.Which.Plain(str(folder), from_uqff=shards),
                    jinja_explicit=str(folder / "verbatim.jinja"),
                    token_source="none",
                    prefix_cache_n=4,  # Each can take hundreds of megabytes.
                )
            except BaseException as error:  # A Rust panic is not an `Exception`.
                raise ConfigError(
                    f"The engine cannot load {source.name}: {gist(error)}. "
                    f"Check the free memory, or delete {folder} to have it rebuilt."
                ) from error

    def generate(
        self,
        prompt: str,
        settings: Mapping[str, Any],
        emit: Callable[[str], None],
        cancel: threading.Event,
    ) -> tuple[str, Usage]:
        """Pass each piece of the reply to `emit`, and give the finish reason and the usage."""
        window = self._runner.max_sequence_length() or 2**17
        room = 0
        if len(prompt) <= window * _MAX_CHARS_PER_TOKEN:
            room = window - len(self._runner.tokenize_text(prompt, True, None))
        if room < 1:
            raise ContextOverflowError(
                f"The prompt is longer than the {window} tokens that {self.source.name} can read. "
                "Shorten the history or the tool results, or use a larger model.",
                code="context_length_exceeded",
            )
        settings = {**settings, "max_tokens": min(settings["max_tokens"], room)}
        try:
            request = self._api.ChatCompletionRequest(prompt, "default", stream=True, **settings)
        except (TypeError, ValueError, OverflowError) as error:
            raise ConfigError(f"A setting does not suit a local model: {error}") from error
        chunks = None
        try:
            chunks = self._runner.send_chat_completion_request(request)
            for chunk in chunks:
                if cancel.is_set():
                    break
                choice, used = chunk.choices[0], chunk.usage
                emit(choice.delta.content or "")
                if choice.finish_reason in ("stop", "length"):
                    if used is None:
                        return choice.finish_reason, UNKNOWN_USAGE
                    usage = Usage(used.prompt_tokens, used.completion_tokens, None, None, 0.0)
                    return choice.finish_reason, usage
        except BaseException as error:  # A Rust panic is not an `Exception`.
            raise ProviderError(
                f"The local model {self.source.name} failed: {gist(error)}"
            ) from error
        finally:
            del chunks  # Dropping the stream is what stops the engine.
        raise ProviderError(f"The local model {self.source.name} stopped in mid-reply.")


@contextmanager
def _quiet() -> Iterator[None]:
    """The engine reads its log level once, on import. Child processes must not inherit it."""
    chosen = "RUST_LOG" in os.environ
    os.environ.setdefault("RUST_LOG", "error")
    try:
        yield
    finally:
        if not chosen:
            os.environ.pop("RUST_LOG", None)


class _Slot:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lock = threading.Lock()
        self.engine: Engine | None = None


_slots: dict[str, _Slot] = {}


@contextmanager
def engine_for(name: str, cancel: threading.Event) -> Iterator[Engine]:
    """The model's engine, loaded if need be, for the caller alone.

    Requests take turns, so that a greedy reply does not depend on what it was batched with.
    """
    source = find_source(name)
    if any(s.pid != os.getpid() and (s.engine or s.lock.locked()) for s in list(_slots.values())):
        raise ConfigError(
            "This process was forked after a local model was loaded, and the engine's threads do "
            "not survive a fork. Use the 'spawn' start method, or fork before the first request."
        )
    slot = _slots.setdefault(source.name, _Slot())
    while not slot.lock.acquire(timeout=POLL_SECONDS):
        check(cancel)
    try:
        check(cancel)
        slot.pid = os.getpid()
        if slot.engine is None or slot.engine.source != source:
            slot.engine = None  # Frees the old weights before the new ones load.
            slot.engine = Engine(source, cancel)
        check(cancel)
        yield slot.engine
    finally:
        slot.lock.release()
