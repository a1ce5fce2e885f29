"""The workflows as the tools of an MCP server."""

import itertools
import os
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.shared.exceptions import MCPError
from pydantic import Field

import rath
from rath._base.jsonvalue import digest, well_formed
from rath.events import Event, RouteChosen, TextDelta, ToolCallStarted, ToolProgress
from rath.llm.messages import legal_name
from rath.serve.access import Caller
from rath.serve.bodies import Body, validated
from rath.serve.errors import public_error
from rath.serve.execution import execute
from rath.serve.messages import read_session
from rath.serve.owned import ConversationName, Place
from rath.serve.prompt import Prompt
from rath.serve.service import Service
from rath.serve.turn import Turn

RequestContext = ServerRequestContext[Any, Any]
Progress = Callable[[str], Awaitable[None]]
_WRITING = "Writing the answer"


class Arguments(Body):
    input: str = Field(description="The request, in plain words.")


class StoredArguments(Arguments):
    conversation: ConversationName | None = Field(
        None,
        description="A name that you choose. Calls with the same name are the turns of one "
        "conversation. Without it, nothing is remembered.",
    )


def mcp_server(service: Service, caller_of: Callable[[RequestContext], Caller]) -> Server[Any]:
    arguments = Arguments if service.store is None else StoredArguments
    names, schema = _tool_names(service), arguments.model_json_schema()
    tools = [
        types.Tool(
            name=name,
            description=service.workflows[own].description or f"Ask {own}.",
            input_schema=schema,
        )
        for name, own in names.items()
    ]

    async def list_tools(ctx: RequestContext, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=tools)

    async def call_tool(
        ctx: RequestContext, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if params.name not in names:
            message = f"There is no tool {params.name!r:.80}. Use one of: {', '.join(names)}."
            raise MCPError(types.INVALID_PARAMS, message)
        count = itertools.count(1)

        async def progress(text: str) -> None:
            await ctx.session.report_progress(next(count), None, well_formed(text))

        try:
            asked = validated(arguments, params.arguments or {})
            text = await _answer(service, caller_of(ctx), names[params.name], asked, progress)
        except Exception as error:
            refusal = public_error(error)
            return _result(f"{refusal} ({refusal.code})", is_error=True)
        return _result(text)

    return Server(
        "rath",
        version=rath.__version__,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        get_tool_input_schema=lambda _: schema,  # Or each call would list the tools first.
    )


def _tool_names(service: Service) -> dict[str, str]:
    """Map tool names to workflow names. A tool's name is one that every model's API accepts."""
    names: dict[str, str] = {}
    for own in service.workflows:
        stem = legal_name(own)
        taken = stem != own and (stem in names or stem in service.workflows)
        names[f"{stem[:55]}_{digest(own)[:8]}" if taken else stem] = own
    return names


async def _answer(
    service: Service, caller: Caller, workflow: str, asked: Arguments, progress: Progress
) -> str:
    prompt, place = Prompt(workflow, read_session(asked.input, "input")), None
    if isinstance(asked, StoredArguments) and asked.conversation:
        place = Place(f"mcp-{os.urandom(16).hex()}", asked.conversation)
    start, latest = partial(execute, service, caller, prompt, place), "Working"
    turn = Turn(start, service.live_paths[workflow], streamed=False, service=service)

    async def report(ping: bool) -> None:
        nonlocal latest
        for text in filter(None, map(_progress_text, turn.answer.new_events())):
            if not text == latest == _WRITING:
                await progress(latest := text)
        if ping:  # A client may time a call out unless it keeps getting progress.
            await progress(latest)

    async with turn:
        outcome = await turn.follow(report)
        await report(ping=False)
    if outcome.cut:
        raise outcome.cut
    return outcome.text


def _progress_text(event: Event) -> str | None:
    match event:
        case RouteChosen(decision) if decision.workflow:
            return f"Asking {decision.workflow.name}"
        case ToolCallStarted(name=name):
            return f"Calling {name}"
        case ToolProgress(text=text):
            return text
        case TextDelta():
            return _WRITING
    return None


def _result(text: str, *, is_error: bool = False) -> types.CallToolResult:
    content: list[types.ContentBlock] = [types.TextContent(text=well_formed(text))]
    return types.CallToolResult(content=content, is_error=is_error)
