import hashlib
import json
import os
import pickle
from types import SimpleNamespace

import pytest

from rath.errors import ConfigError, DataError
from rath.routing import Classifier
from tests.support.hashing_encoder import HashingEncoder

ENCODER = HashingEncoder()
EXAMPLES = [("refund me", "geld ü"), ("refund it", "geld ü"), ("a crash", "tech"), ("joke", None)]


@pytest.fixture
def path(tmp_path):
    Classifier.fit(EXAMPLES, encoder=ENCODER).save(tmp_path / "routes.rath")
    return tmp_path / "routes.rath"


def rewrite(path, **changes):
    line, _, rest = path.read_bytes().partition(b"\n")
    data = json.dumps(json.loads(line) | changes).encode() + b"\n" + rest[:-32]
    path.write_bytes(data + hashlib.sha256(data).digest())


def test_loaded_classifier_is_the_same(path):
    fitted, loaded = (
        Classifier.fit(EXAMPLES, encoder=ENCODER),
        Classifier.load(path, encoder=ENCODER),
    )
    assert (loaded.labels, loaded.encoder) == (fitted.labels, ENCODER)
    assert loaded.threshold(0.3) == fitted.threshold(0.3)
    for text in ("refund", "crash", "joke", "other"):
        assert loaded.predict(text) == fitted.predict(text)


def test_file_names_its_encoder_and_version_and_holds_no_text(path):
    header = json.loads(path.read_bytes().partition(b"\n")[0])
    assert (header["encoder"], header["version"]) == ("HashingEncoder", 2)
    assert b"refund" not in path.read_bytes()


def test_own_encoder_must_be_passed_again_and_be_the_same(path):
    with pytest.raises(ConfigError, match=r"'HashingEncoder'. Pass it again"):
        Classifier.load(path)
    other = SimpleNamespace(embed=lambda texts: ENCODER.embed(texts)[:, ::-1])
    with pytest.raises(ConfigError, match="other vectors"):
        Classifier.load(path, encoder=other)


def test_any_cut_or_flipped_byte_is_a_data_error(path):
    data = path.read_bytes()
    for at in (*range(0, 200, 3), *range(200, len(data), 997), len(data) - 1):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(DataError, match=r"routes\.rath"):
                Classifier.load(path, encoder=ENCODER)


def test_encoder_that_tells_nothing_apart_still_gives_a_file_that_loads(path):
    blind = SimpleNamespace(embed=lambda texts: [[1, 2]] * len(texts))
    Classifier.fit(EXAMPLES, encoder=blind).save(path)
    assert Classifier.load(path, encoder=blind).predict("refund").confidence < 0.7


def test_newer_oversized_foreign_and_missing_files_say_so(path):
    rewrite(path, version=3)
    with pytest.raises(DataError, match=r"version 3.*newer rath"):
        Classifier.load(path)
    with path.open("wb") as file:
        file.truncate(257 << 20)
    with pytest.raises(DataError, match="over 256 MiB"):
        Classifier.load(path)
    path.write_bytes(pickle.dumps(EXAMPLES))
    with pytest.raises(DataError, match="not a file that"):
        Classifier.load(path)
    for absent in (path.parent, path.with_name("absent")):
        with pytest.raises(DataError, match="Cannot read"):
            Classifier.load(absent)


def test_saving_replaces_the_file_whole_and_keeps_its_mode(path):
    before = path.read_bytes()
    path.chmod(0o600)
    with path.open("rb") as reader:
        Classifier.fit(EXAMPLES[1:3], encoder=ENCODER).save(str(path))
        assert reader.read() == before != path.read_bytes()
    assert path.stat().st_mode & 0o777 == 0o600


def test_failed_save_leaves_nothing_behind(path):
    (folder := path.with_name("folder")).mkdir()
    os.mkfifo(pipe := path.with_name("pipe"))
    for target in (folder, folder / "absent" / "file", pipe):
        with pytest.raises(DataError, match="Cannot save"):
            Classifier.load(path, encoder=ENCODER).save(target)
    assert set(path.parent.rglob("*")) == {path, folder, pipe}
