import sys
from pathlib import Path

import pytest

from rath._base.cache import cache_dir


@pytest.mark.skipif(sys.platform != "linux", reason="platformdirs follows the real platform")
@pytest.mark.parametrize(
    ("platform", "variables", "folder"),
    [
        ("linux", {}, "/home/a/.cache/rath"),
        ("linux", {"XDG_CACHE_HOME": "/x"}, "/x/rath"),
        ("linux", {"XDG_CACHE_HOME": "/x", "RATH_CACHE_DIR": "~/mine"}, "/home/a/mine"),
        ("darwin", {"XDG_CACHE_HOME": "/x"}, "/home/a/Library/Caches/rath"),
    ],
)
def test_cache_is_in_the_documented_folder(monkeypatch, platform, variables, folder):
    for name, value in (
        {"HOME": "/home/a", "XDG_CACHE_HOME": "", "RATH_CACHE_DIR": ""} | variables
    ).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "platform", platform)
    assert cache_dir() == Path(folder)
