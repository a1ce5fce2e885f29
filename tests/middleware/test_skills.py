import json
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rath
from rath.testing import call, scripted

TEXT = """---
name: refunds
description: Refund an order. Use for café bills too.
license: MIT
metadata:
  version: 1.0
---

# Refunds

Ask for the receipt.

---

See references/limits.md.
"""
BODY = TEXT.split("---\n", 2)[2].strip()
SECRET = "made-up secret"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.fixture
def root(tmp_path):
    write(tmp_path / "skills/refunds/SKILL.md", TEXT)
    write(tmp_path / "skills/refunds/references/limits.md", "Up to 50 euros.")
    write(tmp_path / "outside/secret.txt", SECRET)
    return tmp_path / "skills"


def answer(skills, reply):
    """The message in which the model gets the result of a call."""
    model = scripted(reply, "Done.")
    rath.Agent(tools=[skills]).run("Hi", provider=model)
    return model.client.requests[-1].messages[-1]


def read(root, path, **more):
    return answer(rath.Skills(root), call("read_skill_file", skill="refunds", path=path, **more))


def test_the_model_gets_descriptions_then_instructions_then_files(root):
    model = scripted(
        call("load_skill", name="refunds"),
        call("read_skill_file", skill="refunds", path="references/limits.md"),
        "Done.",
    )
    rath.Agent("Be brief.", tools=[rath.Skills(root)]).run("Hi", provider=model)
    first, second, third = model.client.requests
    _, catalog, _ = (message.content for message in first.messages)
    assert catalog.endswith("\n- refunds: Refund an order. Use for café bills too.")
    assert "receipt" not in catalog
    loaded = second.messages[-1].content
    assert loaded.startswith(BODY) and loaded.endswith("]\nreferences/limits.md")
    assert third.messages[-1].content == "Up to 50 euros."
    assert first.tools == third.tools


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("skill.md", TEXT),
        ("Skill.MD", TEXT.replace(": ", ":\xa0")),
        ("SKILL.md", TEXT.encode("utf-8-sig")),
        ("SKILL.md", TEXT.replace("\n", "\r\n").encode("utf-16")),
        ("SKILL.md", TEXT.replace("\n", "\r\n").encode("cp1252")),
        ("SKILL.md", TEXT.replace("\n", "\r")),
        ("SKILL.md", "\n \n" + TEXT.replace("---\n", "---  \n", 2)),
        ("SKILL.md", TEXT.replace("name:", "Name:").replace("description:", "Description:")),
        ("SKILL.md", TEXT.replace("description:", "description: >\n ").replace(" Use", "\n  Use")),
        ("SKILL.md", TEXT.replace("license: MIT", "license: See: Bob's\n  file: LICENSE")),
    ],
    ids=range(10),
)
def test_a_file_as_people_save_it_gives_the_same_skill(tmp_path, name, content):
    write(tmp_path / "refunds" / name, content)
    [skill] = rath.Skills(tmp_path).skills.values()
    assert (skill.name, skill.instructions) == ("refunds", BODY)
    assert skill.description == "Refund an order. Use for café bills too."


@pytest.mark.parametrize("value", ["Use when: it's late", "yes", "1.10", "Use for these:"])
def test_a_description_stays_the_text_that_was_written(tmp_path, value):
    write(tmp_path / "7/SKILL.md", f"---\nname: 7\ndescription: {value}\n---")
    assert rath.Skills(tmp_path).skills["7"].description == value


