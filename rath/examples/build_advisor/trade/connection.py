"""Requests to the trade site, one at a time and within its rate limits."""

import math
import threading
import time
from collections import defaultdict
from typing import TypeVar

import httpx2
import pydantic

import rath
from rath.examples.build_advisor.trade.limits import RateLimit
from rath.examples.build_advisor.trade.shapes import Refusal

Shape = TypeVar("Shape", bound=pydantic.BaseModel)
MAX_BYTES = 16 * 2**20
_TIMEOUT = 10


class TradeError(rath.RathError):
    """The trade site could not be reached, refused, or gave an answer that cannot be read."""


class Connection:
    """Threads may share it. It follows no redirect."""

    def __init__(self, url: str, max_wait: float) -> None:
        self._url, self._max_wait = url, max_wait
        self._limits: defaultdict[str, RateLimit] = defaultdict(RateLimit)
        self._lock = threading.Lock()

    def request(self, route: str, rest: str, shape: type[Shape], body: object = None) -> Shape:
        """The answer at `/api/trade2/ROUTE/REST`. With a body it is a POST."""
        with self._lock:
            limit = self._limits[route]
            for _ in range(2):  # A refusal with a short wait is tried once more.
                self._wait(limit)
                status, data = self._send(f"{self._url}/api/trade2/{route}/{rest}", body, limit)
                if status != 429:
                    break
            else:
                raise _limited(limit)
        try:
            if status == 200:
                return shape.model_validate_json(data)
            reason = Refusal.model_validate_json(data).error.message[:300]
        except pydantic.ValidationError:
            reason = f"Its answer to the {route} request is not in the expected form."
        raise TradeError(f"The trade site answered with status {status}. {reason}")

    def _wait(self, limit: RateLimit) -> None:
        wait = limit.ready_at - time.monotonic()
        if wait > self._max_wait:
            raise _limited(limit)
        time.sleep(max(wait, 0))

    def _send(self, url: str, body: object, limit: RateLimit) -> tuple[int, bytes]:
        agent = f"rath-build-advisor/{rath.__version__}"
        headers = {"User-Agent": agent, "Accept": "application/json"}
        method, data = "GET" if body is None else "POST", bytearray()
        try:
            with httpx2.stream(method, url, json=body, headers=headers, timeout=_TIMEOUT) as answer:
                started = time.monotonic()
                limit.record(answer.headers, answer.status_code == 429, started)
                for chunk in answer.iter_bytes():
                    data += chunk
                    if len(data) > MAX_BYTES or time.monotonic() > started + _TIMEOUT:
                        raise TradeError(
                            f"The trade site's answer is over {MAX_BYTES >> 20} MiB "
                            f"or took over {_TIMEOUT} s."
                        )
                return answer.status_code, bytes(data)
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise TradeError(f"The trade site could not be reached ({error!r}).") from None


def _limited(limit: RateLimit) -> TradeError:
    seconds = max(math.ceil(limit.ready_at - time.monotonic()), 1)
    return TradeError(f"The trade site's rate limit is reached. Try again in {seconds} s.")
