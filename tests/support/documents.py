"""Folders of documents for file search."""

import io
import zipfile
from pathlib import Path

from pypdf import PdfWriter
from pypdf.generic import DictionaryObject, NameObject, StreamObject

import rath

SAVED = Path(__file__).parent.parent / "fixtures" / "documents"
LINES = [(1, "Leave"), (2, "Vacation"), (0, "Days carry over."), (2, "Parents"), (0, "16 weeks.")]
HTML = """<!doctype html><title>Leave</title><style>p {color: zebra}</style>
<nav><h2>Menu</h2>zebra</nav><h1>Leave</h1><h2>Vacation</h2><p>Days
 <b>car</b>ry&nbsp;over.<script>zebra()</script><H2>Parents</H2><p>16 weeks."""


def word(lines):
    body = "".join(
        f'<w:p><w:pPr><w:pStyle w:val="{f"H{level}" if level else "Normal"}"/></w:pPr>'
        f"<w:r><w:t>{text}</w:t></w:r></w:p>"
        for level, text in lines
    )
    space = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    styles = "".join(
        f'<w:style w:type="paragraph" w:styleId="H{n}"><w:name w:val="heading {n}"/></w:style>'
        for n in (1, 2)
    )
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        document = f'<w:document xmlns:w="{space}"><w:body>{body}</w:body></w:document>'
        archive.writestr("word/document.xml", document)
        archive.writestr("word/styles.xml", f'<w:styles xmlns:w="{space}">{styles}</w:styles>')
    return file.getvalue()


def pdf(lines, password=None, pages=1):
    drawing = "\n".join(
        f"BT /F {(10, 20, 14)[level]} Tf 50 {750 - 30 * row} Td ({text}) Tj ET"
        for row, (level, text) in enumerate(lines)
    )
    return drawn_pdf(drawing, password, pages)


def drawn_pdf(drawing, password=None, pages=1):
    def names(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer = PdfWriter()
    page = writer.add_blank_page(600, 800)
    font = names(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    page[NameObject("/Resources")] = names(Font=names(F=font))
    stream = StreamObject()
    stream.set_data(drawing.encode())
    page.replace_contents(stream.flate_encode())
    for _ in range(pages - 1):
        writer.add_page(page)
    if password is not None:
        writer.encrypt(password, "owner")
    writer.write(file := io.BytesIO())
    return file.getvalue()


DOCUMENTS = {
    "tight.md": "#Leave\n\n##Vacation\nDays carry over.\n\n##Parents\n16 weeks.",
    "a.rst": "=====\nLeave\n=====\n\nVacation\n---\nDays carry over.\n\nParents\n---\n16 weeks.",
    "log.md": "# Leave\n## Vacation\nDays carry over.\n\x1b[32m## Parents\x1b[0m\n16 weeks.",
    "a.HTML": HTML,
    "a.docx": word(LINES),
    "a.pdf": pdf(LINES),
    "no-copying.pdf": pdf(LINES, password=""),
}


def search_over(folder, files, **options):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return rath.FileSearch(folder, **options)
