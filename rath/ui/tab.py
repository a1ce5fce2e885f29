"""The state of a chat in one browser tab, and widgets that queue their clicks there."""

from __future__ import annotations

import secrets
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs
import streamlit as st

if TYPE_CHECKING:
    from rath.ui.actions import Actions, PendingMessage
    from rath.ui.files import Attachment
    from rath.ui.turn import Turn

Action = Callable[["Actions"], None]


@attrs.frozen
class Click:
    """One use of a widget, and what to do about it."""

    key: str
    value: object
    action: Action = attrs.field(eq=False)


@attrs.define
class Tab:
    """The state of one chat. It lasts until Streamlit's session ends or the user changes.

    A click is only queued here. The next script run acts on it, with that run's user and
    permissions.

    Attributes:
        space: Identifies the chat and its user. It is part of each widget's key, so that a draft
            never passes to another user.
        session: Tells the browser that the server has begun a new session.
        link: The link that was last shown.
        problem: Why the last action failed.
        card_problem: The id of an approval or a question, and why its verdict was refused.
        refusal: The guard's message, if it blocked the last message before that was stored.
        done: A cache of the finished turns, by run id.
        unsent: Attachments that go with the next message.
        download: The name and the content of a file for the browser to save.
        scroll: The container that the browser scrolls to, once.
    """

    space: str
    session: str = attrs.Factory(lambda: secrets.token_hex(8))
    link: str = ""
    pages: int = 1
    problem: str | None = None
    card_problem: tuple[str, str] | None = None
    refusal: str | None = None
    done: dict[str, Turn] = attrs.Factory(dict)
    sending: PendingMessage | None = None
    unsent: tuple[Attachment, ...] = ()
    download: tuple[str, bytes] | None = None
    scroll: dict[str, str] | None = None
    clicks: deque[Click] = attrs.Factory(deque)
    _queued: set[str] = attrs.Factory(set)

    def key(self, *parts: object) -> str:
        return "-".join(map(str, ("rath", self.space[:12], *parts)))

    def reveal(self, *parts: object) -> None:
        """Scroll to the container with this key."""
        self.scroll = {"id": secrets.token_hex(8), "key": self.key(*parts)}

    def widget(
        self,
        key: str,
        draw: Callable[..., Any],
        make: Callable[[Any], Action],
        compare_by: Callable[[Any], object] = lambda value: value,
    ) -> None:
        """Draw a widget that has a value only right after it is used, and queue its action.

        Args:
            draw: Draws the widget, given its callback.
            make: Builds the action from the widget's value.
            compare_by: Gives the part of the value that two copies of one click have in common.
        """

        def queue(value: object) -> None:
            # A timed redraw can carry a click just before the click's own request does.
            if (click := Click(key, compare_by(value), make(value))) not in self.clicks:
                self.clicks.append(click)

        def callback() -> None:
            queue(st.session_state[key])
            self._queued.add(key)

        # After a restart, the new session receives the click before it has a callback for it.
        if (value := draw(callback)) and key not in self._queued:
            queue(value)
            st.rerun()
        self._queued.discard(key)

    def button(self, label: str, id: str, action: Action, **appearance: Any) -> None:
        self.button_for(label, self.key(label, id), lambda: action, **appearance)

    def button_for(
        self,
        label: str,
        key: str,
        make: Callable[[], Action],
        *,
        submit: bool = False,
        **appearance: Any,
    ) -> None:
        """Draw a button whose action is built at the click, so it can read other widgets."""
        kind: Callable[..., bool] = st.form_submit_button if submit else st.button
        self.widget(
            key, lambda click: kind(label, key=key, on_click=click, **appearance), lambda _: make()
        )
