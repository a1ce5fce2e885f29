"""A version of litellm that differs below its stream wrapper gives no wrong answer."""

import pytest

from rath.errors import ConfigError, IncompleteError
from rath.llm import Provider
from rath.llm.client import import_slow
from tests.support.asking import LITELLM, answer, stream
from tests.support.chat_server import DONE, ChatServer, Raw
from tests.support.vendor_servers import MistralServer


@pytest.fixture
def change(monkeypatch):
    """Has a function change each stream wrapper that litellm returns, or give another."""
    litellm = import_slow("rath.llm.litellm.client").litellm
    complete = litellm.acompletion

    def install(alter):
        async def altered(**options):
            wrapper = await complete(**options)
            return alter(wrapper) or wrapper

        monkeypatch.setattr(litellm, "acompletion", altered)

    return install


class Source:
    """The chunks of a wrapper, each through a function, and nothing else of what is below it."""

    def __init__(self, wrapper, convert=lambda chunk: chunk):
        self.inner, self.convert = wrapper.completion_stream, convert
        self.aclose, wrapper.completion_stream = self.inner.aclose, self
        self.chunks = aiter(self.inner)

    def __aiter__(self):
        return self

    async def __anext__(self):
        return self.convert(await anext(self.chunks))


def hide_parser(wrapper):
    Source(wrapper)


def give_strings(wrapper):
    Source(wrapper, str)
    wrapper.chunk_creator = str


class Bare:
    def __init__(self, wrapper):
        self.aclose = wrapper.aclose


@pytest.mark.parametrize(
    ("alter", "words"),
    [(hide_parser, "finish reason"), (give_strings, "of type str"), (Bare, "completion_stream")],
)
def test_a_change_that_could_hide_a_failure_names_the_tested_version(change, alter, words):
    change(alter)
    with MistralServer(lambda body: server.stream("Hel", finish="error")) as server:
        with pytest.raises(ConfigError, match=f"{words}.*Install 'litellm=="):
            stream(server.provider())
        assert len(server.requests) == 1


@pytest.mark.parametrize("version", ["1.113.5", "1.115.0", "1.1140.0", "2.0.0"])
def test_an_untested_version_is_refused_before_any_request(version, monkeypatch):
    monkeypatch.setattr("rath.llm.litellm.reply._INSTALLED", version)
    with MistralServer() as server, pytest.raises(ConfigError, match=f"{version}.*Install"):
        stream(server.provider())
    assert server.requests == []


def test_without_the_raw_response_the_translated_chunks_are_read(change):
    change(hide_parser)
    assert answer(LITELLM, "Hello").primary_choice.message.content == "Hello"


def test_a_blocking_source_gets_no_made_up_usage_or_finish_reason(change):
    def blocking(wrapper):
        wrapper.completion_stream = iter(chunks)

    change(blocking)
    text = {"text": "Hel", "is_finished": False, "finish_reason": "", "usage": None}
    with ChatServer(Raw(), Raw()) as server:
        provider = Provider(LITELLM, base_url=server.url, max_retries=0)
        chunks = [text]
        with pytest.raises(IncompleteError):
            stream(provider)
        chunks = [text, text | {"text": "lo", "is_finished": True, "finish_reason": "stop"}]
        response = stream(provider)[-1]
    assert (response.primary_choice.message.content, response.usage.input_tokens) == ("Hello", None)


def test_an_end_without_a_reply_is_cut():
    with MistralServer(Raw(DONE)) as server, pytest.raises(IncompleteError):
        stream(server.provider(max_retries=0))
