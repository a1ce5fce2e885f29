"""What the model reads of tables, arrays and models, and what it may write in return."""

import dataclasses
import json
from typing import Annotated

import attrs
import numpy as np
import pandas as pd
import pydantic
import pytest

import rath
from rath.testing import call, scripted
from rath.tools.result import render

DAYS = pd.to_datetime(["2026-01-02", "2026-01-02", None])
SALES = pd.DataFrame({"region": ["north", "south", "north"], "sales": [10, 20, 5], "day": DAYS})
BY_REGION = SALES.groupby("region")
DAY = "2026-01-02T00:00:00"
PNG = rath.Image(b"\x89PNG picture", filename="a.png")


@pytest.mark.parametrize(
    ("value", "read"),
    [
        (BY_REGION["sales"].sum(), {"north": 15, "south": 20}),
        (
            BY_REGION[["sales"]].sum(),
            [{"region": "north", "sales": 15}, {"region": "south", "sales": 20}],
        ),
        (
            BY_REGION.agg({"sales": ["min", "max"]})[:1],
            [{"region": "north", "sales min": 5, "sales max": 10}],
        ),
        (
            SALES.groupby(["region", "day"])["sales"].sum()[:1],
            [{"region": "north", "day": DAY, "sales": 10}],
        ),
        (SALES.groupby("day")["sales"].sum(), {DAY: 30}),
        (SALES.groupby(SALES.day.dt.to_period("M"))["sales"].sum(), {"2026-01": 30}),
        (SALES[:1], [{"region": "north", "sales": 10, "day": DAY}]),
        (SALES[2:], [{"index": 2, "region": "north", "sales": 5, "day": None}]),
        (SALES.iloc[0], {"region": "north", "sales": 10, "day": DAY}),
        (SALES["sales"], [10, 20, 5]),
        (pd.Series([1, 2], ["a", "a"]), [{"index": "a", "value": 1}, {"index": "a", "value": 2}]),
        (pd.DataFrame([[1, np.nan]], columns=["a", "a"]), [{"a": 1, "a (2)": None}]),
        ({"gaps": [pd.NaT, pd.NA], "days": DAYS[:1]}, {"gaps": [None, None], "days": [DAY]}),
        (np.array([["2026-01-02", "NaT"]], "datetime64[ns]"), [[f"{DAY}.000000000", None]]),
        ([np.timedelta64(3, "D"), np.int64(1), np.float32(0.5)], ["3 days", 1, 0.5]),
        (np.array([(1, 2.5)], [("id", "i4"), ("kg", "f8")]), [{"id": 1, "kg": 2.5}]),
    ],
)
def test_tables_and_arrays_keep_their_labels_and_dates(value, read):
    assert json.loads(render(value).text) == rath.Artifact("a", value).data == read


Masked = Annotated[str, pydantic.PlainSerializer(lambda text: f"*{text[-4:]}!", when_used="json")]


class Card(pydantic.BaseModel):
    number: Masked
    pin: pydantic.SecretStr = pydantic.SecretStr("1234")
    note: str = pydantic.Field("private", exclude=True)


@pydantic.dataclasses.dataclass
class Account:
    number: Masked


class Receipt(pydantic.BaseModel, arbitrary_types_allowed=True):
    number: Masked
    totals: pd.Series


def test_a_pydantic_value_is_its_own_json_dump_at_any_depth():
    card, number = Card(number="0000111122223333"), "0000111122223333"
    assert render(card).text == card.model_dump_json()
    receipt = Receipt(number=number, totals=pd.Series({"tea": 2}))
    assert json.loads(render({"all": [card, Account(number), receipt]}).text)["all"] == [
        {"number": "*3333!", "pin": "**********"},
        {"number": "*3333!"},
        {"number": "*3333!", "totals": {"tea": 2}},
    ]


def test_an_attachment_at_any_depth_leaves_a_label():
    text, size, attachments = render({"chart": PNG, "rows": 2})
    assert (text, attachments) == ('{"chart":"[Attachment 1: a.png]","rows":2}', (PNG,))
    assert size == len(text) + len(PNG.data)


