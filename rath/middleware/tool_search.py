"""Tools that the model finds when it needs them."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rath._base.jsonvalue import dumps
from rath._base.threads import block, in_thread
from rath.errors import ConfigError
from rath.llm.encoder import Encoder
from rath.middleware.offload import never_offloaded
from rath.search.embedder import Embedder, check_encoder, load_embedder
from rath.search.keywords import spaced
from rath.search.texts import Text, TextIndex
from rath.search.vector_cache import cached_vectors
from rath.tools.collect import (
    Dispatcher,
    Toolset,
    checked_prefix,
    collect_tools,
    enabled_tools,
    expand_tools,
)
from rath.tools.context import Context
from rath.tools.result import MAX_RESULT_CHARS
from rath.tools.search import checked_limit, checked_query
from rath.tools.tool import Tool, tool


class ToolSearch(Toolset):
    """A toolset that hides many tools behind two: `search_tools` and `call_tool`.

    A request contains only those two schemas, whatever has been found, so prompt caching keeps
    working. Approvals, middleware, events and traces see the real tool's name and arguments.

    Args:
        tools: Functions, tools, workflows, MCP servers and other toolsets.
        description: Tells the model what the tools are about, so that it knows when to search.
        limit: The most tools that the model gets from one search.
        encoder: As for `FileSearch`. `None` searches by keywords alone.
        prefix: A prefix for the two tools' names. Two searches on one agent need different ones.

    Raises:
        ConfigError: An option is wrong, there is no tool, or two tools have one name.
    """

    def __init__(
        self,
        tools: Iterable[Any],
        *,
        description: str = "",
        limit: int = 5,
        encoder: str | Encoder | None = "auto",
        prefix: str = "",
    ) -> None:
        self._items = collect_tools(tools)
        if not self._items:
            raise ConfigError("ToolSearch needs tools to search. Write ToolSearch([...]).")
        if not isinstance(description, str):
            raise ConfigError(f"ToolSearch: description must be a string, not {description!r}.")
        check_encoder(encoder)
        self._description, self._limit, self._encoder = description, checked_limit(limit), encoder
        self._prefix = checked_prefix(prefix, "ToolSearch")
        self._catalog = self._catalog_of([item for item in self._items if isinstance(item, Tool)])

    def __repr__(self) -> str:
        return f"<ToolSearch {self._prefix}search_tools>"

    async def atools(self) -> tuple[Tool, ...]:
        """The two tools that the model is offered."""
        return (await self._current()).offered

    def search(self, query: str, limit: int = 5) -> list[Tool]:
        """Return the best matching tools, best first. This asks no model and ignores `enabled=`.

        Raises:
            ConfigError: An MCP server cannot be reached, or the encoder cannot be used.
        """
        query, limit = checked_query(query), checked_limit(limit)
        return block(self._current).search(query, limit)

    def index(self) -> None:
        """List and index the tools now, so that the first search need not wait for that."""
        self.search("")

    async def asearch(self, query: str, limit: int = 5) -> list[Tool]:
        """The async form of `search`."""
        query, limit = checked_query(query), checked_limit(limit)
        catalog = await self._current()
        return await in_thread(lambda: catalog.search(query, limit))

    async def _current(self) -> _Catalog:
        """The catalog of the current tools, which can change when an MCP server reconnects."""
        tools, catalog = await expand_tools(self._items), self._catalog
        if tools != catalog.tools:
            catalog = self._catalog = self._catalog_of(tools)
        return catalog

    def _catalog_of(self, tools: Iterable[Tool]) -> _Catalog:
        return _Catalog(tuple(tools), self._prefix, self._description, self._limit, self._encoder)


class _Catalog:
    """One list of tools, its index, and the two tools that lead the model to them."""

    def __init__(
        self,
        tools: tuple[Tool, ...],
        prefix: str,
        description: str,
        limit: int,
        encoder: str | Encoder | None,
    ) -> None:
        self.tools, self._limit, self._encoder = tools, limit, encoder
        self._lock = threading.Lock()
        self._index: TextIndex | None = None
        finds, calls = f"{prefix}search_tools", f"{prefix}call_tool"
        about = (
            "Find tools for a task. You have more tools than are listed, so search before you say "
            f"that you cannot do something. Then use one with {calls}. {description}"
        )
        self._dispatcher = Dispatcher(calls, f"Call a tool that {finds} has found.", tools)
        finder = tool(self._search_tools, name=finds, description=about.strip())
        self.offered = finder, self._dispatcher

    def search(self, query: str, limit: int) -> list[Tool]:
        with self._lock:
            self._index = self._index or self._indexed()
            found = [self.tools[number] for number in self._index.search(query, limit)]
        named = self._dispatcher.targets.get(query.strip())
        return list(dict.fromkeys([named, *found]))[:limit] if named else found

    def _indexed(self) -> TextIndex:
        embedder = load_embedder(self._encoder, "Tool search")
        vectors = _vectors(embedder, self.tools) if embedder else [b""] * len(self.tools)
        texts = (
            Text(each.name, " ".join([each.description, *_parameters(each)]), vector)
            for each, vector in zip(self.tools, vectors, strict=True)
        )
        index = TextIndex(embedder)
        index.add(dict(enumerate(texts)))
        return index

    @never_offloaded
    async def _search_tools(self, query: str, ctx: Context[Any]) -> object:
        """Find tools.

        Args:
            query: What the tool should do, in a few words, or a tool's exact name.
        """
        allowed = await enabled_tools(self.tools, ctx)
        wanted = self._limit + len(self.tools) - len(allowed)
        found = await in_thread(lambda: self.search(query, wanted))
        found = [each for each in found if each.name in allowed][: self._limit]
        if not found:
            return "No tool matches. Try other words, or say that you have no tool for this."
        # A result that is too long is cut, and half a schema is worse than one tool less.
        while len(found) > 1 and len(dumps(_described(found))) > MAX_RESULT_CHARS:
            found.pop()
        return _described(found)


def _vectors(embedder: Embedder, tools: Sequence[Tool]) -> list[bytes]:
    """Embed each tool as the mean of its vectors with and without its name.

    A name helps if it is made of words, and misleads if it is a brand or a code.
    """
    from rath.search.vectors import mean

    named = [f"{spaced(each.name)}\n{each.description}" for each in tools]
    plain = [each.description.strip() or text for each, text in zip(tools, named, strict=True)]
    vectors = cached_vectors(embedder, [*named, *plain])
    return list(map(mean, vectors[: len(tools)], vectors[len(tools) :]))


def _described(tools: list[Tool]) -> dict[str, object]:
    listed = [{"name": t.name, "description": t.description, "arguments": t.schema} for t in tools]
    notes = list(dict.fromkeys(each.instructions for each in tools if each.instructions))
    return {"tools": listed, "instructions": notes} if notes else {"tools": listed}


def _parameters(one: Tool) -> Iterator[str]:
    """The names and the descriptions of a tool's parameters."""
    for name, schema in one.schema.get("properties", {}).items():
        yield name
        yield str(schema.get("description", "")) if isinstance(schema, Mapping) else ""
