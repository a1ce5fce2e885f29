from collections.abc import AsyncIterator
from typing import Any

import task
from task import BASE_URL, INSTRUCTIONS, MAX_ROUNDS, MODEL, add

import rath
from rath.events import TextDelta

PACKAGES = ["rath-agents", "openai"]
provider = rath.Provider(f"openai/{MODEL}", base_url=BASE_URL)
agent = rath.Agent(INSTRUCTIONS, provider=provider, tools=[add], max_tool_rounds=MAX_ROUNDS)
load = rath.Session.from_messages


async def run(prompt: str, history: rath.Session | None) -> str:
    session = await agent.arun(prompt if history is None else history.user(prompt))
    return str(session.text)


async def stream(prompt: str) -> AsyncIterator[str]:
    async for event in agent.stream(prompt):
        if isinstance(event, TextDelta):
            yield event.text


class PassThrough(rath.Middleware):
    async def model(self, request: Any, ctx: Any, call_next: Any) -> Any:
        task.passes += 1
        return await call_next(request)

    async def tool(self, call: Any, ctx: Any, call_next: Any) -> Any:
        task.passes += 1
        return await call_next(call)


layers = [PassThrough() for _ in range(task.LAYERS)]


async def run_wrapped(prompt: str, history: None) -> str:
    return str((await agent.arun(prompt, middleware=layers)).text)
