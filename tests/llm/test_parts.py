import io

import pytest

from rath import Artifact, DataError, File, Image
from rath.llm.parts import text_in

PNG = b"\x89PNG\r\n\x1a\n"


def test_an_attachment_is_read_at_once_and_typed_by_its_content(tmp_path):
    (path := tmp_path / "photo.JPG").write_bytes(PNG)
    image = Image(path)
    path.unlink()
    assert (image.data, image.media_type, image.filename) == (PNG, "image/png", "photo.JPG")
    assert Image(image.as_url()) == Image(PNG)
    assert File(b"a,b", filename="t.csv").media_type == "text/csv"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Image("missing.png"), "Cannot read missing.png"),
        (lambda: Image("a\0.png"), "Cannot read"),
        (lambda: Image(io.BytesIO(PNG)), "file.read"),
        (lambda: File(b"%PDF-1", filename=7), "must be strings"),
        (lambda: Image(b"%PDF-1"), "rath.File"),
        (lambda: File("data:text/plain;base64,???"), "base64"),
        (lambda: File(bytes(64 * 2**20 + 1)), "64 MiB"),
        (lambda: Artifact("a", object()), "no JSON form"),
        (lambda: Artifact("a", {1: 0, "1": 0}), "Two keys"),
    ],
)
def test_a_bad_part_is_refused(make, message):
    with pytest.raises(DataError, match=message):
        make()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_attached_text_is_read_in_any_usual_encoding(encoding):
    text = "name;city\nJürgen Müller;München\n"
    assert text_in(File(text.encode(encoding), filename="a.csv")) == text
    assert text_in(File(bytes(range(256)), filename="a.bin")) is None
