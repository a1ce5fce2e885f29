"""A router whose model needs no script, for clients that run in other processes."""

import asyncio

import rath
from rath.events import TextDelta
from rath.testing import call, scripted
from tests.support.served_runs import refund

print("A module may print while it is imported.")


class Model:
    """It repeats the user's messages a word at a time, unless the last one is a command."""

    async def stream(self, request):
        last = request.messages[-1]
        reply = " and ".join(m.content for m in request.messages if m.role == "user")
        if request.choices:
            reply = "1"
        elif last.role == "tool":
            reply = last.content.splitlines()[0]
        elif last.content == "refund":
            reply = call("refund", amount=250)
        elif last.content == "ask":
            reply = call("ask_user", question="Which?")
        elif last.content == "forbidden":
            raise rath.GuardError("Not here.")
        elif last.content == "break":
            yield TextDelta("Hel")
            await asyncio.sleep(0.05)
            raise rath.ProviderError("Down.", transient=False)
        print("So may code that runs.")
        async for item in scripted(reply).client.stream(request):
            yield item
            await asyncio.sleep(0.02)


desk = rath.Router(
    [rath.Agent(name="sales"), rath.Agent(name="support", tools=[refund, rath.ask_user])],
    name="desk",
)
model = rath.Provider(client=Model())
bound = rath.Router(
    [rath.Agent(name=name, provider=model) for name in ("sales", "support")],
    name="desk",
    provider=model,
)
