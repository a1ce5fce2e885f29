# ruff: noqa: RUF001
import pytest

from rath._base.text import decode_text
from rath.errors import DataError

WESTERN = "The café’s crème brûlée costs £5 — “cheap”, says Søren in São Paulo."
POLISH = "Pracownik może złożyć wniosek o urlop, jeśli ukończył sześć miesięcy pracy."


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((WESTERN, each) for each in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        *((WESTERN, each) for each in ("utf-32", "utf-32-be", "cp1252", "mac-roman")),
        ("Hi", "utf-16-le"),
        ("é", "cp1252"),
        ("The room has 20 m³ and is kept at 21°C, ½ of the time.", "cp1252"),
        ("Für Überstunden gibt es größere Zuschläge.", "cp1252"),
        ("Für Überstunden gibt es größere Zuschläge.", "cp850"),
        ("¿Cuántos días de vacaciones tengo este año?", "cp1252"),
        ("Zaměstnanec má nárok na čtyři týdny dovolené ročně.", "cp1250"),
        ("A szabadságról külön szabályzat szól, erről bővebben később közlünk.", "cp1250"),
        (POLISH, "cp1250"),
        (POLISH, "iso8859-2"),
        ("Çalışanlar yılda yirmi gün izin hakkına sahiptir, değişmez.", "cp1254"),
        ("Каждый сотрудник имеет право на отпуск. Заявление подаётся за две недели.", "cp1251"),
        ("従業員は毎年二十日の有給休暇を取得できます。申請は二週間前までにお願いします。", "cp932"),
    ],
)
def test_usual_encodings_are_told_apart(text, encoding):
    assert decode_text(text.encode(encoding), "a.txt") == text


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ("crème brûlée ".encode() + b"caf\xe9", "crème brûlée café"),
        (b"\xef\xbb\xbfone\r\n\xef\xbb\xbftwo\x1a", "one\r\ntwo"),
        (b"", ""),
    ],
)
def test_leftovers_of_other_programs_are_cleaned(data, text):
    assert decode_text(data, "a.txt") == text


def test_declared_encoding_counts_unless_the_bytes_are_unicode():
    assert decode_text("Győr".encode("cp1250"), "a", "windows-1250") == "Győr"
    assert decode_text("Győr".encode(), "a", "windows-1250") == "Győr"
    assert decode_text(b"caf\xe9", "a", "no-such") == "café"
    assert decode_text(b"caf\xe9 \\ud800", "a", "unicode_escape") == "café \\ud800"


def test_binary_file_is_named():
    with pytest.raises(DataError, match=r"a\.txt is not text"):
        decode_text(bytes(range(256)) * 4, "a.txt")
