"""Turning a server's failures into errors that give advice and never contain an API key."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import attrs

from rath._base.jsonvalue import freeze, loads
from rath.errors import ContextOverflowError, DataError, ProviderError
from rath.llm.masking import masked
from rath.llm.provider import Provider, public_url

_OVERFLOW = re.compile(
    r"context.(length|window).exceeded|exceed_context_size|maximum (context|prompt|input) (le|li)"
    r"|(prompt|input) (is )?too long|too many (input )?tokens(?!, please wait| per)"
    r"|exceed(s|ed)? (the )?(available |model's )?context|input token count.{0,40}exceeds"
    r"|tokens.{0,20} exceeds? (the configured limit|model maximum)|model token limit"
    r"|exceeds the maximum number of tokens|(longer|greater) than the (model's )?context"
    r"|longer than the maximum model length|context (length of only|the overflows|overflow)"
    r"|current length is \d+ while limit|`inputs` tokens \+ `max_new_tokens`|`inputs` must have",
    re.IGNORECASE,
)
# These come with a 429, as a rate limit does, but waiting does not help.
_BILLING = re.compile(
    "insufficient_quota|credit_balance_exhausted|(spend|usage)_limit_exceeded|billing_"
)
_NEEDS_RESPONSES = re.compile("(use|only supported in) /?v1/responses", re.I)
_WAIT = re.compile(r"(?:try again|retry) (?:in|after) ((?:[\d.]{1,20} ?[hms][a-z]*)+)", re.I)
# An error sent inside a 200 response has no status, so its code decides whether to retry.
_PERMANENT = re.compile(
    r"invalid|auth|permission|not_?found|quota|filter|policy|bad_?request|image|residency", re.I
)
_USER_IN_URL = re.compile(r"(?<=://)[^/\s]*@")
_SHOWN_CHARACTERS = 500


@attrs.frozen
class Failures:
    """Builds the errors for one request.

    Raise them outside any `except` block: the exception of an SDK holds the request's headers.

    Attributes:
        where: The URL, or else the vendor.
        key_advice: What to do about a 401.
    """

    provider: Provider
    where: str = attrs.field(converter=public_url)
    key_advice: str

    def reported(
        self, body: Any, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> ProviderError:
        """The error that the server sent. `status` is `None` if it came inside a 200."""
        headers = headers or {}
        text, code, inner_status = _read(body)
        status = status or inner_status
        code = code and self._clean(code)
        request_id = headers.get("x-request-id") or headers.get("request-id")
        kind, advice, transient = ProviderError, "", None
        if (wait := _retry_after(headers)) is None:
            wait = _wait_in(text)
        limited = status == 429 or "rate_limit" in (code or "")
        if not limited and _OVERFLOW.search(f"{code} {text}"):
            kind, transient = ContextOverflowError, False
            advice = "Shorten the session, or use a model with a longer context."
        elif _BILLING.search(code or ""):
            advice, transient = "Check the account's plan and billing.", False
        elif _NEEDS_RESPONSES.search(text):
            advice = 'This model needs the Responses API: pass api="responses" to its Provider.'
        elif status is None:
            transient = not _PERMANENT.search(code or "")
        elif status in (401, 403):
            advice = self.key_advice
        elif status == 404 or code == "model_not_found":
            advice = f"Check that it serves {self.provider.model!r}, and the base_url (.../v1)."
        elif wait:
            advice = f"It asks to wait {wait:g} s."
        if kind is ProviderError:
            told = headers.get("x-should-retry", "").lower()
            transient = {"true": True, "false": False}.get(told, transient)
        label = " ".join(str(part) for part in (status, code) if part) or "an error"
        return kind(
            f"{self.where} answered {label}: {self._clean(text) or '(no text)'} {advice}".strip(),
            status=status,
            code=code,
            request_id=request_id and self._clean(request_id),
            transient=transient,
            retry_after=wait,
        )

    def unreadable(self, body: object) -> ProviderError:
        """Build the error for a 200 response whose body is not a model's reply."""
        other = re.search("/(responses$|embeddings$|files|vector_s)", self.where)
        wanted = "an OpenAI object" if other else "a chat completion"
        return ProviderError(
            f"{self.where} answered 200, but not with {wanted}: "
            f"{self._clean(_read(body)[0])} Check the base_url, and any proxy on the way.",
            status=200,
        )

    def unreachable(self, error: BaseException) -> ProviderError:
        """Build the error for a request that got no response."""
        return ProviderError(
            f"Cannot reach {self.where}: {self._clean(str(error) or type(error).__name__)}. "
            "Check that the server is running, and the base_url.",
            code="connection",
            transient=True,
        )

    def silent(self) -> ProviderError:
        """Build the error for a server that was silent for longer than the provider's timeout."""
        return ProviderError(
            f"{self.where} timed out: it sent nothing for {self.provider.timeout} s. "
            "Check the server, or raise the provider's timeout.",
            code="timeout",
            transient=True,
        )

    def _clean(self, text: str) -> str:
        """Mask keys in a server's text, drop control characters, and cut it to one short line."""
        text = _USER_IN_URL.sub("***", masked(text, [self.provider])[: 20 * _SHOWN_CHARACTERS])
        text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
        return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."


def _read(body: Any) -> tuple[str, str | None, int | None]:
    """The message, the code and the status in an error's body."""
    if isinstance(body, bytes):
        body = body.decode(errors="replace")
    if isinstance(body, str):
        with suppress(DataError):
            body = freeze(loads(body))  # `freeze` rejects a body that is too deep to print.
    if isinstance(body, list) and body:
        body = body[0]
    if isinstance(body, dict) and body.get("error"):
        body = body["error"] if isinstance(body["error"], dict) else {"message": body["error"]}
    if not isinstance(body, dict):
        text = str(body)
        return re.sub(r"<[^<>]*>", " ", text) if text.lstrip()[:1] == "<" else text, None, None
    text = str(body.get("message") or body.get("detail") or body)
    if (param := body.get("param")) and str(param) not in text:
        text += f" (parameter: {param})"
    match body:
        case {"metadata": {"raw": cause}} if cause:  # OpenRouter wraps the vendor's own error.
            text += f": {_read(cause)[0]}"
        case {"details": list(details)} if not _WAIT.search(text):  # Google's RetryInfo.
            delays = [d["retryDelay"] for d in details if isinstance(d, dict) and "retryDelay" in d]
            text += f" Retry in {delays[0]}." if delays else ""
    labels = [str(body[name]) for name in ("code", "type", "status") if body.get(name)]
    status = next((int(label) for label in labels if re.fullmatch("[45][0-9][0-9]", label)), None)
    return text, next((label for label in labels if not label.isdigit()), None), status


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


def _wait_in(text: str) -> float | None:
    """The seconds in words such as "try again in 1m30s" or "retry after 3 seconds"."""
    if not (found := _WAIT.search(text)):
        return None
    units = {"ms": 0.001, "mil": 0.001, "s": 1, "m": 60, "h": 3600}
    terms = re.findall(r"(\d+(?:\.\d+)?) ?(ms|mil|s|m|h)", found[1].lower())
    return sum(float(number) * units[unit] for number, unit in terms) or None
