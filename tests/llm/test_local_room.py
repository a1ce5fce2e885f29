import json
import shutil
from types import SimpleNamespace

import psutil
import pytest

from rath.errors import ConfigError
from rath.llm.local.room import check_room
from rath.llm.local.shards import copy_in_shards

SIZE = 3_400_000_000


@pytest.fixture
def machine(monkeypatch):
    def have(memory=64e9, swap=0, disk=64e9):
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=memory))
        monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=swap))
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=disk))

    return have


@pytest.mark.parametrize(
    ("has", "message"),
    [
        ({"memory": 2e9, "swap": 1e9}, r"needs 4\.0 GB of memory, and 3\.0 GB is free"),
        ({"disk": 4e9}, r"needs 4\.5 GB on the disk .* 4\.0 GB is free.*HF_HOME"),
    ],
)
def test_too_little_room_is_named(machine, tmp_path, has, message):
    machine(**has)
    with pytest.raises(ConfigError, match=message):
        check_room("m", SIZE, tmp_path, (tmp_path / "not" / "yet", SIZE))


def test_a_model_that_is_downloaded_needs_disk_only_for_the_cache(machine, tmp_path):
    machine(memory=3e9, swap=2e9, disk=1.1e9)
    check_room("m", SIZE, tmp_path)
    machine(disk=1e9)
    with pytest.raises(ConfigError, match="RATH_CACHE_DIR"):
        check_room("m", SIZE, tmp_path)


def tensors_in(folder):
    found = {}
    for file in folder.glob("*.safetensors"):
        data = file.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        for name, entry in json.loads(data[8:start]).items():
            if name != "__metadata__":
                first, last = entry.pop("data_offsets")
                found[name] = entry, data[start + first : start + last]
    return found


def test_a_copy_in_shards_has_every_tensor(tmp_path):
    header = {
        f"t{n}": {"dtype": "U8", "shape": [3], "data_offsets": [3 * n, 3 * n + 3]}
        for n in range(50)
    }
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    content = len(text).to_bytes(8, "little") + text + bytes(range(150))
    (tmp_path / "model.safetensors").write_bytes(content)
    (tmp_path / "config.json").write_text("{}")
    copy_in_shards(tmp_path, copy := tmp_path / "copy")
    assert tensors_in(copy) == tensors_in(tmp_path) and len(tensors_in(copy)) == 50
    assert len(list(copy.glob("*.safetensors"))) == 5 and (copy / "config.json").exists()
