"""A build advisor for Path of Exile 2: one agent, whose tools read a build on demand."""

from rath.examples.build_advisor.agent import advisor
from rath.examples.build_advisor.deps import Deps
from rath.examples.build_advisor.pob import Engine, EngineError
from rath.examples.build_advisor.trade import TradeError, TradeSite

__all__ = ["Deps", "Engine", "EngineError", "TradeError", "TradeSite", "advisor"]
