"""Folders of instructions in the Agent Skills format, which the model loads when it needs them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from itertools import islice

from rath._base.text import decode_text
from rath.errors import ConfigError, DataError
from rath.llm.parts import SHOWN_TYPES, File, Image
from rath.middleware.offload import never_offloaded
from rath.middleware.skills.folder import Folder
from rath.middleware.skills.skill import MAX_PAGE_CHARS, Skill, find_skills
from rath.tools.collect import Toolset, checked_prefix
from rath.tools.result import ToolFailure
from rath.tools.search import checked_folder
from rath.tools.tool import Tool, tool

__all__ = ["Skill", "Skills"]

_LISTED_FILES = 100


class Skills(Toolset):
    """A toolset of Agent Skills, which adds the tools `load_skill` and `read_skill_file`.

    A skill is a folder with a SKILL.md. The model is told each skill's name and description, and
    loads the rest when it needs it. It can read nothing outside a skill's own folder, and no script
    is run.

    Args:
        folder: A folder of skills, or one skill's folder.
        *more: Further folders.
        prefix: A prefix for the two tools' names.

    Attributes:
        skills: Each skill by name, as it was read when this object was created.

    Raises:
        ConfigError: A folder has no skill, a SKILL.md is not valid, or two skills have one name.
    """

    def __init__(
        self, folder: str | os.PathLike[str], *more: str | os.PathLike[str], prefix: str = ""
    ) -> None:
        checked_prefix(prefix, "Skills")
        found: dict[str, Skill] = {}
        roots = [checked_folder(each, "Skills") for each in (folder, *more)]
        for skill in (skill for root in roots for skill in find_skills(root)):
            if (first := found.setdefault(skill.name, skill)).path != skill.path:
                raise ConfigError(
                    f"Two skills are named {skill.name!r}: {first.path} and {skill.path}. "
                    "Rename one."
                )
        self.skills: Mapping[str, Skill] = dict(sorted(found.items()))
        loads, self._reads = f"{prefix}load_skill", f"{prefix}read_skill_file"
        catalog = (
            "These skills hold instructions for particular tasks. When a task fits one, call "
            f"{loads} with its name before you start, and follow what it says.\n"
        ) + "".join(f"\n- {each.name}: {each.description}" for each in self.skills.values())
        self._tools = (
            tool(self._load, name=loads, instructions=catalog),
            tool(self._read, name=self._reads, instructions=catalog),
        )

    def __repr__(self) -> str:
        return f"<Skills {', '.join(self.skills):.100}>"

    async def atools(self) -> tuple[Tool, ...]:
        """`load_skill` and `read_skill_file`."""
        return self._tools

    def _skill(self, name: str) -> Skill:
        if (skill := self.skills.get(name.strip().lower())) is None:
            raise ToolFailure(
                f"There is no skill {name!r:.80}. There are: {', '.join(self.skills)}."
            )
        return skill

    @never_offloaded
    def _load(self, name: str) -> str:
        """Get a skill's instructions, and the list of its files.

        Args:
            name: The skill's name.
        """
        skill = self._skill(name)
        parts = [skill.instructions or skill.description]
        if skill.compatibility:
            parts.append(f"[This skill's requirements: {skill.compatibility}]")
        others = (each for each in Folder(skill.path.parent).files() if each != skill.path.name)
        if files := list(islice(others, _LISTED_FILES + 1)):
            files[_LISTED_FILES:] = ["and more"] if files[_LISTED_FILES:] else []
            how = f"{self._reads} reads them, and does not run them"
            parts.append("\n".join([f"[This skill's files. {how}.]", *files]))
        return "\n\n".join(parts)

    def _read(self, skill: str, path: str, offset: int = 0) -> str | Image | File:
        """Read one of a skill's files.

        Args:
            skill: The skill's name.
            path: The file's path within the skill's folder, such as references/forms.md.
            offset: The character to start at, for a long file.
        """
        folder, path = Folder(self._skill(skill).path.parent), path.replace("\\", "/")
        try:
            data = folder.read(path)
            file = File(data, filename=path.rpartition("/")[2])
            if file.media_type in SHOWN_TYPES:
                is_image = file.media_type.startswith("image/")
                return Image(data, filename=file.filename) if is_image else file
            text = decode_text(data, path) if data else ""
        except DataError as error:
            raise ToolFailure(str(error)) from None
        if not 0 <= offset < max(len(text), 1):
            raise ToolFailure(f"offset is outside the file, which has {len(text)} characters.")
        if (end := offset + MAX_PAGE_CHARS) >= len(text):
            return text[offset:] or "[The file is empty.]"
        return f"{text[offset:end]}\n[The file has {len(text)} characters. Go on at offset={end}.]"
