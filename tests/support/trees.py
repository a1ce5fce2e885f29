"""Random trees of workflows, and a model whose every reply follows from what it is shown.

A reply holds a hash of the request's history, so a request that differs in any way changes the
session. The same seed gives the same tree.
"""

import asyncio
import contextvars
import dataclasses
import itertools
import json
import random
import zlib
from concurrent.futures import ThreadPoolExecutor

import rath
from rath.events import TextDelta
from rath.llm import RathLLMChatResponse, RathLLMChoice, RathLLMMessage, ToolCall, Usage

KINDS = (
    *("sequence", "async_sequence", "parallel", "router", "delegate", "start", "gather"),
    *("threads", "streamed", "step", "compact", "catch", "spent"),
)
TOOLS = ("plain", "awaited", "artifact", "failing", "serial", "granted", "denied")


@dataclasses.dataclass
class Typed:
    mark: int


def reply_to(instructions, said):
    """Text or calls. `said` has (role, text) pairs; a call is ("call", its tool's name)."""
    mark = zlib.crc32(json.dumps(said).encode())
    if not instructions.startswith("{"):
        return f"Summary {mark}."
    plan = json.JSONDecoder().raw_decode(instructions)[0]
    if "menu" in plan:
        mumbles = mark % 5 == 0 and "could not" not in said[-1][1] and plan["mumbles"]
        return "0 or 1" if mumbles else str(mark % (plan["menu"] + 1) - 1)
    if plan["typed"] and "corrected JSON" in said[-1][1]:
        return json.dumps({"mark": mark})
    traffic = itertools.takewhile(lambda item: item[0] in ("call", "tool"), reversed(said))
    made = sum(role == "call" and name.startswith(plan["name"] + "_") for role, name in traffic)
    for names in plan["rounds"]:
        if made < len(names):
            # Many servers number their ids from 0 in each reply.
            arguments = json.dumps({"input": f"Item {mark}"})
            return [ToolCall(f"call_{at}", name, arguments) for at, name in enumerate(names)]
        made -= len(names)
    if plan["typed"] and mark % 2:
        return json.dumps({"mark": mark})
    return f"{plan['name']} says {mark}, at some length, so that a history grows."


class Model:
    """`reply_to` as a client. `effect` is awaited at each request."""

    def __init__(self, effect):
        self.effect = effect

    async def stream(self, request):
        instructions = "\n".join(m.content for m in request.messages if m.role == "system")
        said = []
        for message in request.messages:
            said += [(message.role, message.content)] if message.content else []
            said += [("call", call.name) for call in message.tool_calls]
        reply = reply_to(instructions, [item for item in said if item[0] != "system"])
        await self.effect(f"request {zlib.crc32(json.dumps(said).encode())}")
        if isinstance(reply, str):
            yield TextDelta(reply)
            choice = RathLLMChoice(RathLLMMessage("assistant", reply), "stop")
        else:
            choice = RathLLMChoice(RathLLMMessage("assistant", None, reply), "tool_calls")
        yield RathLLMChatResponse(choice, Usage(len(said), len(reply)))


class Down:
    async def stream(self, request):
        yield TextDelta("Void")
        raise rath.ProviderError("Down.", status=503)


def verdict(approval):
    return approval.name.endswith("granted") or "Not allowed."


