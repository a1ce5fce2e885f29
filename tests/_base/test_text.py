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
        ("text,label\nI paid €5,billing\n", "cp1252"),
        ("Write ~{abcd~} or +AGE- here.", "utf-8"),
        ("plain words\n" * 30_000 + "Our café is open.", "cp1252"),
        *((f"Close the window.\n{word}\nOpen the file.", "cp1252") for word in ("the café", "Zoë")),
        ("text\x1flabel\nhi\x1fa", "utf-8"),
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
    ids=lambda value: value[-20:],
)
def test_usual_encodings_are_told_apart(text, encoding):
    assert decode_text(text.encode(encoding), "a.txt") == text


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"one two " * 50 + b"end\0\0", "one two " * 50 + "end"),
        (b"\xef\xbb\xbfone\r\n\xef\xbb\xbftwo\x1a", "one\r\ntwo"),
        (b"", ""),
    ],
)
def test_leftovers_of_other_programs_are_cleaned(data, text):
    assert decode_text(data, "a.txt") == text


def test_declared_encoding_counts_unless_the_bytes_are_unicode():
    page = '<meta charset="iso-8859-4">Rīga'
    assert decode_text(page.encode("iso8859-4"), "a", "iso-8859-4") == page
    assert decode_text(page.encode(), "a", "iso-8859-4") == page
    for unknown in ("no-such", "unicode_escape"):
        assert decode_text(f"{WESTERN} \\ud800".encode("cp1252"), "a", unknown).endswith("\\ud800")


@pytest.mark.parametrize("encoding", ["cp1250", "utf-8", "utf-16-le", "utf-32-be"])
def test_a_few_lines_count_after_many_of_plain_ascii(encoding):
    text = "Where is my refund?,billing\n" * 1001 + POLISH
    assert decode_text(text.encode(encoding), "a") == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"text,label\nIl file inviato \xe8 vuoto.,billing\n", "may be in .* or Windows-1252"),
        (f"{WESTERN}\n".encode() * 20 + b"caf\xe9 au lait", "not text in one known encoding"),
        ("Каждый сотрудник имеет право.".encode() + b"\xa35", "not text in one known encoding"),
    ],
    ids=["too short", "mixed", "short and mixed"],
)
def test_doubtful_text_is_refused_and_not_garbled(data, message):
    with pytest.raises(DataError, match=message):
        decode_text(data, "a.txt")


def test_binary_file_is_named():
    with pytest.raises(DataError, match=r"a\.txt is not text"):
        decode_text(bytes(range(256)) * 4, "a.txt")
