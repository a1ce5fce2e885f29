"""When the site's rate-limit headers allow the next request."""

import re
from collections.abc import Mapping

_WINDOW = re.compile(r"(\d{1,9}):(\d{1,9}):(\d{1,9})")
_UNSTATED_BAN = 60.0


class RateLimit:
    """The limit of one route. `ready_at` is the earliest time for its next request."""

    def __init__(self) -> None:
        self.ready_at = 0.0
        self._answered: list[float] = []

    def record(self, headers: Mapping[str, str], refused: bool, now: float) -> None:
        """Take in an answer's headers, whose names are looked up in lower case."""
        self._answered.append(now)
        waits, longest = [0.0], 0
        for rule in headers.get("x-rate-limit-rules", "").lower().split(","):
            name = f"x-rate-limit-{rule.strip()}"
            states = _windows(headers.get(f"{name}-state", ""))
            hits = {seconds: count for count, seconds, _ in states}
            waits += [ban for _, _, ban in states]
            for limit, seconds, _ in _windows(headers.get(name, "")):
                longest = max(longest, seconds)
                own = [at for at in self._answered if at > now - seconds]
                # Other programs share the limit. Their requests may be as recent as this one.
                excess = max(hits.get(seconds, 0), len(own)) - limit
                if excess >= 0:
                    waits.append((own[excess] if excess < len(own) else now) + seconds - now)
        if stated := re.fullmatch(r"\d{1,9}(\.\d+)?", headers.get("retry-after", "").strip()):
            waits.append(float(stated[0]))
        elif refused and not any(waits):
            waits.append(_UNSTATED_BAN)
        self.ready_at = now + max(waits)
        self._answered = [at for at in self._answered if at > now - longest]


def _windows(header: str) -> list[tuple[int, int, int]]:
    return [(int(a), int(b), int(c)) for a, b, c in _WINDOW.findall(header)]
