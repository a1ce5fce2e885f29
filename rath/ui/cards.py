"""The cards for a turn's pending approvals and questions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import streamlit as st

from rath._base.terminal import one_line
from rath.errors import DataError
from rath.session.approval import Answer, Approval, Grant, Question, Verdict
from rath.ui.actions import Actions
from rath.ui.branches import TurnRef
from rath.ui.forms import Form
from rath.ui.markup import exact, literal, tag, text
from rath.ui.reply import draw_error
from rath.ui.tab import Action, Tab

_MAX_SUGGESTIONS = 20


def draw_card(tab: Tab, turn: TurnRef, pause: Approval | Question, can_approve: bool) -> None:
    card = _Card(tab, turn, pause.id)
    who = f"<b>{text(pause.path[-1] if pause.path else 'The workflow')}</b>"
    with st.container(key=card.key("card"), border=True):
        if isinstance(pause, Question):
            st.html(tag("div", "question", f"{who} asks:", tag("div", "plain", text(pause.text))))
            card.question(pause)
        else:
            whose = "your" if can_approve else "someone else's"
            asked = f"{who} wants to call <b>{text(pause.name)}</b>, which needs {whose} approval."
            st.html(tag("div", "approval", asked, exact(pause.arguments)))
            if can_approve:
                card.approval(pause)
        if pause.warning:
            draw_error(pause.warning)
        if tab.card_problem and tab.card_problem[0] == pause.id:
            draw_error(tab.card_problem[1])


class _Card:
    def __init__(self, tab: Tab, turn: TurnRef, pause_id: str) -> None:
        self._tab, self._turn, self._pause_id = tab, turn, pause_id
        self._id = f"{turn.id}-{pause_id}"

    def key(self, name: str) -> str:
        return self._tab.key(name, self._id)

    def _button(
        self, label: str, name: str, verdict: Callable[[], Verdict], **appearance: Any
    ) -> None:
        def make() -> Action:
            try:
                return partial(
                    Actions.decide, turn=self._turn, id=self._pause_id, verdict=verdict()
                )
            except DataError as error:
                return partial(Actions.refuse, id=self._pause_id, why=str(error))

        self._tab.button_for(label, name, make, **appearance)

    def question(self, question: Question) -> None:
        schema = question.schema
        if schema.get("type") == "boolean":
            suggested: dict[str, object] = {"Yes": True, "No": False}
        else:
            examples = schema.get("examples", ())[:_MAX_SUGGESTIONS]
            suggested = {each: each for each in examples if isinstance(each, str)}
        if suggested:
            with st.container(horizontal=True):
                for at, (label, value) in enumerate(suggested.items()):
                    name = self.key(f"suggested-{at}")
                    self._button(literal(one_line(label)), name, partial(Answer, value))
        if schema.get("type") != "boolean":
            form = Form(self.key("answer"), schema, "Your answer")
            with st.form(self.key("form"), border=False):
                form.draw()
                appearance = {"type": "primary", "submit": True}
                self._button("Answer", self.key("send"), lambda: Answer(form.read()), **appearance)

    def approval(self, approval: Approval) -> None:
        kept: Any = {"persist_state": "session"}
        editing = approval.arguments and st.toggle("Edit arguments", key=self.key("edit"), **kept)
        schema = {"properties": {}, **(approval.schema or {})}  # Release 0.1.0 stored none.
        form = Form(self.key("argument"), schema, "The arguments", approval.arguments)

        def edited() -> Verdict:
            if not isinstance(arguments := form.read(), dict):
                raise DataError("The arguments must be a JSON object.")
            return Grant(**arguments)

        # Inside a form, a click also submits the text of the field that still has the focus.
        with st.form(self.key("form"), border=False, enter_to_submit=False):
            with st.container():
                if editing:
                    form.draw()
            key, why = self.key("reason"), "Reason for denying (optional)"
            st.text_input(why, key=key, placeholder=why, label_visibility="collapsed", **kept)
            with st.container(horizontal=True):
                submit = partial(self._button, submit=True)
                if editing:
                    submit("Approve as edited", self.key("grant"), edited, type="primary")
                else:
                    submit("Approve", self.key("approve"), lambda: True, type="primary")
                submit("Deny", self.key("deny"), lambda: st.session_state[key].strip() or False)
