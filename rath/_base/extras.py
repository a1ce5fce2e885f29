"""The error for an optional dependency that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from rath.errors import ConfigError


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a failed import inside the block into a `ConfigError` that names the extra."""
    try:
        yield
    except ImportError as error:
        raise ConfigError(
            f"{feature} needs rath's '{extra}' extra ({error}). "
            f'With the path of rath\'s clone or wheel, run: pip install "PATH[{extra}]"'
        ) from error
