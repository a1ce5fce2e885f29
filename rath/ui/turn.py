"""Drawing one turn: the user's message, the reply and their buttons."""

from __future__ import annotations

from functools import partial
from typing import Any

import attrs
import streamlit as st

from rath._base.jsonvalue import digest
from rath._base.terminal import one_line
from rath.runs.store.chats import Routing
from rath.session.approval import Approval, Question
from rath.ui.actions import Actions
from rath.ui.attempts import Attempt, live, unrecorded_error
from rath.ui.branches import Place, TurnRef, link_to
from rath.ui.browser import watch
from rath.ui.cards import draw_card
from rath.ui.files import Attachment, as_file, attachments_html
from rath.ui.markup import figures, tag, text
from rath.ui.reply import draw_error, draw_note, draw_refusal, draw_reply, step_row
from rath.ui.tab import Action
from rath.ui.transcript import Transcript


@attrs.frozen
class Turn:
    """What the page needs of a stored turn, without its sessions.

    Attributes:
        message: The user's message, as HTML.
    """

    message: str
    shown: Transcript
    status: str
    error: str | None
    refusal: str | None
    pending: tuple[Approval | Question, ...]
    routings: list[Routing]
    figures: str


class TurnView:
    def __init__(self, actions: Actions, place: Place, ref: TurnRef) -> None:
        self._chats, self._tab, self._permissions = actions.chats, actions.tab, actions.permissions
        self._place, self._ref = place, ref

    def draw(self) -> None:
        # Look this up before reading the store, or the attempt's end could be missed.
        attempt = live(self._ref.id)
        pauses = attempt.pauses if attempt else 0
        turn = self._tab.done.get(self._ref.id) or self._read()
        with st.container(key=self._tab.key("turn", self._ref.id)):
            with st.chat_message("user"), st.container(horizontal=True):
                st.html(turn.message)
                self._branches()
            with st.chat_message("assistant"):
                # The cards keep their position on the page, so that typed text survives a redraw.
                with st.container():
                    if attempt:
                        self._live(attempt, pauses, stopping=turn.status == "cancelled")
                    else:
                        self._ended(turn)
                for pause in turn.pending:
                    draw_card(self._tab, self._ref, pause, self._permissions.can_approve)
                self._footer(turn, is_live=attempt is not None)

    def _read(self) -> Turn:
        run = self._chats.store.get_run(self._ref.id)
        asked = run.input.chunk_table[-1]
        files = attachments_html([part for part in asked.parts if isinstance(part, Attachment)])
        turn = Turn(
            tag("div", "plain", text(asked.text)) + files,
            self._chats.transcript(run),
            run.status,
            run.error or unrecorded_error(run.id),
            self._chats.refusal(run),
            run.pending,
            self._chats.routings(run) if self._permissions.can_correct else [],
            figures(run.trace.usage, run.seconds),
        )
        if run.status == "done":
            self._tab.done[run.id] = turn
        return turn

    def _link(self, label: str, action: Action, icon: str | None = None, **appearance: Any) -> None:
        icon = icon and f":material/{icon}:"
        self._tab.button(label, self._ref.id, action, type="tertiary", icon=icon, **appearance)

    def _branches(self) -> None:
        tree, ref = self._place.tree, self._ref
        with st.container(
            horizontal=True, width="content", vertical_alignment="center", key=self._key("tools")
        ):
            if len(siblings := tree.children[ref.parent]) > 1:
                at = siblings.index(ref)
                st.html(tag("div", "muted", f"Branch {at + 1} of {len(siblings)}"), width="content")
                for label, to in (("Previous", at - 1), ("Next", at + 1)):
                    link = link_to(tree.end(siblings[to % len(siblings)]))
                    off = not 0 <= to < len(siblings)
                    self._link(label, partial(Actions.go, link=link), disabled=off)
            self._link("Edit", partial(Actions.edit, turn=ref, end=self._place.end), "edit")

    def _key(self, name: str, *more: object) -> str:
        return self._tab.key(name, self._ref.id, *more)

    def _live(self, attempt: Attempt, pauses: int, *, stopping: bool) -> None:
        def draw() -> None:
            draw_reply(shown := attempt.shown(), live=True)
            draw_note("Working… Stopping." if stopping else f"Working… {shown.status}")

        watch(
            self._tab,
            self._ref.id,
            draw,
            lambda: attempt.ended.is_set() or attempt.pauses != pauses,
        )

    def _ended(self, turn: Turn) -> None:
        draw_reply(turn.shown, live=False, mark="Stopped" if turn.status == "cancelled" else "Cut")
        for at, artifact in enumerate(turn.shown.artifacts):
            with st.container(horizontal=True, vertical_alignment="center"):
                size = len(as_file(artifact)[1])
                st.html(step_row("Artifact", f"{artifact.label} ({size:,} bytes)"))
                download = partial(Actions.download, artifact=artifact)
                self._tab.button("Download", f"{self._ref.id}-{at}", download)
        if turn.refusal is not None:
            draw_refusal(turn.refusal)
        elif turn.status == "cancelled":
            draw_note("Stopped.")
        elif turn.status == "done":
            if not turn.shown.answers:
                draw_note("The workflow gave no answer.")
        elif turn.error:
            draw_error(turn.error)
        elif not turn.pending:
            draw_note("This turn has not finished. It can go on from its last step.")

    def _footer(self, turn: Turn, *, is_live: bool) -> None:
        ref, place = self._ref, self._place
        if turn.status in ("running", "waiting", "failed") and turn.refusal is None:
            self._resume_and_stop_buttons(turn, is_live=is_live)
        with st.container(horizontal=True, vertical_alignment="center", key=self._key("footer")):
            st.html(tag("div", "figures", "" if is_live else text(turn.figures)))
            if turn.routings and self._permissions.can_correct and not is_live:
                self._wrong_route(turn.routings)
            if self._permissions.open_run:
                self._link("Open run", partial(Actions.open_run, turn=ref), "timeline")
            if later := place.shown[place.shown.index(ref) + 1 :]:
                hide = partial(Actions.go, link=link_to(place.end, later[0]))
                self._link("Branch from here", hide, "call_split")
        for routing in turn.routings:
            if routing.corrected:
                draw_note(
                    f"The route of {routing.router} was corrected to {_named(routing.label)}."
                )

    def _resume_and_stop_buttons(self, turn: Turn, *, is_live: bool) -> None:
        ref = self._ref
        # A turn with later turns cannot continue, because they were answered without its result.
        can_resume = not is_live and ref.id not in self._place.tree.children
        with st.container(horizontal=True):
            if can_resume and (turn.error or not turn.pending):
                label, resume = (
                    "Retry" if turn.error else "Resume",
                    partial(Actions.resume, turn=ref),
                )
                self._tab.button(label, ref.id, resume, type="primary")
            if turn.status != "failed" or is_live:
                stop = partial(Actions.stop, turn=ref)
                self._tab.button("Stop", ref.id, stop, icon=":material/stop:")

    def _wrong_route(self, routings: list[Routing]) -> None:
        # Changing the key closes the popover once a correction is saved.
        key = self._key("wrong-route", digest([(r.corrected, r.label) for r in routings]))
        with st.popover("Wrong route", type="tertiary", icon=":material/alt_route:", key=key):
            for routing in routings:
                self._correction(routing)

    def _correction(self, routing: Routing) -> None:
        labels, key = [*routing.names, None], self._key("route", routing.number)
        draw_note(f"Where should {routing.router} have sent this message?")
        chosen = st.selectbox(
            "The right route",
            range(len(labels)),
            index=None,
            format_func=lambda at: _named(labels[at]),
            key=key,
            label_visibility="collapsed",
        )

        def make() -> Action:
            label = labels[st.session_state[key]]
            return partial(Actions.correct, turn=self._ref, number=routing.number, label=label)

        self._tab.button_for(
            "Save correction", self._key("correct", routing.number), make, disabled=chosen is None
        )


def _named(route: str | None) -> str:
    return "none of the routes" if route is None else one_line(route)
