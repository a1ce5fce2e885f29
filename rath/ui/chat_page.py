"""The chat: its menu, its turns and its message box."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import streamlit as st

from rath._base.jsonvalue import digest
from rath._base.terminal import one_line
from rath.errors import ConfigError, StoreError
from rath.flow import Middleware, Workflow
from rath.llm import Provider
from rath.llm.parts import name_of
from rath.runs import Runner, Store, open_store
from rath.ui import access
from rath.ui.actions import Actions, PendingMessage, Permissions
from rath.ui.branches import Place, link_to
from rath.ui.browser import draw_script, watch
from rath.ui.conversations import Conversations
from rath.ui.files import MAX_MIB
from rath.ui.markup import MAX_CHARS, text
from rath.ui.reply import draw_error, draw_note, draw_refusal, draw_style
from rath.ui.tab import Action, Tab
from rath.ui.turn import TurnView

_TURNS = 20
_CHATS = 100
_shared_store = cache(open_store)


def chat(
    workflow: Workflow,
    *,
    store: Store | str | os.PathLike[str] = "rath.db",
    provider: Provider | str | None = None,
    deps: Any = None,
    make_deps: Callable[[Any], Any] | None = None,
    middleware: Iterable[Middleware] = (),
    context: Any = None,
    key: str = "chat",
    owner: str | None = None,
    can_approve: bool = False,
    can_correct: bool = False,
    can_attach: bool = True,
    sidebar: bool = False,
) -> None:
    """Draw a chat with a workflow in the current Streamlit page or container.

    Each turn is a durable run, so a rerun, reload or restart never repeats a recorded step.

    Args:
        store: Where conversations are kept: a `Store`, or its URL or path.
        deps: Any object, which tools and instructions can read as `ctx.deps`.
        make_deps: Builds `deps` from a turn's `context`, if `deps` is not given.
        middleware: Wraps the requests and tool calls of every turn.
        context: JSON that is stored with each new turn.
        key: Tells apart the chats on one page. It also names the URL parameter that holds the open
            conversation and branch.
        owner: The signed-in user, who alone can list and open these conversations. Without one,
            a conversation opens only in the browser that began it.
        can_approve: Whether the page's user may approve, edit and deny tool calls. If not, a turn
            waits for a decision from elsewhere, such as `rath runs approve`.
        can_correct: Whether the user may correct a turn's route. A classifier can learn from those
            corrections.
        can_attach: Whether the user may attach images and files.
        sidebar: Whether the list of conversations goes in the sidebar instead of above the chat.

    Raises:
        ConfigError: An argument is not valid.
        StoreError: The store cannot be opened.
    """
    if not (isinstance(key, str) and re.fullmatch(r"[\w-]+", key)) or key.startswith("embed"):
        raise ConfigError(f"key= names a URL parameter, such as 'chat'. {key!r} cannot be one.")
    if owner is not None and not (isinstance(owner, str) and owner.strip()):
        raise ConfigError(f"owner= takes a user's id as text, or None, not {owner!r}.")
    allowed = {"can_approve": can_approve, "can_correct": can_correct, "can_attach": can_attach}
    for name, value in allowed.items():
        if not isinstance(value, bool):
            raise ConfigError(f"{name}= takes True or False, not {value!r}.")
    if isinstance(store, str | os.PathLike):
        store = _shared_store(os.fspath(store))
    runner = Runner(
        workflow, store=store, provider=provider, make_deps=make_deps, middleware=middleware
    )
    permissions = Permissions(can_approve, can_correct, can_attach)
    draw_chat(
        runner, permissions, deps=deps, context=context, key=key, owner=owner, sidebar=sidebar
    )


def draw_chat(
    runner: Runner,
    permissions: Permissions,
    *,
    deps: Any = None,
    context: Any = None,
    key: str = "chat",
    owner: str | None = None,
    sidebar: bool = False,
) -> None:
    """Draw the chat as `chat` does, with arguments that are already validated."""
    draw_style()
    with st.container(key=f"rath-{key}-cookie-unseen"):
        visitor = owner or access.visitor()
    chats = Conversations(runner, key=key, owner=owner, visitor=visitor, deps=deps, context=context)
    before: Tab | None = st.session_state.get(f"rath-{key}")
    tab = before if before and before.space == chats.space else Tab(chats.space)
    actions = Actions(chats, tab, key, permissions)
    if tab is not before:
        if before and before.link == actions.link:  # The URL still names the previous user's chat.
            actions.go("")
        st.session_state[f"rath-{key}"] = tab
    _Page(actions).draw(sidebar)


class _Page:
    def __init__(self, actions: Actions) -> None:
        self._actions, self._chats, self._tab = actions, actions.chats, actions.tab

    def draw(self, sidebar: bool) -> None:
        menu = (st.sidebar if sidebar else st).container(horizontal=not sidebar)
        with st.container():
            try:
                self._chats.claim_migrated()
                self._actions.run_queued()
                place = self._chats.place(link := self._actions.link)
                self._tab.link = link if place else ""
                with menu:
                    self._menu(place, "stretch" if sidebar else "content")
                with st.container():
                    self._turns(place, link)
                self._notices()
            except StoreError as error:
                draw_error(str(error))
        draw_script(self._tab)
        self._message_box()

    def _menu(self, place: Place | None, width: Any) -> None:
        tab, current = self._tab, place.end.chat if place else None
        labels: dict[str, str] = {}
        for id, listed in self._chats.recent(_CHATS).items():
            day = time.strftime("%d %b", time.localtime(listed.updated))
            label = f"{one_line(listed.title, 60) or 'Attached files'} · {day}"
            labels[id] = f"{label} ({len(labels) + 1})" if label in labels.values() else label
        tab.button("New chat", "", partial(Actions.go, link=""), icon=":material/add:", width=width)
        # The browser sends back a label, which may mean another conversation once the list changes.
        # So each version of the list gets a new widget.
        key = tab.key("list", digest([current, labels]))

        def draw(callback: Callable[[], None]) -> str | None:
            chosen = st.selectbox(  # Its options are plain text, as a button's label is not.
                "Conversations",
                list(labels),
                index=list(labels).index(current) if current in labels else None,
                format_func=labels.__getitem__,
                key=key,
                on_change=callback,
                placeholder="Earlier conversations",
                label_visibility="collapsed",
                disabled=not labels,
            )
            return None if chosen == current else chosen

        tab.widget(key, draw, lambda chosen: partial(Actions.go, link=chosen or ""))
        if current:
            appearance: Any = {"icon": ":material/delete:", "width": width}
            with st.popover("Delete", key=tab.key("delete", current), **appearance):
                draw_note("This deletes the conversation, with all of its branches and runs.")
                delete = partial(Actions.delete, chat=current)
                tab.button("Delete for good", current, delete, type="primary")

    def _turns(self, place: Place | None, link: str) -> None:
        if place is None and link:
            draw_error("This link's conversation is not in the store, or is not yours.")
        elif place is None:
            workflow = self._chats.runner.workflow
            st.html(f"<h3>{text(workflow.name)}</h3>")
            draw_note(workflow.description or "Send a message to begin.")
        else:
            self._branch(place)

    def _branch(self, place: Place) -> None:
        if len(place.shown) > (count := self._tab.pages * _TURNS):
            self._tab.button("Show earlier turns", "", Actions.show_earlier)
        for turn in place.shown[-count:]:
            TurnView(self._actions, place, turn).draw()
        if place.hidden:
            with st.container(horizontal=True, vertical_alignment="center"):
                draw_note("Later turns are hidden. Your next message starts a new branch.")
                show = partial(Actions.go, link=link_to(place.end))
                self._tab.button("Show later turns", "", show)

    def _notices(self) -> None:
        tab = self._tab
        with st.container(key=tab.key("notices")):
            if tab.sending:
                self._sending(tab.sending)
            if tab.refusal is not None:
                draw_refusal(tab.refusal)
            if tab.problem:
                draw_error(tab.problem)
            if tab.unsent:
                with st.container(horizontal=True, vertical_alignment="center"):
                    draw_note(
                        f"Attached to your next message: {', '.join(map(name_of, tab.unsent))}"
                    )
                    tab.button("Remove", "unsent", Actions.drop_unsent, type="tertiary")

    def _sending(self, sending: PendingMessage) -> None:
        """The message itself is not shown, since a guard may yet replace or block it."""
        draw = partial(draw_note, "Working… Your message is being checked.")

        def is_settled() -> bool:
            return sending.attempt.ended.is_set() or self._chats.is_stored(sending.turn)

        watch(self._tab, "sending", draw, is_settled)

    def _message_box(self) -> None:
        """Draw the message box. It is never disabled, because it would lose the focus."""
        key, can_attach = self._tab.key("input"), self._actions.permissions.can_attach
        files: Any = {"accept_file": "multiple", "max_upload_size": MAX_MIB} if can_attach else {}

        def draw(callback: Callable[[], None]) -> object:
            return st.chat_input(
                "Message", key=key, max_chars=MAX_CHARS, on_submit=callback, **files
            )

        # Of two copies of a message, only the first has its files.
        self._tab.widget(key, draw, _send, compare_by=_text_of)


def _text_of(value: Any) -> str:
    """The message box's value is a string, unless the box takes files."""
    return (value or "") if value is None or isinstance(value, str) else value.text


def _send(value: Any) -> Action:
    uploads = [(file.name, file.getvalue()) for file in getattr(value, "files", ())]
    return partial(Actions.send, text=_text_of(value), uploads=uploads)
