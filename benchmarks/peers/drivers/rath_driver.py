from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import task
from task import BASE_URL, INSTRUCTIONS, MAX_ROUNDS, MODEL, add

import rath
from rath.events import TextDelta

PACKAGES = ["rath-agents", "openai"]
DURABLE_PACKAGES = ["rath-agents", "sqlalchemy"]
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


@asynccontextmanager
async def durable(path: str) -> AsyncIterator[Any]:
    with rath.open_store(path) as store:
        runner = rath.Runner(agent, store=store)

        async def turn(name: str, prompt: str) -> str:
            return str((await runner.arun(prompt, conversation=name)).session.text)

        yield turn
