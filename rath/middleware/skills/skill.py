"""Finding the skills in a folder, and reading a SKILL.md (agentskills.io/specification)."""

from __future__ import annotations

import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import yaml

from rath._base.text import decode_text
from rath.errors import ConfigError, DataError
from rath.middleware.skills.folder import Folder, is_skipped

log = logging.getLogger("rath.skills")

MAX_PAGE_CHARS = 80_000  # With the list of a skill's files, this fits one tool result.
_MAX_FRONTMATTER_CHARS = 16_000
_MAX_NAME, _MAX_DESCRIPTION, _MAX_COMPATIBILITY = 64, 1024, 500
_MAX_DEPTH = 4
_NAME = re.compile(r"[^\W_]+(-[^\W_]+)*")
_FENCE = re.compile(r"^---[ \t]*$", re.MULTILINE)
# A field whose value has no quotes, with the indented lines that continue it.
_PLAIN = re.compile(r"""^([\w-]+:)[ \t]+([^\s"'|>\[{].*(?:\n[ \t]+\S.*)*)""", re.MULTILINE)


@attrs.frozen
class Skill:
    """The contents of one SKILL.md.

    Attributes:
        name: The name by which the model loads it.
        description: What it does, and when to use it.
        instructions: The Markdown after the frontmatter.
        compatibility: What it needs of its environment, or an empty string.
        path: The path of its SKILL.md.
    """

    name: str
    description: str
    instructions: str = attrs.field(repr=False)
    compatibility: str
    path: Path


def find_skills(given: Path) -> list[Skill]:
    """The skills in a folder and its subfolders, or the one skill that the folder is.

    Raises:
        ConfigError: There is none, or one cannot be read or breaks the specification.
    """
    root = Path(os.path.realpath(given))
    if not (files := list(_skill_files(root, root, _MAX_DEPTH))):
        raise ConfigError(
            f"There is no skill in {given}. A skill is a folder that has a file named SKILL.md."
        )
    skills = []
    for path in dict.fromkeys(files):
        try:
            skills.append(_parse(Folder(path.parent).read(path.name), path))
        except DataError as error:
            raise ConfigError(f"The skill {path} cannot be used. {error}") from None
    return skills


def _skill_files(folder: Path, root: Path, depth: int) -> Iterator[Path]:
    try:
        names = sorted(name for name in os.listdir(folder) if not is_skipped(name))
    except OSError as error:
        raise ConfigError(f"Cannot list the folder of skills {folder}: {error.strerror}.") from None
    if own := [name for name in names if name.lower() == "skill.md"]:
        if own[1:]:
            raise ConfigError(f"{folder} has both {own[0]} and {own[1]}. Remove one.")
        yield folder / own[0]
        return
    for path in (folder / name for name in names if depth and os.path.isdir(folder / name)):
        if not (real := Path(os.path.realpath(path))).is_relative_to(root):
            log.warning(
                "%s is left out: it is a link to %s, outside the folder of skills. To use it, "
                "pass it too, as in Skills(folder, link).",
                *(path, real),
            )
        elif not path.is_symlink():  # What a link leads to is found under its own name.
            yield from (found := list(_skill_files(path, root, depth - 1)))
            if not found and folder == root:
                log.warning("%s is left out: it has no file named SKILL.md.", path)


def _parse(data: bytes, path: Path) -> Skill:
    text = re.sub(r"\r\n?", "\n", decode_text(data, "It")).strip()
    before, *parts = _FENCE.split(text, maxsplit=2)
    if before or len(parts) < 2:
        raise DataError(
            "It must begin with frontmatter: a line ---, then name: and description:, and then "
            "another line ---."
        )
    fields, body = _fields(parts[0]), parts[1].strip()
    name = unicodedata.normalize("NFKC", _field(fields, "name", _MAX_NAME))
    if not _NAME.fullmatch(name) or name != name.lower():
        raise DataError(
            f"Its name {name!r} may have only lowercase letters and digits, with single hyphens "
            "between them."
        )
    description = _field(fields, "description", _MAX_DESCRIPTION)
    needs = fields.get("compatibility") and _field(fields, "compatibility", _MAX_COMPATIBILITY)
    if len(body) > MAX_PAGE_CHARS:
        raise DataError(
            f"Its instructions have {len(body):,} characters, and may have {MAX_PAGE_CHARS:,}. "
            "Move details to other files in its folder."
        )
    if name != unicodedata.normalize("NFKC", path.parent.name):  # As after a download or a copy.
        log.warning("The skill %s is named %r, which is not its folder's name.", path, name)
    return Skill(name, description, body, needs or "", path)


def _fields(frontmatter: str) -> dict[str, Any]:
    if len(frontmatter) > _MAX_FRONTMATTER_CHARS:
        raise DataError(f"Its frontmatter is over {_MAX_FRONTMATTER_CHARS:,} characters long.")
    frontmatter = frontmatter.replace("\xa0", " ")  # As in text that was copied from a web page.
    try:
        fields = _yaml(frontmatter)
    except DataError as error:
        # "description: Use when: ..." is not YAML, but is common, since other clients accept it.
        try:
            fields = _yaml(_PLAIN.sub(_quoted, frontmatter))
        except DataError:
            raise error from None
    if not isinstance(fields, dict):
        raise DataError("Its frontmatter must have the lines name: and description:.")
    return {key.lower(): value for key, value in fields.items()}


def _quoted(field: re.Match[str]) -> str:
    value = field[2].replace("'", "''")
    return f"{field[1]} '{value}'" if re.search(r":\s|:$", value) else field[0]


def _yaml(text: str) -> Any:
    try:
        return yaml.load(text, yaml.BaseLoader)  # It makes only strings, lists and dicts.
    except RecursionError:
        raise DataError("Its frontmatter is nested too deeply.") from None
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise DataError(f"Its frontmatter is not valid YAML{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, OverflowError):  # The last two are from an escape.
        raise DataError("Its frontmatter has a character that YAML does not allow.") from None


def _field(fields: dict[str, Any], key: str, most: int) -> str:
    value = fields.get(key, "")
    if not isinstance(value, str):
        raise DataError(f"Its {key} must be text, not a list or a mapping. Put it in quotes.")
    if not (value := " ".join(value.split())):
        raise DataError(f"Its frontmatter has no {key}.")
    if len(value) > most:
        raise DataError(f"Its {key} has {len(value):,} characters, and may have {most:,}.")
    return value
