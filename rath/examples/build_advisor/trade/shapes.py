"""The parts of the site's answers that the client reads."""

from typing import Annotated

from pydantic import BaseModel, Field


class Message(BaseModel):
    message: str


class Refusal(BaseModel):
    error: Message


class Entry(BaseModel):
    """A stat, a currency, a filter's option, or an item, which has a `type` and no `id`."""

    id: str | None = None
    text: str = ""
    name: str = ""
    type: str = ""


class Options(BaseModel):
    options: list[Entry] = []


class Filter(BaseModel):
    id: str
    option: Options = Options()


class Group(BaseModel):
    entries: list[Entry] = []
    filters: list[Filter] = []


class Published(BaseModel):
    """One of the lists under `/data`."""

    result: list[Group]


class Found(BaseModel):
    id: str
    result: list[str]
    total: int


class Amount(BaseModel):
    amount: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    currency: str = ""


class Mod(BaseModel):
    description: str


class Item(BaseModel):
    name: str = ""
    typeLine: str = ""
    baseType: str = ""
    rarity: str = ""
    ilvl: int | None = None
    corrupted: bool = False
    enchantMods: list[str | Mod] = []
    runeMods: list[str | Mod] = []
    implicitMods: list[str | Mod] = []
    fracturedMods: list[str | Mod] = []
    explicitMods: list[str | Mod] = []
    desecratedMods: list[str | Mod] = []
    craftedMods: list[str | Mod] = []


class Offer(BaseModel):
    """The buyer pays `exchange`, and gets `item`."""

    exchange: Amount
    item: Amount


class Terms(BaseModel):
    price: Amount | None = None
    offers: list[Offer] = []


class Listing(BaseModel):
    item: Item | None = None
    listing: Terms


class Fetched(BaseModel):
    result: list[Listing | None]  # A listing that is gone is null.


class Exchanged(BaseModel):
    result: dict[str, Listing] | list[Listing]
