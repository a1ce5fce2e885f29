import pytest

import rath
from rath.examples.build_advisor import Deps, TradeError, TradeSite
from rath.examples.build_advisor.trade import Search, StatFilter
from rath.examples.build_advisor.trade.limits import RateLimit
from rath.examples.build_export import SAMPLE, Export
from rath.testing import call
from tests.support.advisor import ask
from tests.support.trade_server import TradeServer

RING = Search(category="ring")


def limits(rule, state):
    return {"x-rate-limit-rules": "Ip", "x-rate-limit-ip": rule, "x-rate-limit-ip-state": state}


@pytest.fixture
def server():
    with TradeServer() as server:
        yield server


@pytest.fixture
def site(server):
    return TradeSite("Rise/of the Test", url=server.url)


def test_a_search_in_plain_words_is_sent_as_ids_and_its_listings_are_plain(server, site):
    stats = [{"stat": "cold resistance", "min": 30}]
    wanted = {"base": "sapphire ring", "category": "Rings", "rarity": "rare", "stats": stats}
    search = call("search_trade", **wanted, max_price=2, currency="divines")
    found, _ = ask(Deps(Export.read(SAMPLE), site), search)
    [sent], [fetch] = server.sent("search"), server.sent("fetch")
    assert (sent["method"], sent["rest"]) == ("POST", "Rise%2Fof%20the%20Test")
    kinds = {"rarity": {"option": "rare"}, "category": {"option": "accessory.ring"}}
    assert sent["body"] == {
        "query": {
            "status": {"option": "available"},
            "type": "Sapphire Ring",
            "stats": [{"type": "and", "filters": [{"id": "pseudo.cold", "value": {"min": 30}}]}],
            "filters": {
                "type_filters": {"filters": kinds},
                "trade_filters": {"filters": {"price": {"max": 2, "option": "divine"}}},
            },
        },
        "sort": {"price": "asc"},
    }
    assert fetch["rest"] == ",".join(f"id{n}" for n in range(10)) + "?query=Q1"
    assert (found["total"], len(found["results"]), "more" in found) == (37, 9, True)
    first = found["results"][0]
    assert first["implicits"] + first["mods"] == ["+22% to Cold Resistance", "+40 to maximum Life"]
    assert first["price"] == "3 exalted"
    assert {r["agent"] for r in server.requests} == {f"rath-build-advisor/{rath.__version__}"}


@pytest.mark.parametrize(
    ("text", "ids", "bounds"),
    [
        ("life", ["explicit.life"], {}),
        ("+35% to Cold Resistance", ["pseudo.cold"], {"min": 35}),
        ("maximum cold resistance", ["explicit.max_cold"], {}),
        ("life regeneration", ["explicit.regen"], {}),
        ("Spirit", ["explicit.spirit_a", "explicit.spirit_b"], {}),
        ("Adds 3 to 7 cold damage", ["explicit.adds"], {"min": 5}),
    ],
)
def test_stat_is_resolved(server, site, text, ids, bounds):
    site.search(Search(stats=(StatFilter(text),)))
    [group] = server.sent("search")[0]["body"]["query"]["stats"]
    assert group["filters"] == [{"id": id, "value": bounds} for id in ids]
    assert group["type"] == ("and" if len(ids) == 1 else "count")


def test_query_is_a_name_a_base_or_a_category_and_the_lists_are_fetched_once(server, site):
    meant = [site.search(Search(q))["searched_for"] for q in ("icicle", "iron ring", "body armor")]
    assert meant == [["unique: Icicle"], ["base: Iron Ring"], ["category: Body Armour"]]
    assert [request["rest"] for request in server.sent("data")] == ["items", "filters"]


@pytest.mark.parametrize(
    ("search", "message"),
    [
        (Search(), "Give a name"),
        (Search(stats=(StatFilter("cold"),)), "fits 3 .*Adds # to # Cold"),
        (Search(stats=(StatFilter("luck"),)), "no stat 'luck'"),
        (Search(base="Saphire Ring"), "Near names: Sapphire Ring"),
        (Search("iron ring", base="Sapphire Ring"), "differ"),
        (Search(category="ring", max_price=1, currency="orb"), "currency 'orb' fits 4"),
    ],
)
def test_words_that_fit_nothing_or_several_things_are_not_searched(server, site, search, message):
    with pytest.raises(rath.DataError, match=message):
        site.search(search)
    assert server.sent("search") == []


def test_rate_is_the_median_of_the_cheapest_offers(server, site):
    found, _ = ask(Deps(Export.read(SAMPLE), site), call("check_currency_price", currency="divine"))
    assert (found["rate"], found["cheapest_offers"]) == (400, [1, 400, 410])
    query = server.sent("exchange")[0]["body"]["query"]
    assert (query["have"], query["want"]) == (["exalted"], ["divine"])


def test_an_empty_market_has_no_rate_and_no_fetch(server, site):
    server.script["exchange"] = [(200, {}, {"result": []})]
    server.script["search"] = [(200, {}, {"id": "Q", "total": 0, "result": []})]
    assert "rate" not in site.price("alch", "Divine Orb")
    assert (site.search(RING)["results"], server.sent("fetch")) == ([], [])


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((400, {}, {"error": {"code": 2, "message": "Invalid league"}}), "400. Invalid league"),
        ((403, {}, b"<html>Blocked</html>"), "status 403"),
        ((200, {}, {"result": 1}), "not in the expected form"),
        ((302, {"Location": "/api/trade2/data/items"}, b""), "status 302"),
        ((200, {}, b" " * (16 * 2**20 + 1)), "over 16 MiB"),
    ],
    ids=range(5),
)
def test_a_failure_of_the_site_is_an_error(server, site, answer, message):
    server.script["search"] = [answer]
    with pytest.raises(TradeError, match=message):
        site.search(RING)


@pytest.mark.parametrize(
    ("first", "searches"),
    [((200, limits("5:1:60", "5:1:0"), None), 2), ((429, {"Retry-After": "1"}, b""), 1)],
)
def test_a_short_limit_is_waited_for(server, site, first, searches):
    server.script["search"] = [first]
    for _ in range(searches):
        assert site.search(RING)["total"] == 37
    earlier, later = server.sent("search")
    assert later["at"] - earlier["at"] >= 1


def test_a_long_ban_is_an_error_and_no_request_is_sent_during_it(server, site):
    server.script["search"] = [(429, {"Retry-After": "600"}, b"")]
    for _ in range(2):
        with pytest.raises(TradeError, match=r"Try again in \d{3} s"):
            site.search(RING)
    assert len(server.sent("search")) == 1


@pytest.mark.parametrize(
    ("headers", "refused", "ready_at"),
    [
        ({}, False, 104),
        ({}, True, 164),
        (limits("3:10:60", "2:10:0"), False, 104),
        (limits("2:10:60", "2:10:0"), False, 110),
        (limits("2:10:60", "9:10:0"), False, 114),
        (limits("9:10:60,2:300:60", "2:10:0,2:300:0"), False, 400),
        (limits("9:10:60", "2:10:45"), True, 149),
        (
            limits("9:10:60", "2:10:0")
            | {"x-rate-limit-rules": "Ip, Account", "x-rate-limit-account-state": "1:5:30"},
            False,
            134,
        ),
        (limits("nonsense", "1:2"), False, 104),
    ],
)
def test_every_rule_and_window_counts(headers, refused, ready_at):
    limit = RateLimit()
    limit.record(limits("9:300:60", "1:300:0"), False, 100)
    limit.record(headers, refused, 104)
    assert limit.ready_at == ready_at
