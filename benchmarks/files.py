"""Reading files: how quickly one past a limit is refused, and how indexing grows.

    python benchmarks/files.py

Run it in a checkout, with the `dev` extra. It exits with 1 if a refusal takes over 2 s of CPU or
500 MB, or if ten times the documents take over 12 times as long to index.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import rath

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support.documents import SAVED, pdf, word
from tests.support.example_files import SPACE, table, with_sheet, zipped

# Each is read in a process of its own, whose peak memory is then that of one refusal.
READ = """
import sys, time
from pathlib import Path
from rath.errors import DataError
from rath.routing import read_examples
from rath.search.documents import read_passages
path, began = Path(sys.argv[2]), time.process_time()
try:
    read_examples(path) if sys.argv[1] == "examples" else read_passages(path, path.name)
except DataError as error:
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(time.process_time() - began, int(peak) // 1000, error)
"""


def sheet(rows: str) -> bytes:
    return with_sheet(f"<worksheet {SPACE}><sheetData>{rows}</sheetData></worksheet>")


def far(row: int, column: str) -> str:
    return f'<row r="{row}"><c r="{column}{row}"><v>1</v></c></row>'


TOO_LARGE = {
    ("examples", "bytes.csv"): lambda: "a" * 21 * 2**20,
    ("examples", "cells.csv"): lambda: "a,b\n" * 5_000_000,
    ("examples", "cell.csv"): lambda: "text,label\n" + "a" * 20_000_000,
    ("examples", "cells.json"): lambda: "[" + "[]," * 6_000_000 + "[]]",
    ("examples", "deep.json"): lambda: "[" * 1_000_000,
    ("examples", "lines.yml"): lambda: "nlu:\n" + "- a\n" * 5_000_000,
    ("examples", "deep.yml"): lambda: "nlu:\n" + "- " * 5_000_000,
    ("examples", "bomb.zip"): lambda: zipped({"agent.json": " " * 200 * 2**20}),
    ("examples", "cells.xlsx"): lambda: sheet(f"<row>{'<c><v>1</v></c>' * 30}</row>" * 100_000),
    ("examples", "wide.xlsx"): lambda: sheet("".join(far(n, "XFD") for n in range(1, 999))),
    ("examples", "tall.xlsx"): lambda: sheet(far(10**9, "A")),
    ("documents", "bytes.txt"): lambda: "a" * 51 * 2**20,
    ("documents", "cells.csv"): lambda: "a,b\n" * 12_000_000,
    ("documents", "cells.md"): lambda: "|a|b|\n|-|-|\n" + "|a|b|\n" * 8_000_000,
    ("documents", "cells.html"): lambda: "<table>" + "<td>a" * 10_000_000,
    ("documents", "spans.html"): lambda: "<table>" + "<tr><td colspan=9999>a" * 1000,
    ("documents", "bomb.docx"): lambda: word([(0, " " * 200 * 2**20)]),
    ("documents", "tags.xlsx"): lambda: sheet("<row/>" * 8_000_000),
    ("documents", "far.xlsx"): lambda: sheet(far(1, "A") + far(10**6, "C")),
    ("documents", "bomb.pdf"): lambda: pdf([(0, " " * 2**20)], pages=200),
    ("documents", "pages.pdf"): lambda: pdf([(0, "a")], pages=5001),
}


def refusals(scratch: Path) -> bool:
    passed = True
    for (reader, name), make in TOO_LARGE.items():
        content = make()
        (scratch / name).write_bytes(content.encode() if isinstance(content, str) else content)
        said = subprocess.check_output([sys.executable, "-c", READ, reader, scratch / name])
        seconds, megabytes, message = said.decode().split(" ", 2)
        print(f"{reader:9} {float(seconds):4.1f} s {megabytes:>4} MB  {message.strip()[-90:]}")
        passed &= float(seconds) <= 2 and int(megabytes) <= 500
    return passed


def index_seconds(folder: Path, copies: int, rows: int) -> float:
    """Keywords alone, since embedding costs the same for each passage and would hide the rest."""
    cells = [(f"Item {n}", f"note {n * 7}") for n in range(rows)]
    files = {path.name: path.read_bytes() for path in SAVED.glob("plans.*")} | {
        "a.md": "".join(f"# {a}\n\nThe {b} applies.\n\n" for a, b in cells).encode(),
        "a.html": ("<table>" + "".join(f"<tr><td>{a}<td>{b}" for a, b in cells)).encode(),
        "a.csv": table(cells).encode(),
        "a.docx": word([(0, f"{a}: {b}") for a, b in cells]),
    }
    for copy in range(copies):
        (folder / str(copy)).mkdir(parents=True)
        for name, data in files.items():
            (folder / str(copy) / name).write_bytes(data)
    search = rath.FileSearch(folder, encoder=None, index_dir=folder / ".index", progress=False)
    began = time.process_time()
    assert search.index() == ()
    return time.process_time() - began


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        passed = refusals(scratch := Path(name))
        index_seconds(scratch / "imports", 1, 1)
        for label, small, large in (
            ("200 and 2,000 files", (25, 100), (250, 100)),
            ("files of 5,000 and 50,000 rows", (1, 5000), (1, 50_000)),
        ):
            once, tenfold = (index_seconds(scratch / str(size), *size) for size in (small, large))
            print(f"{label}: {once:.1f} s and {tenfold:.1f} s, {tenfold / once:.1f} times")
            passed &= tenfold <= 12 * once
    sys.exit(not passed)
