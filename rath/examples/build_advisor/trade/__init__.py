"""A client for the trade site of Path of Exile 2."""

from rath.examples.build_advisor.trade.connection import TradeError
from rath.examples.build_advisor.trade.search import Search, StatFilter
from rath.examples.build_advisor.trade.site import TradeSite

__all__ = ["Search", "StatFilter", "TradeError", "TradeSite"]
