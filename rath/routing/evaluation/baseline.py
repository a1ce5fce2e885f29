"""An earlier report, read back so that a later one can be compared with it."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import Any

import attrs

from rath._base.jsonvalue import loads
from rath._base.text import decode_text
from rath.errors import DataError
from rath.llm.usage import Usage
from rath.routing.report import FORMAT, VERSION, Change, Comparison, Report, Result


def read_report(text: str | bytes) -> Report:
    """The report that `to_json` wrote, without any comparison. Raises `DataError`."""
    data = loads(text if isinstance(text, str) else decode_text(text, "The report"))
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise DataError("It is not a report that `rath eval --json` or Report.to_json wrote.")
    if data.get("version") != VERSION:
        raise DataError("The report is from a newer rath. Upgrade rath to read it.")
    try:
        results = tuple(map(_result, data["results"]))
        if not results:
            raise ValueError("it has no results")
        return Report(str(data["name"]), tuple(data["labels"]), results, data["concurrency"])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise DataError(f"The report is damaged: {error}.") from error


def _result(row: dict[str, Any]) -> Result:
    usage = Usage(**_fields(Usage, row["usage"]))
    return Result(**_fields(Result, row | {"usage": usage}))


def _fields(cls: type, row: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name in attrs.fields_dict(cls)}


def compare(report: Report, baseline: Report) -> Comparison:
    """Match requests by their text and turn, and judge both reports by the current labels."""
    earlier: dict[object, deque[Result]] = defaultdict(deque)
    for result in baseline.results:
        earlier[_identity(result)].append(result)
    pairs = [
        (attrs.evolve(earlier[key].popleft(), expected=now.expected), now)
        for now in report.results
        if earlier[key := _identity(now)]
    ]
    if not pairs:
        raise DataError("The baseline has none of these requests. Make it from the same test file.")
    return Comparison(
        len(pairs),
        sum(then.correct for then, _ in pairs) / len(pairs),
        sum(now.correct for _, now in pairs) / len(pairs),
        sum(then.asked_model for then, _ in pairs) / len(pairs),
        sum(now.asked_model for _, now in pairs) / len(pairs),
        tuple(Change(then, now) for then, now in pairs if now.correct and not then.correct),
        tuple(Change(then, now) for then, now in pairs if then.correct and not now.correct),
    )


def _identity(result: Result) -> object:
    return result.text, result.opening, result.turn
