import datetime
import decimal
import json

import pytest

from rath.errors import ConfigError, DataError
from rath.llm import Artifact
from rath.tools import ToolResult
from rath.tools.result import MAX_RESULT_CHARS, render


@pytest.mark.parametrize(
    ("value", "text", "size"),
    [
        ('say "é"', 'say "é"', 8),
        ({"é": None}, '{"é":null}', 11),
        (None, "null", 4),
        ("\0\ud800", "\0\ud800", 4),
    ],
    ids=range(4),
)
def test_text_and_size(value, text, size):
    assert render(value) == (text, size, ())


def test_odd_values_become_strict_json():
    value = [datetime.date(2020, 1, 2), decimal.Decimal("1.10"), b"ok", b"\xff", float("nan")]
    assert json.loads(render(value)[0]) == ["2020-01-02", "1.10", "ok", "/w==", "NaN"]


def test_oversized_result_is_cut_and_says_so():
    assert render("é" * MAX_RESULT_CHARS)[0] == "é" * MAX_RESULT_CHARS
    text, size, _ = render("é" * 250_000)
    assert text == "é" * 100_000 + "\n[Cut: these are the first 100,000 of 250,000 characters.]"
    assert size == 500_000


def test_value_without_a_json_form_is_an_error():
    with pytest.raises(DataError, match="no JSON form"):
        render(object())


def test_artifacts_are_one_or_several():
    one = Artifact("a", b"x")
    assert ToolResult(1).artifacts == ()
    assert ToolResult(1, one).artifacts == (one,)
    assert ToolResult(1, artifact=[one, one]).artifacts == (one, one)
    with pytest.raises(ConfigError, match=r"rath\.Artifact"):
        ToolResult(1, b"x")
