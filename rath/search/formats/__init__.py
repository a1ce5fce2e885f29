"""Each kind of document as a run of headings and text."""

from collections.abc import Callable, Iterable

from rath.search.formats.html import html
from rath.search.formats.office import office
from rath.search.formats.pdf import pdf
from rath.search.formats.text import markdown, plain, separated
from rath.search.pieces import Block

READERS: dict[str, Callable[[bytes, str], Iterable[Block]]] = {
    **dict.fromkeys((".md", ".markdown", ".mdx"), markdown),
    **dict.fromkeys((".txt", ".text", ".rst"), plain),
    **dict.fromkeys((".csv", ".tsv"), separated),
    **dict.fromkeys((".html", ".htm", ".xhtml"), html),
    **dict.fromkeys((".docx", ".docm", ".xlsx", ".xlsm", ".pptx", ".pptm"), office),
    ".pdf": pdf,
}
_SAVE_AS = {
    **dict.fromkeys(("doc", "odt", "rtf", "pages"), ".docx or .pdf"),
    **dict.fromkeys(("xls", "xlsb", "ods", "numbers"), ".xlsx or .csv"),
    **dict.fromkeys(("ppt", "odp"), ".pptx or .pdf"),
}


def not_read(name: str) -> str:
    """Why a file with no reader is left out, as a sentence that follows its name."""
    better = _SAVE_AS.get(name.rpartition(".")[2].lower())
    return "is in a format that is not read." + (f" Save it as {better}." if better else "")
