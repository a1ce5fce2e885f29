import encodings.aliases
import random

from rath._base.text import decode_text
from rath.errors import DataError
from tests.support.mutations import mutated

TEXT = "The café\u2019s crème brûlée costs £5, says Søren. "
SAVED = [TEXT.encode(name) for name in ("utf-8", "utf-16", "utf-16-be", "utf-32", "cp1252")]
WORDS = [b"\0", b"\xff\xfe", b"\xed\xa0\x80", b"\0\xd8", b"\x81", b"\\ud800", b"\\q", b"+2AA-"]
DECLARED = sorted({*encodings.aliases.aliases.values()})
ODD = [None, "", "a\0", "\ud800", "idna", "undefined", "unicode_escape", "raw_unicode_escape"]


def decode_or_refuse(rng):
    data, declared = mutated(rng, rng.choice(SAVED), WORDS), rng.choice(rng.choice([DECLARED, ODD]))
    data = rng.choice([data, data, rng.randbytes(rng.randrange(40))])
    try:
        assert b"\0" not in decode_text(data, "a.txt", declared).encode()
    except DataError as error:
        assert "a.txt" in str(error)


def test_any_bytes_and_declared_encoding_give_clean_text_or_a_data_error():
    rng = random.Random(0)
    for _ in range(150):
        decode_or_refuse(rng)
