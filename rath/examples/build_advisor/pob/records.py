"""What the engine says of the game and of a build. Its answers are checked against these types."""

import pydantic


class Record(pydantic.BaseModel, frozen=True):
    """A value that never changes."""


class Gem(Record, frozen=True):
    name: str
    support: bool
    kind: str = ""
    tags: str = ""
    tier: int | None = None
    description: str = ""


class Unique(Record, frozen=True):
    name: str
    base: str
    level: int = 1
    implicits: list[str]
    mods: list[str]


class Base(Record, frozen=True):
    name: str
    kind: str = ""
    level: int = 1
    tags: list[str]
    implicits: list[str]
    properties: list[str]
    effects: list[str]
    hidden: bool


class Rune(Record, frozen=True):
    """The bonus of a rune or a soul core in one kind of item."""

    name: str
    slot: str
    mods: list[str]


class Affix(Record, frozen=True):
    """One tier of a prefix or a suffix."""

    pool: str
    kind: str
    name: str = ""
    group: str = ""
    level: int = 1
    lines: list[str]
    tags: list[str]
    base_tags: list[str]
    weights: list[float]

    def rolls_on(self, base: Base) -> bool:
        """Whether it can appear on a base. The first of its tags that the base has decides."""
        if self.pool != (base.kind if base.kind in ("Jewel", "Flask", "Charm") else "Item"):
            return False
        weighted = zip(self.base_tags, self.weights, strict=False)
        return next((weight > 0 for tag, weight in weighted if tag in base.tags), False)


class Catalog(Record, frozen=True):
    """The game's data."""

    version: str
    gems: list[Gem]
    uniques: list[Unique]
    bases: list[Base]
    runes: list[Rune]
    affixes: list[Affix]


class Line(Record, frozen=True):
    """A mod on an item, and whether the engine gives it any effect."""

    text: str
    counted: bool


class Item(Record, frozen=True):
    slot: str
    base: str
    rarity: str
    level: int | None = None
    fits: bool
    active: bool
    implicits: list[Line]
    mods: list[Line]


class Loaded(Record, frozen=True):
    stats: str
    items: list[Item]
    nodes: list[int]
    unknown_gems: list[str]


class Node(Record, frozen=True):
    id: int
    name: str = ""
    kind: str
    stats: list[str]
    allocated: bool
    steps: int | None = None
    ascendancy: str | None = None
    weapon_set: int = 0
