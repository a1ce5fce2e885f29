"""How much of a history a Responses server already holds.

Each reply is saved with a receipt, which holds digests of the server, of the turns that were sent,
and of the reply. A later request sets `previous_response_id` to the last reply whose receipt still
matches the history, and sends only the turns after it.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import attrs

from rath._base.jsonvalue import digest, freeze
from rath.errors import ConfigError, ProviderError
from rath.llm.history import strict_turns
from rath.llm.messages import RathLLMChatRequest, RathLLMMessage, legal_name
from rath.llm.parts import Text

_PREVIOUS = re.compile("previous.response", re.I)
_NEVER = re.compile("support|ignores|retention|unknown param|unrecognized|not permitted", re.I)
_NO_ENCRYPTION = re.compile("encrypted.content.{0,20}(not |un)supported", re.I)
_STALE_ITEM = re.compile(r"item with id|encrypted.content|without its required", re.I)


class Continuation:
    """What to send in one request. `recover` changes it after the server rejects it.

    Attributes:
        turns: The history as it is sent. The server holds those before `start`.
        open_calls: The server's ids for the calls that `previous_id` ended with.
        verbatim: Whether earlier replies are sent back as their original output items.
        encrypted: Whether to ask for reasoning in a form that can be sent back.
    """

    open_calls: tuple[str, ...]

    def __init__(self, request: RathLLMChatRequest, url: str) -> None:
        self.server, self.verbatim = digest(url), True
        self._stored = request.provider.extra.get("store", request.provider.store) is not False
        self.encrypted = not self._stored
        self._held = self._held_id(request)
        self._view = "history" if request.tools else "plain history"  # A router's always differs.
        self._messages: tuple[RathLLMMessage, ...] | None = None

    def follow(self, messages: tuple[RathLLMMessage, ...]) -> None:
        """Work out what to send of these messages, unless that is known already."""
        if messages is self._messages:
            return
        self._messages, view = messages, self._view
        # Unlike some chat servers, this API takes earlier calls in a request that has no tools.
        self.turns = strict_turns(
            [m for m in messages if not m.held_by_server], True, rich_results=True
        )
        self.instructions = self.turns.pop(0).content if self.turns[0].role == "system" else None
        self._send_whole_history()
        self._history, self._refuses = self._held or "", False
        for at, message in enumerate(self.turns):
            if message.receipt and (receipt := receipt_of(message, self.server)):
                self._refuses = bool(receipt.get("refuses"))
                if self._stored and receipt.get("after") == self._history:
                    self.previous_id, self.start = message.response_id, at + 1
                    self.open_calls = tuple(receipt.get("calls", ()))
            known = message._encoded.get(view)
            if known is None or known[0] != self._history:
                after = digest([self._history, _identity(message)])
                known = message._encoded[view] = self._history, after
            self._history = known[1]
        if self._refuses or not self.previous_id:
            self._send_whole_history()

    def _send_whole_history(self) -> None:
        self.previous_id, self.start = self._held, 0
        self.open_calls = ()

    def _held_id(self, request: RathLLMChatRequest) -> str | None:
        if not (held := [message for message in request.messages if message.held_by_server]):
            return None
        if len(held) > 1 or next(m for m in request.messages if m.role != "system") is not held[0]:
            raise ConfigError(
                "A history that only the server holds must come first, and here it was merged "
                "into another. Start from one Session.from_response_id(...)."
            )
        if not self._stored:
            raise ConfigError(
                "This session continues a history that only the server holds, and store=False "
                "rules that out. Remove store=False, or start from Session.from_messages(...)."
            )
        return held[0].response_id

    def recover(self, error: ProviderError) -> bool:
        """Change the plan so that it avoids `error`, and say whether that was possible.

        Raises:
            ProviderError: The server no longer has a history that only it held.
        """
        said = f"{error.code} {error}"
        if error.status not in (None, 200, 400, 404, 422, 501):
            return False
        if self.previous_id and (_PREVIOUS.search(said) or self.previous_id in said):
            if self.previous_id == self._held:
                raise ProviderError(
                    f"Cannot continue from {self._held!r}, and the session has no copy of that "
                    f"history. Start again, or from Session.from_messages(...). {error}",
                    status=error.status,
                    code=error.code,
                    request_id=error.request_id,
                    transient=False,
                ) from None
            self._refuses = bool(_NEVER.search(said))
            self._send_whole_history()
        elif self.encrypted and _NO_ENCRYPTION.search(said):
            self.encrypted = False
        elif self.verbatim and _STALE_ITEM.search(said):
            self.verbatim = False
        else:
            return False
        return True

    def signed(
        self, reply: RathLLMMessage, output: list[Any], model: str, *, stored: bool
    ) -> RathLLMMessage:
        """The reply with its receipt. `stored` is false if the server says that it kept nothing."""
        receipt: dict[str, Any] = {"server": self.server, "reply": _identity(reply)}
        calls = [call.id for call in reply.tool_calls]
        # A server checks the history that it holds too, and would refuse a name that is not legal.
        stored = stored and all(call.name == legal_name(call.name) for call in reply.tool_calls)
        if self._refuses:  # So that later turns do not ask in vain.
            receipt["refuses"] = True
        elif self._stored and stored and all(calls) and len(set(calls)) == len(calls):
            receipt |= {"after": self._history, "calls": calls}
        if any(
            item["type"] not in ("message", "function_call") or "phase" in item for item in output
        ):
            # Frozen here, so that output too deep to be saved is refused with its reply.
            receipt = freeze(receipt | {"model": model, "output": output})
        return attrs.evolve(reply, receipt=receipt)


def receipt_of(message: RathLLMMessage, server: str) -> Mapping[str, Any]:
    """A message's receipt, if this server gave it and the message is still what it wrote."""
    receipt = message.receipt
    if receipt and receipt.get("server") == server and receipt.get("reply") == _identity(message):
        return receipt
    return {}


def _identity(message: RathLLMMessage) -> str:
    """A digest of what a message says. Calls and results count by position, since ids change."""
    known: str | None = message._encoded.get("identity")
    if known is None:
        parts = [
            p.text
            if isinstance(p, Text)
            else [p.url, p.filename, p.media_type, hashlib.sha256(p.data or b"").hexdigest()]
            for p in message.parts
        ]
        calls = [[call.name, call.arguments] for call in message.tool_calls]
        known = digest([message.role, message.content, parts, calls])
        message._encoded["identity"] = known
    return known
