"""Guards with real clients against loopback servers, and on Temporal."""

import pytest

import rath
from rath.llm import Reasoning, ToolCall
from rath.testing import call, scripted
from tests.support.leaks import CARD, assert_clean, heard
from tests.support.responses_server import ResponsesServer, Think
from tests.support.temporal import Workers, histories, temporal_server
from tests.support.vendor_servers import AnthropicServer, DeepSeekServer, GeminiServer

HERE = "tests.middleware.test_guard_servers"


def lookup(ctx: rath.Context) -> str:
    """The customer's card."""
    return f"{CARD} or {ctx.ask('Which card?')}"


def _reply(request):
    said = [message.content for message in request.messages if message.content]
    leaked = any(CARD in text for text in said)
    return call("lookup") if len(said) == 1 else " / ".join([*said, CARD, f"leaked: {leaked}"])


# The workers' workflow and middleware.
desk = rath.Agent(name="desk", tools=[lookup], provider=scripted(*[_reply] * 10))
middleware = [rath.Guard(input=rath.redact(), output=rath.redact(), tool_result=rath.redact())]


@pytest.mark.parametrize(
    ("server_type", "thought"),
    [
        (ResponsesServer, Think),
        (AnthropicServer, Reasoning),
        (GeminiServer, Reasoning),
        (DeepSeekServer, Reasoning),
    ],
)
def test_a_vendor_takes_the_history_back_without_the_replaced_reasoning(server_type, thought):
    first = [thought(f"She has {CARD}."), ToolCall("a", "lookup", "{}")]
    with server_type(first, f"It is {CARD}.") as server:
        provider = server.provider(reasoning_effort="high", max_retries=0)
        options = {"provider": provider, "middleware": middleware, "answer": lambda q: CARD}
        seen, error = heard(rath.Agent(tools=[lookup]).stream("Hi", **options))
    assert error is None
    assert seen[-1].session.text == "It is [CARD]."
    assert "previous_response_id" not in server.requests[1]
    assert_clean(seen, server.requests)


@pytest.mark.service
def test_on_temporal_the_caller_guards_the_store_and_the_worker_guards_the_model(tmp_path):
    url, guard = str(tmp_path / "rath.db"), rath.Guard(input=rath.redact())
    with (
        temporal_server() as address,
        rath.open_store(url) as store,
        Workers(address, url, tmp_path) as workers,
    ):
        workers.start(f"{HERE}:desk")

        def answered(runner):
            run = runner.run(CARD)
            return runner.resume(run.id, {run.pending[0].id: rath.Answer(CARD)})

        run = answered(rath.Runner(desk, store=store, temporal=address, middleware=[guard]))
        assert run.session.text == "[CARD] / [CARD] or [CARD] / [CARD] / leaked: False"
        assert_clean(run, tmp_path, [h.to_json() for h in histories(address, store).values()])

        unguarded = answered(rath.Runner(desk, store=store, temporal=address))
        assert unguarded.input.user_text == CARD
        assert unguarded.session.text == run.session.text
        with pytest.raises(rath.ConfigError, match="Only a Guard"):
            rath.Runner(desk, store=store, temporal=address, middleware=middleware)
