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
import re
import zlib
from concurrent.futures import ThreadPoolExecutor

import rath
from rath.errors import ToolError
from rath.events import TextDelta
from rath.llm import RathLLMChatResponse, RathLLMChoice, RathLLMMessage, ToolCall, Usage
from tests.support.tree_middleware import MIDDLEWARE, SECRET

KINDS = (
    *("sequence", "async_sequence", "parallel", "router", "delegate", "start", "gather"),
    *("threads", "streamed", "step", "compact", "catch", "spent"),
    *("question", "handoff", "relay", "wrapped"),
)
TOOLS = (
    *("plain", "awaited", "artifact", "failing", "serial", "large"),
    *("granted", "denied", "edited", "asking", "careful"),
)
WAYS = ("direct", "search", "code", "batch")  # How an agent's model reaches its tools.
FEATURES = {*KINDS, *TOOLS, *WAYS, *MIDDLEWARE, "typed", "fallback", "compact=", "guarded"}
BEGIN = f"Begin with {SECRET}."
_PROGRAM = """\
results = []
for function in [{}]:
    try:
        results.append(function(input="ITEM"))
    except (RuntimeError, PermissionError) as error:
        results.append(str(error))
results
"""


@dataclasses.dataclass
class Typed:
    mark: int


def reply_to(instructions, said):
    """Text or calls. `said` has (role, text) pairs; a call is ("call", its name and arguments)."""
    mark = zlib.crc32(json.dumps(said).encode())
    if not instructions.startswith("{"):  # A summary keeps what tells an agent how far it is.
        rounds = dict(re.findall(r"(agent\d+) round (\d)", said[-1][1]))
        return f"Summary {mark} of {SECRET}. " + " ".join(map(" round ".join, rounds.items()))
    plan = json.JSONDecoder().raw_decode(instructions)[0]
    if "menu" in plan:
        mumbles = mark % 5 == 0 and "could not" not in said[-1][1] and plan["mumbles"]
        return "0 or 1" if mumbles else str(mark % (plan["menu"] + 1) - 1)
    if plan["typed"] and "corrected JSON" in said[-1][1]:
        return json.dumps({"mark": mark})
    traffic = [*itertools.takewhile(lambda item: item[0] in ("call", "tool"), reversed(said))]
    recent = " ".join(text for _, text in said[-len(traffic) - 1 :])
    if traffic and (handle := re.search(r'handle="(result-\w+)", and offset=\d\d\b', said[-1][1])):
        item = " ".join(re.findall(r"agent\d+ round \d", recent))
        arguments = {"handle": handle[1], "search": item or "large"}
        return [ToolCall("call_0", "read_result", json.dumps(arguments))]
    made = max(map(int, re.findall(rf"{plan['name']} round (\d)", recent)), default=0)
    if made < len(plan["rounds"]):
        item = f"{plan['name']} round {made + 1} {mark} {SECRET}"
        return [  # Many servers number their ids from 0 in each reply.
            ToolCall(f"call_{at}", name, json.dumps(arguments).replace("ITEM", item))
            for at, (name, arguments) in enumerate(plan["rounds"][made])
        ]
    if plan["typed"] and mark % 2:
        return json.dumps({"mark": mark})
    return f"{plan['name']} says {mark} of {SECRET}, at some length, so that a history grows."


class Model:
    """`reply_to` as a client. `effect` is awaited at each request."""

    def __init__(self, effect):
        self.effect = effect

    async def stream(self, request):
        instructions = "\n".join(m.content for m in request.messages if m.role == "system")
        said = []
        for message in request.messages:
            said += [(message.role, message.content)] if message.content else []
            said += [("call", call.name + call.arguments) for call in message.tool_calls]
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


def verdict(pause):
    """What a person says to an approval or a question."""
    if isinstance(pause, rath.Question):
        return rath.Answer(f"Answer {zlib.crc32(pause.text.encode())} with {SECRET}")
    if pause.name.endswith("edited"):
        return rath.Grant(input="Edited")
    return not pause.name.endswith("denied") or "Not allowed."


