"""The tools of an MCP server."""

from __future__ import annotations

import asyncio
import base64
import os
import re
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, Self

from rath._base.extras import needs_extra
from rath._base.jsonvalue import digest, freeze, loads
from rath._base.threads import block
from rath.errors import ConfigError, DataError, RunError
from rath.llm.parts import MAX_ATTACHMENT_BYTES, SHOWN_TYPES, Artifact, File, Image
from rath.tools.arguments import SchemaArguments
from rath.tools.collect import Toolset, checked_prefix
from rath.tools.context import Context
from rath.tools.mcp.connection import Connection, SessionExpired, log, stop_all
from rath.tools.mcp.patterns import without_foreign_patterns
from rath.tools.mcp.target import Target
from rath.tools.result import ToolFailure, ToolResult, render
from rath.tools.tool import Tool, check_options

if TYPE_CHECKING:
    from mcp import types

_NO_RUN = Context(None)
_NAMED_TOOLS = 40  # The most tool names to list with a server's instructions.


class MCP(Toolset):
    """The tools of an MCP server, for `tools=`. It needs the `mcp` extra.

    It connects on first use, and all runs share that connection, from any thread or event loop. The
    connection ends on `close()`, at the end of a `with` block, on garbage collection, or at exit.

    Args:
        command_or_url: An `http(s)://` URL, or a command as a string or a list. The command is not
            run through a shell.
        env: Environment variables for the command. It inherits only a few, such as `PATH` and
            `HOME`.
        cwd: The folder that the command runs in.
        headers: HTTP headers for the URL.
        prefix: A prefix for each tool's name, such as `"git_"`.
        include: The tools to offer, by their names on the server. By default, all of them.
        instructions: Whether the server's own instructions are added to the agent's.
        timeout: The time limit for one call, in seconds.
        start_timeout: The time limit for starting the server and listing its tools, in seconds.
        approval: Which calls need a person's approval, as for `Tool`.
        enabled: A function that takes the context and returns whether to offer the tools.
        on_error: `"report"` tells the model of a failed call. `"raise"` stops the run.
        parallel: With `False`, a call waits for the earlier calls of the same reply and then runs
            alone.

    Raises:
        ConfigError: An argument is not valid, or the extra is missing.
    """

    def __init__(
        self,
        command_or_url: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        prefix: str = "",
        include: Iterable[str] | None = None,
        instructions: bool = True,
        timeout: float | None = 300.0,
        start_timeout: float = 60.0,
        approval: bool | Callable[..., bool | Awaitable[bool]] = False,
        enabled: Callable[[Context[Any]], bool | Awaitable[bool]] | None = None,
        on_error: Literal["report", "raise"] = "report",
        parallel: bool = True,
    ) -> None:
        if not find_spec("mcp"):  # Importing it takes a second, which can wait for the first use.
            with needs_extra("mcp", "rath.MCP"):
                import mcp  # noqa: F401
        checked_prefix(prefix, "MCP")
        if isinstance(include, str) or not isinstance(include, Iterable | None):
            raise ConfigError("MCP: include= takes a list of names. Write include=[...].")
        if not (isinstance(start_timeout, int | float) and start_timeout > 0):
            raise ConfigError("MCP: start_timeout= takes a positive number of seconds.")
        self._options: dict[str, Any] = {
            "timeout": timeout,
            "approval": approval,
            "enabled": enabled,
            "on_error": on_error,
            "parallel": parallel,
        }
        check_options("MCP", **self._options)
        self._server = _Server(Target(command_or_url, env, cwd, headers), start_timeout)
        self._prefix, self._instructs = prefix, instructions
        self._include = None if include is None else list(include)
        self._tools: tuple[Tool, ...] | None = None

    def __repr__(self) -> str:
        return f"<MCP {self._server.target.without_keys(self._server.target.label)}>"

    def tools(self) -> tuple[Tool, ...]:
        """Its tools. They are listed on first use, and again after `close()`.

        Raises:
            ConfigError: The server cannot be started or reached, or lacks a tool of `include`.
        """
        return block(self.atools)

    async def atools(self) -> tuple[Tool, ...]:
        """The async form of `tools`."""
        if (tools := self._tools) is None:
            connection = self._server.connection()
            listed = {found.name: found for found in await connection.tools()}
            names = listed if self._include is None else dict.fromkeys(self._include)
            if missing := [name for name in names if name not in listed]:
                raise ConfigError(
                    f"{self!r} has no tool {missing[0]!r}. "
                    f"In include=, choose from: {', '.join(listed) or 'none'}."
                )
            tools = tuple(filter(None, (self._tool(listed[name]) for name in names)))
            if self._instructs and (said := connection.instructions.strip()):
                about = ", ".join(tool.name for tool in tools[:_NAMED_TOOLS])
                about += " and others" if tools[_NAMED_TOOLS:] else ""
                text = f"The server of the tools {about} says:\n{render(said).text}"
                for tool in tools:
                    tool.instructions = text
            self._tools = tools
        return tools

    def _tool(self, found: types.Tool) -> Tool | None:
        """The tool, or `None` if its schema cannot be used and `include` does not name it."""
        server, name = self._server, _legal(self._prefix + found.name)

        async def call(_rath_context: Context[Any] = _NO_RUN, /, **arguments: Any) -> ToolResult:
            result = await server.call(found.name, arguments)
            text, artifacts, shown = _read(result, name)
            if result.is_error:
                raise ToolFailure(server.target.without_keys(text) or "The tool failed.")
            if _rath_context.caller and not shown and result.structured_content is not None:
                return ToolResult(_unwrapped(result.structured_content), artifacts)
            return ToolResult([*filter(None, [text]), *shown] if shown else text, artifacts)

        about = found.description or found.title or ""
        try:
            schema = without_foreign_patterns(freeze(found.input_schema))
            SchemaArguments(name, call, schema)
        except (ConfigError, DataError) as error:
            if self._include is not None:
                raise ConfigError(
                    f"{self!r}: {error} Leave {found.name!r} out of include=."
                ) from None
            log.warning("%r: the tool %s is left out. %r", self, name, str(error))
            return None
        try:
            return Tool(name, about, schema, call, **self._options)
        except ConfigError as error:
            raise ConfigError(f"{self!r}: {error} Or leave the tool out with include=.") from None

    def close(self) -> None:
        """Disconnect, and wait until the server's process has ended. A later use connects again."""
        block(self.aclose)

    async def aclose(self) -> None:
        """The async form of `close`."""
        self._tools = None
        for job in stop_all(self._server.connections):
            await asyncio.shield(asyncio.wrap_future(job.outcome))

    def __enter__(self) -> Self:
        return block(self.__aenter__)

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        try:
            await self.atools()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class _Server:
    """Keeps a connection open for as long as the `MCP`, or one of its tools, is in use."""

    def __init__(self, target: Target, start_timeout: float) -> None:
        self.target, self._start_timeout = target, start_timeout
        self.connections: list[Connection] = []  # All but the last are closing.
        self._lock = threading.Lock()
        weakref.finalize(self, stop_all, self.connections)

    def connection(self) -> Connection:
        with self._lock:
            if not (self.connections and self.connections[-1].usable):
                closing = [old for old in self.connections if old.running]
                self.connections[:] = [*closing, Connection(self.target, self._start_timeout)]
            return self.connections[-1]

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        try:
            return await (await self._connected()).call(name, arguments)
        except SessionExpired:
            return await (await self._connected()).call(name, arguments)

    async def _connected(self) -> Connection:
        try:
            await (connection := self.connection()).tools()
        except ConfigError as error:  # It worked before, so the run goes on without this call.
            raise RunError(str(error)) from None
        return connection


