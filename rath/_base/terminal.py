"""Making untrusted text safe to print in a terminal."""

import json
import re

# Control characters but tab and newline, marks that reorder text, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Replace each character that could control a terminal with U+FFFD."""
    return _UNSAFE.sub("\ufffd", text.replace("\r", ""))


def exact(text: str) -> str:
    """Write each control character or invisible character as a JSON escape."""
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)


def one_line(text: str, width: int | None = None) -> str:
    """Printable text on one line, cut to `width` characters."""
    line = printable(" ".join(text.split()))
    return line if width is None or len(line) <= width else f"{line[: width - 3]}..."