class Tree:
    """One random tree, as `root`.

    Attributes:
        middleware: For the whole run. If `features` has "guarded", nothing may hold `SECRET`.
        features: The kinds of workflow, tool and middleware that it has.
        effects: A line for each request, tool call and step that really ran.
        keys: The idempotency key of each tool call that really ran.
        on_request: If set, it is awaited inside each request of the in-process model.
        blocks_loop: Whether an async `forward` may read a stream with a blocking `for`.
    """

    blocks_loop = True

    def __init__(self, seed, provider=None):
        self.effects, self.keys, self.features, self.on_request = [], [], set(), None
        self.provider = provider or rath.Provider("model", client=Model(self._requested))
        self._random, self._numbers = random.Random(seed), itertools.count()
        self._order = random.Random()  # Branches end in another order each time.
        self.middleware = self._middleware(0.5, "guarded")
        self.root = self._node(3)

    def _middleware(self, share, guard_feature="guard"):
        if self._random.random() >= share:
            return []
        kinds = self._random.sample([*MIDDLEWARE], self._random.randint(1, 3))
        if guard_feature == "guarded" and self._random.random() < 0.5:
            kinds = [*dict.fromkeys([*kinds, "guard"])]
        self.features |= {*kinds, *([guard_feature] if {"guard", "judge"} & {*kinds} else [])}
        return [MIDDLEWARE[kind](self, f"{kind}{next(self._numbers)}") for kind in kinds]

    async def _requested(self, line):
        self.effects.append(line)
        await asyncio.sleep(self._order.choice([0, 0, 0.001]))
        if self.on_request:
            await self.on_request()

    def _node(self, depth):
        if depth == 0 or (depth < 3 and self._random.random() < 0.6):
            return self._agent()
        kind = self._random.choice(KINDS)
        self.features.add(kind)
        name = f"{kind}{next(self._numbers)}"
        first, second = self._node(depth - 1), self._node(depth - 1)
        made = getattr(self, f"_{kind}")(name, first, second)
        if isinstance(made, rath.Workflow):
            return made
        return type(name, (rath.Workflow,), {"forward": staticmethod(made)})()

    def _agent(self, delegates=(), provider=None, may_be_typed=True, last=None):
        """`last` has more tools, and the name of one that hands off in the last round."""
        name, chance = f"agent{next(self._numbers)}", self._random
        rounds = [chance.sample(TOOLS, chance.randint(1, 3)) for _ in range(chance.randint(0, 2))]
        tools = [self._tool(name, kind) for kind in sorted({*itertools.chain(*rounds)})]
        tools += [child.as_tool(name=f"{name}_{child.name}") for child in delegates]
        rounds += [[child.name for child in delegates]] if delegates else []
        rounds = [[f"{name}_{kind}" for kind in kinds] for kinds in rounds]
        if tools:
            self.features.add(way := chance.choices(WAYS, (5, 2, 1, 2))[0])
            tools, rounds = getattr(self, f"_by_{way}")(tools, rounds)
        if last:
            tools, rounds = [*tools, *last[0]], rounds or [[]]
            rounds[-1].append((last[1], {"reason": "ITEM"}))
        typed = chance.random() < 0.25 and may_be_typed
        if provider is None and chance.random() < 0.2:
            provider = rath.Provider("down", client=Down(), max_retries=0, fallback=self.provider)
            self.features.add("fallback")
        compact = rath.Compact(chance.choice([60, 250])) if chance.random() < 0.2 else None
        self.features |= {"typed"} if typed else set()
        self.features |= {"compact="} if compact else set()
        return rath.Agent(
            json.dumps({"name": name, "typed": typed, "rounds": rounds}),
            name=name,
            tools=tools,
            output=Typed if typed else None,
            provider=provider,
            compact=compact,
            max_parallel_calls=(32, 1, 2)[zlib.crc32(json.dumps(rounds).encode()) % 3],
            middleware=self._middleware(0.2),
        )

    def _by_direct(self, tools, rounds):
        return tools, [[(name, {"input": "ITEM"}) for name in names] for names in rounds]

    def _by_search(self, tools, rounds):
        rounds = [
            [("call_tool", {"name": name, "arguments": {"input": "ITEM"}}) for name in names]
            for names in rounds
        ]
        rounds[0].append(("search_tools", {"query": tools[0].name}))
        return [rath.ToolSearch(tools, encoder=None, limit=1)], rounds

    def _by_code(self, tools, rounds):
        programs = [_PROGRAM.format(", ".join(names)) for names in rounds]
        return [rath.CodeMode(tools)], [[("run_python", {"code": code})] for code in programs]

    def _by_batch(self, tools, rounds):
        named = {tool.name: tool for tool in tools}

        async def batch(names: list[str], input: str, ctx: rath.Context[str]) -> list[object]:
            async def one(name):
                try:
                    return await ctx.acall(named[name], input=input)
                except ToolError as error:
                    return str(error)

            return await asyncio.gather(*map(one, names))

        return [batch], [[("batch", {"names": names, "input": "ITEM"})] for names in rounds]

    def _tool(self, agent, kind):
        self.features.add(kind)
        name = f"{agent}_{kind}"

        def prepare(input: str) -> None:
            self.effects.append(f"step {name} {input}")

        def work(input: str, ctx: rath.Context[str]) -> rath.ToolResult:
            assert ctx.deps == "deps"
            if kind == "careful":
                rath.step(prepare, input)
            if kind in ("asking", "careful"):
                input += ctx.ask(f"May {name} have {input}?")
            self.effects.append(f"tool {name} {input}")
            if not input.startswith("By retry"):  # Two such retries may make the same call.
                self.keys.append(ctx.idempotency_key)
            ctx.progress(SECRET)
            if kind == "failing":
                raise LookupError(f"{input} {SECRET}")
            made = rath.Artifact(agent, f"{input} {SECRET}") if kind == "artifact" else None
            seen = ctx.caller == "batch" or len(ctx.artifacts)  # Those calls race each other.
            text = f"{kind} {input} {seen} {SECRET} "
            return rath.ToolResult(text * (20 if kind == "large" else 1), made)

        async def awaited(input: str, ctx: rath.Context[str]) -> rath.ToolResult:
            return work(input, ctx)

        return rath.tool(
            awaited if kind == "awaited" else work,
            name=name,
            approval=kind in ("granted", "denied", "edited", "careful"),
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

    def _question(self, name, first, second):
        def forward(session):
            session = first.run(session)
            return second.run(session.user(rath.current_context().ask(f"After {session.id}?")))

        return forward

    def _handoff(self, name, first, second):
        def pass_on(reason: str) -> rath.Handoff:
            self.effects.append(f"tool {name} {reason}")
            return rath.Handoff(first, f"{reason} {SECRET}")

        passing = rath.tool(pass_on, approval=self._random.random() < 0.3)
        return self._agent(last=([passing], "pass_on"))

    def _relay(self, name, first, second):
        plan = json.dumps({"menu": 1, "mumbles": False})
        members = [self._agent(last=([], "hand_off")), first]
        return rath.Router(members, name=name, instructions=plan, default=first, handoffs=True)

    def _wrapped(self, name, first, second):
        middleware = self._middleware(1)
        return lambda session: first.run(session, middleware=middleware)
