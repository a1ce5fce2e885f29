"""Tools that look up prices."""

from collections.abc import Sequence
from typing import Annotated, Literal

import pydantic

import rath
from rath.examples.build_advisor.deps import Deps
from rath.examples.build_advisor.trade import Search, StatFilter, TradeSite
from rath.examples.build_advisor.trade.search import EXALTED


def _can_trade(ctx: rath.Context[Deps]) -> bool:
    return isinstance(ctx.deps, Deps) and ctx.deps.trade is not None


@rath.tool(enabled=_can_trade, timeout=60)
def search_trade(
    ctx: rath.Context[Deps],
    query: str = "",
    name: str = "",
    base: str = "",
    category: str = "",
    rarity: Literal["normal", "magic", "rare", "unique", "nonunique"] | None = None,
    max_price: Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)] | None = None,
    currency: str = EXALTED,
    stats: Annotated[Sequence[StatFilter], pydantic.Field(max_length=12)] = (),
) -> object:
    """Search the market for the cheapest items that fit.

    Args:
        query: A unique, a base or a category, if you do not know which of those it is.
        name: A unique item's name.
        base: A base type, such as Sapphire Ring.
        category: Such as Ring, Helmet or Bow.
        currency: The currency of max_price.
        stats: The stats that the item must have.
    """
    search = Search(query, name, base, category, rarity, max_price, currency, tuple(stats))
    trade = ctx.deps.trade
    assert trade is not None
    return trade.search(search) if isinstance(trade, TradeSite) else trade.search(str(search))


@rath.tool(enabled=_can_trade, timeout=60)
def check_currency_price(currency: str, ctx: rath.Context[Deps], paid_in: str = "") -> object:
    """Get what one unit of a currency costs in another.

    Args:
        currency: The one to buy, such as Divine Orb.
        paid_in: The one to pay with. By default, Exalted Orbs.
    """
    trade = ctx.deps.trade
    assert trade is not None
    if isinstance(trade, TradeSite):
        return trade.price(currency, paid_in or EXALTED)
    return trade.price(f"{currency} in {paid_in}" if paid_in else currency)
