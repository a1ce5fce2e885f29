import copy
import dataclasses

import pytest

from rath import ConfigError, Provider
from rath.llm.provider import layered


def test_the_repr_shows_no_key():
    provider = Provider(
        "m",
        base_url="https://me:SECRET@example.com/v1?key=SECRET",
        api_key="SECRET",
        headers={"x-key": "SECRET"},
        extra={"aws_secret_access_key": "SECRET"},
        fallback=Provider("n", api_key="SECRET"),
    )
    assert "SECRET" not in repr(provider) and "example.com/v1" in repr(provider)
    assert hash(dataclasses.replace(provider)) == hash(provider)


@pytest.mark.parametrize(
    "setting",
    [
        {"model": ""},
        {"model": "openai/"},
        {"base_url": "localhost:8000"},
        {"api": "rest"},
        {"temperature": "0.5"},
        {"temperature": float("nan")},
        {"max_tokens": True},
        {"store": "false"},
        {"stop": 5},
        {"max_retries": -1},
        {"timeout": 0},
        {"extra": [1]},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ConfigError, match=next(iter(setting))):
        Provider(**setting)


@pytest.mark.parametrize(("name", "default"), [("max_retries", 2), ("timeout", 300.0)])
def test_a_setting_overrides_even_if_it_equals_the_default(name, default):
    below = Provider("m", **{name: 7})
    assert getattr(layered(Provider(**{name: default}), below), name) == default
    unset = Provider(temperature=0)
    for top in unset, dataclasses.replace(unset, seed=1), copy.deepcopy(unset):
        assert (getattr(top, name), getattr(layered(top, below), name)) == (default, 7)
