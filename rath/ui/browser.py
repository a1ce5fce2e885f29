"""Mounts `browser.js`, which saves downloads, scrolls and requests redraws."""

from __future__ import annotations

import base64
import itertools
import secrets
from collections.abc import Callable
from pathlib import Path

import streamlit as st
from streamlit.components.v2 import component

from rath.ui.tab import Tab

_TICK_SECONDS = 0.25
_MAX_REDRAW_REQUESTS = 240
_LOST = "The server lost the attached files while the page was disconnected. Attach them again."
_script = component("rath_chat", js=Path(__file__).with_name("browser.js").read_text())


def draw_script(tab: Tab) -> None:
    """Mount the script, and pass it this tab's pending scroll and download."""
    download = None
    if tab.download:
        # Streamlit's own download button gives the file an address that anyone can fetch.
        (name, data), tab.download = tab.download, None
        content = base64.b64encode(data).decode()
        download = {"id": secrets.token_hex(8), "name": name, "base64": content}
    orders = {"scroll": tab.scroll, "download": download, "input": tab.key("input")}
    with st.container(key=tab.key("script", "unseen")):
        _script(
            key=tab.key("script"),
            data={"chat": tab.key(), "session": tab.session, **orders},
            on_redraw_change=lambda: None,
            on_lost_change=lambda: setattr(tab, "problem", _LOST),
        )
        # Streamlit redraws a page that has a timer when it reconnects. That registers the page's
        # widgets in the new session.
        st.fragment(_nothing, run_every=86_400)()


def _nothing() -> None:
    pass


def watch(tab: Tab, id: str, draw: Callable[[], None], is_outdated: Callable[[], bool]) -> None:
    """Call `draw` several times a second. Redraw the whole chat once `is_outdated()` is true."""
    ticks = itertools.count(1)

    def tick() -> None:
        outdated = is_outdated()
        with st.container():
            draw()
        if outdated:
            if (
                asked := next(ticks)
            ) > _MAX_REDRAW_REQUESTS:  # The chat is in a dialog that was closed.
                st.rerun()
            # `st.rerun` would run the whole page, which closes a dialog around the chat.
            with st.container(key=tab.key("redraw", id, "unseen")):
                _script(key=tab.key("redraw", id), data={"chat": tab.key(), "redraw": asked})

    st.fragment(tick, run_every=_TICK_SECONDS)()
