import pytest

import rath
from tests.support.shop import Shop


@pytest.fixture
def store(tmp_path):
    with rath.open_store(tmp_path / "rath.db") as store:
        yield store


@pytest.fixture
def shop():
    return Shop()
