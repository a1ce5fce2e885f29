import traceback

import pytest

from rath import Provider
from rath.encoders.endpoint import EndpointEncoder
from rath.errors import ConfigError, ProviderError
from rath.routing import Classifier
from tests.support.chat_server import ChatServer, Raw, as_json, error
from tests.support.hashing_encoder import HashingEncoder

KEY = "made-up-key-123"
EXAMPLES = [("refund me", "billing"), ("an invoice", "billing"), ("a crash", "tech")]
MODELS = ["openai/m", "hosted_vllm/m"]


def vectors(body):
    rows = enumerate(HashingEncoder().embed(body["input"]).tolist())
    data = [{"object": "embedding", "index": n, "embedding": row} for n, row in rows]
    usage = {"prompt_tokens": 1, "total_tokens": 1}
    return as_json({"object": "list", "model": "m", "data": data[::-1], "usage": usage})


@pytest.mark.parametrize(
    ("model", "path"),
    [
        ("openai/m", "/v1/embeddings"),
        ("azure/m", "/openai/deployments/m/embeddings"),
        ("hosted_vllm/m", "/v1/embeddings"),
    ],
)
def test_texts_go_in_batches_are_retried_and_keep_their_order(model, path):
    texts = [f"text {n}" for n in range(100)]
    with ChatServer(error(503), vectors, strict=False) as server:
        url = server.url.removesuffix("/v1") if model == "azure/m" else server.url
        provider = Provider(model, base_url=url, api_key=KEY, extra={"dimensions": 512})
        assert EndpointEncoder(provider).embed(texts) == HashingEncoder().embed(texts).tolist()
    assert [len(body["input"]) for body in server.requests] == [96, 96, 4]
    assert (server.requests[0]["model"], server.requests[0]["dimensions"]) == ("m", 512)
    assert server.paths[0].partition("?")[0] == path
    assert KEY in str(server.headers[0])


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "reply",
    [
        error(401, f"Bad key {KEY}"),
        as_json({"error": {"message": f"Bad key {KEY}"}}),
        as_json({"data": []}),
        as_json({"data": [{"index": 0, "embedding": None}]}),
        Raw(b"<html>"),
        Raw(status=None, then="stall"),
    ],
)
def test_failure_is_a_provider_error_without_the_key(model, reply):
    with ChatServer(reply, strict=False) as server:
        timeout = 0.2 if reply.then == "stall" else 30
        provider = Provider(model, base_url=server.url, api_key=KEY, max_retries=0, timeout=timeout)
        with pytest.raises(ProviderError) as caught:
            EndpointEncoder(provider).embed(["hello"])
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_an_error_inside_a_200_is_retried_and_a_page_names_its_url():
    busy = as_json({"error": {"message": "Busy."}})
    with ChatServer(busy, Raw(b"<html>Sign in"), strict=False) as server:
        encoder = EndpointEncoder(Provider("openai/m", base_url=server.url))
        with pytest.raises(ProviderError, match=r"/v1/embeddings answered 200.*Sign in"):
            encoder.embed(["hello"])


def test_openais_variables_reach_no_other_vendor(monkeypatch):
    for name in ("API_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    # litellm would keep the connection until the process ends.
    reply = as_json({"data": [{"index": 0, "embedding": [1.0]}]}, headers={"Connection": "close"})
    with ChatServer(reply, strict=False) as server:
        EndpointEncoder(Provider("together_ai/m", base_url=server.url)).embed(["hello"])
    assert "ambient" not in str(server.headers)


def test_saved_file_holds_no_key_or_url_and_loads_only_with_a_provider(tmp_path, monkeypatch):
    with ChatServer(vectors, strict=False) as server:
        provider = Provider("openai/m", base_url=server.url, api_key=KEY)
        Classifier.fit(EXAMPLES, encoder=provider).save(path := tmp_path / "c")
        assert KEY.encode() not in path.read_bytes()
        assert b"127.0.0.1" not in path.read_bytes()
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        with pytest.raises(ConfigError, match=r"'openai/m'. Pass it again"):
            Classifier.load(path)
        assert len(server.requests) == 2  # The examples, and the sentences in other languages.
        assert Classifier.load(path, encoder=provider).predict("crash").label == "tech"


@pytest.mark.parametrize(
    "encoder",
    [Provider(), Provider("local/m"), Provider("openai/m", fallback="openai/n"), "openai/m"],
)
def test_what_names_no_single_endpoint_is_a_config_error(encoder):
    with pytest.raises(ConfigError, match="Provider"):
        Classifier.fit(EXAMPLES, encoder=encoder)
