"""The form that is made from a schema."""

import datetime
from typing import Literal

import pydantic
import pytest
from streamlit.testing.v1 import AppTest

pytestmark = pytest.mark.usefixtures("no_component_scan")


def script(schema, initial):
    import streamlit as st

    import rath
    from rath.ui.forms import Form

    form = Form("form", schema, "It", *initial)
    form.draw()
    try:
        st.session_state["read"] = form.read()
    except rath.DataError as error:
        st.session_state["read"] = f"Refused: {error}"


def filled(kind, *entries, initial=()):
    """What the form reads, once its widgets of these types and labels have got these values."""
    schema = kind if isinstance(kind, dict) else pydantic.TypeAdapter(kind).json_schema()
    page = AppTest.from_function(script, args=(schema, initial), default_timeout=60).run()
    for widget, label, value in entries:
        [found] = [each for each in getattr(page, widget) if each.label == label]
        found.set_value(value)
    assert not page.run().exception
    return page.session_state["read"]


class Address(pydantic.BaseModel):
    city: str
    floor: int | None = None


class Parcel(pydantic.BaseModel):
    to: Address
    day: datetime.date
    extras: list[Literal["gift", "fragile"]]
    insured: bool = False
    then: "Parcel | None" = None


def test_a_nested_type_has_a_widget_for_each_field():
    assert filled(
        Parcel,
        ("text_input", "To · City", "Oslo"),
        ("date_input", "Day", datetime.date(1950, 5, 4)),
        ("multiselect", "Extras", [1]),
    ) == {
        "to": {"city": "Oslo", "floor": None},
        "day": "1950-05-04",
        "extras": ["fragile"],
        "insured": False,
        "then": None,
    }


@pytest.mark.parametrize(
    ("kind", "widget", "typed", "value"),
    [
        (int, "text_input", " 007 ", 7),
        (int, "text_input", str(2**60 + 1), 2**60 + 1),
        (float, "text_input", "1,5", "Refused: It must be a number, such as 12.5."),
        (str, "text_input", "007", "007"),
        (str, "text_input", " ", "Refused: It is missing."),
        (dict[str, int], "text_area", '{"a": 1}', {"a": 1}),
    ],
)
def test_what_is_typed_becomes_a_value_or_is_refused(kind, widget, typed, value):
    assert filled(kind, (widget, "It", typed)) == value


def test_only_the_arguments_that_were_touched_change_also_without_a_schema():
    arguments = {"![a](b)": "x", "note": "a\r\nb", "big": 1e300, "none": None, "rows": [{"a": 1}]}
    read = filled({"properties": {}}, ("text_input", "a  b", ""), initial=[arguments])
    assert read == arguments | {"![a](b)": ""}