class Tree:
    """One random tree, as `root`.

    Attributes:
        features: The kinds of workflow and tool that it has.
        effects: A line for each request, tool call and step that really ran.
        on_request: If set, it is awaited inside each request of the in-process model.
        blocks_loop: Whether an async `forward` may read a stream with a blocking `for`.
    """

    blocks_loop = True

    def __init__(self, seed, provider=None):
        self.effects, self.features, self.on_request = [], set(), None
        self.provider = provider or rath.Provider("model", client=Model(self._requested))
        self._random, self._numbers = random.Random(seed), itertools.count()
        self._order = random.Random()  # Branches end in another order each time.
        self.root = self._node(3)

    async def _requested(self, line):
        self.effects.append(line)
        await asyncio.sleep(self._order.choice([0, 0, 0.001]))
        if self.on_request:
            await self.on_request()

    def _node(self, depth):
        if depth == 0 or (depth < 3 and self._random.random() < 0.35):
            return self._agent()
        kind = self._random.choice(KINDS)
        self.features.add(kind)
        name = f"{kind}{next(self._numbers)}"
        first, second = self._node(depth - 1), self._node(depth - 1)
        made = getattr(self, f"_{kind}")(name, first, second)
        if isinstance(made, rath.Workflow):
            return made
        return type(name, (rath.Workflow,), {"forward": staticmethod(made)})()

    def _agent(self, delegates=(), provider=None, may_be_typed=True):
        name, chance = f"agent{next(self._numbers)}", self._random
        rounds = [chance.sample(TOOLS, chance.randint(1, 3)) for _ in range(chance.randint(0, 2))]
        tools = [self._tool(name, kind) for kind in sorted({*itertools.chain(*rounds)})]
        tools += [child.as_tool(name=f"{name}_{child.name}") for child in delegates]
        rounds += [[child.name for child in delegates]] if delegates else []
        typed = chance.random() < 0.25 and may_be_typed
        if provider is None and chance.random() < 0.2:
            provider = rath.Provider("down", client=Down(), max_retries=0, fallback=self.provider)
            self.features.add("fallback")
        self.features |= {"typed"} if typed else set()
        rounds = [[f"{name}_{kind}" for kind in kinds] for kinds in rounds]
        plan = {"name": name, "typed": typed, "rounds": rounds}
        output = Typed if typed else None
        return rath.Agent(
            json.dumps(plan), name=name, tools=tools, output=output, provider=provider
        )

    def _tool(self, agent, kind):
        self.features.add(kind)

        def work(input: str, ctx: rath.Context[str]) -> rath.ToolResult:
            assert ctx.deps == "deps"
            self.effects.append(f"tool {agent}_{kind} {input}")
            if kind == "failing":
                raise LookupError(input)
            made = rath.Artifact(agent, input) if kind == "artifact" else None
            return rath.ToolResult(f"{kind} {input} {len(ctx.artifacts)}", made)

        async def awaited(input: str, ctx: rath.Context[str]) -> rath.ToolResult:
            return work(input, ctx)

        return rath.tool(
            awaited if kind == "awaited" else work,
            name=f"{agent}_{kind}",
            approval=kind in ("granted", "denied"),
            parallel=kind != "serial",
        )

    def _sequence(self, name, first, second):
        return lambda session: second.run(first.run(session).user("Go on."))

    def _async_sequence(self, name, first, second):
        async def forward(session):
            return await second.arun(await first.arun(session))

        return forward

    def _parallel(self, name, first, second):
        return rath.Parallel([first, second], name=name)

    def _router(self, name, first, second):
        plan = json.dumps({"menu": 2, "mumbles": self._random.random() < 0.5})
        hops = self._random.randint(1, 3)
        return rath.Router(
            [first, second], name=name, instructions=plan, default=second, max_hops=hops
        )

    def _delegate(self, name, first, second):
        return self._agent([first, second])

    def _start(self, name, first, second):
        return lambda session: first.start(session).merge(second.start(session))

    def _gather(self, name, first, second):
        async def forward(session):
            left, right = await asyncio.gather(first.arun(session), second.arun(session))
            return left.merge(right)

        return forward

    def _threads(self, name, first, second):
        def forward(session):
            with ThreadPoolExecutor() as pool:
                left = pool.submit(contextvars.copy_context().run, first.run, session)
                right = pool.submit(contextvars.copy_context().run, second.run, session)
            return left.result().merge(right.result())

        return forward

    def _streamed(self, name, first, second):
        async def forward(session):
            stream = first.stream(session)
            events = list(stream) if self.blocks_loop else await asyncio.to_thread(list, stream)
            return [event async for event in second.stream(events[-1].session)][-1].session

        return forward

    def _step(self, name, first, second):
        def look_up(id: str) -> str:
            self.effects.append(f"step {name} {id}")
            return f"About {id}."

        return lambda session: first.run(session.user(rath.step(look_up, session.id)))

    def _compact(self, name, first, second):
        compact = rath.Compact(40, name=f"{name}_summary")
        return lambda session: second.run(compact.run(first.run(session).user("And now?")))

    def _catch(self, name, first, second):
        broken = self._agent(provider=rath.Provider("down", client=Down(), max_retries=0))

        def forward(session):
            try:
                return broken.run(first.run(session))
            except rath.ProviderError as error:
                return second.run(error.session)

        return forward

    def _spent(self, name, first, second):
        # No session holds the usage of an invalid answer that was never mended.
        limited = self._agent(may_be_typed=False)

        def forward(session):
            try:
                session = limited.run(session, budget=rath.Budget(requests=1))
            except rath.LimitError as error:
                session = error.session.user("Never mind.")
            return first.run(session)

        return forward
