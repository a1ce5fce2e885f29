"""The chat. A script run only draws; work begins in a widget's callback, which runs once."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import attrs
import streamlit as st

from rath._base.terminal import one_line
from rath.errors import ConfigError, RathError, StoreError
from rath.flow import Middleware, Workflow
from rath.llm import Provider
from rath.runs import Run, Runner, Store, open_store
from rath.session import Approval
from rath.ui import access
from rath.ui.conversations import RUN_PREFIX, Conversations, Tree, TurnRef, live, unrecorded_error
from rath.ui.markup import MAX_CHARS, exact, figures, tag, text
from rath.ui.reply import draw_artifact, draw_error, draw_note, draw_reply, draw_style
from rath.ui.transcript import Transcript

_ID = "[0-9a-f]{24}"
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
    sidebar: bool = False,
) -> None:
    """Draw a chat with a workflow in the current Streamlit page or container.

    Each turn is a durable run, so no rerun, reload or restart repeats a recorded step.

    Args:
        store: Where conversations are kept: a `Store`, or its URL or path.
        deps: For tools and instructions to read as `ctx.deps`.
        make_deps: Builds `deps` from a turn's `context`, if none are given.
        middleware: For every turn.
        context: JSON that is stored with each new turn.
        key: Tells chats on one page apart, and names the URL parameter with the place in the chat.
        owner: The signed-in user, who alone can list and open these conversations. Without one,
            a conversation opens only in the browser that began it.
        can_approve: Whoever uses the page may grant and deny tool calls. Without it, a turn waits
            for a verdict from elsewhere, such as `rath runs approve`.
        sidebar: Put the list of conversations in the sidebar, and not above the chat.

    Raises:
        ConfigError: An argument is not valid.
        StoreError: The store cannot be opened.
    """
    if not (isinstance(key, str) and re.fullmatch(r"[\w-]+", key)) or key.startswith("embed"):
        raise ConfigError(f"key= names a URL parameter, such as 'chat'. {key!r} cannot be one.")
    if owner is not None and not (isinstance(owner, str) and owner.strip()):
        raise ConfigError(f"owner= takes a user's id as text, or None, not {owner!r}.")
    if not isinstance(can_approve, bool):
        raise ConfigError(f"can_approve= takes True or False, not {can_approve!r}.")
    if isinstance(store, str | os.PathLike):
        store = _shared_store(os.fspath(store))
    runner = Runner(
        workflow, store=store, provider=provider, make_deps=make_deps, middleware=middleware
    )
    draw_style()
    visitor = owner or access.visitor()
    chats = Conversations(runner, key=key, owner=owner, visitor=visitor, deps=deps, context=context)
    try:
        _Page(chats, key, can_approve).draw(sidebar)
    except StoreError as error:
        draw_error(str(error))


@attrs.frozen
class _Ended:
    """A turn that nothing here works on, without its sessions."""

    question: str
    shown: Transcript
    status: str
    error: str | None = None
    pending: tuple[Approval, ...] = ()
    figures: str = ""


@attrs.define
class _Memory:
    """What a tab keeps between script runs."""

    pages: int = 1
    problem: str | None = None
    done: dict[str, _Ended] = attrs.Factory(dict)


def _question(run: Run) -> str:
    return run.input.chunk_table[-1].text


class _Page:
    def __init__(self, chats: Conversations, key: str, can_approve: bool) -> None:
        self.chats, self.key, self.can_approve = chats, key, can_approve
        self.memory: _Memory = st.session_state.setdefault(f"rath-{key}", _Memory())

    def draw(self, sidebar: bool) -> None:
        self.chats.claim_migrated()
        place = st.query_params.get(self.key, "")
        found = re.fullmatch(rf"({_ID})(?:\.({_ID}))?", place)
        tree = self.chats.tree(found[1]) if found else Tree([])
        tip = None
        if found and tree.turns:
            tip = tree.turns.get(f"{RUN_PREFIX}{found[2]}") or list(tree.turns.values())[-1]
        with (st.sidebar if sidebar else st).container(horizontal=not sidebar):
            self._menu(tip, "stretch" if sidebar else "content")
        busy = False
        with st.container():
            if tip is not None:
                busy = self._turns(tree, tip)
            elif place:
                draw_error("This link's conversation is not in the store, or is not yours.")
            else:
                workflow = self.chats.runner.workflow
                st.html(f"<h3>{text(workflow.name)}</h3>")
                draw_note(workflow.description or "Send a message to begin.")
            if self.memory.problem:
                draw_error(self.memory.problem)
                self.memory.problem = None
        st.chat_input(
            "Message",
            key=self._key("input"),
            max_chars=MAX_CHARS,
            disabled=busy,
            on_submit=self._guarded(self._ask, tip),
        )

    def _key(self, *parts: object) -> str:
        return "-".join(map(str, ("rath", self.key, *parts)))

    def _guarded(self, action: Callable[..., object], *args: object) -> Callable[[], None]:
        def callback() -> None:
            try:
                action(*args)
            except RathError as error:  # Such as a verdict that another tab has given otherwise.
                self.memory.problem = str(error)

        return callback

    def _button(
        self, label: str, id: str, action: Callable[..., object], *args: object, **looks: Any
    ) -> None:
        st.button(label, key=self._key(label, id), on_click=self._guarded(action, *args), **looks)

    def _go(self, turn: TurnRef | None) -> None:
        if turn is None:
            st.query_params.pop(self.key, None)
        else:
            st.query_params[self.key] = turn.link

    def _ask(self, after: TurnRef | None) -> None:
        if (question := st.session_state[self._key("input")] or "").strip():
            self._go(self.chats.ask(question, after))

    def _menu(self, tip: TurnRef | None, width: str) -> None:
        labels: dict[str, str] = {}
        for id, listed in self.chats.recent(_CHATS).items():
            day = time.strftime("%d %b", time.localtime(listed.updated))
            label = f"{one_line(listed.title, 60)} · {day}"
            labels[id] = f"{label} ({len(labels) + 1})" if label in labels.values() else label
        key = self._key("list")

        def chosen() -> None:
            if chat := st.session_state[key]:
                st.query_params[self.key] = chat

        self._button("New chat", "", self._go, None, icon=":material/add:", width=width)
        st.session_state[key] = tip.chat if tip and tip.chat in labels else None
        st.selectbox(  # Its options are plain text, as a button's label is not.
            "Conversations",
            list(labels),
            index=None,
            format_func=labels.__getitem__,
            key=key,
            on_change=self._guarded(chosen),
            placeholder="Earlier conversations",
            label_visibility="collapsed",
            disabled=not labels,
        )

    def _turns(self, tree: Tree, tip: TurnRef) -> bool:
        """Draw the branch that ends at `tip`, and tell whether it is too busy for a question."""
        path, count = tree.path(tip), self.memory.pages * _TURNS
        if len(path) > count:
            more = partial(setattr, self.memory, "pages", self.memory.pages + 1)
            self._button("Show earlier turns", "", more)
        busy = False
        for turn in path[-count:]:
            ended = None if live(turn) else self._ended(turn)
            with st.chat_message("user"):
                question = ended.question if ended else _question(self.chats.run(turn))
                st.html(tag("div", "plain", text(question)))
                self._siblings(tree, turn)
            with st.chat_message("assistant"):
                if ended:
                    self._reply(turn, ended, turn is tip, turn.id in tree.children)
                else:
                    st.fragment(self._streaming, run_every=0.25)(turn)
                    self._button("Stop", turn.id, self.chats.stop, turn, icon=":material/stop:")
            busy = ended is None or bool(ended.pending)
        if tip.id in tree.children:
            with st.container(horizontal=True, vertical_alignment="center"):
                draw_note("Later turns are hidden. Your next message starts a new branch.")
                self._button("Show later turns", "", self._go, tree.end(tip))
        return busy

    def _ended(self, turn: TurnRef) -> _Ended:
        if turn.id in self.memory.done:
            return self.memory.done[turn.id]
        run, error = self.chats.run(turn), unrecorded_error(turn)
        question, shown = _question(run), self.chats.transcript(run)
        spent = figures(run.trace.usage, run.seconds)
        ended = _Ended(question, shown, run.status, run.error or error, run.pending, spent)
        if run.status == "done":
            self.memory.done[turn.id] = ended
        return ended

    def _siblings(self, tree: Tree, turn: TurnRef) -> None:
        if len(siblings := tree.children[turn.parent]) == 1:
            return
        at = siblings.index(turn)
        with st.container(horizontal=True, vertical_alignment="center"):
            draw_note(f"Branch {at + 1} of {len(siblings)}")
            for label, to in (("Previous", at - 1), ("Next", at + 1)):
                end, off = tree.end(siblings[to % len(siblings)]), not 0 <= to < len(siblings)
                self._button(label, turn.id, self._go, end, type="tertiary", disabled=off)

    def _streaming(self, turn: TurnRef) -> None:
        if (shown := live(turn)) is None:
            st.rerun()
        with st.container():
            draw_reply(shown, live=True)
            draw_note(shown.retrying or "Working…")

    def _reply(self, turn: TurnRef, ended: _Ended, last: bool, continued: bool) -> None:
        draw_reply(ended.shown, live=False)
        for at, artifact in enumerate(ended.shown.artifacts):
            draw_artifact(artifact, self._key("artifact", turn.id, at))
        for approval in ended.pending:
            self._approval(turn, approval)
        if ended.pending and not self.can_approve:
            self._button("Stop", turn.id, self.chats.stop, turn, icon=":material/stop:")
        if ended.status == "cancelled":
            draw_note("Stopped.")
        elif ended.status == "done":
            if not ended.shown.answers:
                draw_note("The workflow gave no answer.")
        elif ended.error or not ended.pending:
            if ended.error:
                draw_error(ended.error)
            else:
                draw_note("This turn has not finished. It can go on from its last step.")
            if not continued:  # Later turns were answered without the rest of this one.
                label = "Retry" if ended.error else "Resume"
                self._button(label, turn.id, self.chats.resume, turn, type="primary")
        with st.container(horizontal=True, vertical_alignment="center"):
            draw_note(ended.figures)
            if not last:
                looks = {"type": "tertiary", "icon": ":material/call_split:"}
                self._button("Branch from here", turn.id, self._go, turn, **looks)

    def _approval(self, turn: TurnRef, approval: Approval) -> None:
        whose = "your" if self.can_approve else "someone else's"
        asked = f"<b>{text(approval.name)}</b> needs {whose} approval."
        st.html(tag("div", "approval", asked, exact(approval.arguments)))
        if approval.warning:
            draw_error(approval.warning)
        if not self.can_approve:
            return
        id, decide = f"{turn.id}-{approval.id}", partial(self.chats.decide, turn, approval.id)
        key = self._key("reason", id)
        with st.container(horizontal=True):
            self._button("Approve", id, decide, True, type="primary")
            self._button("Deny", id, lambda: decide(st.session_state[key].strip() or False))
            why = "Reason for denying (optional)"
            st.text_input(why, key=key, placeholder="Reason to deny", label_visibility="collapsed")
