"""Path of Building 2 behind a few methods, in a process that is replaced when it must be."""

import importlib
import os
import re
import threading
from pathlib import Path
from typing import Any, Self

import attrs

from rath._base.extras import needs_extra
from rath.errors import ConfigError, DataError
from rath.examples.build_advisor.pob.process import EngineError, LuaFailure, Process
from rath.examples.build_advisor.pob.records import Catalog, Item, Loaded, Node
from rath.examples.build_export import Export

_SYNTAX_ERROR = re.compile(r"(?:expected|unexpected symbol) near")
_NEWER_SYNTAX = (
    " Its newest versions use syntax, such as +=, that needs a LuaJIT of July 2026 or later. "
    "Upgrade lupa, or check out an earlier version of Path of Building."
)


@attrs.frozen
class Computed:
    """A build as the engine loaded it.

    Attributes:
        export: An export that holds only the character and its new stats.
        items: The item in each slot.
        left_out: The parts of the build that the engine dropped or did not know.
    """

    export: Export
    items: dict[str, Item]
    left_out: list[str]


class Engine:
    """A clone of Path of Building 2, running. Threads may share it. Close it, or use `with`.

    Args:
        folder: The clone, or its `src` folder.
        timeout: The seconds that one request to the engine may take.
        max_mib: The size of Lua's heap at which the process is replaced.

    Raises:
        ConfigError: The folder holds no engine that starts, or lupa is not installed.
    """

    def __init__(
        self, folder: str | os.PathLike[str], *, timeout: float = 30, max_mib: float = 200
    ) -> None:
        self._source = _find_source(folder)
        with needs_extra("pob", "Path of Building"):
            importlib.import_module("lupa.luajit21")
        self._timeout, self._max_mib = timeout, max_mib
        self._lock = threading.Lock()
        self._process: Process | None = None
        self._last: tuple[str, Computed] | None = None
        try:
            self.catalog = Catalog.model_validate(self._ask("catalog"))
        except (LuaFailure, EngineError, ValueError) as error:
            self.close()
            hint = _NEWER_SYNTAX if _SYNTAX_ERROR.search(str(error)) else ""
            raise ConfigError(
                f"Path of Building in {self._source} did not start: {str(error)[:500]}{hint}"
            ) from None

    def compute(self, export: Export, *, reload: bool = False) -> Computed:
        """Compute a build's stats. It is loaded unless the engine holds it, or with `reload`.

        Raises:
            DataError: The engine does not load the build.
            EngineError: The engine crashed, or ran out of time.
        """
        xml = export.without_stats()
        if not reload and (last := self._last) and last[0] == xml:
            return last[1]
        return self._keep(export, self._ask_of("compute", export, reload))

    def equip(self, export: Export, edited: Export, slot: str) -> Computed:
        """As `compute(edited)`, but quicker. `edited` is `export` with one slot changed.

        Raises:
            DataError: Also if the engine does not accept that item in that slot.
        """
        answer = self._ask_of("equip", export, edited.without_stats(), slot, edited.item_text(slot))
        if "refused" in answer:
            beside = " beside the main weapon" if slot.startswith("Weapon 2") else ""
            raise DataError(
                f"Path of Building does not accept {answer['refused'] or 'the item'} in "
                f"{slot}{beside}. Nothing was changed. Find a base for it with search_bases."
            )
        return self._keep(edited, answer)

    def passives(self, export: Export, radius: int = 0) -> list[Node]:
        """The allocated nodes, those within `radius` steps, and all of the build's ascendancy."""
        nodes = map(Node.model_validate, self._ask_of("passives", export, radius))
        return sorted(nodes, key=lambda node: (node.steps or 0, node.name, node.id))

    def close(self) -> None:
        """End the process. A later call starts another."""
        with self._lock:
            self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _keep(self, export: Export, answer: object) -> Computed:
        loaded = Loaded.model_validate(answer)
        items = {item.slot: item for item in loaded.items}
        computed = Computed(Export(loaded.stats), items, _left_out(export, loaded))
        self._last = export.without_stats(), computed
        return computed

    def _ask_of(self, name: str, export: Export, *arguments: object) -> Any:
        try:
            return self._ask(name, export.without_stats(), *arguments)
        except LuaFailure as error:
            raise DataError(f"Path of Building did not load the build. {error}") from None

    def _ask(self, *request: object) -> Any:
        with self._lock:
            process = self._process = self._process or Process(
                self._source, self._timeout, self._max_mib
            )
            try:
                value = process.ask(*request)
            except BaseException:
                self._stop()  # It may hold a part of a build, an open dialog or an unread answer.
                raise
            if process.mib > self._max_mib:
                self._stop()
                # The next one starts while the model reads this result.
                self._process = Process(self._source, self._timeout, self._max_mib)
            return value

    def _stop(self) -> None:
        if self._process:
            self._process.close()
        self._process = None


def _find_source(folder: str | os.PathLike[str]) -> Path:
    root = Path(os.path.abspath(os.path.expanduser(folder)))
    if not os.path.isdir(root):
        raise ConfigError(f"{root} is not a folder. Name a clone of Path of Building 2.")
    for source in root / "src", root:
        if os.path.isfile(source / "HeadlessWrapper.lua"):
            return source
    raise ConfigError(
        f"{root} has no src/HeadlessWrapper.lua. Name a clone of Path of Building 2's "
        "repository: an installed release lacks that file."
    )


def _left_out(export: Export, loaded: Loaded) -> list[str]:
    """The engine drops what it does not know without a word, so compare what it kept."""
    tree, kept = export.tree(), {item.slot for item in loaded.items}
    held = export.equipped()["items"]
    held |= {f"Jewel {j['node_id']}": j["jewel"] for j in tree["jewels"] if j["allocated"]}
    found = [f"{slot}: {title}" for slot, title in held.items() if slot not in kept]
    found += [f"Gem: {name}" for name in loaded.unknown_gems]
    if nodes := set(tree["nodes"]) - set(loaded.nodes):
        found.append(f"Passive nodes that are unknown or not connected: {len(nodes)}")
    return found
