"""An approval covers the values that run."""

import asyncio
import dataclasses
import uuid

import pydantic
import pytest

import rath
from rath import Agent, Runner
from rath.testing import call
from tests.support.replies import Hang
from tests.support.shop import following, grants

UNSET = object()


class Rule(pydantic.BaseModel):
    days: int
    id: str = pydantic.Field(default_factory=lambda: uuid.uuid4().hex, exclude=True)
    model_config = {"extra": "forbid"}

    @pydantic.computed_field
    def label(self) -> str:
        return f"rule {self.id}"


@dataclasses.dataclass
class Scope:
    table: str
    cascade: bool = False
    opened: uuid.UUID = dataclasses.field(init=False, compare=False, default_factory=uuid.uuid4)


def desk(store, fn, **arguments):
    tool = fn if isinstance(fn, rath.Tool) else rath.tool(fn, name="purge", approval=True)
    return Runner(
        Agent(tools=[tool]), store=store, provider=following(call("purge", **arguments), "ok")
    )


def test_defaults_are_shown_at_any_depth_and_those_shown_are_the_ones_that_run(store):
    def version(dry):
        def purge(
            scope: Scope,
            rules: list[Rule],
            dry_run: bool = dry,
            limit: int = pydantic.Field(10),
            after: object = UNSET,
        ) -> None:
            ran.append((scope, rules[0].id, dry_run, limit, after))

        return desk(store, purge, scope={"table": "users"}, rules=[{"days": 3}])

    ran, run = [], version(True).run("Purge.")
    made_up = run.pending[0].arguments["rules"][0]["id"]
    assert run.pending[0].arguments == {
        "scope": {"table": "users", "cascade": False},
        "rules": [{"days": 3, "id": made_up}],
        "dry_run": True,
        "limit": 10,
        "after": "<object>",
    }
    assert version(False).resume(run.id, grants(run)).status == "done"
    assert ran == [(Scope("users"), made_up, True, 10, UNSET)]


def test_a_schemas_default_is_shown_and_bound(store):
    def version(default):
        schema = {"properties": {"dry_run": {"type": "boolean", "default": default}}}
        return desk(store, rath.Tool("purge", "", schema, lambda **a: ran.append(a), approval=True))

    ran, run = [], version(True).run("Purge.")
    version(False).resume(run.id, grants(run))
    assert ran == [run.pending[0].arguments] == [{"dry_run": True}]


def test_a_value_that_could_not_be_shown_is_never_passed_in_words(store):
    def version(default):
        def purge(after: str = default) -> None: ...

        return desk(store, purge)

    run = version(UNSET).run("Purge.")
    with pytest.raises(rath.DivergedError, match="no longer fit"):
        version("all").resume(run.id, grants(run))


@pytest.mark.parametrize("stored", [True, False])
def test_after_a_crash_the_new_approval_and_a_denial_say_that_it_may_have_run(store, stored):
    hang = Hang()

    async def purge() -> None:
        await hang()

    async def cut_off(work):
        task = asyncio.create_task(work)
        await hang.until_asked()
        task.cancel()
        await asyncio.wait([task])

    runner = desk(store, purge)
    if stored:
        first = runner.run("Purge.", id="a")
        assert first.pending[0].warning is None
        asyncio.run(cut_off(runner.aresume("a", grants(first))))
    else:
        asyncio.run(cut_off(runner.arun("Purge.", id="a", approve=lambda approval: True)))
    [again] = runner.resume("a").pending
    assert "was begun, and may have taken effect" in again.warning
    told = runner.resume("a", {again.id: "No."}).session.chunk_table[2].text
    assert "may have taken effect" in told and "did not run" not in told
