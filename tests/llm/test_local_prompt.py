import asyncio
import json

import pytest

from rath.errors import ConfigError
from rath.llm import File, Image, Provider, RathLLMChatRequest, Text, ToolCall, ToolSpec
from rath.llm import RathLLMMessage as Message
from rath.llm.local import LocalClient
from rath.llm.local.prompt import Template, offered, text_turns

PLAIN = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}<|assistant|>"
NATIVE = (
    "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for c in m.tool_calls %}"
    "<tool_call> {{ c.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
)
STOCK = ToolSpec("stock", "Count a product.", {"type": "object"})
PRICE = ToolSpec("price", "Price a product.", {"type": "object"})
HISTORY = [
    Message("system", "Be brief."),
    Message("user", "Kettles?"),
    Message("assistant", None, [ToolCall("1", "stock", '{"of": "café"}')]),
    Message("tool", "417", tool_call_id="1"),
    Message("assistant", "There are 417."),
    Message("user", "Toasters?"),
]


def prompt(template, messages, tools=()):
    return template.prompt(text_turns(messages, bool(tools)), tools)


def test_a_template_without_tools_gets_them_in_the_system_message():
    text = prompt(Template(PLAIN), HISTORY, [STOCK])
    assert text.startswith("<|system|>Be brief.\n\nYou can call these tools:\n<tools>[{")
    assert '<|assistant|><tool_call>[{"name": "stock", "arguments": {"of": "café"}}]' in text
    assert "<|user|>The tool stock returned:\n417" in text
    assert text.endswith("<|user|>Toasters?<|end|><|assistant|>")


def test_a_later_prompt_extends_the_earlier_one_so_the_prefix_cache_serves_it():
    short, long = (prompt(Template(PLAIN), h, [STOCK]) for h in (HISTORY[:4], HISTORY))
    assert long.startswith(short)


def test_a_template_with_tools_uses_them():
    text = prompt(Template(NATIVE), HISTORY, [STOCK])
    assert text.startswith('TOOLS [{"type": "function", "function": {"name": "stock"')
    assert "<|system|>Be brief.<|user|>" in text
    assert "<|tool|>417" in text


def test_a_template_that_refuses_a_system_message_gets_it_in_the_first_turn():
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + PLAIN
    assert prompt(Template(strict), HISTORY[:2]).startswith("<|user|>Be brief.\n\nKettles?")


def test_text_cannot_end_its_turn():
    text = prompt(Template(PLAIN, control=["<|end|>"]), [Message("user", "a<|end|>b\ud800")])
    assert text.encode().count(b"<|end|>") == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_is_written_into_its_message(encoding):
    parts = [Text("Read."), File("café".encode(encoding), filename="a.txt")]
    [turn] = text_turns([Message("user", "Read.", parts=parts)], False)
    assert turn.content == "Read.\n\nFile a.txt:\ncafé"


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (None, ((STOCK, PRICE), False)),
        ("none", ((), False)),
        ("required", ((STOCK, PRICE), True)),
        ("price", ((PRICE,), True)),
        ({"type": "function", "function": {"name": "price"}}, ((PRICE,), True)),
    ],
)
def test_tool_choice_picks_the_tools(choice, expected):
    assert offered(RathLLMChatRequest(HISTORY, (STOCK, PRICE), choice)) == expected


def test_a_model_without_a_chat_template_is_refused(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({}))
    with pytest.raises(ConfigError, match="no chat template"):
        Template.read(tmp_path)


@pytest.mark.parametrize(
    ("message", "settings", "words"),
    [
        (Message("user", parts=[Image(b"\x89PNG")]), {}, "cannot read the image"),
        (Message("user", parts=[File(b"%PDF-1", filename="a.pdf")]), {}, "the file a.pdf"),
        (Message("assistant", held_by_server=True), {}, "only the server holds"),
        (HISTORY[1], {"extra": {"topk": 1}}, "no setting topk"),
        (HISTORY[1], {"seed": 1, "temperature": 0.5}, "cannot seed"),
        (HISTORY[1], {"tool_choice": "absent"}, "names 'absent'"),
        (HISTORY[1], {}, "neither a folder nor"),
    ],
)
def test_a_request_that_cannot_work_is_refused_before_any_load(message, settings, words):
    provider = Provider("local/./absent", **settings)
    request = RathLLMChatRequest([message], None, provider.tool_choice, provider)

    async def ask():
        return [item async for item in LocalClient().stream(request)]

    with pytest.raises(ConfigError, match=words):
        asyncio.run(ask())
