from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

import task
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import BaseMessage, HumanMessage, convert_to_messages
from langchain_openai import ChatOpenAI
from pydantic import SecretStr
from task import BASE_URL, INSTRUCTIONS, MODEL, add

PACKAGES = ["langgraph", "langchain", "langchain-openai", "openai"]
DURABLE_PACKAGES = ["langgraph", "langgraph-checkpoint-sqlite"]
model = ChatOpenAI(model=MODEL, base_url=BASE_URL, api_key=SecretStr("unused"))
agent: Any = create_agent(model, tools=[add], system_prompt=INSTRUCTIONS)
load = convert_to_messages


async def run(prompt: str, history: list[BaseMessage] | None) -> str:
    state = await agent.ainvoke({"messages": [*(history or ()), HumanMessage(prompt)]})
    return str(state["messages"][-1].content)


async def stream(prompt: str) -> AsyncIterator[str]:
    async for chunk, _ in agent.astream({"messages": [prompt]}, stream_mode="messages"):
        yield chunk.content


class PassThrough(AgentMiddleware):
    async def awrap_model_call(self, request: Any, handler: Any) -> Any:
        task.passes += 1
        return await handler(request)

    async def awrap_tool_call(self, request: Any, handler: Any) -> Any:
        task.passes += 1
        return await handler(request)


@cache  # Built on first use, so that it is no part of the start.
def wrapped_agent() -> Any:
    # LangChain wants each middleware to have a name of its own.
    layers = [type(f"PassThrough{n}", (PassThrough,), {})() for n in range(task.LAYERS)]
    return create_agent(model, tools=[add], system_prompt=INSTRUCTIONS, middleware=layers)


async def run_wrapped(prompt: str, history: None) -> str:
    state = await wrapped_agent().ainvoke({"messages": [HumanMessage(prompt)]})
    return str(state["messages"][-1].content)


@asynccontextmanager
async def durable(path: str) -> AsyncIterator[Any]:
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver  # It is no part of the start.

    async with AsyncSqliteSaver.from_conn_string(path) as saver:
        saved = create_agent(model, tools=[add], system_prompt=INSTRUCTIONS, checkpointer=saver)

        async def turn(name: str, prompt: str) -> str:
            config = {"configurable": {"thread_id": name}}
            state = await saved.ainvoke({"messages": [prompt]}, config, durability="sync")
            return str(state["messages"][-1].content)

        yield turn
