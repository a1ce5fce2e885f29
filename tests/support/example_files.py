"""Files of examples, in each format that `read_examples` takes."""

import csv
import io
import json
import zipfile

import openpyxl

PAIRS = [
    ("Hello, where is my café order?", "billing"),
    ("reset my password", "tech_support"),
    ('He said "no" to a refund', "billing"),
    ("tell me a joke", None),
]
HEAD = ["text", "label"]
SPACE = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'


def table(rows=PAIRS, head=HEAD, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([head, *rows] if head else rows)
    return out.getvalue()


def lines(pairs=PAIRS):
    return "".join(json.dumps(dict(zip(HEAD, pair, strict=True))) + "\n" for pair in pairs)


def workbook(edit=lambda book: None, **sheets):
    book, out = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    edit(book)
    book.save(out)
    return out.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(parts, compression=zipfile.ZIP_DEFLATED):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", compression, compresslevel=1) as archive:
        for name, markup in parts.items():
            archive.writestr(name, markup)
    return out.getvalue()


def with_sheet(markup, compression=zipfile.ZIP_DEFLATED):
    parts = unzipped(workbook(A=[HEAD])) | {"xl/worksheets/sheet1.xml": markup}
    return zipped(parts, compression)


def as_excel_saves_it():
    """The parts of a workbook of `PAIRS` whose cells point into a table of shared strings."""
    cells = [cell or "" for row in (HEAD, *PAIRS) for cell in row]
    strings = "".join(f"<si><t>{text}</t></si>" for text in cells).replace(
        "<t>reset my password</t>",  # In two runs, with an escape and a phonetic guide.
        "<r><rPr><b/></rPr><t>reset</t></r><r><t>_x0020_my password</t></r>"
        "<rPh sb='0' eb='1'><t>?</t></rPh>",
    )
    rows = "".join(
        f'<row r="{n + 1}"><c r="A{n + 1}" t="s"><v>{2 * n}</v></c>'
        f'<c r="B{n + 1}" t="s"><v>{2 * n + 1}</v></c></row>'
        for n in range(len(cells) // 2)
    )
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    listed = f'<Override PartName="/xl/strings.xml" ContentType="{kind}"/><Override'.encode()
    parts = unzipped(with_sheet(f"<worksheet {SPACE}><sheetData>{rows}</sheetData></worksheet>"))
    return parts | {
        "[Content_Types].xml": parts["[Content_Types].xml"].replace(b"<Override", listed, 1),
        "xl/strings.xml": f"<sst {SPACE}>{strings}</sst>".encode(),
    }
