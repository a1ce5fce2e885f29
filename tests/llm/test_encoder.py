import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from rath.encoders.onnx import load_encoder
from rath.errors import ConfigError


@pytest.fixture
def empty_hub(monkeypatch):
    """The paths that were asked of a hub on loopback, which has no files."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_error(404)

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Handler) as server, ThreadPoolExecutor() as pool:
        load_encoder()
        pool.submit(server.serve_forever, 0.01)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield asked
        server.shutdown()


def load_in_new_process(*arguments):
    code = f"from rath.encoders.onnx import load_encoder; load_encoder(*{arguments!r})"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ConfigError, match="'routing' extra"):
        load_encoder("some/encoder")


@pytest.mark.real
def test_similar_texts_are_close_and_rows_keep_their_order():
    texts = ["My card was stolen yesterday evening", "Rain?", "Someone took my bank card"]
    vectors = load_encoder().embed(texts * 25)
    assert vectors.shape == (75, 384)
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-4)
    assert vectors[0] @ vectors[2] > 0.5 > vectors[0] @ vectors[1]
    assert min(vectors[n] @ vectors[n % 3] for n in range(75)) > 0.97


@pytest.mark.real
def test_odd_texts_are_encoded():
    assert np.isfinite(load_encoder().embed(["", "\ud800\0", "word " * 10**6])).all()
    assert len(load_encoder().embed([])) == 0


@pytest.mark.real
def test_threads_share_one_encoder_and_get_their_own_vectors():
    texts = [f"request number {n}" for n in range(32)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda text: (load_encoder(), load_encoder().embed([text])), texts))
    for text, (encoder, vector) in zip(texts, found, strict=True):
        assert encoder is load_encoder()
        assert np.allclose(vector, encoder.embed([text]), atol=1e-5)


@pytest.mark.real
def test_cached_encoder_loads_without_asking_the_hub(empty_hub):
    assert load_in_new_process().returncode == 0
    assert empty_hub == []


@pytest.mark.real
def test_unknown_id_is_a_config_error(empty_hub):
    done = load_in_new_process("nobody/nothing")
    assert empty_hub
    assert "ConfigError: Cannot get tokenizer.json of the encoder 'nobody/nothing'" in done.stderr


@pytest.mark.service  # It needs the routing extra.
def test_folder_without_a_whole_encoder_is_a_config_error(tmp_path):
    with pytest.raises(ConfigError, match=r"has no tokenizer\.json"):
        load_encoder(str(tmp_path))
    (tmp_path / "onnx").mkdir()
    (tmp_path / "tokenizer.json").write_text("{")
    (tmp_path / "onnx/model_quantized.onnx").write_text("")
    with pytest.raises(ConfigError, match="damaged"):
        load_encoder(str(tmp_path))


@pytest.mark.real
def test_a_process_exits_cleanly_while_a_thread_embeds():
    code = """if True:
        import asyncio, threading, rath
        from rath.encoders.onnx import load_encoder

        encoder, begun = load_encoder(), threading.Event()

        class Busy(rath.Workflow):
            def forward(self, session):
                while True:
                    encoder.embed(["Where is my order? " * 20])
                    begun.set()

        pending = Busy().start("Go.")
        begun.wait()
    """
    for _ in range(5):
        ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert (ended.returncode, ended.stderr) == (0, "")
