"""A Path of Building 2 export as people save or paste it, read into a tree of elements."""

import base64
import re
import zlib
from urllib.parse import unquote
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from rath._base.text import decode_text
from rath.errors import DataError

MAX_BYTES = 8 * 2**20
MAX_CODE_CHARS = 2**20
MAX_DEPTH = 32
MAX_ELEMENTS = 200_000

_LINK = re.compile(r"<?(?:[a-z][a-z0-9]{1,9}://|(?:[\w-]{1,63}\.){1,4}[a-z]{2,12}/)", re.IGNORECASE)
_ENCODING = re.compile(r"""\A(<\?xml[^>]{0,50}?encoding\s*=\s*["'])([\w.-]+)""")
_FENCE = re.compile(r"\A```(?:[a-z]{0,10}[\r\n])?")
_COPY_AGAIN = "Copy the whole code again from Path of Building's Import/Export Build tab."


def refuse_link(text: str) -> None:
    """Raise `DataError` if the text starts with a web address."""
    if _LINK.match(text):
        raise DataError(
            "This is a link, and links are never fetched. "
            "Open it, and save the share code that the page shows in a file."
        )


def xml_of(source: str | bytes) -> str:
    """The XML that a file or a share code holds. If it declares an encoding, that is UTF-8."""
    if len(source) > MAX_BYTES:
        raise DataError(f"The export is over the limit of {MAX_BYTES >> 20} MiB.")
    text = _text(source)
    bare = _FENCE.sub("", text).strip("`\"'\u201c\u201d \t\r\n\x1a")
    if not bare:
        raise DataError("The export is empty. Give a build's XML or its share code.")
    refuse_link(bare)
    if not bare.startswith("<"):
        text = _text(_inflate(bare))
    elif not text.startswith("<"):
        text = bare
    return _ENCODING.sub(lambda m: m[0] if m[2].lower() == "utf-8" else f"{m[1]}UTF-8", text)


def _text(source: str | bytes) -> str:
    if isinstance(source, bytes):
        declared = re.match(_ENCODING.pattern.encode(), source)
        source = decode_text(source, "The export", declared[2].decode() if declared else None)
    return source.lstrip("\ufeff \t\r\n")


def _inflate(code: str) -> bytes:
    code = re.sub("[\\s\u00ad\u200b-\u200d\ufeff]+", "", code)
    if len(code) > MAX_CODE_CHARS:
        raise DataError(f"The share code is over the limit of {MAX_CODE_CHARS:,} characters.")
    code = unquote(code).rstrip("=")
    if stray := re.search(r"[^A-Za-z0-9+/_-]", code):
        raise DataError(
            f"This is not XML, and a share code cannot hold {stray[0]!r}. "
            "Give the XML or the code alone, with no text around it."
        )
    code = code.replace("-", "+").replace("_", "/")  # Either alphabet of base64 is taken.
    inflater = zlib.decompressobj()
    try:
        xml = inflater.decompress(base64.b64decode(code + "=" * (-len(code) % 4)), MAX_BYTES + 1)
    except (ValueError, zlib.error):
        raise DataError(f"This is neither XML nor a whole share code. {_COPY_AGAIN}") from None
    if len(xml) > MAX_BYTES:
        raise DataError(f"The share code inflates to over the limit of {MAX_BYTES >> 20} MiB.")
    if not inflater.eof:
        raise DataError(f"The share code is cut short. {_COPY_AGAIN}")
    if inflater.unused_data:
        raise DataError("More text follows the share code. Give one code alone.")
    return xml


def parse_xml(xml: bytes) -> tuple[Element, dict[Element, int]]:
    """The root, and the offset at which each element starts."""
    parser, builder = expat.ParserCreate("utf-8"), TreeBuilder()
    offsets: dict[Element, int] = {}
    depth = 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        depth += 1
        if depth == 1 and tag != "PathOfBuilding2":
            what = "a build for Path of Exile 1" if tag == "PathOfBuilding" else "not a build"
            raise DataError(
                f"The root is <{tag[:40]}>, so this is {what}. "
                "Give an export of Path of Building 2, whose root is <PathOfBuilding2>."
            )
        if depth > MAX_DEPTH:
            raise DataError(f"The XML is nested over the limit of {MAX_DEPTH} deep.")
        if len(offsets) >= MAX_ELEMENTS:
            raise DataError(f"The XML is over the limit of {MAX_ELEMENTS:,} elements.")
        offsets[builder.start(tag, attributes)] = parser.CurrentByteIndex

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    def doctype(*_: object) -> None:
        raise DataError("The XML has a DOCTYPE, which can define entities. Remove it.")

    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = builder.data, doctype
    try:
        parser.Parse(xml, True)
    except expat.ExpatError as error:
        raise DataError(f"The XML is broken ({error}). Export the build again.") from None
    return builder.close(), offsets
