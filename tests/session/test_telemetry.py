import asyncio
import json
import subprocess
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

import rath
from rath import Agent, Parallel, Provider, Router, Session
from rath.llm import ToolCall
from rath.testing import call, scripted
from tests.support.chat_server import ChatServer, error, stall


class Spans:
    def __init__(self):
        exporter, self.provider = InMemorySpanExporter(), TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(exporter))
        self.all, self.tracer = exporter.get_finished_spans, self.provider.get_tracer("app")

    def paths(self):
        by_id = {span.context.span_id: span for span in self.all()}

        def path(span):
            return f"{path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return sorted(map(path, self.all()))

    def named(self, name):
        return [span for span in self.all() if span.name == name]

    def errors(self):
        return {s.name: s.attributes["error.type"] for s in self.all() if not s.status.is_ok}

    def text(self):
        return "".join(span.to_json() for span in self.all())


@pytest.fixture
def spans():
    spans = Spans()
    rath.instrument(spans.provider)
    yield spans
    rath.instrument()
    spans.provider.shutdown()


def look(what: str) -> str:
    """Look it up."""
    if what == "private-bad":
        raise KeyError("private-error")
    return "private-result"


@pytest.mark.parametrize(
    "run",
    [
        lambda w: w.run("Hi"),
        lambda w: asyncio.run(w.arun("Hi")),
        lambda w: list(w.stream("Hi")),
        lambda w: w.start("Hi").synchronize(),
    ],
)
def test_spans_nest_across_threads_and_tasks(spans, run):
    def query() -> str:
        """Query."""
        with spans.tracer.start_as_current_span("sql"):
            return "1"

    inner = Agent(name="inner", provider=scripted("In"))
    model = scripted([call("query"), call("inner", input="Go")], "A")
    a = Agent(name="a", provider=model, tools=[query, inner.as_tool()])
    both = Parallel([a, Agent(name="b", provider=scripted("B"))])

    class Outer(rath.Workflow):
        def forward(self, session):
            return Router([both], provider=scripted("0")).run(session)

    with spans.tracer.start_as_current_span("app"):
        run(Outer())
    router = "app > invoke_workflow outer > invoke_workflow router"
    agents = f"{router} > invoke_workflow parallel > invoke_agent"
    assert [path for path in spans.paths() if path.endswith(("scripted", "sql"))] == [
        f"{agents} a > chat scripted",
        f"{agents} a > chat scripted",
        f"{agents} a > execute_tool inner > invoke_agent inner > chat scripted",
        f"{agents} a > execute_tool query > sql",
        f"{agents} b > chat scripted",
        f"{router} > route router > chat scripted",
    ]
    assert spans.named("route router")[0].attributes["rath.route.workflow"] == "parallel"
    assert not spans.errors() and not trace.get_current_span().is_recording()


def test_the_session_layer_has_one_root(spans):
    rath.run_session_loop(Session().user("Hi"), Session(), agent_provider=scripted("Hello"))
    assert spans.paths() == ["invoke_agent agent", "invoke_agent agent > chat scripted"]


def test_a_request_has_the_conventional_attributes(spans):
    with ChatServer("Hi") as server:
        Agent().run("Hi", provider=Provider("openai/gpt-4o", base_url=server.url, temperature=0.5))
    [span] = spans.named("chat gpt-4o")
    assert span.kind is trace.SpanKind.CLIENT
    assert dict(span.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt-4o",
        "gen_ai.request.temperature": 0.5,
        "gen_ai.response.id": "chatcmpl-1",
        "gen_ai.response.model": "served",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
        "rath.usage.cost": 75e-6,
        "server.address": "127.0.0.1",
        "server.port": int(server.url.split(":")[2].removesuffix("/v1")),
    }


