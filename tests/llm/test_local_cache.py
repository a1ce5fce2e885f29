import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rath._base.cache import cache_dir
from rath.errors import ConfigError
from rath.llm.local.cache import build_in_child, find_source, is_needed, weights


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("RATH_CACHE_DIR", str(tmp_path / "cache"))
    folder = tmp_path / "my model"
    folder.mkdir()
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        (folder / name).write_text("{}")
    return folder


class Builder:
    count = 0

    def __call__(self, source, target, cancel):
        self.count += 1
        time.sleep(0.02)
        (target / "model.uqff").write_bytes(b"weights")


def load(model, build, cancel=None):
    with weights(find_source(str(model)), cancel or threading.Event(), build) as folder:
        assert (folder / "model.uqff").read_bytes() == b"weights"
        return folder


def folders():
    return [path.name for path in cache_dir().glob("models/*/*") if path.is_dir()]


def test_loads_at_the_same_time_build_once(model):
    build = Builder()
    with ThreadPoolExecutor(4) as pool:
        [folder] = set(pool.map(lambda _: load(model, build), range(4)))
    assert build.count == 1
    assert folder.is_relative_to(model.parent / "cache")


def test_a_changed_folder_is_built_again_in_place(model):
    build = Builder()
    load(model, build)
    (model / "README.md").write_text("The engine does not read this.")
    load(model, build)
    assert build.count == 1
    (model / "model.safetensors").write_text("changed")
    load(model, build)
    assert (build.count, folders()) == (2, ["weights"])


@pytest.mark.parametrize("name", ["model.uqff", "rath-manifest.json"])
@pytest.mark.parametrize("content", [None, b"", b"[]", b"weighty"])
def test_a_damaged_cache_is_named_and_rebuilt(model, capsys, name, content):
    build = Builder()
    file = load(model, build) / name
    file.unlink() if content is None else file.write_bytes(content)
    load(model, build)
    assert build.count == 2
    assert "damaged" in capsys.readouterr().err


def test_a_cancelled_build_leaves_nothing(model):
    def build(source, target, cancel):
        (target / "model.uqff").write_bytes(b"wei")
        cancel.set()

    with pytest.raises(asyncio.CancelledError):
        load(model, build)
    assert folders() == []


def test_what_a_power_cut_left_is_swept(model):
    (load(model, Builder()).parent / "partial-old").mkdir()
    load(model, Builder())
    assert folders() == ["weights"]


def test_a_failure_in_the_child_process_is_a_config_error(model):
    with pytest.raises(ConfigError, match="my model has no chat template"):
        load(model, build_in_child)
    assert folders() == []


def test_an_unusable_cache_folder_is_named(model):
    cache_dir().write_text("a file")
    with pytest.raises(ConfigError, match="Set RATH_CACHE_DIR"):
        load(model, Builder())


def test_a_folder_without_weights_is_refused(model):
    (model / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match=r"has no model\*\.safetensors"):
        find_source(str(model))


def test_only_the_files_that_the_engine_reads_are_downloaded():
    wanted = ["config.json", "model-00001-of-00002.safetensors"]
    others = ["onnx/model.onnx", "pytorch_model.bin", "consolidated.safetensors", "a/config.json"]
    assert list(filter(is_needed, wanted + others)) == wanted
