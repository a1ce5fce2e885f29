"""The text in a file's bytes, whichever usual encoding it was saved in."""

from rath.errors import DataError

# With all its encodings to choose from, chardet takes a lone € or ½ for a letter of a rare one.
_USUAL = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"),
    *("utf-32", "utf-32-le", "utf-32-be", "mac-roman", "cp850", "cp866", "iso8859-2", "koi8-r"),
    *(f"cp{page}" for page in (*range(1250, 1259), 874, 932, 949)),
    *("gb18030", "big5hkscs", "euc_jis_2004"),
)
# These would make a short file look binary: databases' separators, DOS's end mark, and colours.
_TEXT_CONTROLS = bytes.maketrans(b"\x01\x1f\x1a\x1b", b"    ")


def decode_text(data: bytes, name: str, declared: str | None = None) -> str:
    """The text, without byte-order marks and NULs. Line ends are left as they are.

    Args:
        data: The whole file.
        name: What an error calls the file.
        declared: The encoding that the file's markup claims, which may be an unusual one.

    Raises:
        DataError: The bytes are not text, or their encoding cannot be told.
    """
    import chardet
    from chardet.registry import lookup_encoding

    encoding = chardet.detect(
        data.translate(_TEXT_CONTROLS),
        max_bytes=len(data) + 1,
        prefer_superset=True,
        include_encodings=[*_USUAL, lookup_encoding(declared or "") or "utf-8"],
        no_match_encoding=None,
    )["encoding"]
    try:
        text = data.decode(encoding) if encoding else None
    except UnicodeError:
        text = None
    if text is None:
        raise DataError(f"{name} is not text in a known encoding. Save it as UTF-8.")
    # Files that were joined have a mark in the middle too.
    return text.replace("\ufeff", "").replace("\0", "").rstrip("\x1a")
