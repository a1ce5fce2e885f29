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