def test_exported_messages_keep_a_tools_image_in_a_user_turn():
    agent = rath.Agent(tools=[rath.tool(lambda: PNG, name="chart")])
    messages = agent.run("Go", provider=scripted(call("chart"), "Seen.")).to_messages()
    assert [m["role"] for m in messages] == ["user", "assistant", "tool", "user", "assistant"]
    assert messages[3]["content"][1]["image_url"]["url"] == PNG.as_url()


def card() -> Card:
    return Card(number="0000111122223333")


def mixed():
    return {"chart": PNG, "totals": BY_REGION["sales"].sum()}


@pytest.mark.parametrize("tool", [card, mixed])
def test_a_resume_inside_middleware_gives_the_model_the_same(tool):
    @rath.tool(approval=True)
    def confirm() -> str:
        return "Yes."

    class Confirming(rath.Middleware):
        async def tool(self, call, ctx, call_next):
            value = await call_next(call)
            await call_next(attrs.evolve(call, name="confirm"))
            return value

    agent = rath.Agent(
        tools=[tool, confirm],
        middleware=[Confirming()],
        provider=scripted(call(tool.__name__), "Done."),
    )
    with rath.open_store(":memory:") as store:
        runner = rath.Runner(agent, store=store)
        [pending] = runner.run("Go", id="r").pending
        result = runner.resume("r", {pending.id: True}).session.chunk_table[2]
    assert (result.text, result.parts_of(rath.Image)) == render(tool())[::2]


def test_a_local_search_and_a_tools_own_sources_are_cited(tmp_path):
    (tmp_path / "leave.md").write_text("Everyone gets 25 days of leave.")
    (tmp_path / "pay.md").write_text("Salaries are paid monthly.")
    page = rath.Citation(url="https://example.com", title="Law")

    def law() -> rath.ToolResult:
        return rath.ToolResult("At least 20.", citations=[page])

    agent = rath.Agent(tools=[rath.FileSearch(tmp_path), law])
    model = scripted(call("file_search", query="leave"), call("law"), "25 days.", "Bye.")
    session = agent.run("Leave?", provider=model)
    assert session.citations == (rath.Citation(filename="leave.md", title="leave.md"), page)
    assert agent.run(session, provider=model).citations == ()


@dataclasses.dataclass
class Guest:
    name: str
    tags: list[str] | None = None


def book(seats: list[int], guests: list[Guest], note: str | list[str] = "") -> list:
    return [seats, guests, note]


BOOK = rath.Tool(
    "book", "", rath.tool(book).schema, lambda seats, guests, note: [seats, guests, note]
)


@pytest.mark.parametrize("tool", [book, BOOK])
def test_an_object_or_array_that_was_sent_as_a_string_is_read(tool):
    guests = json.dumps([json.dumps({"name": "[1]", "tags": '["a"]'})])
    model = scripted(call("book", seats="[4, 5]", guests=guests, note='["as text"]'), "Done.")
    result = rath.Agent(tools=[tool]).run("Book.", provider=model).chunk_table[2]
    assert json.loads(result.text) == [[4, 5], [{"name": "[1]", "tags": ["a"]}], '["as text"]']


@pytest.mark.parametrize("seats", ["[4, 5", '["x"]', '{"a": 1}', "[" * 5000])
def test_a_string_that_holds_something_else_is_still_refused(seats):
    model = scripted(call("book", seats=seats, guests=[]), "Done.")
    result = rath.Agent(tools=[book]).run("Book.", provider=model).chunk_table[2]
    assert json.loads(result.text)["error"].startswith("seats")


FENCED = '```json\n{"name": "Sam"}\n```'


@pytest.mark.parametrize(
    "text", [f"Here it is:\n{FENCED}", f"Here: {FENCED}\nMore?", f"{FENCED}\r\nMore?"]
)
def test_prose_may_stand_around_one_fenced_answer(text):
    assert rath.Agent(output=Guest).run("Who?", provider=scripted(text)).parse(Guest) == Guest(
        "Sam"
    )


def test_two_fenced_answers_are_not_guessed_between():
    with pytest.raises(rath.OutputError):
        rath.Session().assistant(f"Either:\n{FENCED}\nOr:\n{FENCED}").parse(Guest)
