"""What one browser tab remembers of a chat, and the widgets whose clicks it collects."""

from __future__ import annotations

import secrets
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs
import streamlit as st

if TYPE_CHECKING:
    from rath.ui.actions import Actions, Sending
    from rath.ui.files import Attachment
    from rath.ui.turn import Turn

Action = Callable[["Actions"], None]


@attrs.define
class Tab:
    """It lasts as long as Streamlit's session, and as long as the same user is signed in.

    A click is only noted here. The next script run acts on it, with that run's user and rights.

    Attributes:
        space: Whose chat it is. Each widget's key has it, so that no draft passes to another user.
        session: Tells the browser that the server has begun a new session.
        link: The place that was last shown.
        problem: Why the last action failed.
        card_problem: The id of an approval or a question, and why its verdict was refused.
        refusal: What a guard said of the last message, which was not stored.
        done: The turns that cannot change any more.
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
    sending: Sending | None = None
    unsent: tuple[Attachment, ...] = ()
    download: tuple[str, bytes] | None = None
    scroll: dict[str, str] | None = None
    actions: deque[Action] = attrs.Factory(deque)
    _noted: set[str] = attrs.Factory(set)

    def key(self, *parts: object) -> str:
        return "-".join(map(str, ("rath", self.space[:12], *parts)))

    def reveal(self, *parts: object) -> None:
        """Scroll to the container with this key."""
        self.scroll = {"id": secrets.token_hex(8), "key": self.key(*parts)}

    def widget(self, key: str, draw: Callable[..., Any], make: Callable[[Any], Action]) -> None:
        """Draw a widget that has a value only when it was just used, and note the action for that.

        Args:
            draw: Draws it, given its callback.
            make: Gives the action for its value.
        """

        def callback() -> None:
            self.actions.append(make(st.session_state[key]))
            self._noted.add(key)

        # After a restart the session is new. It gets the click, and has no callback for it yet.
        if (value := draw(callback)) and key not in self._noted:
            self.actions.append(make(value))
            st.rerun()
        self._noted.discard(key)

    def button(self, label: str, id: str, action: Action, **looks: Any) -> None:
        self.button_for(label, self.key(label, id), lambda: action, **looks)

    def button_for(
        self,
        label: str,
        key: str,
        make: Callable[[], Action],
        *,
        submit: bool = False,
        **looks: Any,
    ) -> None:
        """A button whose action is made at the click, from what other widgets then hold."""
        kind: Callable[..., bool] = st.form_submit_button if submit else st.button
        self.widget(
            key, lambda hear: kind(label, key=key, on_click=hear, **looks), lambda _: make()
        )