def front(lines):
    return f"---\n{lines}\n---\nBody"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "must begin with frontmatter"),
        ("# Title\n" + TEXT, "must begin with frontmatter"),
        ("---\nname: bad\ndescription: x\n", "must begin with frontmatter"),
        (front("- a"), "must have the lines name: and description:"),
        (front("name: bad"), "has no description"),
        (front("description: x"), "has no name"),
        (front("name: bad\ndescription: [a, b]"), "description must be text"),
        (front("name: bad\ndescription: 'open"), "not valid YAML at line 4"),
        (front("name: bad\ndescription: a\x07b" + " word" * 40), "character|not text"),
        (front('name: bad\ndescription: "\\UFFFFFFFF"'), "character that YAML does not allow"),
        (front("name: bad\ndescription: " + "x" * 1025), "1,025 characters, and may have 1,024"),
        (front("name: bad\ndescription: x\ncompatibility: " + "x" * 501), "may have 500"),
        (front("name: " + "x" * 65 + "\ndescription: x"), "may have 64"),
        *((front(f"name: {n}\ndescription: x"), "lowercase") for n in ("Bad", "-a", "a--b", "a/b")),
        (front("a: " + "[" * 900), "nested too deeply"),
        (front("a: " + "x" * 20_000), "frontmatter is over 16,000"),
        (TEXT + "word " * 20_000, "may have 80,000"),
        (bytes(range(256)) * 4, "not text"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_skill_is_an_error_that_names_its_file(root, content, message):
    write(root / "bad/SKILL.md", content)
    with pytest.raises(rath.ConfigError, match=message) as caught:
        rath.Skills(root)
    assert str(root / "bad/SKILL.md") in str(caught.value)


def test_a_wrong_folder_is_an_error_that_names_it(root):
    for wrong, message in (
        (root / "missing", "missing: No such file"),
        (root / "refunds/SKILL.md", "SKILL.md: Not a directory"),
        (root / "refunds/references", "There is no skill in .*references"),
        (None, "needs the path of a folder"),
    ):
        with pytest.raises(rath.ConfigError, match=message):
            rath.Skills(wrong)
    write(root / "copy/SKILL.md", TEXT)
    with pytest.raises(rath.ConfigError, match=r"Two skills are named 'refunds': .*copy"):
        rath.Skills(root)


def test_skills_are_found_in_subfolders_and_what_is_left_out_is_logged(root, caplog):
    for folder, name in (("team/hr/leave", "leave"), ("pay-main", "pay"), (".git/x", "x")):
        write(root / folder / "SKILL.md", TEXT.replace("refunds", name))
    write(root / "notes/SKILL.md.txt", TEXT)
    (root / "loop").symlink_to(root)
    assert list(rath.Skills(root, root / "refunds").skills) == ["leave", "pay", "refunds"]
    assert "notes is left out" in caplog.text and "named 'pay', which is not" in caplog.text


def test_a_skill_outside_the_folder_is_used_only_if_it_is_passed_too(root, caplog):
    write(root.parent / "outside/SKILL.md", TEXT.replace("refunds", "outside"))
    (root / "linked").symlink_to(root.parent / "outside")
    assert list(rath.Skills(root).skills) == ["refunds"]
    assert "linked is left out" in caplog.text
    assert list(rath.Skills(root, root / "linked").skills) == ["outside", "refunds"]
    (root / "other").mkdir()
    (root / "other/SKILL.md").symlink_to(root.parent / "outside/SKILL.md")
    with pytest.raises(rath.ConfigError, match=r"other/SKILL\.md .* inside the skill's folder"):
        rath.Skills(root)


def test_nothing_outside_the_skill_and_nothing_hidden_is_read_or_listed(root):
    skill, outside = root / "refunds", root.parent / "outside"
    for path in (skill / ".env", skill / ".git/config", root / "refunds2/x", root / "beside.md"):
        write(path, SECRET)
    links = {"file": outside / "secret.txt", "dir": outside, "env": ".env", "up": "..", "me": "me"}
    for name, target in links.items():
        (skill / name).symlink_to(target)
    (skill / "limits").symlink_to("references/limits.md")
    os.mkfifo(skill / "pipe")
    for path in (
        *("../../outside/secret.txt", "..\\..\\outside\\secret.txt", str(outside / "secret.txt")),
        *("file", "dir/secret.txt", "dir/../outside/secret.txt", "up/beside.md", "../refunds2/x"),
        *(".env", "env", ".git/config", "references/../.env", "me", "pipe", "", "references"),
        *("a\0b", "x" * 5000, "missing.md"),
    ):
        result = read(root, path)
        assert result.is_error and SECRET not in result.content, path
        assert str(root) not in result.content and "Error:" not in result.content, path
    loaded = answer(rath.Skills(root), call("load_skill", name="refunds")).content
    assert loaded.endswith("]\nlimits\nreferences/limits.md")
    for path in ("limits", "./references/limits.md", "references\\limits.md"):
        assert read(root, path).content == "Up to 50 euros."


def test_a_link_that_is_put_in_later_leads_nowhere(root, monkeypatch):
    skills, references = rath.Skills(root), root / "refunds/references"
    write(root.parent / "outside/limits.md", SECRET)
    realpath = os.path.realpath

    def swap_after_the_check(path, **options):
        resolved = realpath(path, **options)
        if Path(path) == references / "limits.md":
            references.rename(root / "old")
            references.symlink_to(root.parent / "outside")
        return resolved

    monkeypatch.setattr(os.path, "realpath", swap_after_the_check)
    result = answer(skills, call("read_skill_file", skill="refunds", path="references/limits.md"))
    assert references.is_symlink() and result.is_error and SECRET not in result.content


def test_a_script_is_read_and_never_run(root):
    script = f"#!/bin/sh\ntouch {root}/ran\n"
    write(root / "refunds/scripts/go.sh", script)
    (root / "refunds/scripts/go.sh").chmod(0o755)
    assert read(root, "scripts/go.sh").content == script and not (root / "ran").exists()


def test_a_long_file_comes_in_pages_and_other_files_as_what_they_are(root):
    text = "".join(f"line {n}\n" for n in range(10_000))
    files = {"long": text, "a.png": PNG, "a.pdf": "%PDF-1.4", "bin": bytes(range(256)), "empty": ""}
    for name, content in (files | {"huge": bytes(11 << 20)}).items():
        write(root / "refunds" / name, content)
    start, note = read(root, "long").content.rsplit("\n", 1)
    assert note == f"[The file has {len(text)} characters. Go on at offset=80000.]"
    assert start + read(root, "long", offset=80_000).content == text
    assert read(root, "long", offset=-1).is_error
    assert type(read(root, "a.png").parts[1]) is rath.Image
    assert type(read(root, "a.pdf").parts[1]) is rath.File
    assert read(root, "empty").content == "[The file is empty.]"
    assert "is not text" in read(root, "bin").content
    assert "over the limit of 10 MiB" in read(root, "huge").content


def test_an_unknown_skill_is_an_error_for_the_model(root):
    result = answer(rath.Skills(root, prefix="hr_"), call("hr_load_skill", name="../outside"))
    assert json.loads(result.content) == {
        "error": "There is no skill '../outside'. There are: refunds."
    }


PIECES = ["---", "\n", "name: a", "description:", " b", ": ", *"'\"[]{}&*!|>#\t\\?-", "  "]


@settings(max_examples=80)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_any_frontmatter_gives_a_skill_or_a_config_error(tmp_path, lines):
    write(tmp_path / "a/SKILL.md", front(f"name: a\ndescription: b\n{lines}"))
    try:
        assert rath.Skills(tmp_path).skills.popitem()[1].description
    except rath.ConfigError as error:
        assert "SKILL.md" in str(error)