@pytest.mark.parametrize("content", [False, True])
def test_errors_are_marked_content_is_opt_in_and_keys_never_show(spans, content):
    rath.instrument(spans.provider, content=content)
    calls = [
        ToolCall("a", "look", '{"what": "private-argument"}'),
        ToolCall("b", "look", '{"what": "private-bad"}'),
        ToolCall("c", "private-name"),
    ]
    replies = "0 private-route", ["private-reply", *calls], error(400, "private-no sk-secret-123")
    desk = Router([Agent("private-rules", tools=[look])])
    with ChatServer(*replies) as server, pytest.raises(rath.ProviderError):
        provider = Provider("m", base_url=f"{server.url}?key=secret", api_key="sk-secret-123")
        desk.run("private-question", provider=provider)
    assert spans.errors() == {
        "execute_tool look": "KeyError",
        "execute_tool unknown": "Refused",
        **dict.fromkeys(
            ["chat m", "invoke_agent agent", "invoke_workflow router"], "ProviderError"
        ),
    }
    text = spans.text()
    assert "secret" not in text and ("private" in text) == content
    if content:
        for what in ("argument", "error", "result", "route", "reply", "no", "rules", "question"):
            assert f"private-{what}" in text
        [reply] = json.loads(spans.named("chat m")[1].attributes["gen_ai.output.messages"])
        assert reply["parts"][1]["arguments"] == {"what": "private-argument"}


@pytest.mark.pinned
def test_names_are_those_of_the_conventions(spans):
    rath.instrument(spans.provider, content=True)
    with ChatServer("0", ToolCall("a", "look", '{"what": "x"}'), "Done.") as server:
        provider = Provider("m", base_url=server.url, temperature=0, stop="END")
        Router([Agent(tools=[look])]).run("Hi", provider=provider)
    used = {name for span in spans.all() for name in span.attributes if name.startswith("gen_ai")}
    assert "gen_ai.tool.call.result" in used
    assert used <= {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}


def test_a_cancel_ends_and_marks_each_span(spans):
    with ChatServer(stall()) as server:
        session = Agent().start("Hi", provider=Provider("m", base_url=server.url))
        assert server.stalled.wait(30)
        session.cancel()
        with pytest.raises(rath.RunError):
            session.synchronize()
    assert spans.errors() == {"chat m": "CancelledError", "invoke_agent agent": "CancelledError"}
    assert all(span.attributes["rath.cancelled"] for span in spans.all())


def test_nothing_is_imported_until_the_application_sets_a_global_provider():
    code = """
import sys, rath
rath.Agent().run("Hi", provider=rath.testing.scripted("Hello"))
assert "opentelemetry" not in sys.modules
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
rath.Agent(name="early").run("Hi", provider=rath.testing.scripted("Hello"))
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
rath.Agent(name="late").run("Hi", provider=rath.testing.scripted("Hello"))
"""
    shown = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "invoke_agent late" in shown and "early" not in shown


def test_bad_settings_and_a_missing_extra_are_named(monkeypatch):
    for settings in {"tracer_provider": "console"}, {"content": "false"}:
        with pytest.raises(rath.ConfigError, match="TracerProvider"):
            rath.instrument(**settings)
    monkeypatch.setitem(sys.modules, "opentelemetry.trace", None)
    with pytest.raises(rath.ConfigError, match="'otel' extra"):
        rath.instrument()


def test_a_wait_is_no_error_and_recorded_steps_make_no_span(spans, tmp_path):
    @rath.tool(approval=True)
    def pay() -> str:
        """Pay."""
        return "Paid"

    model = scripted("0", call("look", what="x"), call("pay"), "Done")
    desk = Router([Agent(tools=[look, pay])])
    runner = rath.Runner(desk, store=tmp_path / "runs.db", provider=model)
    run = runner.run("Hi")
    before = len(spans.all())
    assert spans.all()[-1].attributes["rath.waiting"] and not spans.errors()
    assert runner.resume(run.id, {run.pending[0].id: True}).session.text == "Done"
    runner.store.close()
    assert [span.name for span in spans.all()[before:]] == [
        "execute_tool pay",
        "chat scripted",
        "invoke_agent agent",
        "invoke_workflow router",
    ]
