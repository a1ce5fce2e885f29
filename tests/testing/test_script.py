import pytest

import rath
from rath import Agent, Router
from rath.routing import Classifier
from rath.testing import call, override, route, scripted
from tests.support.hashing_encoder import HashingEncoder

EXAMPLES = [
    *[(f"{word} my parcel", "shipping") for word in ("track", "find", "locate")],
    *[(f"{word} this invoice", "billing") for word in ("pay", "explain", "refund")],
    *[(f"{word} there friend", None) for word in ("hello", "hi", "hey")],
]


def desk(min_confidence):
    return Router(
        [Agent(name="shipping"), Agent(name="billing")],
        default=Agent(name="other"),
        classifier=Classifier.fit(EXAMPLES, encoder=HashingEncoder()),
        min_confidence=min_confidence,
    )


@pytest.mark.parametrize(("min_confidence", "requests"), [(0, 1), (1, 2)])
@pytest.mark.parametrize(("text", "name"), [("pay this invoice", "billing"), ("hi friend", None)])
def test_a_route_holds_whoever_decides(min_confidence, requests, text, name):
    model = scripted(route(name), "Yes.")
    [answer] = desk(min_confidence).run(text, provider=model).answers
    assert (answer.author, answer.text) == (name or "other", "Yes.")
    assert len(model.client.requests) == requests


@pytest.mark.parametrize("name", ["shipping", None])
def test_a_route_that_the_classifier_did_not_take_is_an_error(name):
    with pytest.raises(rath.ConfigError, match=rf"route\({name!r}\) next.*r/billing.*classifier"):
        desk(0).run("pay this invoice", provider=scripted(route(name), "Yes."))


def test_a_route_that_is_not_on_the_menu_is_an_error():
    with pytest.raises(rath.ConfigError, match="a router that offers a, b"):
        Router([Agent(name="a"), Agent(name="b")]).run("Hi", provider=scripted(route("c")))


def test_routes_serve_nested_routers_and_hops():
    inner = Router([Agent(name="a"), Agent(name="b")], name="inner")
    model = scripted(route("inner"), route("b"), "B.", route("c"), "C.", route(None))
    session = Router([Agent(name="c"), inner], max_hops=3).run("Hi", provider=model)
    assert session.routes == ("inner", "b", "c")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: call(len), "name as a string"),
        (lambda: route(Agent()), "workflow's name"),
        (lambda: Agent().run("Hi", provider=scripted({"a": 1})), "JSON text"),
        (lambda: Agent().run("Hi", provider=scripted()), "request 1, which ends with 'Hi'. Add"),
        (
            lambda: rath.Router([Agent(name="a")]).run("Hi", provider=scripted("The answer.")),
            r"Script its choice before the answer, as in route\('a'\)",
        ),
        (
            lambda: rath.Router([Agent(name="a")], provider=scripted(route("a"))).run("Hi"),
            "No provider is set for 'router/a'.*own provider= only chooses the route",
        ),
        (lambda: override(None).__enter__(), "needs a provider"),
    ],
)
def test_a_mistake_says_what_to_do(mistake, message):
    with pytest.raises(rath.ConfigError, match=message):
        mistake()


def shelf(item: str) -> int:
    """How many there are."""
    assert item != "forbidden"
    return {"tea": 3}[item]


@pytest.mark.parametrize(
    ("replies", "message"),
    [
        (["Yes.", "Unused."], "1 of the script's 2 replies were not used. The first is 'Unused.'"),
        ([call("shelv", item="tea"), "Yes."], "There is no tool named 'shelv'"),
        ([call("shelf", itme="tea"), "Yes."], "itme: Extra inputs are not permitted"),
        ([call("shelf", item="forbidden"), "Yes."], "'shelf' gave .*AssertionError"),
    ],
)
def test_assert_done_fails_a_test_that_would_pass_by_accident(replies, message):
    model = scripted(*replies)
    assert rath.Agent(tools=[shelf]).run("Tea?", provider=model).text == "Yes."
    with pytest.raises(AssertionError, match=message):
        model.client.assert_done()


def test_a_session_lists_its_calls_and_an_ordinary_error_passes_assert_done():
    model = scripted([call("shelf", item="tea"), call("shelf", item="jam")], "Only tea.")
    tea, jam = rath.Agent(tools=[shelf]).run("What?", provider=model).tool_calls
    model.client.assert_done()
    assert (tea.name, tea.arguments, tea.result) == ("shelf", {"item": "tea"}, "3")
    assert jam.is_error and "KeyError" in jam.result and not tea.is_error


def test_a_run_has_the_usage_of_its_own_turn():
    with rath.open_store(":memory:") as store:
        runner = rath.Runner(rath.Agent(), store=store, provider=scripted("One two.", "Three."))
        first, second = (runner.run("Hi", conversation="c") for _ in range(2))
        assert (first.usage.output_tokens, second.usage.output_tokens) == (2, 1)
        assert store.get_run(second.id).usage == second.usage != second.session.usage
