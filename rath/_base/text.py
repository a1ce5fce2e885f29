"""The text in a file's bytes, whichever usual encoding it was saved in."""

import codecs
import re
from contextlib import suppress
from itertools import islice
from string import ascii_letters

from rath.errors import DataError

_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's, so it comes first.
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_LATIN = ("cp1252", "cp1250", "iso8859-2", "cp1254", "cp1257", "mac-roman", "cp850")
_ALPHABETS = (  # The letters beyond ASCII of one language each.
    *("àâæçéèêëîïôœùûüÿ", "äöüßé", "áéíóúüñ", "áàâãçéêíóôõú", "àèéìòù", "åäöé", "æøåé"),
    *("áðéíóúýþæö", "àçèéíïòóúü", "áčďéěíňóřšťúůýž", "áäčďéíĺľňóôŕšťúýž", "ąćęłńóśźż"),
    *("áéíóöőúüű", "čćđšž", "ăâîşţ", "âçğ\u0131İöşü", "ąčęėįšųūž", "āčēģīķļņšūž", "äöõüšž"),
)
_JOINERS = "\u2019\u2013—…\xa0\xad"  # These may stand between two letters.
_SIGNS = "\u2018“”„«»•€£§°©®™¿¡"


def decode_text(data: bytes, name: str, declared: str | None = None) -> str:
    """The text, without a byte-order mark. Line ends are left as they are.

    Args:
        data: The whole file.
        name: What an error calls the file.
        declared: The encoding that the file claims. It counts if the bytes are not Unicode.

    Raises:
        DataError: The bytes are not text, or their encoding cannot be told.
    """
    try:
        text = _decode(data, declared).rstrip("\0\x1a")  # Padding, and DOS's end of file.
    except UnicodeError as error:
        raise DataError(f"{name} is not text in a known encoding. Save it as UTF-8.") from error
    if "\0" in text:
        raise DataError(f"{name} is not text. Save it as UTF-8.")
    return text.replace("\ufeff", "")  # Files that were joined have a mark in the middle too.


def _decode(data: bytes, declared: str | None) -> str:
    for marks, encoding in _MARKS:
        if data.startswith(marks):
            return data.decode(encoding)
    if b"\0" in data.rstrip(b"\0"):
        even, odd = data[::2].count(0), data[1::2].count(0)
        if max(even, odd) > len(data) / 4 and min(even, odd) < len(data) / 50:
            return data.decode("utf-16-be" if even > odd else "utf-16-le")
        return _detect(data)
    with suppress(UnicodeError):
        return data.decode()
    valid = data.decode(errors="ignore")
    strays = len(data) - len(valid.encode())
    if len(valid) - len(valid.encode("ascii", errors="ignore")) >= 2 * strays:
        # UTF-8, to which another program has added a few Windows characters.
        return re.sub("[\udc80-\udcff]", _from_windows, data.decode(errors="surrogateescape"))
    if declared:
        with suppress(LookupError, ValueError):
            codec = codecs.lookup(declared).name
            if not re.search("^utf|escape", codec):  # Python's escapes are no file's encoding.
                # As in browsers, Latin-1 means Windows-1252.
                return data.decode("cp1252" if codec == "iso8859-1" else codec)
    high = _count(data, bytes(range(0x80, 0x100)))
    in_runs = sum(len(run[0]) for run in re.finditer(rb"[\x80-\xff]{4,}", data))
    if 2 * in_runs > high or 2 * high > _count(data, ascii_letters.encode()) + 4:
        return _detect(data)
    # Latin text has its few accents among plain letters, which detectors often misread.
    accents = re.finditer(rb"[\0-\x7f]?[\x80-\xff]{1,20}[\0-\x7f]?", data)
    sample = b" ".join(accent[0] for accent in islice(accents, 2000))
    fits = {page: _fit(sample.decode(page, errors="replace")) for page in _LATIN}
    fits["cp1252"] += 0.5  # By far the most common, so another must be clearly better.
    return data.decode(max(fits, key=fits.__getitem__), errors="replace")


def _count(data: bytes, kinds: bytes) -> int:
    return len(data) - len(data.translate(None, kinds))


def _from_windows(stray: re.Match[str]) -> str:
    return stray[0].encode(errors="surrogateescape").decode("cp1252", errors="replace")


def _fit(text: str) -> float:
    """How many of the characters beyond ASCII make sense where they stand, in one language."""
    letters, signs = [], 0.0
    for before, char, after in zip(f" {text}", text, f"{text[1:]} ", strict=False):
        if char.isascii():
            continue
        if char.isalpha():
            if not (char.isupper() and before.islower()):
                letters.append(char if char == "İ" else char.lower())
        elif char in _JOINERS:
            signs += 1
        elif char.isprintable() and char != "\ufffd" and not (before + after).isalpha():
            signs += 1 if char in _SIGNS else 0.5
    native = max(sum(letter in alphabet for letter in letters) for alphabet in _ALPHABETS)
    return signs + (native + len(letters)) / 2


def _detect(data: bytes) -> str:
    from charset_normalizer import from_bytes

    if (guess := from_bytes(data).best()) is None:
        raise UnicodeError("No encoding fits.")
    return str(guess)
