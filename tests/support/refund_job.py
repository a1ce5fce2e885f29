"""Code that loops over 50 made-up orders and refunds three, each with an approval.

`python -m tests.support.refund_job FOLDER` takes the run as far as it can, granting what waits,
prints its status, and then kills its own process.
"""

import os
import signal
import sys
from pathlib import Path

import rath
from rath.testing import call, scripted
from tests.support.temporal_app import began

CODE = """
import datetime, random
stamp = f"{datetime.datetime.now()} {random.random()}"
late = []
for number in list_orders():
    if get_order(number)["days_late"] > 10:
        late.append(refund(number, note=stamp))
late
"""


def list_orders(ctx: rath.Context) -> list[int]:
    began(ctx.deps, "list")
    return list(range(1, 51))


async def get_order(number: int, ctx: rath.Context) -> dict[str, int]:
    began(ctx.deps, f"get-{number}")
    return {"days_late": 30 if number in (7, 23, 41) else 0}


@rath.tool(approval=True)
def refund(number: int, note: str, ctx: rath.Context) -> str:
    began(ctx.deps, f"refund-{number}")
    return f"refunded {number}"


def main(folder):
    def reply(request):
        began(folder, "request")
        last = request.messages[-1]
        return last.content if last.role == "tool" else call("run_python", code=CODE)

    tools = [rath.CodeMode([list_orders, get_order, refund])]
    agent = rath.Agent(tools=tools, provider=scripted(reply, reply))
    runner = rath.Runner(agent, store=folder / "rath.db")
    if runner.store.list_runs():
        [approval] = runner.store.get_run("job").pending
        run = runner.resume("job", {approval.id: True}, deps=folder)
    else:
        run = runner.run("Refund the late orders.", id="job", deps=folder)
    print(run.status, *(each.arguments["number"] for each in run.pending), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
