"""Attachments, and the files that artifacts become."""

import io

import pytest
from PIL import Image

import rath
from rath.ui.files import MAX_FILES, as_file, attachment, attachments_html, check_attachments


@pytest.mark.parametrize(
    ("label", "data", "name", "content"),
    [
        ("backup.7z", b"\0", "backup.7z", b"\0"),
        ("backup.7z.001", b"\0", "backup.7z.001", b"\0"),
        ("छुट्टी की सूची", {"दिन": 1}, "छुट्टी की सूची.json", '{\n  "दिन": 1\n}'.encode()),
        ("Report v1.2", "é", "Report v1.2.txt", "é".encode()),
        ("app.properties", "a=1", "app.properties", b"a=1"),
        ("a\u202efdp.exe\n", b"", "a\ufffdfdp.exe", b""),
        (" ", "\ud800", "artifact.txt", b"\\ud800"),
    ],
)
def test_an_artifact_keeps_its_name_and_text_gets_an_extension(label, data, name, content):
    assert as_file(rath.Artifact(label, data)) == (name, content)


def picture(size, kind="PNG", mode="RGB"):
    Image.new(mode, size).save(file := io.BytesIO(), kind)
    return file.getvalue()


def test_a_picture_is_known_by_its_content_and_only_a_sound_one_has_a_preview():
    parts = [
        attachment("photo", picture((9, 9), "JPEG", "CMYK")),
        attachment('"><b>.png', picture((9, 9))[:40]),
        attachment("huge.png", picture((8000, 8000), mode="1")),
        attachment("a.svg", b"<svg onload='x()'/>"),
        attachment("a.pdf", b"%PDF-1.4"),
    ]
    assert [type(part) for part in parts] == [rath.Image] * 3 + [rath.File] * 2
    shown = attachments_html(parts)
    assert (shown.count("<img "), shown.count(">File<")) == (1, 4)
    assert "<b>" not in shown and "<svg" not in shown


@pytest.mark.parametrize(
    ("sizes", "why"),
    [([1] * (MAX_FILES + 1), "up to 20"), ([33 * 2**20] * 2, "64 MiB"), ([1, 0], "1.txt is empty")],
)
def test_files_that_cannot_be_sent_are_named(sizes, why):
    with pytest.raises(rath.DataError, match=why):
        check_attachments([attachment(f"{at}.txt", bytes(size)) for at, size in enumerate(sizes)])
