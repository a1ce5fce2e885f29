from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta

import pytest

from rath.events import ToolCallFinished
from rath.examples.hr_desk import build_desk
from rath.examples.hr_desk.routes import EXAMPLES
from rath.examples.hr_records import sample_employee
from rath.routing import Classifier
from rath.testing import call, scripted
from tests.support.hashing_encoder import HashingEncoder

MONDAY = date.today() + timedelta(14 - date.today().weekday())


def day(offset):
    return MONDAY + timedelta(offset)


@pytest.fixture
def employee(tmp_path):
    return sample_employee(tmp_path / "hr.db")


def tool_result(employee, route, request):
    model = scripted(route, request, "Done.")
    events = list(build_desk().stream("A question", provider=model, deps=employee))
    [finished] = (event for event in events if isinstance(event, ToolCallFinished))
    return finished


def test_balance_is_that_of_the_employee_in_deps(employee):
    other = sample_employee(employee.database, "sample-2")
    ask = call("leave_balance", type="vacation")
    assert tool_result(employee, "0", ask).result == "14 vacation days left"
    assert tool_result(other, "0", ask).result == "21 vacation days left"


def test_request_changes_the_database_for_that_employee_alone(employee):
    ask = call("request_leave", type="vacation", start=str(day(0)), end=str(day(7)))
    assert "8 vacation days left" in tool_result(employee, "0", ask).result
    assert sample_employee(employee.database).balance("vacation") == 8
    look = call("leave_balance", type="vacation")
    assert f"{day(0)} to {day(7)}" in tool_result(employee, "0", look).result
    other = sample_employee(employee.database, "sample-2")
    assert (other.balance("vacation"), other.requests()) == (21, [])


@pytest.mark.parametrize(
    ("kind", "first", "last", "message"),
    [
        ("vacation", day(3), day(2), "before the first"),
        ("vacation", day(-21), day(-20), "too long ago"),
        ("vacation", day(1), date.max, "over two years"),
        ("vacation", day(5), day(6), "weekend"),
        ("vacation", day(-1), day(1), "overlap"),
        ("personal", day(1), day(3), "only 2 are left"),
        ("garden", day(1), day(1), "type"),
        ("vacation", "soon", day(1), "start"),
    ],
)
def test_bad_request_goes_back_to_the_model_and_books_nothing(employee, kind, first, last, message):
    booked = employee.request("sick", MONDAY, MONDAY)
    ask = call("request_leave", type=kind, start=str(first), end=str(last))
    finished = tool_result(employee, "0", ask)
    assert finished.is_error
    assert message in finished.result
    assert (employee.requests(), employee.balance("vacation")) == ([booked], 14)


def test_requests_at_once_cannot_book_a_day_twice(employee):
    with ThreadPoolExecutor(8) as pool:
        tries = [pool.submit(employee.request, "vacation", MONDAY, MONDAY) for _ in range(8)]
    assert sum(isinstance(each.exception(), ValueError) for each in tries) == 7
    assert employee.balance("vacation") == 13


def test_policy_agent_searches_the_packaged_handbook(employee):
    assert "16 weeks" in tool_result(employee, "1", call("file_search", query="parental")).result


def test_classifier_routes_to_the_default_with_no_model_call(employee):
    classifier = Classifier.fit(EXAMPLES, encoder=HashingEncoder())
    desk = build_desk(classifier=classifier, min_confidence=0)
    session = desk.run("Tell me a joke", provider=scripted("No."), deps=employee)
    assert session.answers[-1].author == "general"
