import json
import os
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from rath.encoders.onnx import load_encoder
from rath.errors import ConfigError
from rath.routing import Classifier

needs_the_extra = pytest.mark.service  # The quick tests must run without onnxruntime.
WIDTH = 16
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["Rain?", "My card was stolen yesterday evening", "", "a long text " * 200]


@pytest.fixture
def folder(tmp_path):
    """A BERT model of two small layers, with random weights."""
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    words = ["[PAD]", "[UNK]", "[CLS]", *" ".join(TEXTS[1:]).split()[:9], "rain"]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", None, [("[CLS]", 2)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"model_type": "bert", "num_hidden_layers": 2, "num_attention_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))

    rng, weights = np.random.default_rng(0), {}
    for name, rows in ("word", len(words)), ("position", 256), ("token_type", 1):
        weights[f"embeddings.{name}_embeddings.weight"] = rng.normal(size=(rows, WIDTH))
    layers = ["encoder.layer.0", "encoder.layer.1"]
    dense = ["attention.self.query", "attention.self.key", "attention.self.value"]
    dense += ["attention.output.dense", "intermediate.dense", "output.dense"]
    for name in map(".".join, product(layers, dense)):
        weights[f"{name}.weight"] = rng.normal(0, 0.2, (WIDTH, WIDTH))
        weights[f"{name}.bias"] = np.zeros(WIDTH)
    for name in "embeddings", *map(".".join, product(layers, ["attention.output", "output"])):
        weights[f"{name}.LayerNorm.weight"] = np.ones(WIDTH)
        weights[f"{name}.LayerNorm.bias"] = np.zeros(WIDTH)
    save_file(weights, tmp_path / "model.safetensors")
    return tmp_path


@needs_the_extra
def test_padding_and_order_change_no_vector(folder):
    encoder = load_encoder(str(folder))
    alone = np.concatenate([encoder.embed([text]) for text in TEXTS])
    nearness = encoder.embed(TEXTS * 10) @ alone.T
    assert nearness.argmax(axis=1).tolist() == [0, 1, 2, 3] * 10
    assert np.allclose(nearness.max(axis=1), 1, atol=0.01)
    assert (encoder.features(TEXTS).shape, len(encoder.features([]))) == ((4, 2 * WIDTH), 0)


@needs_the_extra
def test_relative_name_means_the_folder_that_is_there_now(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert load_encoder(".") is load_encoder(str(folder))
    monkeypatch.chdir(folder.parent)
    with pytest.raises(ConfigError, match="is not an encoder"):
        load_encoder(".")


@needs_the_extra
def test_onnxruntime_keeps_no_telemetry(folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    env = {name: value for name, value in os.environ.items() if not name.startswith("ORT_")}
    env |= {"HOME": str(home), "XDG_CACHE_HOME": str(home)}
    code = "import rath; print(rath.FileSearch('.', encoder='./').search('rain')[0].text)"
    (folder / "weather.md").write_text("Rain.")
    found = subprocess.check_output([sys.executable, "-c", code], cwd=folder, env=env)
    assert (found.strip(), list(home.rglob("*onnxruntime*"))) == (b"Rain.", [])


@pytest.mark.real
def test_built_graph_agrees_with_the_published_export_alone_and_padded():
    built, published = load_encoder(MODEL), load_encoder("Xenova/all-MiniLM-L6-v2")
    for text, padded in zip(TEXTS, built.embed(TEXTS), strict=True):
        assert built.embed([text])[0] @ published.embed([text])[0] > 0.95
        assert built.embed([text])[0] @ padded > 0.97
    assert built.features(TEXTS).shape == (4, 768)
    assert len(built.features([])) == 0


@needs_the_extra
def test_folder_is_saved_by_its_full_path(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    Classifier.fit([("rain", "a"), ("card", "b")], encoder=Path(folder.name)).save(folder / "c")
    monkeypatch.chdir(folder)
    assert Classifier.load("c").predict("rain").label == "a"


@needs_the_extra
def test_first_token_pooling_is_read_from_the_model(folder):
    other = shutil.copytree(folder, folder / "other")
    (other / "1_Pooling").mkdir()
    (other / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_cls_token": True}))
    first, mean = (load_encoder(str(name)).embed(TEXTS[1:2])[0] for name in (other, folder))
    assert np.dot(first, mean) < 0.95


@needs_the_extra
def test_other_architecture_without_onnx_says_what_is_needed(folder):
    (folder / "config.json").write_text(json.dumps({"model_type": "mpnet"}))
    with pytest.raises(ConfigError, match=r"onnx/model\.onnx, or is a BERT model"):
        load_encoder(str(folder))
