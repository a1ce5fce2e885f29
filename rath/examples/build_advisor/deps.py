"""What a run of the advisor is given, and how its tools reach that."""

from typing import Protocol

import attrs

import rath
from rath.examples.build_advisor.pob import Engine
from rath.examples.build_advisor.trade import TradeSite
from rath.examples.build_export import Export

EDITED = "build.xml"


class TradeClient(Protocol):
    """A market of your own. A method may be blocking or async, and returns any JSON value."""

    def search(self, query: str, /) -> object:
        """Listings that fit a description of an item."""

    def price(self, currency: str, /) -> object:
        """What a currency trades for."""


@attrs.frozen
class Deps:
    """The build, a market if the model may look up prices, and an engine for stats and data."""

    export: Export
    trade: TradeSite | TradeClient | None = None
    engine: Engine | None = None


def current(ctx: rath.Context[Deps]) -> Export:
    """The build after this conversation's last edit. `deps` never changes, so forks stay apart."""
    if not isinstance(ctx.deps, Deps) or not isinstance(ctx.deps.export, Export):
        raise rath.ConfigError("Run the advisor with deps=Deps(Export.read(path)).")
    edits = [artifact for artifact in ctx.artifacts if artifact.label == EDITED]
    return Export(edits[-1].data) if edits else ctx.deps.export


def has_engine(ctx: rath.Context[Deps]) -> bool:
    """Whether the tools that need Path of Building are offered."""
    return isinstance(ctx.deps, Deps) and ctx.deps.engine is not None


def engine_of(ctx: rath.Context[Deps]) -> Engine:
    """The engine, in a tool that is offered only with one."""
    assert ctx.deps.engine is not None
    return ctx.deps.engine
