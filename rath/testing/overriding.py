"""Replacing the provider of every agent and router in a test."""

from collections.abc import Iterator
from contextlib import contextmanager

from rath.engine.scope import override_provider
from rath.errors import ConfigError
from rath.llm.provider import Provider, as_provider, layered


@contextmanager
def override(provider: Provider | str) -> Iterator[Provider]:
    """Inside the block, every agent and router uses this provider.

    The override also applies in the tasks and threads that rath starts. Sessions do not remember it
    after the block ends.
    """
    if (chosen := as_provider(provider)) is None:
        raise ConfigError("override needs a provider, such as scripted(...).")
    token = override_provider.set(layered(chosen, override_provider.get()))
    try:
        yield chosen
    finally:
        override_provider.reset(token)
