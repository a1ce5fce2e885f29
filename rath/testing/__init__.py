"""Testing agents without a model."""

from rath.testing.overriding import override
from rath.testing.replaying import replay
from rath.testing.script import Script, call, route, scripted

__all__ = ["Script", "call", "override", "replay", "route", "scripted"]
