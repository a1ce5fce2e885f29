"""Runs the Python blocks of each page of the manual, in order, in an empty folder."""

import json
import re
import sys
import types
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NOT_PYTHON = {
    "console",
    "dockerfile",
    "http",
    "ini",
    "js",
    "json",
    "sh",
    "sql",
    "text",
    "toml",
    "yaml",
}


def pages():
    for path in PAGES:
        text = path.read_text(encoding="utf-8")
        marks = [pytest.mark.real] if "<!-- test: real -->" in text else []
        if "```python" in text:
            yield pytest.param(path, id=f"{path.parent.name}/{path.name}", marks=marks)


@pytest.fixture
def run_block(tmp_path, monkeypatch):
    """Runs an example, and the tests that it defines, after the earlier ones of its page."""
    page = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", page)
    monkeypatch.chdir(tmp_path)

    def run(code, filename):
        exec(compile(code, filename, "exec"), vars(page))
        for name in re.findall(r"^def (test_\w+)\(\)", code, re.MULTILINE):
            getattr(page, name)()

    return run


def released_pages():
    """Without those whose examples are still the same, since the current page's test runs them."""
    current = [BLOCK.findall(path.read_text(encoding="utf-8")) for path in PAGES]
    for path in sorted(ROOT.glob("tests/fixtures/released/*/manual.json")):
        for name, blocks in json.loads(path.read_text()).items():
            if blocks not in current:
                yield pytest.param(blocks, id=f"{path.parent.name}-{name}")


@pytest.mark.parametrize("blocks", list(released_pages()))
def test_every_example_of_a_released_manual_still_runs(blocks, run_block):
    for block in blocks:
        run_block(block, "released")


@pytest.mark.parametrize("path", list(pages()))
def test_every_example_runs(path, run_block, capsys):
    text = path.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        run_block("\n" * text.count("\n", 0, block.start(1)) + block[1], path)
        if path.name == "tutorial.md":  # There, a comment on a `print` is its output.
            promised = re.findall(r"^print\(.*\)  # (.*)", block[1], re.MULTILINE)
            assert set(promised) <= set(capsys.readouterr().out.splitlines())


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_no_python_block_escapes_being_run(path):
    text = path.read_text(encoding="utf-8")
    run = [block[1] for block in BLOCK.finditer(text)]
    for token in MarkdownIt().parse(text):
        if token.type in ("fence", "code_block") and token.content not in run:
            where = f"The block at line {token.map[0] + 1}"
            assert token.info in NOT_PYTHON, f"{where} needs a plain ```python, or its language."
            assert not re.search(r"^(>>> |import rath|from rath)", token.content, re.M), where


def test_the_readme_links_to_every_guide_and_to_nothing_missing():
    links = set(re.findall(r"\]\((docs/[^)#]+)", (ROOT / "README.md").read_text(encoding="utf-8")))
    folders = ("tutorial", "guides", "explanation")
    pages = {str(path.relative_to(ROOT)) for path in PAGES if path.parent.name in folders}
    assert pages - links == set()
    assert [link for link in links if not (ROOT / link).exists()] == []
