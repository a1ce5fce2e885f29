import dataclasses
import sqlite3
from contextlib import closing

import numpy as np
import pydantic
import pytest

from rath import DataError
from rath._base.jsonvalue import dumps, freeze, loads


@dataclasses.dataclass
class Point:
    x: int


class Model(pydantic.BaseModel):
    x: int = pydantic.Field(alias="X")


def test_other_objects_become_json():
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        row = database.execute("SELECT 1 AS x").fetchone()
    values = [Point(1), Model(X=1), row, np.arange(2), {"b", "a"}, float("inf")]
    assert freeze(values) == [{"x": 1}, {"X": 1}, {"x": 1}, [0, 1], ["a", "b"], "Infinity"]


@pytest.mark.parametrize("text", ["1e999", "[-1e999]", "NaN", "9" * 5000])
def test_a_number_that_could_not_be_written_again_is_not_read(text):
    with pytest.raises(DataError, match="Not valid JSON"):
        loads(text)


def test_an_integer_that_could_not_be_written_is_not_frozen():
    assert loads(dumps(freeze(10**4000))) == 10**4000
    with pytest.raises(DataError, match="digits"):
        freeze([-(10**4400)])
