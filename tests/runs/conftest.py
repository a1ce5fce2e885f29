import shutil

import pytest

from rath.runs.store import open_store
from tests.support.postgres import Cluster
from tests.support.released_postgres import copy_to_postgres


@pytest.fixture(scope="session")
def postgres():
    """This process's own cluster. A test that asks for it is marked `service`."""
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.service)])
def store_url(request, tmp_path):
    """The URL of an empty database."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'rath.db'}"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def open_copy(store_url, tmp_path):
    """A function that opens a copy of a released store, on each database."""

    def open_copy(file):
        copy = shutil.copytree(file.parent, tmp_path / "copy") / file.name
        if store_url.startswith("sqlite"):
            return open_store(copy)
        copy_to_postgres(copy, store_url)
        return open_store(store_url)

    return open_copy


@pytest.fixture
def store(store_url):
    with open_store(store_url) as opened:
        yield opened