def _legal(name: str) -> str:
    """Make a name that models accept. It depends on no other tool, so it is stable over time."""
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return name if plain == name and 0 < len(name) <= 64 else f"{plain[:55]}_{digest(name)[:8]}"


def _read(
    result: types.CallToolResult, name: str
) -> tuple[str, list[Artifact], list[Image | File]]:
    """The text for the model, all the binary content, and the part of it that a model can read."""
    import mimetypes

    texts: list[str] = []
    notes: list[str] = []
    artifacts: list[Artifact] = []
    shown: list[Image | File] = []
    for item in result.content:
        part: Any = item.resource if item.type == "resource" else item
        if item.type == "resource_link":
            notes.append(f"[Link: {part.name}, {part.uri}] {part.description or ''}".rstrip())
        elif hasattr(part, "text"):
            texts.append(part.text)
        else:
            kind = part.mime_type or "application/octet-stream"
            if item.type == "resource":
                label, data = str(part.uri), part.blob
            else:
                label = f"{name}-{len(artifacts) + 1}{mimetypes.guess_extension(kind) or ''}"
                data = part.data
            try:
                content = base64.b64decode("".join(data.split()), validate=True)
            except ValueError:
                raise DataError(f"The server sent {label} as base64 that is not valid.") from None
            artifacts.append(Artifact(label, content))
            if kind in SHOWN_TYPES and len(content) <= MAX_ATTACHMENT_BYTES:
                attachment = Image if kind.startswith("image/") else File
                shown.append(attachment(content, media_type=kind, filename=label))
            else:
                notes.append(f"[{label} ({kind}, {len(content):,} bytes) went to the application.]")
    if (value := result.structured_content) is not None and not _repeats(value, texts):
        texts.append(render(value).text)
    return "\n".join(texts + notes), artifacts, shown


def _unwrapped(value: Any) -> Any:
    """Unwrap `{"result": value}`, in which servers put a result that is not an object."""
    return value["result"] if isinstance(value, dict) and value.keys() == {"result"} else value


def _repeats(value: Any, texts: list[str]) -> bool:
    """Whether the text content already contains `value`. Most servers send a result both ways."""
    forms = [value, *value.values()] if isinstance(value, dict) and len(value) == 1 else [value]
    try:
        parsed = [loads(text) for text in texts]
    except DataError:
        parsed = texts
    return bool(texts) and any(form in (*texts, texts, *parsed, parsed) for form in forms)
