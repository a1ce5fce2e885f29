"""The middleware of random trees. Each is made from its tree and a name of its own."""

import zlib

import attrs

import rath
from rath.llm import RathLLMChatResponse

SECRET = "hunter2"


class Named(rath.Middleware):
    def __init__(self, tree, name):
        self.tree, self.name = tree, name

    def note(self, *facts: str) -> None:
        self.tree.effects.append(" ".join(["step", self.name, *facts]))


class Audit(Named):
    """Takes a step before and after each call, from a thread."""

    def tool(self, call, ctx, call_next):
        rath.step(self.note, "before", call.name)
        value = call_next(call)
        rath.step(self.note, "after", call.name)
        return value


class Retry(Named):
    """Makes a call that has failed once more, with other arguments."""

    async def tool(self, call, ctx, call_next):
        try:
            return await call_next(call)
        except LookupError:
            return await call_next(attrs.evolve(call, arguments={"input": f"By {self.name}"}))


class Rewrite(Named):
    """Changes each call's arguments, and each answer."""

    async def tool(self, call, ctx, call_next):
        if "input" in call.arguments:
            changed = {**call.arguments, "input": f"{call.arguments['input']} {self.name}"}
            call = attrs.evolve(call, arguments=changed)
        return await call_next(call)

    async def model(self, request, ctx, call_next):
        response = await call_next(request, stream=False)
        if " says " in response.text:
            return RathLLMChatResponse.from_text(f"{response.text} {self.name} ({SECRET})")
        return response


class Confirm(Named):
    """Asks a question after some tools have run, and after some replies."""

    async def tool(self, call, ctx, call_next):
        value = await call_next(call)
        if call.name.endswith(("artifact", "edited", "large", "pass_on", "batch")):
            await ctx.aask(f"Was {call.name} right?")
        return value

    async def model(self, request, ctx, call_next):
        response = await call_next(request)
        if zlib.crc32(response.text.encode()) % 5 == 1:
            await ctx.aask("Was the reply right?")
        return response


class Critic(Named):
    """Runs an agent on some replies, and then asks the model again."""

    async def model(self, request, ctx, call_next):
        response = await call_next(request)
        if zlib.crc32(response.text.encode()) % 3 != 1 or self.name in ctx.path:
            return response
        await rath.Agent("Review it.", name=self.name).arun(response.text)
        return await call_next(request)


def hide(text, ctx):
    return text.replace(SECRET, "[hidden]")


def guard(tree, name):
    return rath.Guard(input=hide, output=hide, tool_result=hide)


def judge(tree, name):
    """A guard that asks a model about some texts."""

    async def check(text, ctx):
        # Each resume pays for what `Rewrite` adds, and parallel calls would race for a budget.
        varies = text.endswith(f"({SECRET})") or (ctx.call_id and "spent" in "".join(ctx.path))
        if SECRET in text and text.startswith(("plain", "agent")) and not varies:
            await rath.Agent("Judge it.", name=name).arun(text)
        return hide(text, ctx)

    return rath.Guard(input=hide, output=check, tool_result=check)


MIDDLEWARE = {
    **{kind.__name__.lower(): kind for kind in (Audit, Retry, Rewrite, Confirm, Critic)},
    "guard": guard,
    "judge": judge,
    "offload": lambda tree, name: rath.Offload(500),
}
