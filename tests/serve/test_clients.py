"""Real clients, with their default settings, hold a streamed conversation with a served router."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import openai
import platformdirs
import pytest

from rath.serve import create_app
from tests.support.serving import serving

pytestmark = pytest.mark.service
AG_UI_CLIENT = "1.0.5"
ROOT = Path(__file__).parents[2]
ANSWERS = ["one", "one and two"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    from tests.support.served_desk import desk, model

    store = tmp_path_factory.mktemp("served") / "rath.db"
    with serving(create_app(desk, provider=model, store=store, can_approve=True)) as url:
        yield url


@pytest.fixture
def url(server, monkeypatch):
    """All that a client is told: where the server is, and that it must send no traces."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    return server


def test_the_openai_package_on_chat_completions(url):
    messages = []
    with openai.OpenAI() as client:
        for text, expected in zip(["one", "two"], ANSWERS, strict=True):
            messages.append({"role": "user", "content": text})
            with client.chat.completions.stream(model="desk", messages=messages) as stream:
                deltas = [event.delta for event in stream if event.type == "content.delta"]
                messages.append(stream.get_final_completion().choices[0].message)
            assert "".join(deltas) == messages[-1].content == expected


def test_the_openai_package_on_responses(url):
    earlier = {}
    with openai.OpenAI() as client:
        for text, expected in zip(["one", "two"], ANSWERS, strict=True):
            with client.responses.stream(model="desk", input=text, **earlier) as stream:
                deltas = [e.delta for e in stream if e.type == "response.output_text.delta"]
                response = stream.get_final_response()
            assert "".join(deltas) == response.output_text == expected
            earlier = {"previous_response_id": response.id}
        assert client.responses.retrieve(response.id).output_text == expected
        with pytest.raises(openai.APIError, match="provider failed"):
            list(client.responses.create(model="desk", input="break", stream=True))
        client.responses.delete(response.id)
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(response.id)


def test_the_agents_sdk(url):
    import agents

    agents.set_tracing_disabled(True)
    agent = agents.Agent(name="front", instructions="Be kind.", model="desk")

    async def turn(input, **options):
        result = agents.Runner.run_streamed(agent, input, **options)
        raw = [e.data async for e in result.stream_events() if e.type == "raw_response_event"]
        deltas = [event.delta for event in raw if event.type == "response.output_text.delta"]
        assert "".join(deltas) == result.final_output
        return result

    async def talk():
        first = await turn("one")
        resent = await turn([*first.to_input_list(), {"role": "user", "content": "two"}])
        chained = await turn("two", previous_response_id=first.last_response_id)
        assert [first.final_output, resent.final_output] == ANSWERS
        assert chained.final_output == resent.final_output
        with pytest.raises(Exception, match="provider failed"):
            await turn("break")

    asyncio.run(talk())


def test_pydantic_ai(url):
    from pydantic_ai import Agent

    async def talk():
        history = []
        async with Agent("openai:desk", instructions="Be kind.") as agent:
            for text, expected in zip(["one", "two"], ANSWERS, strict=True):
                async with agent.run_stream(text, message_history=history) as result:
                    assert "".join([d async for d in result.stream_text(delta=True)]) == expected
                history = result.all_messages()
            assert history[-1].provider_response_id.startswith("resp_")
            with pytest.raises(Exception, match="provider failed"):
                async with agent.run_stream("break") as result:
                    await result.get_output()

    asyncio.run(talk())


@pytest.mark.parametrize("transport", ["http", "stdio"])
def test_the_mcp_sdk(url, transport, tmp_path, caplog):
    from mcp import Client, StdioServerParameters

    command = [
        "-m",
        "rath",
        "mcp",
        "tests.support.served_desk:bound",
        "--store",
        str(tmp_path / "rath.db"),
    ]
    stdio = StdioServerParameters(command=sys.executable, args=command, cwd=ROOT)
    heard = []

    async def progress(count, total, message):
        heard.append(message)

    async def talk():
        async with Client(f"{url}/mcp" if transport == "http" else stdio) as client:
            for text, expected in zip(["one", "two"], ANSWERS, strict=True):
                arguments = {"input": text, "conversation": "c"}
                result = await client.call_tool("desk", arguments, progress_callback=progress)
                assert (result.content[0].text, result.is_error) == (expected, False)
            assert heard == ["Asking support", "Writing the answer"] * 2
            assert (await client.call_tool("desk", {"input": "break"})).is_error

    asyncio.run(talk())
    assert not [record for record in caplog.records if record.name.startswith("mcp.client")]


@pytest.mark.timeout(300)
def test_the_ag_ui_client_from_npm(url):
    folder = platformdirs.user_cache_path("rath-ci") / f"ag-ui-client-{AG_UI_CLIENT}"
    if not (installed := folder / "installed").exists():
        folder.mkdir(parents=True, exist_ok=True)
        install = [
            "npm",
            "install",
            "--prefix",
            folder,
            "--ignore-scripts",
            "--no-audit",
            "--no-fund",
        ]
        subprocess.run([*install, f"@ag-ui/client@{AG_UI_CLIENT}"], check=True)
        installed.touch()
    command = ["node", ROOT / "tests/support/ag_ui_client.mjs", f"{url}/ag-ui/desk"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")  # It warns of any event that it mends.
    seen = json.loads(result.stdout)
    assert [(run["text"], run["interrupts"], run["error"]) for run in seen["runs"]] == [
        *((answer, [], None) for answer in ANSWERS),
        ("", ["tool_call"], None),
        ("Paid 120 to None.", [], None),
        ("", ["input_required"], None),
        ("", [], None),
        ("", [], "blocked_by_guard"),
        ("Hel", [], "provider_error"),
    ]
    calls = [call["function"] for m in seen["messages"] for call in m.get("toolCalls", ())]
    assert calls[0] == {"name": "refund", "arguments": '{"amount":120}'}
    assert "forbidden" not in str(seen["messages"])
