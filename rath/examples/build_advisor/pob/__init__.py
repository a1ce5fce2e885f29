"""The user's own copy of Path of Building 2, as a source of stats and game data."""

from rath.examples.build_advisor.pob.engine import Engine
from rath.examples.build_advisor.pob.process import EngineError

__all__ = ["Engine", "EngineError"]
