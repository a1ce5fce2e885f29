"""Searches and currency rates on the trade site."""

import os
import statistics
from typing import Any
from urllib.parse import quote

from rath.errors import ConfigError, DataError
from rath.examples.build_advisor.trade.connection import Connection
from rath.examples.build_advisor.trade.search import (
    EXALTED,
    Search,
    find_currency,
    plain,
    translate,
)
from rath.examples.build_advisor.trade.shapes import (
    Amount,
    Exchanged,
    Fetched,
    Found,
    Item,
    Mod,
    Published,
)

URL = "https://www.pathofexile.com"
MAX_LISTINGS = 10  # The most that one fetch takes.


class TradeSite:
    """One league's market. Share one in a program, because it keeps track of the rate limits.

    Its methods raise `DataError` for a word that it cannot resolve, and `TradeError` if the site
    fails or its limit is reached.

    Args:
        league: Such as `Standard`.
        url: The site. By default `RATH_TRADE_URL`, or else the official one.
        max_wait: The most seconds to wait for a rate limit before a request. Past that it fails.
    """

    def __init__(self, league: str, *, url: str | None = None, max_wait: float = 10) -> None:
        if not league.strip(" ."):
            raise ConfigError("The league is blank. Name one, such as Standard.")
        self.league = league.strip()
        self._url = (os.environ.get("RATH_TRADE_URL", URL) if url is None else url).rstrip("/")
        if not self._url.startswith(("http://", "https://")):
            raise ConfigError("The trade site's address must start with http:// or https://.")
        self._connection = Connection(self._url, max_wait)
        self._lists: dict[str, Published] = {}

    def search(self, search: Search) -> dict[str, Any]:
        """The cheapest listings that fit, and how the search was understood."""
        query, meant = translate(search, self._list)
        league, body = quote(self.league, safe=""), {"query": query, "sort": {"price": "asc"}}
        found = self._connection.request("search", league, Found, body)
        id, listings = quote(found.id, safe=""), []
        if ids := ",".join(quote(each, safe="") for each in found.result[:MAX_LISTINGS]):
            fetched = self._connection.request("fetch", f"{ids}?query={id}", Fetched).result
            listings = [_show(e.item, e.listing.price) for e in fetched if e and e.item]
        result = {
            "searched_for": meant,
            "total": found.total,
            "results": listings[:MAX_LISTINGS],
            "url": f"{self._url}/trade2/search/poe2/{league}/{id}",
        }
        if found.total > MAX_LISTINGS:
            result["more"] = f"{found.total - MAX_LISTINGS} dearer ones are not shown."
        return result

    def price(self, currency: str, paid_in: str = EXALTED) -> dict[str, Any]:
        """What one unit costs: the median of the cheapest offers, as the best is often bait."""
        (name, want), (unit, have) = (find_currency(c, self._list) for c in (currency, paid_in))
        if want == have:
            raise DataError(f"Both currencies are {name}. Name another to pay with.")
        query = {"status": {"option": "online"}, "have": [have], "want": [want]}
        body = {"engine": "new", "query": query, "sort": {"have": "asc"}}
        league = quote(self.league, safe="")
        found = self._connection.request("exchange", league, Exchanged, body).result
        rates = sorted(
            offer.exchange.amount / offer.item.amount
            for listing in (found.values() if isinstance(found, dict) else found)
            for offer in listing.listing.offers
            if offer.exchange.currency == have and offer.exchange.amount and offer.item.amount
        )[:MAX_LISTINGS]
        result = {"currency": name, "paid_in": unit, "league": self.league}
        if not rates:
            return result | {"note": "Nobody offers this exchange now, so there is no rate."}
        rate, *cheapest = (float(f"{each:.4g}") for each in (statistics.median(rates), *rates))
        return result | {"rate": rate, "cheapest_offers": cheapest}

    def _list(self, name: str) -> Published:
        if name not in self._lists:
            self._lists[name] = self._connection.request("data", name, Published)
        return self._lists[name]


def _show(item: Item, price: Amount | None) -> dict[str, Any]:
    def texts(mods: list[str | Mod]) -> list[str]:
        return [plain(mod if isinstance(mod, str) else mod.description) for mod in mods]

    mods = item.fracturedMods + item.explicitMods + item.desecratedMods + item.craftedMods
    return {
        "name": item.name or item.typeLine,
        "base": item.baseType or item.typeLine,
        "rarity": item.rarity,
        "item_level": item.ilvl,
        "corrupted": item.corrupted,
        "price": f"{price.amount:g} {price.currency}" if price else None,
        "implicits": texts(item.enchantMods + item.runeMods + item.implicitMods),
        "mods": texts(mods),
    }
