"""Which failures a journal keeps."""

import asyncio
import json
import threading
from contextlib import suppress

import pytest

import rath
from rath import Agent, Runner
from rath.testing import call, scripted


@rath.tool(approval=True)
def confirm() -> str:
    return "Confirmed."


@pytest.mark.parametrize("sibling", ["waits", "fails"])
@pytest.mark.parametrize("way", ["parallel", "gather", "task"])
def test_a_failure_that_a_branch_caught_in_its_last_step_stays_recorded(store, way, sibling):
    ran, returned = [], threading.Event()

    def charge():
        ran.append("charge")
        raise ValueError("Declined.")

    class Careful(rath.Workflow):
        async def forward(self, session):
            with suppress(ValueError):
                rath.step(charge)
            returned.set()
            return session

    def first(request):
        assert returned.is_set()
        return call("confirm") if sibling == "waits" else rath.ProviderError("Down.")

    class Both(rath.Workflow):
        async def forward(self, session):
            flows = [Careful(), Agent(tools=[confirm])]
            if way == "parallel":
                return await rath.Parallel(flows).arun(session)
            careful = flows[0].forward if way == "task" else flows[0].arun
            ends = await asyncio.gather(careful(session), flows[1].arun(session))
            return rath.Session.merge(*ends)

    runner = Runner(Both(), store=store, provider=scripted(first, "Done."))
    with suppress(rath.ProviderError):
        runner.run("Hi", id="a")
    run = runner.resume("a", {approval.id: True for approval in store.get_run("a").pending})
    assert (run.session.text, ran) == ("Done.", ["charge"])


def test_a_failure_stays_to_be_tried_again_if_only_a_sibling_returned(store):
    async def late(request):
        await quick_ended.wait()
        return rath.ProviderError("Down.")

    class Quick(rath.Workflow):
        async def forward(self, session):
            quick_ended.set()
            return session

    class Wrapping(rath.Workflow):
        async def forward(self, session):
            try:
                return await rath.Parallel([Agent(), Quick()]).arun(session)
            except rath.ProviderError as error:
                raise RuntimeError("No answer.") from error

    quick_ended = asyncio.Event()
    runner = Runner(Wrapping(), store=store, provider=scripted(late, "Done."))
    with pytest.raises(RuntimeError, match="No answer"):
        runner.run("Hi", id="a")
    assert runner.resume("a").session.text == "Done."


@pytest.mark.parametrize(
    "error",
    [
        ExceptionGroup("Two.", [KeyError("a"), ExceptionGroup("One.", [ValueError("b")])]),
        FileNotFoundError(2, "No such file", "notes.txt"),
    ],
    ids=repr,
)
def test_a_caught_failure_reads_the_same_on_resume(store, error):
    seen = []

    def fail():
        raise error

    class Careful(rath.Workflow):
        def forward(self, session):
            try:
                rath.step(fail)
            except type(error) as caught:
                seen.append((str(caught), repr(caught)))
            return Agent(tools=[confirm]).run(session)

    runner = Runner(Careful(), store=store, provider=scripted(call("confirm")))
    runner.resume(runner.run("Hi").id)
    assert seen == [(str(error), repr(error))] * 2


def test_a_failure_that_holds_the_deepest_json_leaves_the_store_readable(store):
    class Failing(rath.Workflow):
        def forward(self, session):
            raise ExceptionGroup("Deep.", [ValueError(json.loads("[" * 100 + "]" * 100))])

    with pytest.raises(ExceptionGroup):
        Runner(Failing(), store=store).run("Hi")
    assert [run.status for run in store.list_runs()] == ["failed"]
