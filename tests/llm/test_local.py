"""The local client around a stand-in engine, and what it assumes of the real libraries."""

import asyncio
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from rath.errors import ConfigError, ContextOverflowError, ProviderError
from rath.events import ReasoningDelta, TextDelta
from rath.llm import Provider, RathLLMChatRequest, RathLLMMessage, ToolSpec
from rath.llm.local import LocalClient
from rath.llm.local import build as local_build
from tests.support import scripted_engine

TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}<|assistant|>"
FILES = {
    "config.json": "{}",
    "tokenizer.json": "{}",
    "tokenizer_config.json": json.dumps({"chat_template": TEMPLATE}),
    "model.safetensors": "{}",
}
STOCK = ToolSpec("stock", "Count.", {"type": "object", "properties": {"of": {"type": "string"}}})


def write_model(folder, files=FILES):
    for name, text in files.items():
        (folder / name).write_text(text)
    shutil.copy(scripted_engine.__file__, folder / "mistralrs.py")  # For the child processes.
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def ask(model, monkeypatch):
    monkeypatch.syspath_prepend(model)
    monkeypatch.setitem(sys.modules, "mistralrs", scripted_engine)

    def ask(*script, text="Hi", tools=None, choices=None, folder=model, **settings):
        async def drain():
            return [item async for item in LocalClient().stream(request)]

        scripted_engine.script[:] = script
        provider = Provider(f"local/{folder}", **settings)
        request = RathLLMChatRequest(
            [RathLLMMessage("user", text)], tools, provider.tool_choice, provider, choices=choices
        )
        *deltas, response = asyncio.run(drain())
        return deltas, response

    return ask


def test_reasoning_and_text_stream_apart_with_their_usage(ask):
    deltas, response = ask("<think>Hm", "</think>", "Hel", "lo", "length")
    assert deltas == [ReasoningDelta("Hm"), TextDelta("Hel"), TextDelta("lo")]
    choice = response.primary_choice
    assert (choice.message.content, choice.finish_reason) == ("Hello", "length")
    assert (response.usage.total_tokens, response.usage.cost) == (10, 0)
    assert scripted_engine.requests[-1]["prompt"] == "<|user|>Hi<|assistant|>"


def test_forced_call_is_begun_for_the_model_and_never_shown(ask):
    deltas, response = ask(' {"of": "tea"}}]', "stop", tools=[STOCK], tool_choice="required")
    [call] = response.primary_choice.message.tool_calls
    assert (deltas, call.name, call.arguments) == ([], "stock", '{"of": "tea"}')
    assert response.primary_choice.finish_reason == "tool_calls"


@pytest.fixture(scope="module")  # So it comes before `ask` puts the stand-in in its place.
def real_engine():
    import mistralrs

    return mistralrs


@pytest.mark.service  # It needs the local extra.
def test_the_real_engine_takes_every_setting_that_is_sent(real_engine, ask):
    extra = {"top_k": 5, "min_p": 0.1, "repetition_penalty": 1.1, "enable_thinking": False}
    ask("0", "stop", choices=("0", "-1"), stop="x", top_p=0.9, presence_penalty=0.1, extra=extra)
    sent = dict(scripted_engine.requests[-1])
    assert (sent["grammar"], sent["temperature"], sent["stop_seqs"]) == ("(0|-1)", 1, ["x"])
    assert real_engine.ChatCompletionRequest(sent.pop("prompt"), "default", stream=True, **sent)


@pytest.mark.parametrize(
    ("script", "options", "error", "words"),
    [
        (["Hel"], {}, ProviderError, "stopped in mid-reply"),
        ([BaseException("Panic\n  0: frame")], {}, ProviderError, "failed: Panic$"),
        ([], {"text": "a" * 2000}, ContextOverflowError, "the 2000 tokens"),
    ],
)
def test_a_reply_that_does_not_end_well_is_an_error(ask, script, options, error, words):
    with pytest.raises(error, match=words):
        ask(*script, **options)


def test_silence_times_out_and_the_engine_serves_the_next_request(ask):
    with pytest.raises(ProviderError, match=r"silent for 0\.05 s"):
        ask("Hel", "stall", "lo", timeout=0.05)
    scripted_engine.release.set()
    assert ask("Hello", "stop")[0] == [TextDelta("Hello")]


def test_weights_that_the_engine_refuses_are_named(ask, tmp_path):
    write_model(tmp_path, FILES | {"model.safetensors": "cut"})
    with pytest.raises(ConfigError, match=r"cannot quantise .*: Expecting value"):
        ask(folder=tmp_path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback with the model `a/b`. `hub.during` runs in the middle of each download."""
    import huggingface_hub
    from huggingface_hub import constants, file_download

    hub = SimpleNamespace(files=FILES | {"README.md": "Hi"}, fetched=[], during=lambda: None)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rpartition("/")[2]
            if self.path.startswith("/api/models/a/b"):
                files = [{"rfilename": name, "size": len(text)} for name, text in hub.files.items()]
                body = json.dumps({"id": "a/b", "siblings": files})
            elif self.path.startswith("/a/b/"):
                body = hub.files[name]
            else:
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", name.replace(".", ""))
            self.send_header("X-Repo-Commit", "0" * 40)
            self.end_headers()
            if self.command == "GET":
                if name in hub.files:
                    hub.fetched.append(name)
                    hub.during()
                self.wfile.write(body.encode())

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server, ThreadPoolExecutor() as pool:
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in constants, file_download:  # Older versions keep a copy in the latter.
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert huggingface_hub.hf_hub_url("a/b", "c").startswith(url)
        for name, value in {
            "ENDPOINT": url,
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(url).model_info)
        pool.submit(server.serve_forever, 0.01)
        yield hub
        server.shutdown()


def test_only_what_the_engine_reads_is_downloaded_and_only_once(hub, tmp_path):
    folder = local_build._locate("a/b", tmp_path)
    assert {file.name: file.read_text() for file in folder.iterdir()} == FILES
    assert (local_build._locate("a/b", tmp_path), hub.fetched[3:]) == (
        folder,
        ["model.safetensors"],
    )


def test_model_that_cannot_work_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    with pytest.raises(ConfigError, match=r"no such model \(HTTP 404\)"):
        local_build._locate("a/typo", tmp_path)
    hub.files["tokenizer_config.json"] = "{}"
    with pytest.raises(ConfigError, match="no chat template"):
        local_build._locate("a/b", tmp_path)
    assert "model.safetensors" not in hub.fetched
