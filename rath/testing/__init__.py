"""Testing agents without a model."""

from rath.testing.overriding import override
from rath.testing.replaying import replay
from rath.testing.script import call, route, scripted

__all__ = ["call", "override", "replay", "route", "scripted"]
