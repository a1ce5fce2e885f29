"""Decoding a file's bytes, whichever common encoding it was saved in."""

import re

from rath.errors import DataError

# With all its encodings to choose from, chardet takes a lone € or ½ for a letter of a rare one.
# Without ISO-8859-1, it takes a lone é for DOS text.
_USUAL = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"),
    *("utf-32", "utf-32-le", "utf-32-be", "mac-roman", "cp850", "cp866", "iso8859-2", "koi8-r"),
    *(f"cp{page}" for page in (*range(1250, 1259), 874, 932, 949)),
    *("gb18030", "big5hkscs", "euc_jis_2004", "iso8859-1"),
)
# These control bytes would make a short file look binary: the field separators of database exports,
# DOS's end-of-file mark, and ANSI colour codes.
_TEXT_CONTROLS = bytes.maketrans(b"\x01\x1f\x1a\x1b", b"    ")
# chardet scores only the start of a file, so long stretches of ASCII are shortened. Otherwise it
# would never reach the lines that reveal the encoding.
_PLAIN = re.compile(rb"(?<![\0-\x7f])[\0-\x7f]{104,}")
# chardet reads this much. If it is UTF-8 and the rest is not, the file is refused, not garbled.
_SAMPLE_BYTES = 1000
_LEAST_CONFIDENCE = 0.02
# How far another code page must outscore Windows-1252, by far the commonest, to be trusted.
_CLEAR_LEAD = 1.25


def decode_text(data: bytes, name: str, declared: str | None = None) -> str:
    """Decode a file, and drop byte-order marks and NULs. Line endings are left as they are.

    Args:
        data: The whole file.
        name: What an error calls the file.
        declared: The encoding that the file's markup claims, which may be an unusual one.

    Raises:
        DataError: The bytes are not text, or their encoding cannot be told.
    """
    import chardet
    from chardet.registry import lookup_encoding

    sample = (data if declared else _PLAIN.sub(_ends, data)).translate(_TEXT_CONTROLS)
    best, *others = chardet.detect_all(
        sample,
        ignore_threshold=True,
        max_bytes=len(data) + 1 if declared else _SAMPLE_BYTES,
        prefer_superset=True,
        include_encodings=[*_USUAL, lookup_encoding(declared or "") or "utf-8"],
        no_match_encoding=None,
    )
    unknown = f"{name} is not text in one known encoding. Save it as UTF-8."
    if best["encoding"] is None or best["confidence"] < _LEAST_CONFIDENCE:
        raise DataError(unknown)
    try:
        text = data.decode(best["encoding"])
    except UnicodeError:
        raise DataError(unknown) from None
    close = [o["encoding"] for o in others if o["confidence"] * _CLEAR_LEAD > best["confidence"]]
    if "Windows-1252" in close and text != data.decode("cp1252", "replace"):
        raise DataError(f"{name} may be in {best['encoding']} or Windows-1252. Save it as UTF-8.")
    # Concatenated files have a byte-order mark in the middle too.
    return text.replace("\ufeff", "").replace("\0", "").rstrip("\x1a")


def _ends(stretch: re.Match[bytes]) -> bytes:
    plain = stretch[0]
    return plain[:50] + plain[-50 - len(plain) % 4 :]  # Keep UTF-16 and UTF-32 aligned.
